"""An engine serves in a process only while it agrees with the module there, and Polygraphy finds where it does not."""

import dataclasses
import importlib.util

import pytest
import torch
from onnxscript import opset20 as op
from torch import nn

from trt_wrapper import EngineError
from trt_wrapper.__main__ import main
from trt_wrapper.engines import choice, diagnosis
from trt_wrapper.modules import reference
from trt_wrapper.modules.contents import named_weights

from .conftest import close, record
from .networks import Apply, small_net

needs_polygraphy = pytest.mark.skipif(not importlib.util.find_spec("polygraphy"), reason="needs Polygraphy")


class Snap(nn.Module):
    """Rounds to whole numbers, in a way that FP16 turns into even ones."""

    def forward(self, x):
        return (x + 3000).round() - 3000


def test_a_warm_up_on_zeros_certifies_nothing(rig, monkeypatch):
    monkeypatch.setattr(diagnosis, "is_available", lambda: False)
    x = rig.randn(4, 64)
    for first in torch.zeros_like(x), x:
        fast = rig.wrap(Snap(), precision="fp16", fallback=True)
        close([fast(first), fast(x)], [first.round(), x.round()])
        assert "pip install polygraphy" in record(fast).reason


@needs_polygraphy
def test_a_cached_engine_that_was_lucky_in_its_check_is_found_out_and_repaired(rig):
    x = rig.randn(4, 64)
    lucky = 2 * x.round()
    fast = rig.wrap(Snap(), precision="fp16")
    close(fast(lucky), lucky)
    assert record(fast).report is None
    fresh = rig.wrap(Snap(), precision="fp16")
    close(fresh(x), x.round())
    assert "all of the module in FP32" in record(fresh).report
    close(fast(x), x.round())  # the second call is rechecked


def test_rechecks_come_at_growing_intervals(warm, monkeypatch):
    fast, checked, compute = warm.wrap(small_net()), [], reference.compute
    monkeypatch.setattr(reference, "compute", lambda *args, **kw: checked.append(number) or compute(*args, **kw))
    for number in range(1, 100):  # noqa: B007
        fast(warm.randn(2, 4))
    assert checked == [1, 1, 2, 6, 22, 86]  # the first is recorded too


def test_a_result_that_is_not_finite_is_computed_again_by_the_module(rig):
    module = nn.Sequential(Apply(torch.round), nn.Linear(4, 3))  # ONNX Runtime computes most else in FP32
    fast, x = rig.wrap(module, precision="fp16", fallback=True), rig.randn(2, 4)
    for scale, backend in [*[(1, rig.backend)] * 2, (1e7, "pytorch"), (1, rig.backend)]:
        close(fast(scale * x) / scale, module(scale * x) / scale, tolerance=1e-2)
        assert record(fast).backend == backend


def test_an_engine_that_can_take_new_weights_gets_them_with_no_hashing_and_is_checked_again(rig, monkeypatch):
    module, x, updates = small_net(), rig.randn(2, 4), []
    inner = small_net().to(rig.device)

    def update(source):
        updates.append(source)
        if len(updates) == 1:  # the second update is lost
            inner.load_state_dict(named_weights(source))

    def obtain(request, start, original=choice.choose_engine):
        engine = original(request, start)
        monkeypatch.setattr(choice, "choose_engine", lambda *_: pytest.fail("it built again"))
        return dataclasses.replace(engine, run=lambda inputs: [inner(*inputs)], update_weights=update)

    monkeypatch.setattr(choice, "choose_engine", obtain)
    fast = rig.wrap(module)
    fast(x)
    monkeypatch.setattr("trt_wrapper.engines.key.weights_digest", lambda _: pytest.fail("it hashed the weights"))
    module.load_state_dict(small_net(1).state_dict())
    close(fast(x), module(x))
    module.load_state_dict(small_net(2).state_dict())
    with pytest.raises(EngineError, match="engine is wrong"):
        fast(x)
    assert updates == [module, module]


@needs_polygraphy
def test_the_layer_that_diverges_is_named_and_kept_in_fp32_for_later_weights_too(rig, children, capsys):
    module, x = nn.Sequential(nn.Flatten(), nn.Identity(), Snap(), nn.Linear(64, 8)), rig.randn(4, 8, 8)
    fast = rig.wrap(module, precision="fp16")
    close(fast(x), module(x), tolerance=1e-2)
    assert "first diverges in '2' (Snap)" in record(fast).report
    assert [task.by_layer for task in children] == [False, True, False]
    main(["list", "--cache-dir", str(rig.cache)])
    assert "first diverges in '2' (Snap)" in capsys.readouterr().out

    module[3].bias.add_(1)
    close(fast(x), module(x), tolerance=1e-2)
    assert (len(children), "2 layers in FP32" in record(fast).report) == (4, True)


@needs_polygraphy
def test_a_layer_that_is_wrong_in_fp32_too_is_left_out_of_the_engine(rig):
    module, x = nn.Sequential(nn.Linear(4, 4), Apply(torch.cos), nn.Linear(4, 3)), rig.randn(2, 4)
    for from_cache in False, True:
        fast = rig.wrap(module, translations={torch.ops.aten.cos.default: lambda x: op.Sin(x)})
        close(fast(x), module(x))
        (engine,) = record(fast).engines
        assert (engine.pieces, engine.pytorch_operators, engine.from_cache) == (2, ("aten.cos.default",), from_cache)
        assert "first diverges in '1' (Apply)" in record(fast).report


@needs_polygraphy
def test_a_norm_that_magnifies_the_rounding_before_it_is_repaired(rig):
    shift = Apply(lambda x: (x + 3000).round())
    module = nn.Sequential(shift, nn.InstanceNorm2d(2, affine=True), nn.ReLU(True), nn.Conv2d(2, 2, 1))
    fast, x = rig.wrap(module, precision="fp16"), rig.randn(1, 2, 16, 16)
    close(fast(x), module(x), tolerance=2e-2)
    assert "'1' (InstanceNorm2d)" in record(fast).report
    assert record(fast).engines[0].pieces == 1
