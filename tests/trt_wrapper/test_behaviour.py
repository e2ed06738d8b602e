"""A wrapper behaves like its module."""

import copy
import pickle
from collections import OrderedDict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from trt_wrapper import EngineError, TRTWrapper, status, trt_wrap

from .conftest import close, record, with_tvm
from .networks import Apply, small_net

pytestmark = pytest.mark.usefixtures("shared_traces")
Pair = namedtuple("Pair", "values flags")


class Nested(nn.Module):
    def forward(self, batch, unused, scale=2, *, bias=None):
        first, (second, nothing) = batch["first"], batch["rest"]
        total = first * scale + second + (0 if bias is None else bias)
        return {
            "pair": Pair(total, total > 0),
            "list": [nothing, [], (total.argmax(1), total.half())],
            "again": total,
            "input": first,
            "note": ("text", scale),
        }


@with_tvm
def test_nested_arguments_and_results_keep_their_structure_and_dtypes(rig):
    module = Nested()
    fast = rig.wrap(module)
    for _ in range(2):
        args = {"first": rig.randn(2, 3), "rest": [rig.randn(2, 3), None]}, rig.randn(1)
        bias = rig.randn(3)
        got, want = fast(*args, bias=bias), module(*args, bias=bias)
        assert got.pop("note") == want.pop("note")
        assert (type(got["pair"]), type(got["list"][2]), got["list"][:2]) == (Pair, tuple, [None, []])
        assert got["again"] is got["pair"].values
        close(got, want)
    assert len(record(fast).engines) == 1


def test_results_that_are_one_tensor_only_outside_a_trace_keep_their_places(rig):
    class Twice(nn.Module):
        def forward(self, x):
            y = x * 2
            return y, nn.functional.dropout(y, training=False), x + 1, y.float()

    module, x = Twice(), rig.randn(2, 3)
    got = rig.wrap(module)(x)
    close(got, module(x))
    assert got[0] is got[1] is got[3]


def test_a_python_argument_gets_its_own_engine_and_does_not_leak_into_later_calls(warm):
    module, x = small_net(), warm.randn(2, 4)
    fast = warm.wrap(module)
    close(fast(x, negate=True), -module(x))
    for result in fast(x), fast(x=x), fast(x, False):
        close(result, module(x))
    close(fast(x, True), -module(x))
    assert len(record(fast).engines) == 2


@with_tvm
def test_strided_and_offset_inputs_are_read_correctly(warm):
    module = small_net()
    fast = warm.wrap(module)
    for x in warm.randn(4, 2).T, warm.randn(4, 8)[::2, ::2], warm.randn(3, 4)[1:], warm.randn(1, 4).expand(2, 4):
        close(fast(x), module(x))


@with_tvm
def test_a_later_call_never_overwrites_an_earlier_result(warm):
    module = small_net()
    fast, inputs = warm.wrap(module), warm.randn(20, 2, 4)
    with torch.inference_mode():
        close(torch.stack([fast(x) for x in inputs]), module(inputs))


@with_tvm
def test_an_input_that_the_module_changes_in_place_is_changed(rig):
    fast, x = rig.wrap(Apply(lambda x: (x.relu_(), x.sum())), precision="fp16"), rig.randn(2, 4)
    want = x.relu()
    same, total = fast(x)
    assert same is x
    close((x, total), (want, want.sum()))


def test_the_module_is_never_modified(rig):
    module = small_net().to(rig.device)
    before, parts, weights = copy.deepcopy(module.state_dict()), list(module.modules()), list(module.parameters())
    assert rig.wrap(module, precision="fp16")(rig.randn(2, 4)).dtype == torch.float32
    close(module.state_dict(), before, tolerance=0)
    assert list(module.modules()) == parts
    assert all(a is b and a.requires_grad for a, b in zip(module.parameters(), weights, strict=True))


def test_wrapping_keeps_state_dict_keys_loading_conversion_and_attributes():
    model, other = (
        nn.Sequential(OrderedDict(a=nn.Sequential(small_net(seed)), b=nn.BatchNorm1d(3))) for seed in (0, 1)
    )
    inner = model.a
    trt_wrap(model, ["a", "b"])
    assert list(model.state_dict()) == list(other.state_dict())
    assert list(dict(model.named_parameters())) == list(dict(other.named_parameters()))
    model.load_state_dict(other.state_dict())
    close(inner.state_dict(), other.a.state_dict(), tolerance=0)
    assert model.double().a[0].linear.weight.dtype == torch.float64
    assert (len(model.a), list(model.a), model.b.num_features) == (1, list(inner), 3)
    model.a.label = "set through the wrapper"
    assert inner.label == model.a.label
    assert not model.eval().a.training and not inner.training
    assert [entry.name for entry in status(model)] == ["a", "b"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_is_independent_and_reuses_the_engine(warm, clone):
    fast, x = warm.wrap(small_net()), warm.randn(2, 4)
    want, duplicate = fast(x), clone(fast)
    fast.linear.weight.zero_()
    close(duplicate(x), want)
    assert record(duplicate).from_cache


def test_training_and_gradients_go_to_pytorch(warm):
    module, x = small_net(), warm.randn(2, 4)
    fast = warm.wrap(module, fallback=True)
    with torch.enable_grad():
        fast(x)[0, 0].backward()
        assert module.linear.weight.grad.any()
        assert "gradients" in record(fast).reason
        module.requires_grad_(False)
        assert fast(x.clone().requires_grad_()).requires_grad
        fast(x)
        assert record(fast).backend == warm.backend
    for part in fast, module.norm:
        part.train()
        fast(x)
        assert (record(fast).backend, "training" in record(fast).reason) == ("pytorch", True)
        fast.eval()
    with pytest.raises(EngineError, match=r"\.eval\(\)"):
        warm.wrap(module).train()(x)


def test_hooks_always_run(warm):
    module, x, seen = small_net(), warm.randn(2, 4), []
    fast = warm.wrap(module, fallback=True)
    fast.register_forward_hook(lambda *_: seen.append("wrapper"))
    fast(x)
    assert record(fast).backend == warm.backend
    module.norm.register_forward_hook(lambda *_: seen.append("inner"))
    fast(x)
    assert seen == ["wrapper", "inner", "wrapper"]


@with_tvm
def test_threads_and_streams_get_their_own_results_while_another_engine_is_built(warm, children):
    module = small_net()
    fast = warm.wrap(module)

    def work(rows):
        stream = torch.cuda.stream(torch.cuda.Stream()) if warm.device == "cuda" else nullcontext()
        with torch.no_grad(), stream:
            inputs = warm.randn(200, rows, 4)
            return torch.stack([fast(x) for x in inputs]).cpu(), inputs.cpu()

    with ThreadPoolExecutor(6) as pool:
        for got, inputs in pool.map(work, [2, 3, 2, 3, 2, 2]):
            close(got, small_net()(inputs))
    assert len(children) == 1


def test_autocast_gives_the_dtypes_that_the_module_gives(rig):
    module, x = nn.Linear(4, 3), rig.randn(2, 4)
    fast = rig.wrap(module)
    with torch.autocast(rig.device, torch.float16):
        close(fast(x), module(x), tolerance=1e-2)
        assert fast(x).dtype == torch.float16


def test_half_inputs_to_fp32_weights_give_half_results(rig):
    module, x = small_net(), rig.randn(2, 4)
    close(rig.wrap(module, precision="fp16")(x.half()), module(x).half(), tolerance=3e-2)


def test_an_error_of_the_module_is_raised_as_it_is(rig):
    with pytest.raises(RuntimeError, match="cannot be multiplied") as caught:
        rig.wrap(small_net())(rig.randn(2, 5))
    assert not isinstance(caught.value, EngineError)


def test_an_argument_that_no_key_can_describe_goes_to_pytorch(rig):
    module, x = small_net(), rig.randn(2, 4)
    fast = rig.wrap(module, fallback=True)
    close(fast(x, negate=object()), -module(x))
    assert "negate is a object" in record(fast).reason


def test_a_wrapper_inside_a_wrapper_becomes_part_of_one_engine(rig):
    module, x = small_net().to(rig.device), rig.randn(2, 4)
    want = module(x)
    fast = rig.wrap(trt_wrap(module, ["linear"], **rig.options()))
    close(fast(x), want)
    assert [len(entry.engines) for entry in status(fast)] == [1, 0]


def test_a_compiled_model_still_uses_its_engines(warm):
    module, x = small_net(), warm.randn(2, 4)
    model = nn.Sequential(warm.wrap(module), nn.Tanh())
    close(torch.compile(model, backend="eager")(x), module(x).tanh())
    assert record(model).backend == warm.backend


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8"}, "fp32, tf32, fp16, bf16"),
        ({"backend": "trt"}, "tensorrt, onnxruntime"),
        ({"max_engines": 0}, "above 0"),
        ({"shapes": {"x": [(2, 4), (1, 4), (3, 4)]}}, "min <= opt <= max"),
        ({"shapes": {"y": [(1, 4), (2, 4), (3, 4)]}}, "x, negate"),
        ({"keep": "fast"}, "always, faster"),
        ({"keep": "faster", "fallback": False}, "needs fallback=True"),
        ({"batch": (4, 2, 8)}, "min <= opt <= max"),
        ({"descend": True, "fallback": False}, "needs fallback=True"),
    ],
)
def test_a_bad_option_is_refused_with_the_remedy(options, message):
    with pytest.raises(ValueError, match=message):
        TRTWrapper(small_net(), **options)


def test_a_wrong_path_replaces_nothing():
    model = small_net()
    with pytest.raises(ValueError, match="Did you mean 'norm'"):
        trt_wrap(model, ["linear", "nrom"])
    assert status(model) == []
