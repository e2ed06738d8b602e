"""A wrapped module stays itself, and whatever cannot have an engine gets one warning."""

import copy
import inspect
import logging
import pickle

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from trt_wrapper import TRTWrapper, status, trt_compile, trt_wrap

from .conftest import close, record
from .networks import Apply, SmallNet, small_net

pytestmark = pytest.mark.usefixtures("shared_traces")


class Film(nn.Linear):
    def forward(self, x, condition=None):
        return super().forward(x) * (1 if condition is None else condition)


class Blocks(nn.Sequential):
    def forward(self, x, condition):
        assert not x.isnan().any()  # this does not export
        for layer in self:
            x = layer(x, condition) if isinstance(layer, Film) else layer(x)
        return x


def public_names(module):
    return {name for name in vars(module) if not name.startswith("_")}


def test_a_parent_still_knows_its_child_s_class_however_that_is_wrapped(rig, capfd):
    film, x, condition = Film(4, 4), rig.randn(2, 4), rig.randn(2, 4)
    model = Blocks(film, nn.ReLU()).eval().to(rig.device)
    want = model(x, condition)
    descended = rig.wrap(model, descend=True, fallback=True)
    for fast in descended, Blocks(rig.wrap(film), nn.ReLU()):
        close(fast(x, condition), want)
        assert status(fast)[-1].backend == rig.backend
    assert capfd.readouterr() == ("", "")  # the failed export has printed no graph

    attributes = public_names(film)
    close(trt_wrap(model, ["0"], **rig.options())(x, condition), want)
    assert (model[0] is film, type(film), public_names(film)) == (True, Film, attributes)
    assert record(model).backend == rig.backend


def test_the_signature_of_forward_is_the_module_s():
    want = inspect.signature(small_net().forward)
    assert inspect.signature(TRTWrapper(small_net()).forward) == want
    assert inspect.signature(trt_wrap(nn.Sequential(small_net()), ["0"])[0].forward) == want


class Predictor(SmallNet):
    def predict(self, x):
        return self(x).argmax(1), self.forward(x)


class Doubling(SmallNet):
    def __call__(self, x):
        return 2 * super().__call__(x)


def test_a_method_of_the_module_reaches_the_engine_through_the_wrapper(rig):
    module, x = Predictor(), rig.randn(2, 4)
    fast = rig.wrap(module)
    close(fast.predict(x), module.predict(x))
    assert record(fast).backend == rig.backend


def test_a_class_s_own_call_and_hooks_and_a_later_patch_of_forward_all_apply_once(rig):
    module, x = Doubling().eval().to(rig.device), rig.randn(2, 4)
    want = module(x)
    close(rig.wrap(module)(x), want)
    trt_wrap(nn.Sequential(module), ["0"], **rig.options(fallback=True))
    module.register_forward_hook(lambda _, args, result: result + 1)
    close(module(x), want + 2)
    assert record(module).backend == rig.backend
    wrapped = module.forward
    module.forward = lambda x: -wrapped(x)
    close(module(x), 2 - want)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("convert", [torch.jit.script, lambda module: torch.jit.trace(module, torch.ones(2, 4))])
def test_torchscript_runs_in_pytorch_with_one_warning(rig, caplog, convert):
    caplog.set_level(logging.WARNING)
    module, x = convert(nn.Linear(4, 2).eval()), rig.randn(2, 4)
    fast = rig.wrap(module, fallback=True)
    close([fast(x), fast(x)], [module(x)] * 2)
    assert caplog.text.count("TorchScript cannot be exported") == 1


def test_a_branch_that_pytorch_compiles_on_the_fly_runs_there_with_one_warning(rig, caplog):
    module, x = Apply(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))), rig.randn(2, 4)
    fast = rig.wrap(module, fallback=True)
    for sign in 1, -1, 1, -1:
        close(fast(sign * x), module(sign * x))
    assert caplog.text.count("runs on PyTorch") == 1


def test_vmap_and_forward_derivatives_run_in_pytorch(warm):
    module, x = small_net(), warm.randn(3, 2, 4)
    fast = warm.wrap(module, fallback=True)
    fast(x[0])
    close(torch.vmap(fast)(x), module(x))
    close(torch.func.jvp(fast, (x[0],), (x[1],)), torch.func.jvp(module, (x[0],), (x[1],)))
    assert "vmap" in record(fast).reason


def test_a_mode_sees_the_module_s_own_operators_and_a_default_device_is_no_obstacle(warm):
    fast, x = warm.wrap(small_net(), fallback=True), warm.randn(2, 4)
    with torch.device(warm.device):
        fast(x)
    assert record(fast).backend == warm.backend
    with FlopCounterMode(display=False) as counter:
        fast(x)
    assert counter.get_total_flops() == 2 * 2 * 4 * 3


def test_a_model_with_submodules_wrapped_in_place_can_be_compiled(warm):
    model, x = nn.Sequential(small_net(), Apply(torch.tanh)).eval().to(warm.device), warm.randn(2, 4)
    want = model(x)
    close(torch.compile(trt_wrap(model, ["0"], **warm.options()), backend="eager")(x), want)
    assert record(model).backend == warm.backend


WRAPPINGS = {
    "wrapper": lambda module, options: TRTWrapper(module, **options),
    "in place": lambda module, options: trt_compile(module, "unused", options),
    "with output names": lambda module, options: trt_compile(module, "unused", options | {"output_names": ["y"]}),
}


def by_hand(copy_attributes):
    def make(module):
        other = module.__class__.__new__(module.__class__)
        other.__dict__.update(copy_attributes(module.__dict__))
        return other

    return make


PLAIN_COPIES = {
    "replica": lambda module: module._replicate_for_data_parallel(),  # what nn.DataParallel calls
    "update": by_hand(lambda attributes: attributes),
    "copy of the dict": by_hand(lambda attributes: attributes.copy()),
    "unpacked dict": by_hand(lambda attributes: {**attributes}),
    "deep copy of the dict": by_hand(copy.deepcopy),
    "item by item": by_hand(lambda attributes: {name: copy.copy(value) for name, value in attributes.items()}),
}
COPIES = PLAIN_COPIES | {
    "shallow": copy.copy,
    "deep": copy.deepcopy,
    "pickled": lambda module: pickle.loads(pickle.dumps(module)),
    "shallow twice": lambda module: copy.copy(copy.copy(module)),
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_each_kind_of_copy_answers_for_itself(wrapping, tmp_path):
    def answer(module):
        result = module(-torch.ones(2, 4))
        return result["y"] if isinstance(result, dict) else result

    original = WRAPPINGS[wrapping](nn.LeakyReLU(0.5).eval(), {"backend": "onnxruntime", "cache_dir": tmp_path})
    answer(original)
    for kind, make in COPIES.items():
        other = make(original)
        other.negative_slope = 0.25
        assert (answer(other).mean(), answer(original).mean()) == (-0.25, -0.5), kind
        assert isinstance(other, nn.LeakyReLU)
        assert kind in PLAIN_COPIES or record(other).backend == "onnxruntime"
