"""Every way that a scan can run on a GPU, against FP32 on the CPU."""

import logging
import os
from dataclasses import replace
from unittest.mock import Mock

import nibabel as nib
import numpy as np
import pytest
import torch
from vista3d_trt.scripts.anatomy.prompts import Clicks
from vista3d_trt.scripts.config.settings import REWRITES, ModelSettings
from vista3d_trt.scripts.network.advice import describe
from vista3d_trt.scripts.segment.click_branch import _Request
from vista3d_trt.scripts.segment.points import Point
from vista3d_trt.scripts.segment.segmenter import Segmenter
from vista3d_trt.scripts.segment.windows import Sweep
from vista3d_trt.scripts.volumes.read import read_volume

from tests.networks import (
    FULL,
    SMALL,
    agreement,
    fresh_network,
    overflowing_network,
    relative_error,
    save_scan,
    shared_network,
)
from trt_wrapper import EngineError, status
from trt_wrapper.dispatch import Dispatcher
from trt_wrapper.fusion import operators
from trt_wrapper.kernels import launch
from trt_wrapper.kernels.elementwise import ElementwiseKernels
from trt_wrapper.kernels.nvrtc import KernelError

pytestmark = pytest.mark.gpu

IDS = [1, 3, 4, 6]
BACKENDS = {
    "TensorRT with fused kernels on cuda:0, FP16": {},
    "TensorRT on cuda:0, FP16": {"rewrites": REWRITES - {"kernels"}},
    "TensorRT on cuda:0, FP32": {"amp": False},
    "PyTorch with fused kernels on cuda:0, FP16": {"trt": False},
    "PyTorch on cuda:0, FP16": {"trt": False, "rewrites": frozenset()},
    "PyTorch on cuda:0, FP32": {"trt": False, "amp": False},
}


@pytest.fixture
def settings(tmp_path, tmp_path_factory, monkeypatch):
    """A plan of its own, and engines that all the tests and their workers share."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    base = tmp_path_factory.getbasetemp()
    engines = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "engines"
    return ModelSettings(trt=True, architecture=SMALL, patch_size=(32, 24, 16), engine_cache=engines)


@pytest.fixture
def volume(tmp_path):
    return read_volume(save_scan(tmp_path / "scan.nii", (41, 19, 53), np.diag([-1.6, 1.3, 1.4, 1])))


def run(settings, network, volume):
    segmenter = Segmenter(settings, network)
    return segmenter, segmenter.label(segmenter.prepare(volume), IDS)


def assert_as_on_the_cpu(result, settings, network, volume):
    _, expected = run(replace(settings, trt=False, device="cpu"), network, volume)
    assert len(expected.labels.unique()) > 1
    assert agreement(result.labels, expected.labels) > 0.99


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


@pytest.mark.parametrize("backend", BACKENDS)
def test_classes_and_clicks(settings, volume, backend, caplog):
    network = shared_network()
    segmenter, result = run(replace(settings, **BACKENDS[backend]), network, volume)
    assert_as_on_the_cpu(result, settings, network, volume)
    clicks, masks = Clicks(((9, 9, 9), (30, 12, 40)), (1, 0), class_id=3), []
    for each in (segmenter, Segmenter(replace(settings, trt=False, device="cpu"), network)):
        masks.append(each.click(each.prepare(volume), clicks).labels)
    assert agreement(*masks) > 0.98
    assert (segmenter.backend, warnings(caplog)) == (backend, [])
    assert {parameter.device.type for parameter in network.parameters()} == {"cpu"}


def test_no_prompt_builds_an_engine_and_other_weights_do(settings, volume, tmp_path, caplog):
    settings = replace(settings, engine_cache=tmp_path / "own", rewrites=REWRITES - {"split"})
    segmenter = Segmenter(settings, shared_network())
    segmenter.build_engines()
    built = set(settings.engine_cache.iterdir())
    scan = segmenter.prepare(volume)
    for count in (1, 2, 3):
        segmenter.label(scan, IDS[:count])
        segmenter.click(scan, Clicks(((9, 9, 9), (30, 12, 40), (5, 5, 5))[:count], (1,) * count))
    assert set(settings.engine_cache.iterdir()) == built
    assert [record.backend for record in status(segmenter.features.wrapped)] == ["tensorrt"]

    other = fresh_network(seed=1)
    assert_as_on_the_cpu(run(settings, other, volume)[1], settings, other, volume)
    assert set(settings.engine_cache.iterdir()) > built
    assert not warnings(caplog)


@pytest.mark.parametrize("backend", [backend for backend in BACKENDS if backend.endswith("FP16")])
def test_an_overflow_is_redone_in_fp32(settings, tmp_path, backend, caplog):
    hu = np.random.default_rng(0).integers(-960, -860, (32, 24, 48), dtype=np.int16)
    hu[..., 40:] += 1800
    nib.save(nib.Nifti1Image(hu, np.diag([1.5, 1.5, 1.5, 1])), tmp_path / "bright.nii")
    network, volume = overflowing_network(), read_volume(tmp_path / "bright.nii")
    segmenter, result = run(replace(settings, **BACKENDS[backend]), network, volume)
    assert_as_on_the_cpu(result, settings, network, volume)
    assert not warnings(caplog)
    assert "redone in FP32" in result.warnings[0]
    assert segmenter.backend == backend


def test_an_engine_that_fails_leaves_the_kernels_with_one_warning(settings, volume, monkeypatch, caplog):
    def fail(*_):
        raise EngineError("The plan does not load. Install another TensorRT.")

    monkeypatch.setattr(Dispatcher, "__call__", fail)
    segmenter, result = run(settings, shared_network(), volume)
    segmenter.click(segmenter.prepare(volume), Clicks(((9, 9, 9),), (1,)))
    assert_as_on_the_cpu(result, settings, shared_network(), volume)
    (warning,) = warnings(caplog)
    assert "Install another TensorRT" in warning
    assert segmenter.backend == "PyTorch with fused kernels on cuda:0, FP16"


def test_running_out_of_memory_in_a_build_costs_only_the_engine(settings, volume, monkeypatch, caplog):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Dispatcher, "__call__", fail)
    segmenter, result = run(settings, shared_network(), volume)
    assert_as_on_the_cpu(result, settings, shared_network(), volume)
    assert (len(warnings(caplog)), result.warnings) == (1, ())
    assert segmenter.backend == "PyTorch with fused kernels on cuda:0, FP16"


def failing(monkeypatch, *names):
    load = launch.load

    def unless_named(program, name, device):
        if program.file.stem in names:
            raise KernelError("NVRTC was not found")
        return load(program, name, device)

    monkeypatch.setattr(launch, "load", unless_named)


@pytest.mark.parametrize(
    ("names", "kernels"),
    [(["blend"], " with fused kernels"), (["blend", "elementwise", "tiled", "marching", "pointwise"], "")],
)
def test_kernels_that_fail_leave_pytorch_with_one_warning(settings, volume, monkeypatch, caplog, names, kernels):
    failing(monkeypatch, *names)
    segmenter, result = run(replace(settings, trt=False), shared_network(), volume)
    assert_as_on_the_cpu(result, settings, shared_network(), volume)
    (warning,) = warnings(caplog)
    assert "NVRTC was not found" in warning
    assert segmenter.backend == f"PyTorch{kernels} on cuda:0, FP16"


def test_a_kernel_with_a_wrong_result_is_not_chosen(settings, volume, monkeypatch, caplog):
    monkeypatch.setattr(ElementwiseKernels, "normalise", lambda self, operand, *_: operand.values.clone())
    assert_as_on_the_cpu(
        run(replace(settings, trt=False), shared_network(), volume)[1], settings, shared_network(), volume
    )
    assert "differs from PyTorch's" in warnings(caplog)[0]


def test_a_stored_plan_times_nothing_and_gives_the_same_labels(settings, volume, monkeypatch):
    settings = replace(settings, trt=False)
    segmenter, first = run(settings, shared_network(), volume)
    monkeypatch.setattr(operators, "milliseconds", timed := Mock(side_effect=operators.milliseconds))
    assert torch.equal(run(settings, shared_network(), volume)[1].labels, first.labels)
    assert not timed.called
    assert "Blend and labels on 32x24x16x8" in "\n".join(describe(settings))
    segmenter.build()
    assert timed.called


@pytest.mark.parametrize(("off", "broken"), [("", ""), ("hopper", ""), ("kernels", ""), ("", "marching")])
def test_the_full_network_on_a_window_that_is_no_cube(settings, monkeypatch, off, broken):
    failing(monkeypatch, broken)
    settings = ModelSettings(trt=False, patch_size=(48, 80, 112), rewrites=REWRITES - {off})
    segmenter, window = Segmenter(settings, shared_network(FULL)), torch.rand(settings.patch_size, device="cuda")
    assert relative_error(segmenter.features(window), segmenter.features.exact(window)) < 0.01
    assert ("fused kernels" in segmenter.backend) == (off != "kernels")
    branch, points = segmenter._clicks, (Point((3, 4, 5), 1), Point((40, 9, 100), 0))
    embeddings = [branch._embed(window, exact) for exact in (False, True)]
    for prompt in (points, points[:1], points * 4):  # The last is too long for the CUDA graph.
        logits = [branch._predict(embedding, _Request(None, prompt, None, ())) for embedding in embeddings]
        assert relative_error(*logits) < 0.02


def test_out_of_memory_moves_the_blend_to_the_host(settings, volume, monkeypatch):
    def too_large_on_a_gpu(sweep):
        if sweep.image.is_cuda:
            sweep.image.new_zeros(10**12)
        allocate_ring(sweep)

    allocate_ring = Sweep._allocate_ring
    monkeypatch.setattr(Sweep, "_allocate_ring", too_large_on_a_gpu)
    _, result = run(replace(settings, trt=False), shared_network(), volume)
    assert_as_on_the_cpu(result, settings, shared_network(), volume)
    assert "host memory" in result.warnings[0]


def engine_count(settings):
    return len(list(settings.engine_cache.glob("*.engine")))


def test_trt_true_builds_one_engine_and_build_tries_more(settings, volume, tmp_path):
    settings = replace(settings, engine_cache=tmp_path / "own", pipeline="ctmr")
    segmenter, _ = run(settings, shared_network(), volume)
    assert engine_count(settings) == 1
    segmenter.build()
    assert engine_count(settings) == 3
    assert segmenter.backend.startswith("TensorRT")


def test_trt_auto_builds_nothing_where_our_kernels_convolve(settings, tmp_path, caplog):
    settings = ModelSettings(patch_size=(64, 64, 64), engine_cache=tmp_path / "own")
    segmenter = Segmenter(settings, shared_network(FULL))
    segmenter.features.prime()
    assert (segmenter.backend, warnings(caplog)) == ("PyTorch with fused kernels on cuda:0, FP16", [])
    assert not settings.engine_cache.exists()


def test_trt_auto_measures_engines_elsewhere_and_keeps_its_choice(settings, volume, monkeypatch, caplog):
    settings = replace(settings, trt="auto", rewrites=REWRITES - {"kernels"})
    segmenter, result = run(settings, shared_network(), volume)
    assert_as_on_the_cpu(result, settings, shared_network(), volume)
    (decision,) = (each for each in segmenter._backend.autotuner.decisions.values() if "no engine" in each.milliseconds)
    assert len(decision.milliseconds) == 2
    assert segmenter.backend.startswith("PyTorch" if decision.winner == "no engine" else "TensorRT")
    monkeypatch.setattr("vista3d_trt.scripts.network.engines.milliseconds", None)
    assert run(settings, shared_network(), volume)[0].backend == segmenter.backend
    assert not warnings(caplog)
