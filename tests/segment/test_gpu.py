"""Every way that a scan can run on a GPU, against FP32 on the CPU."""

import logging
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from vista3d_trt.scripts.anatomy.prompts import Clicks
from vista3d_trt.scripts.config.settings import REWRITES, ModelSettings
from vista3d_trt.scripts.segment.segmenter import Segmenter
from vista3d_trt.scripts.segment.windows import Sweep
from vista3d_trt.scripts.volumes.read import read_volume

from tests.networks import SMALL, agreement, fresh_network, overflowing_network, save_scan, shared_network
from trt_wrapper import EngineError, TRTWrapper, status

pytestmark = pytest.mark.gpu

IDS = [1, 3, 4, 6]
WAYS = {
    "TensorRT with fused kernels on cuda:0, FP16": {},
    "TensorRT on cuda:0, FP16": {"rewrites": REWRITES - {"kernels"}},
    "TensorRT on cuda:0, FP32": {"amp": False},
    "PyTorch with fused kernels on cuda:0, FP16": {"trt": False},
    "PyTorch on cuda:0, FP16": {"trt": False, "rewrites": frozenset()},
    "PyTorch on cuda:0, FP32": {"trt": False, "amp": False},
}


@pytest.fixture
def settings(tmp_path):
    return ModelSettings(architecture=SMALL, patch_size=(32, 24, 16), engine_cache=tmp_path / "engines")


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


@pytest.mark.parametrize("way", WAYS)
def test_classes_and_clicks(settings, volume, way, caplog):
    network = shared_network()
    segmenter, result = run(replace(settings, **WAYS[way]), network, volume)
    assert_as_on_the_cpu(result, settings, network, volume)
    clicks, masks = Clicks(((9, 9, 9), (30, 12, 40)), (1, 0), class_id=3), []
    for each in (segmenter, Segmenter(replace(settings, trt=False, device="cpu"), network)):
        masks.append(each.click(each.prepare(volume), clicks).labels)
    assert agreement(*masks) > 0.98
    assert (segmenter.backend, warnings(caplog)) == (way, [])
    assert {parameter.device.type for parameter in network.parameters()} == {"cpu"}


def test_no_prompt_builds_an_engine_and_other_weights_do(settings, volume, caplog):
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


@pytest.mark.parametrize("way", [way for way in WAYS if way.endswith("FP16")])
def test_an_overflow_is_redone_in_fp32(settings, tmp_path, way):
    hu = np.random.default_rng(0).integers(-960, -860, (32, 24, 48), dtype=np.int16)
    hu[..., 40:] += 1800
    nib.save(nib.Nifti1Image(hu, np.diag([1.5, 1.5, 1.5, 1])), tmp_path / "bright.nii")
    network, volume = overflowing_network(), read_volume(tmp_path / "bright.nii")
    segmenter, result = run(replace(settings, **WAYS[way]), network, volume)
    assert_as_on_the_cpu(result, settings, network, volume)
    assert "redone in FP32" in result.warnings[0]
    assert segmenter.backend == way


def test_an_engine_that_fails_leaves_the_kernels_with_one_warning(settings, volume, monkeypatch, caplog):
    def fail(*_):
        raise EngineError("The plan does not load. Install another TensorRT.")

    monkeypatch.setattr(TRTWrapper, "forward", fail)
    segmenter, result = run(settings, shared_network(), volume)
    segmenter.click(segmenter.prepare(volume), Clicks(((9, 9, 9),), (1,)))
    assert_as_on_the_cpu(result, settings, shared_network(), volume)
    (warning,) = warnings(caplog)
    assert "Install another TensorRT" in warning
    assert segmenter.backend == "PyTorch with fused kernels on cuda:0, FP16"


def test_kernels_that_fail_leave_the_plain_path_with_one_warning(settings, volume, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr("vista3d_trt.scripts.network.kernels.ends.stem", fail)
    segmenter, result = run(replace(settings, trt=False), shared_network(), volume)
    assert_as_on_the_cpu(result, settings, shared_network(), volume)
    (warning,) = warnings(caplog)
    assert "C compiler" in warning
    assert segmenter.backend == "PyTorch on cuda:0, FP16"


def test_out_of_memory_moves_the_blend_to_the_host(settings, volume, monkeypatch):
    slabs = Sweep._slabs
    monkeypatch.setattr(Sweep, "_slabs", lambda self, channels: slabs(self, 10**7 if self.image.is_cuda else channels))
    _, result = run(replace(settings, trt=False), shared_network(), volume)
    assert_as_on_the_cpu(result, settings, shared_network(), volume)
    assert "host memory" in result.warnings[0]
