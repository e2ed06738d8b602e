"""Real networks match PyTorch in FP16 engines, with the fallback off."""

import importlib.util

import nibabel
import numpy as np
import pytest
import torch
from monai.data import list_data_collate
from monai.inferers import SlidingWindowInferer
from monai.networks.nets import vista3d132
from monai.transforms import Compose, LoadImage, ScaleIntensity

from benchmarks.models import VISTA3D_PARTS, make_case
from trt_wrapper import status, trt_compile, trt_wrap
from trt_wrapper.calls.arguments import tensors_in
from trt_wrapper.modules.measure import relative_error

from .conftest import TVM, Rig, record
from .rtx import also_build_with_rtx


@pytest.fixture(autouse=True)
def _rtx(request, monkeypatch):
    if (
        "target" in request.fixturenames
        and request.getfixturevalue("target")[0] == "onnxruntime"
        and importlib.util.find_spec("tensorrt_rtx")
    ):
        also_build_with_rtx(monkeypatch)


def assert_matches(got, want):
    assert [tensor.dtype for tensor in tensors_in(got)] == [tensor.dtype for tensor in tensors_in(want)]
    assert relative_error(tensors_in(got), tensors_in(want)) < 0.03


@pytest.mark.parametrize("name", ["operators", "pointpillars"])
def test_a_model_matches_on_another_input_than_it_was_checked_on(rig, name):
    case = make_case(name, small=rig.device == "cpu")
    fast = rig.wrap(case.module, precision="fp16", refit=False)
    first, *rest = (tensor.to(rig.device) for tensor in case.inputs)
    for x in first, 0.9 * first.flip(-2):
        assert_matches(fast(x, *rest), case.module(x, *rest))


@pytest.mark.parametrize("name", ["unet", "segresnet", "dynunet", "swin-unetr"])
def test_a_monai_network_runs_from_monai_s_transforms_through_trt_compile(rig, tmp_path, name):
    large = (name, rig.backend) == ("unet", "tensorrt")  # TensorRT-RTX 1.4 cannot compile the small one
    case, rows = make_case(name, small=not large), 1 if large else 2
    module, window = case.module.to(rig.device), case.inputs[0].shape[2:]
    volume = np.random.default_rng(0).random([2 * window[0], *window[1:]], np.float32)
    nibabel.save(nibabel.Nifti1Image(volume, np.diag([2, 3, 4, 1])), tmp_path / "scan.nii")
    scan = Compose([LoadImage(ensure_channel_first=True), ScaleIntensity()])(tmp_path / "scan.nii")
    batch = list_data_collate([scan]).to(rig.device)
    windows = batch[:, :, : window[0]]
    windows = list_data_collate([windows[0], windows[0].flip(1)][:rows])
    slide = SlidingWindowInferer(window, sw_batch_size=rows, overlap=0.5)  # three windows
    want = module(windows), slide(batch, module)
    options = {"backend": rig.backend, "fallback": False, "refit": False}
    assert trt_compile(module, tmp_path / "model.pt", options) is module
    for got, expected in zip((module(windows), slide(batch, module)), want, strict=True):
        assert_matches(got.as_tensor(), expected.as_tensor())
        assert (got.affine.tolist(), got.is_batch) == (expected.affine.tolist(), expected.is_batch)
        assert got.meta["filename_or_obj"] == expected.meta["filename_or_obj"]
    assert (record(module).backend, len(record(module).engines)) == (rig.backend, 1)


@pytest.mark.parametrize("place", [TVM])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_tvm_runs_the_29_operators(tmp_path, place, precision):
    case = make_case("operators", small=True)
    fast, (x, index) = Rig(*place, tmp_path).wrap(case.module, precision=precision), case.inputs
    for inputs in (x, index), (x.flip(2), index + 1):
        assert_matches(fast(*inputs), case.module(*inputs))


def test_the_box_regressor_serves_every_batch_from_one_engine_and_normalises_zeros(rig):
    case = make_case("box-regressor", small=True)
    last = case.module.orientation[-1]
    last.weight[:2], last.bias[:2] = 0, 0
    fast = rig.wrap(case.module, precision="fp16", shapes=case.shapes)
    for batch in range(1, 17):
        images = rig.randn(batch, 3, 224, 224)
        assert_matches(result := fast(images), case.module(images))
        torch.testing.assert_close(result[1].norm(dim=2).cpu(), torch.tensor([[0.0, 1.0]] * batch), atol=2e-3, rtol=0)
    assert len(record(fast).engines) == 1


def test_an_unmodified_vista3d_matches_with_two_submodules_wrapped(rig):
    side = 32 if rig.device == "cpu" else 96
    model, x = vista3d132().eval().to(rig.device), rig.randn(1, 1, side, side, side)
    classes = torch.tensor([[1], [5]], device=rig.device)
    want = model(x, class_vector=classes)
    trt_wrap(model, VISTA3D_PARTS, **rig.options(precision="fp16", refit=False))
    assert_matches(model(x, class_vector=classes), want)
    assert [(entry.name, entry.backend) for entry in status(model)] == [(name, rig.backend) for name in VISTA3D_PARTS]
