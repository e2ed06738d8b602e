"""An FP16 overflow is noticed on the call that has it, even where the result is finite."""

import inspect

import pytest
import torch
from torch import nn

from trt_wrapper import TRTWrapper
from trt_wrapper.calls.arguments import Call
from trt_wrapper.export.flat import Flat
from trt_wrapper.modules import reference
from trt_wrapper.modules.overflow import OverflowDetector
from trt_wrapper.options import Options

from .conftest import record
from .networks import Apply


def test_an_overflow_behind_an_argmax_is_computed_again_between_rechecks(tmp_path):
    module = nn.Sequential(nn.Linear(4, 4), Apply(lambda x: x.argmax(1))).eval()
    fast, x = TRTWrapper(module, backend="onnxruntime", cache_dir=tmp_path), torch.randn(8, 4)
    for batch in x, x[:5]:  # the short one is padded
        for scale in 1, 1, 1, torch.inf, 1:  # on a CPU, this library computes FP16 in FP32, where 1e6 is harmless
            assert fast(batch * scale).equal(module(batch * scale))
            assert record(fast).backend == ("onnxruntime" if scale == 1 else "pytorch")
    assert len(record(fast).engines) == 1


def test_the_graph_in_fp16_flags_an_input_that_only_fp32_can_hold():
    module, x = Apply(lambda x: x.argmax(1)).eval(), torch.tensor([[1.0, 2.0]])
    call = Call(inspect.signature(module.forward), (x,), {})
    flat = Flat.converted(module, call, reference.compute(module, call, Options()), "fp16", "cpu")
    assert [output.item() for output in flat(x)] == [1, 0]
    assert [output.item() for output in flat(x * 1e6)] == [0, -torch.inf]


def through_a_view(x):
    canvas = torch.zeros(2, 3)
    canvas[0].copy_(x)
    return canvas.argmax()


@pytest.mark.parametrize(
    "hide",
    [
        lambda x: x > 0,
        lambda x: x.topk(1),
        lambda x: x.max(0),
        lambda x: x.long(),
        lambda x: x.clone().gt_(0),
        torch.sign,
        torch.argsort,
        torch.nan_to_num,
        torch.ops.aten.argmax.default,
        through_a_view,
    ],
)
def test_the_flag_is_finite_only_if_the_hidden_operand_is(hide):
    for value in 1.0, torch.inf, -torch.inf, torch.nan:
        x = torch.tensor([1, value, 2])
        with OverflowDetector([x]) as detector:
            hide(x * 2)
        assert detector.flag(x.device).item() == (0 if value == 1 else -torch.inf)


def test_a_module_that_hides_nothing_of_its_inputs_gets_no_flag():
    x = torch.ones(3)
    with OverflowDetector([x]) as detector:
        x.relu().masked_fill(torch.arange(3.0) > 1, 0) + torch.zeros_like(x, dtype=torch.long)
    assert not detector.is_needed
