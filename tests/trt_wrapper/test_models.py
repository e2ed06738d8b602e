"""Real networks match PyTorch in FP16 engines, with the fallback off."""

import importlib.util

import pytest
import torch
from monai.networks.nets import vista3d132

from benchmarks.models import VISTA3D_PARTS, make_case
from trt_wrapper import status, trt_wrap
from trt_wrapper.calls.arguments import tensors_in
from trt_wrapper.modules.reference import relative_error

from .conftest import record

#: With no GPU, TensorRT-RTX can still build each graph that ONNX Runtime goes on to run.
ALSO_BUILD_WITH_RTX = """
import os, pathlib, sys, torch
from trt_wrapper.engines import child
from trt_wrapper.backends import tensorrt
os.environ.update(tensorrt.environment())
folder = pathlib.Path(sys.argv[1])
ranges = torch.load(folder / "job.pt")["ranges"]
assert len(tensorrt.build(folder / "model.onnx", ranges, False, folder / "unused")) > 0
child.main()
"""


@pytest.fixture(autouse=True)
def _rtx(rig, sabotage):
    if rig.backend == "onnxruntime" and importlib.util.find_spec("tensorrt_rtx"):
        sabotage(ALSO_BUILD_WITH_RTX)


def assert_matches(got, want):
    assert [tensor.dtype for tensor in tensors_in(got)] == [tensor.dtype for tensor in tensors_in(want)]
    assert relative_error(tensors_in(got), tensors_in(want)) < 0.03


@pytest.mark.parametrize("name", ["operators", "pointpillars", "unet", "swin-unetr"])
def test_a_model_matches_on_another_input_than_it_was_checked_on(rig, name):
    case = make_case(name, small=rig.device == "cpu" or name == "swin-unetr")
    fast = rig.wrap(case.module, precision="fp16")
    first, *rest = (tensor.to(rig.device) for tensor in case.inputs)
    for x in first, 0.9 * first.flip(-2):
        assert_matches(fast(x, *rest), case.module(x, *rest))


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
    trt_wrap(model, VISTA3D_PARTS, **rig.options(precision="fp16"))
    assert_matches(model(x, class_vector=classes), want)
    assert [(entry.name, entry.backend) for entry in status(model)] == [(name, rig.backend) for name in VISTA3D_PARTS]
