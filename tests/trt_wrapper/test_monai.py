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
from monai.networks.trt_compiler import TrtCompiler
from torch import nn

from trt_wrapper import status, trt_compile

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
    for twin in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        close(twin(x), want)
        assert isinstance(twin, SmallNet) and list(twin.state_dict()) == keys
        assert (record(twin).backend, record(twin).from_cache) == (warm.backend, True)


def test_every_argument_of_monai_s_is_taken_or_warned_about(caplog):
    assert list(inspect.signature(trt_compile).parameters) == list(inspect.signature(monai_trt_compile).parameters)
    taken = {"precision": "bf16", "fallback": True, "input_names": ["image"], "dynamic_batchsize": [1, 2, 4]}
    taken["input_profiles"] = [{"image": [[1, 4], [2, 4], [4, 4]]}, {"image": [[5, 4], [6, 4], [9, 4]]}]
    ignored = set(inspect.signature(TrtCompiler).parameters) - {"model", "plan_path", "logger", *taken}
    model = trt_compile(small_net(), "unused", taken | dict.fromkeys(ignored, "set"), logger=logging.getLogger("mine"))
    assert {entry.message.split("'")[1] for entry in caplog.records if entry.name == "mine"} == ignored
    assert model.forward.options.shapes == {"x": [[1, 4], [2, 4], [9, 4]]}


@pytest.mark.parametrize(
    ("args", "paths", "message"),
    [
        ({"precison": "fp16"}, None, "no argument 'precison'"),
        ({}, ["linear", "nrom"], "Did you mean 'norm'"),
        ({"input_profiles": [{"input": [[1, 4]] * 3}]}, ["linear", "0"], "no submodule '0'"),
        ({"input_profiles": [{"y": [[1, 4]] * 3}]}, None, "x, negate"),
    ],
)
def test_a_bad_argument_changes_nothing(args, paths, message):
    with pytest.raises(ValueError, match=message):
        trt_compile(model := small_net(), "unused", args, paths)
    assert status(model) == []
