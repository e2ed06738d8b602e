"""MetaTensors, and bundles that were written for MONAI's `trt_compile`."""

import copy
import inspect
import logging
import pickle

import pytest
import torch
from monai.bundle import ConfigParser
from monai.data import MetaTensor, list_data_collate, set_track_meta
from monai.networks import trt_compile as monai_trt_compile
from monai.networks.trt_compiler import TrtCompiler, parse_groups
from torch import nn

from trt_wrapper import TrtHandler, status, trt_compile
from trt_wrapper.calls.arguments import tensors_in

from .conftest import close, record
from .networks import Apply, SmallNet, small_net


def tagged(values, name, spacing=2.0):
    affine = torch.diag(torch.tensor([spacing, 1, 1, 1]))
    return MetaTensor(values, affine, {"patient": name}, [{"class": "Flip"}])


def assert_same(got, want):
    assert type(got) is type(want)
    close(got.as_subclass(torch.Tensor), want.as_subclass(torch.Tensor))
    assert repr(sorted(vars(got).items())) == repr(sorted(vars(want).items()))


def test_a_metatensor_shares_the_plain_engine_and_gets_the_metadata_of_its_own_call(warm, children):
    module = small_net()
    fast = warm.wrap(module)
    singles = [tagged(warm.randn(2, 4), f"Doe^{index}", index) for index in (1.0, 2.0)]
    batches = [list_data_collate([tagged(warm.randn(4), name) for name in names]) for names in ("ab", "cd", "e")]
    for x in *singles, *batches, warm.randn(2, 4):
        assert_same(fast(x), module(x))
    fast(singles[0]).meta["patient"] = "changed"
    assert singles[0].meta["patient"] == "Doe^1.0"
    set_track_meta(False)
    try:
        assert_same(fast(singles[0]), module(singles[0]))
    finally:
        set_track_meta(True)
    assert (len(record(fast).engines), children) == (1, [])


class TwoImages(nn.Module):
    def forward(self, fixed, moving, plain):
        return moving + fixed, fixed.clone() * moving, plain.cos(), moving.relu_()


def test_each_output_gets_the_metadata_of_the_right_input_and_none_reaches_the_cache(rig):
    fast, plain = rig.wrap(TwoImages()), rig.randn(3)
    for _ in range(2):
        fixed, moving = tagged(rig.randn(2, 4), "Doe^Jane"), tagged(rig.randn(2, 4), "Doe^John", 3.0)
        want, got = TwoImages()(fixed, moving.clone(), plain), fast(fixed, moving, plain)
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
        assert got[3] is moving
    assert not any(b"Doe^" in path.read_bytes() for path in rig.cache.iterdir())


def relabel(x):
    (y := x + 1).meta = {"patient": "other"}
    return y


@pytest.mark.parametrize(
    "function",
    [lambda x: x * float(x.pixdim[0]), lambda x: x * getattr(x, "affine", torch.eye(4))[0, 0].item(), relabel],
)
def test_a_module_that_reads_or_changes_metadata_runs_in_pytorch(rig, function):
    fast = rig.wrap(Apply(function), fallback=True)
    for spacing in 1.0, 3.0:
        assert_same(fast(x := tagged(rig.randn(2, 4), "a", spacing)), function(x))
        assert "metadata" in record(fast).reason


def test_a_bundle_s_config_moves_over_by_one_name(rig, tmp_path):
    model, x = nn.Sequential(small_net(), nn.Tanh()).eval().to(rig.device), rig.randn(5, 4)
    config = {
        "imports": ["$from trt_wrapper import trt_compile"],
        "args": {"dynamic_batchsize": "$[1, 4, 8]", "precision": "tf32", "backend": rig.backend},
        "network": f"$trt_compile(model, '{tmp_path}/model.pt', args=@args, submodule=['0'])",
    }
    network = ConfigParser(config, globals={"model": model}).get_parsed_content("network")
    network.load_state_dict(nn.Sequential(small_net(1)).state_dict())  # a bundle loads its checkpoint afterwards
    for rows in 3, 5:
        close(network(x[:rows]).cpu(), small_net(1)(x[:rows].cpu()).tanh(), tolerance=3e-2)
    assert network is model
    assert (record(model).name, record(model).backend, len(record(model).engines)) == ("0", rig.backend, 1)
    assert list(tmp_path.glob("model.pt.engines/*.engine"))


def test_a_whole_model_stays_itself_and_can_be_copied_and_compiled_again(warm):
    model, x = small_net().to(warm.device), warm.randn(2, 4)
    want, keys = model(x), list(model.state_dict())
    for _ in range(2):
        assert trt_compile(model, "unused", warm.options()) is model
    for duplicate in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        close(duplicate(x), want)
        assert isinstance(duplicate, SmallNet) and list(duplicate.state_dict()) == keys
        assert (record(duplicate).backend, record(duplicate).from_cache) == (warm.backend, True)


def test_every_argument_of_monai_s_is_taken_or_warned_about(caplog):
    assert list(inspect.signature(trt_compile).parameters) == list(inspect.signature(monai_trt_compile).parameters)
    taken = {"precision": "bf16", "fallback": True, "input_names": ["image"], "dynamic_batchsize": [1, 2, 4]}
    taken["input_profiles"] = [{"image": [[1, 4], [2, 4], [4, 4]]}, {"image": [[5, 4], [6, 4], [9, 4]]}]
    taken |= {"output_names": ["y"], "output_lists": [[]], "use_cuda_graph": True}
    taken["build_args"] = {"builder_optimization_level": 2, "memory_pool_limits": {"MemoryPoolType.WORKSPACE": 2**30}}
    ignored = set(inspect.signature(TrtCompiler).parameters) - {"model", "plan_path", "logger", *taken}
    model = trt_compile(small_net(), "unused", taken | dict.fromkeys(ignored, "set"), logger=logging.getLogger("mine"))
    assert {entry.message.split("'")[1] for entry in caplog.records if entry.name == "mine"} == ignored
    options = model.forward.options
    assert options.shapes == {"x": [[1, 4], [2, 4], [9, 4]]}
    assert (options.optimization_level, options.workspace, options.cuda_graph) == (2, 2**30, True)


def test_the_handler_compiles_when_its_engine_starts_and_the_first_call_builds(rig, tmp_path):
    ignite = pytest.importorskip("ignite.engine")
    network = nn.Sequential(nn.PReLU(init=0.3), nn.PReLU(init=0.6)).eval().to(rig.device)
    args = {"method": "onnx", "dynamic_batchsize": [1, 4, 8], "backend": rig.backend}
    evaluator = ignite.Engine(lambda *_: None)
    TrtHandler(network, tmp_path / "model.pt", args=args).attach(evaluator)
    assert status(network) == []
    evaluator.run(range(3))
    assert record(network).engines == ()
    x = rig.randn(2, 2)
    close(network.forward(x), torch.where(x > 0, x, 0.18 * x))
    evaluator.run(range(3))
    assert (record(network).backend, len(record(network).engines)) == (rig.backend, 1)


class Lists(nn.Module):
    def forward(self, items, a, b, shift=0.5):
        total = a + sum(items) + shift
        return list(items), [total, a * b], total - b


@pytest.mark.parametrize(
    ("args", "arrange"),
    [
        ({"output_lists": [[-1], [2], []]}, lambda flat: (flat[:3], flat[3:5], flat[5])),
        ({"output_lists": [[0], [-1], [1]]}, lambda flat: (flat[0], flat[1:5], flat[5:])),
        ({"output_names": list("abcdef")}, lambda flat: dict(zip("abcdef", flat, strict=True))),
    ],
)
def test_outputs_are_grouped_and_named_as_monai_does_in_engines_and_in_pytorch(rig, args, arrange):
    model, inputs = Lists().eval(), (list(rig.randn(3, 1, 16)), *rig.randn(2, 1, 16))
    flat = tensors_in(model(*inputs))
    if "output_lists" in args:
        close(arrange(flat), parse_groups(flat, args["output_lists"]))
    for _ in range(2):  # a second time arranges nothing twice
        trt_compile(model, "unused", args | rig.options(batch=[1, 4, 8], fallback=True))
    close(model(*inputs), arrange(flat))
    assert record(model).backend == rig.backend
    close(copy.deepcopy(model).train()(*inputs), arrange(flat))
    assert list(inspect.signature(model.forward).parameters) == ["items", "a", "b", "shift"]


@pytest.mark.parametrize(
    ("args", "paths", "message"),
    [
        ({"precison": "fp16"}, None, "no argument 'precison'"),
        ({"output_lists": [[-1], [-1]]}, None, "at most once"),
        ({"build_args": {"builder_optimization_level": 9}}, None, "from 0 to 5"),
        ({}, ["linear", "nrom"], "Did you mean 'norm'"),
        ({"input_profiles": [{"input": [[1, 4]] * 3}]}, ["linear", "0"], "no submodule '0'"),
        ({"input_profiles": [{"y": [[1, 4]] * 3}]}, None, "x, negate"),
    ],
)
def test_a_bad_argument_changes_nothing(args, paths, message):
    with pytest.raises(ValueError, match=message):
        trt_compile(model := small_net(), "unused", args, paths)
    assert status(model) == []
