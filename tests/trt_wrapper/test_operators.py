"""Operators that do not convert: naming them, translating them, and working around them."""

from collections import OrderedDict

import pytest
import torch
from onnxscript import opset20 as op
from torch import nn

from trt_wrapper import EngineError, TRTWrapper, status
from trt_wrapper.backends import tensorrt

from .conftest import close
from .networks import Apply


@torch.library.custom_op("trt_wrapper_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return 3 * x


@triple.register_fake
def _(x):
    return torch.empty_like(x)


def around(middle):
    return nn.Sequential(OrderedDict(before=nn.Conv2d(2, 2, 3), middle=middle, after=nn.Conv2d(2, 2, 3))).eval()


def test_an_operator_with_no_onnx_form_is_named_with_its_module_until_it_is_translated(rig):
    module, x = around(Apply(triple)), rig.randn(1, 2, 12, 12)
    with pytest.raises(EngineError, match=r"trt_wrapper_tests\.triple.* in 'middle' \(Apply\).*translations"):
        rig.wrap(module)(x)
    translations = {torch.ops.trt_wrapper_tests.triple.default: lambda x: op.Add(x, op.Add(x, x))}
    close(rig.wrap(module, translations=translations, precision="tf32")(x), module(x), tolerance=1e-2)


def test_a_branch_on_values_is_never_frozen_and_descent_converts_the_rest(rig):
    module = around(Apply(lambda x: x.relu() if x.sum() > 0 else x.tanh()))
    fast = rig.wrap(module, descend=True, fallback=True, precision="tf32")
    for sign in 9, -9:
        close(fast(x := sign + rig.randn(1, 2, 12, 12)), module(x), tolerance=2e-2)
    assert [(entry.name, entry.backend) for entry in status(fast)] == [
        ("", "pytorch"),
        ("before", rig.backend),
        ("after", rig.backend),
    ]
    assert "'middle' (Apply) cannot be exported" in status(fast)[0].reason
    assert status(module) == []


DILATED = r"Operator MaxPool in 'middle' \(MaxPool2d\) is not supported"


def test_the_tensorrt_parser_names_dilated_max_pooling(tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setattr(tensorrt, "require", lambda device: None)  # parsing needs no GPU
    monkeypatch.setattr(tensorrt, "hardware", str)
    fast = TRTWrapper(around(nn.MaxPool2d(3, dilation=2)), cache_dir=tmp_path, fallback=False)
    with pytest.raises(EngineError, match=DILATED):
        fast(torch.randn(1, 2, 24, 24))


@pytest.mark.gpu
def test_around_dilated_max_pooling_the_rest_runs_in_tensorrt(tmp_path):
    module, x = around(nn.MaxPool2d(3, dilation=2)), torch.randn(1, 2, 24, 24)
    fast = TRTWrapper(module, cache_dir=tmp_path, backend="tensorrt", descend=True)
    close(fast(x.cuda()).cpu(), module(x), tolerance=1e-2)
    assert [entry.backend for entry in status(fast)] == ["pytorch", "tensorrt", "tensorrt"]
    assert "MaxPool in 'middle'" in status(fast)[0].reason


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_gets_an_engine_that_follows_its_weights_and_hides_no_overflow(kind, tmp_path):
    module, x = kind(4, 8, batch_first=True).eval(), torch.randn(2, 5, 4)
    fast = TRTWrapper(module, backend="onnxruntime", cache_dir=tmp_path)
    for _ in range(2):
        module.weight_ih_l0 = nn.Parameter(torch.randn_like(module.weight_ih_l0))
        for _ in range(3):
            close(fast(x)[0], module(x)[0], 0.01)
        assert status(fast)[0].backend == "onnxruntime"
    close(fast(x * 1e6)[0], module(x * 1e6)[0])
    assert status(fast)[0].backend == "pytorch"
