"""An engine serves only after a child process has seen it match PyTorch."""

import importlib.util
import logging
import re

import pytest
import torch
from onnxscript import opset20 as op
from torch import nn

from trt_wrapper import EngineError, TRTWrapper, router
from trt_wrapper.engines import process, progress
from trt_wrapper.modules import reference
from trt_wrapper.modules.measure import relative_error

from .conftest import close, record, with_tvm
from .networks import Apply, small_net

pytestmark = pytest.mark.usefixtures("shared_traces")
COS = torch.ops.aten.cos.default


@with_tvm
def test_a_build_is_logged_and_its_figures_are_reported(rig, caplog):
    caplog.set_level(logging.INFO, "trt_wrapper")
    fast = rig.wrap(small_net(), precision="tf32")
    assert record(fast).backend == "pytorch"
    fast(rig.randn(2, 4))
    report = record(fast)
    assert (report.backend, report.reason, report.from_cache) == (rig.backend, None, False)
    assert report.error < 0.02
    assert min(report.build_seconds, report.library_load_seconds, report.overhead_seconds) > 0
    assert f"Building a tf32 engine for SmallNet with {report.library}" in caplog.text


@pytest.mark.parametrize(
    ("wrong", "reason"), [(lambda x: op.Sin(x), "above the tolerance"), (lambda x: op.Sqrt(op.Neg(op.Abs(x))), "NaN")]
)
@with_tvm
def test_a_wrong_engine_never_serves_and_is_remembered(rig, children, caplog, wrong, reason):
    x = rig.randn(2, 4)
    fast = rig.wrap(Apply(torch.cos), translations={COS: wrong}, fallback=True)
    for _ in range(2):
        close(fast(x), x.cos())
    assert record(fast).backend == "pytorch"
    assert reason in record(fast).reason
    assert caplog.text.count("runs on PyTorch") == 1
    with pytest.raises(EngineError, match=f"{reason}.*prune --failed"):
        rig.wrap(Apply(torch.cos), translations={COS: wrong})(x)
    assert [task.by_layer for task in children] == [False, True]
    assert not list(rig.cache.glob("*.engine"))


@pytest.mark.parametrize(
    ("code", "reason", "remembered"),
    [
        ("import os; os.kill(os.getpid(), 11)", "Segmentation fault", True),
        ("import time; time.sleep(600)", "timed out", True),
        ("import os; os.kill(os.getpid(), 9)", "Killed", False),
    ],
)
def test_a_crash_or_a_hang_leaves_the_caller_on_pytorch(rig, sabotage, children, code, reason, remembered):
    sabotage(code)
    module, x = small_net(), rig.randn(2, 4)
    for _ in range(2):
        fast = rig.wrap(module, fallback=True, timeout=1 if reason == "timed out" else 60)
        close(fast(x), module(x))
        assert reason in record(fast).reason
    assert len(children) == (1 if remembered else 2)


def test_out_of_memory_is_raised_as_such_and_not_remembered(rig, sabotage, monkeypatch):
    healthy, module, x = process.CHILD, small_net(), rig.randn(2, 4)
    sabotage("import os; os.write(2, b'[E] Error Code 2: OutOfMemory (Requested size was 9 bytes.)'); os.abort()")
    with pytest.raises(torch.OutOfMemoryError):
        rig.wrap(module)(x)
    monkeypatch.setattr(router, "RETRY_SECONDS", 0)
    fast = rig.wrap(module, fallback=True)
    close(fast(x), module(x))
    assert "out of memory" in record(fast).reason
    monkeypatch.setattr(process, "CHILD", healthy)
    close(fast(x), module(x))
    assert record(fast).backend == rig.backend


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_input_that_overflows_is_not_held_against_the_engine(rig, children, dtype):
    module = nn.Linear(4, 3, dtype=dtype)
    module.weight.fill_(1000)
    fast, x = rig.wrap(module, precision="fp16"), torch.ones(2, 4, dtype=dtype, device=rig.device)
    with pytest.raises(EngineError, match="not finite"):
        fast(x * 1000)
    assert not children
    close(fast(x), module(x))


@pytest.mark.parametrize(
    ("missing", "remedy"), [(True, r'pip install "tensorrt-.*cu1[23]'), (False, "GPU|not installed")]
)
def test_without_tensorrt_or_a_gpu_nothing_is_exported(monkeypatch, tmp_path, missing, remedy):
    if missing:
        monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    module, x = small_net(), torch.ones(2, 4)
    with pytest.raises(EngineError, match=remedy):
        TRTWrapper(module, cache_dir=tmp_path, fallback=False)(x)
    close(TRTWrapper(module, cache_dir=tmp_path)(x), module(x))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("got", "want", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([3e30, 4.5e30], [3e30, 4e30], 0.1),
        ([1.0, -torch.inf], [1.0, -torch.inf], 0),
        ([1.0, torch.inf], [1.0, 2.0], torch.inf),
        ([1.0, torch.nan], [1.0, 2.0], torch.inf),
        ([0.0, 0.5], [0.0, 0.0], 0.5),
        ([1.0], [1.0, 1.0], torch.inf),
        ([1, 2, 3, 900], [1, 2, 3, 4], 0.25),
    ],
)
def test_the_error_is_that_of_the_worst_output(got, want, error):
    large = torch.full((100,), 1e6)
    assert relative_error([large, torch.tensor(got)], [large, torch.tensor(want)]) == pytest.approx(error, rel=1e-5)


def test_a_long_build_shows_signs_of_life_even_where_only_warnings_are_shown(rig, monkeypatch, caplog):
    monkeypatch.setattr(progress, "FIRST_SECONDS", 0)
    monkeypatch.setattr(progress, "LATER_SECONDS", 0.01)
    caplog.set_level(logging.WARNING, "trt_wrapper")
    rig.wrap(small_net())(rig.randn(2, 4))
    assert re.search(r"Still making the engine for SmallNet, after \d+ s: building and checking", caplog.text)


@pytest.mark.parametrize("keep", ["always", "faster"])
@pytest.mark.parametrize(("seconds", "slower"), [(1e-9, True), (9.0, False)])
def test_a_slower_engine_gets_a_warning_or_is_left_out(rig, monkeypatch, caplog, keep, seconds, slower):
    monkeypatch.setattr(reference, "seconds_per_call", lambda *_: seconds)  # PyTorch's time
    module, x = small_net(), rig.randn(2, 4)
    for from_cache in False, True:
        fast = rig.wrap(module, keep=keep, fallback=True)
        close([fast(x), fast(x)], [module(x)] * 2)
        report = record(fast)
        assert (report.speedup < 1, report.from_cache) == (slower, from_cache)
        assert report.backend == ("pytorch" if slower and keep == "faster" else rig.backend)
    assert caplog.text.count("slower than the module") == 2 * slower
