"""Operators that do not convert run in PyTorch, between engines."""

import pytest
import torch
from torch import nn

from benchmarks.models import make_case
from trt_wrapper import EngineError, TRTWrapper
from trt_wrapper.engines import partition

from .conftest import close, record
from .networks import Apply
from .rtx import also_build_with_rtx


@torch.library.custom_op("trt_wrapper_tests::split_scaled", mutates_args=())
def split_scaled(x: torch.Tensor, gain: torch.Tensor, shift: float) -> tuple[torch.Tensor, torch.Tensor]:
    assert (x.dtype, x.device) == (torch.float32, gain.device)
    return x * gain + shift, x.argmax(1)


@split_scaled.register_fake
def _(x, gain, shift):
    return torch.empty_like(x), x.new_empty(len(x), dtype=torch.int64)


@torch.library.custom_op("trt_wrapper_tests::double_into", mutates_args=["out"])
def double_into(x: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(2 * x)


class Mixed(nn.Module):
    """A kernel with a weight and two results, one that writes to a buffer, and a skip connection over both."""

    def __init__(self):
        super().__init__()
        self.first, self.last, self.gain = nn.Linear(4, 4), nn.Linear(4, 3), nn.Parameter(torch.rand(4))

    def forward(self, x):
        skip = self.first(x).relu_()
        with torch.autocast(x.device.type, enabled=False):
            y, best = split_scaled(skip.float(), self.gain, 0.5)
        double_into(y, out := torch.empty_like(y))
        return {"y": self.last(out + skip + torch.arange(4, device=x.device)), "best": best, "note": None}


def test_kernels_get_the_module_s_own_dtype_and_weights_and_new_weights_need_no_new_trace(rig, monkeypatch):
    module, x = Mixed(), rig.randn(2, 4)
    fast = rig.wrap(module, partition=True, precision="fp16")
    fast(x)
    got = fast(x := rig.randn(2, 4))
    close(got, module(x), tolerance=1e-2)
    (engine,) = record(fast).engines
    assert (record(fast).backend, engine.pieces, len(engine.pytorch_operators)) == (rig.backend, 2, 3)

    monkeypatch.setattr(partition, "trace_call", lambda *_: pytest.fail("it traced again"))
    again = rig.wrap(module, partition=True, precision="fp16")
    close([again(x), again(x[:1])], [got, module(x[:1])], tolerance=1e-2)
    assert (record(again).from_cache, len(record(again).engines)) == (True, 1)
    module.load_state_dict(Mixed().state_dict())
    close(fast(x), module(x), tolerance=1e-2)
    assert record(fast).refitted


def test_the_box_regressor_runs_round_its_own_normalisation(rig):
    case = make_case("box-own-kernel", small=True)
    fast = TRTWrapper(case.module, **rig.options(partition=True, precision="fp16"))  # it stays on the CPU
    for images in case.inputs[0], 1 - case.inputs[0]:
        close([tensor.cpu() for tensor in fast(images.to(rig.device))], list(case.module(images)), tolerance=2e-2)
    (engine,) = record(fast).engines
    assert (engine.pieces, engine.pytorch_operators) == (2, ("benchmarks.unit_pairs.default",))
    if rig.device == "cuda":  # a graph can hold it only if nothing leaves the GPU or the stream's order
        x = torch.rand_like(images, device="cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            got = fast(x)
        x.uniform_()
        graph.replay()
        close(got, fast(x), tolerance=0)


def test_dilated_max_pooling_which_tensorrt_refuses_runs_between_two_engines(rig, monkeypatch):
    if rig.backend == "onnxruntime":
        also_build_with_rtx(monkeypatch)
    module = nn.Sequential(nn.Conv2d(2, 2, 3), nn.MaxPool2d(2), nn.MaxPool2d(3, 1, dilation=2), nn.Conv2d(2, 2, 3))
    fast, x = rig.wrap(module, partition=True, precision="fp16"), rig.randn(1, 2, 24, 24)
    close(fast(x), module(x), tolerance=1e-2)
    (engine,) = record(fast).engines
    assert (engine.pieces, engine.pytorch_operators) == (2, ("aten.max_pool2d.default",))


def test_an_operator_of_pytorch_s_with_no_onnx_form_is_found_and_left_out(rig):
    module, x = Apply(lambda x: torch.special.i0(x.cos()).sin()), rig.randn(2, 4)
    fast = rig.wrap(module, partition=True)
    close(fast(x), module(x))
    assert record(fast).engines[0].pytorch_operators == ("aten.special_i0.default",)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: split_scaled(x, x, 1.0), "Nothing is left for an engine"),
        (lambda x: x.relu() if x.sum() > 0 else x.tanh(), "descend=True"),
    ],
)
def test_what_cannot_be_partitioned_is_refused_with_the_remedy(rig, function, reason):
    with pytest.raises(EngineError, match=reason):
        rig.wrap(Apply(function), partition=True)(rig.randn(2, 4))
