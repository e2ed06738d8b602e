"""Libraries and machines that the tests do not have: what we ask of them, and what we tell their users."""

import importlib.util
import sys
from types import SimpleNamespace

import onnxruntime as ort
import pytest
import torch

from trt_wrapper import EngineError, TRTWrapper, tensorrt_installation
from trt_wrapper.backends import onnxruntime
from trt_wrapper.backends.protocol import Job
from trt_wrapper.backends.tensorrt import installation
from trt_wrapper.engines.key import Request
from trt_wrapper.options import Options

from .conftest import close, record
from .networks import small_net


def pretend(monkeypatch, cuda, capability):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)


@pytest.mark.parametrize(
    ("cuda", "capability", "package"),
    [
        ("12.8", (9, 0), "tensorrt-rtx-cu12==1.4.0.76"),
        ("13.0", (7, 5), "tensorrt-rtx-cu13==1.4.0.76"),
        ("12.8", (10, 0), "tensorrt-cu12>=10.12,<12"),
        ("13.0", (8, 0), "tensorrt-cu13>=10.12,<12"),
    ],
)
def test_the_advice_names_the_package_for_this_pytorch_and_gpu(monkeypatch, cuda, capability, package):
    pretend(monkeypatch, cuda, capability)
    monkeypatch.setattr(installation.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(installation, "sys", SimpleNamespace(version_info=(3, 12)))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    found = tensorrt_installation()
    assert (found.library, found.requirement) == (None, package)
    assert f'pip install "{package}"' in found.problem


@pytest.mark.parametrize(
    ("version", "capability", "problem"),
    [("1.7.1", (9, 0), "cu13==1.4.0.76"), ("1.7.1", (8, 9), None), ("1.4.0", (9, 0), None), ("1.4.0", (7, 0), "7.5")],
)
def test_a_library_that_is_known_not_to_run_on_the_gpu_is_refused(monkeypatch, version, capability, problem):
    pretend(monkeypatch, "13.0", capability)
    monkeypatch.setattr(installation, "bindings", lambda: SimpleNamespace(__name__="tensorrt_rtx", __version__=version))
    found = tensorrt_installation()
    assert found.library == f"TensorRT-RTX {version}"
    assert problem in found.problem if problem else found.problem is None


@pytest.mark.parametrize(("capability", "named"), [((7, 5), "SM75"), ((8, 6), "CURRENT")])
def test_tensorrt_rtx_is_told_which_gpu_to_build_for(monkeypatch, tmp_path, capability, named):
    rtx = pytest.importorskip("tensorrt_rtx")
    from trt_wrapper.backends.tensorrt import builder

    pretend(monkeypatch, "13.0", capability)
    maker = rtx.Builder(installation.logger())
    config = builder.configure(maker, Job(tmp_path, torch.device("cuda"), {}, False, False))
    assert (config.num_compute_capabilities, config.get_compute_capability(0).name) == (1, named)
    del config  # before its owner


@pytest.mark.parametrize(("python", "machine"), [((3, 14), "x86_64"), ((3, 12), "aarch64")])
def test_the_advice_names_no_version_that_lacks_a_wheel(monkeypatch, python, machine):
    monkeypatch.setattr(installation.platform, "machine", lambda: machine)
    monkeypatch.setattr(installation, "sys", SimpleNamespace(version_info=python))
    for capability, package in ((8, 9), "tensorrt-rtx-cu13>=1.6,<2"), ((9, 0), "tensorrt-cu13>=10.12,<12"):
        pretend(monkeypatch, "13.0", capability)
        assert installation.requirement() == package


def test_tensorrt_gets_the_workspace_and_the_optimisation_level_and_rtx_does_not_refit_by_default(tmp_path):
    rtx = pytest.importorskip("tensorrt_rtx")
    from trt_wrapper.backends.tensorrt import builder

    maker = rtx.Builder(installation.logger())
    job = Job(tmp_path, torch.device("cpu"), {}, False, False, workspace=2**28, optimization_level=1)
    config = builder.configure(maker, job)
    assert (config.get_memory_pool_limit(rtx.MemoryPoolType.WORKSPACE), config.builder_optimization_level) == (2**28, 1)
    del config  # before its owner
    assert not Request(None, "", None, {}, Options(backend="tensorrt")).refit


def test_a_timing_cache_that_tensorrt_refuses_gives_way_to_an_empty_one():
    pytest.importorskip("tensorrt_rtx")
    from trt_wrapper.backends.tensorrt import builder

    offered = []
    config = SimpleNamespace(  # RTX has no timing cache, so this stands in for that of TensorRT 10 and 11
        create_timing_cache=lambda data: data,
        set_timing_cache=lambda cache, ignore_mismatch: offered.append(cache) or not cache,
    )
    builder.attach_timings(config, b"of another GPU")
    assert offered == [b"of another GPU", b""]


def test_an_old_onnx_runtime_is_refused_with_the_floor(monkeypatch, tmp_path):
    monkeypatch.setattr(ort, "__version__", "1.25.1")
    with pytest.raises(EngineError, match=r"onnxruntime>=1\.26"):
        TRTWrapper(small_net(), backend="onnxruntime", cache_dir=tmp_path, fallback=False)(torch.ones(2, 4))


def test_onnx_runtime_on_cuda_opens_no_session_on_the_cpu(monkeypatch):
    asked = []

    def refuse(model, options, providers, settings):
        asked.append((model, providers, settings))
        return SimpleNamespace(get_providers=lambda: ["CPUExecutionProvider"])

    monkeypatch.setattr(ort, "InferenceSession", refuse)
    with pytest.raises(EngineError, match="cannot start CUDA"):
        onnxruntime.load(memoryview(b"\1model"), None, torch.device("cuda:1"))
    assert asked == [(b"model", ["CUDAExecutionProvider"], [{"device_id": 1, "use_tf32": 1}])]


#: Windows has no fork, and hangs in loading a library while any thread waits on standard input.
AS_ON_WINDOWS = """
import os, sys, threading
from trt_wrapper.engines import child
def perform(task, perform=child.perform):
    outcome = perform(task)
    for thread in threading.enumerate():
        with open(f"/proc/self/task/{thread.native_id}/wchan") as waiting:
            assert "pipe" not in waiting.read()
    return outcome
child.FORKS, child.perform = False, perform
child.main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_child_that_cannot_fork_does_one_job_and_never_waits_on_its_input_meanwhile(warm, sabotage):
    sabotage(AS_ON_WINDOWS)
    fast, x = warm.wrap(module := small_net(1)), warm.randn(2, 4)
    close(fast(x), module(x))
    assert record(fast).refitted
