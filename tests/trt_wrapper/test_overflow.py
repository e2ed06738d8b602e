"""An FP16 overflow is noticed on the call that has it, whatever operator would make it finite again."""

import inspect
import random

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from torch import nn

from trt_wrapper import TRTWrapper
from trt_wrapper.calls.arguments import Call
from trt_wrapper.export import graph, overflow
from trt_wrapper.export.flat import Flat
from trt_wrapper.export.trace import to_onnx, tracing
from trt_wrapper.modules import reference
from trt_wrapper.modules.contents import named_weights
from trt_wrapper.modules.measure import relative_error
from trt_wrapper.options import Options

from .conftest import close, record
from .networks import Apply
from .rtx import also_build_with_rtx

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
LOWER = torch.ones(4, 4).tril() > 0


def through_a_view(x):
    canvas = torch.zeros(2, 4, 4)
    canvas[0].copy_(x)
    return canvas.argmax()


HIDING = [
    *(torch.sigmoid, torch.tanh, torch.relu, torch.exp, torch.erf, torch.atan, torch.sign, torch.nan_to_num),
    *(F.relu6, F.elu, F.selu, F.softplus, F.hardsigmoid, F.hardswish, F.mish, torch.argsort, through_a_view),
    lambda x: 1 / (x.abs() + 1),
    lambda x: 2**x,
    lambda x: x.clamp(-1, 1),
    lambda x: torch.minimum(x, x.T),
    lambda x: torch.where(x > 0, 1.0, 2.0),
    lambda x: x.max(),
    lambda x: x.amin(1),
    lambda x: x.topk(1),
    lambda x: x.long(),
    lambda x: x.softmax(1),
    lambda x: x.relu().amax(1),
    lambda x: F.max_pool2d(x[None], 2),
    lambda x: F.max_pool2d(x[None].relu(), 3, 2, 1, ceil_mode=True) @ torch.eye(3).to(x),
    lambda x: x.masked_fill(~LOWER, -torch.inf).amax(1),
    lambda x: x.masked_fill(~LOWER, -torch.inf).softmax(1),
    lambda x: F.scaled_dot_product_attention(x[None, None], x[None, None], torch.eye(4)[None, None].to(x), LOWER),
]


class Relu(OpRun):
    """A ReLU as a GPU's maximum computes it, which drops a NaN."""

    def _run(self, x):
        return (np.fmax(x, 0),)


class AveragePool(OpRun):
    """ONNX's own pads with NaNs, and so drops them."""

    def _run(self, x, kernel_shape, strides, pads, ceil_mode, **_):
        means = F.avg_pool2d(torch.from_numpy(x).float(), kernel_shape, strides, pads[:2], bool(ceil_mode))
        return (means.half().numpy(),)


def in_fp16(module, x, folder):
    """A function that runs the module's guarded graph in real FP16, which ONNX Runtime on a CPU does not."""
    call = Call(inspect.signature(module.eval().forward), (x,), {})
    flat = Flat.converted(module, call, reference.compute(module, call, Options()), "fp16", "cpu")
    weights = named_weights(flat.module)
    with tracing(flat, call):
        outline = graph.outline(to_onnx(flat, call, {}, Options()), weights)
        graph.fill(outline, weights, overflow.guard, folder / "model.onnx")
    model = onnx.load(folder / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    evaluator = ReferenceEvaluator(model, new_ops=[Relu, AveragePool])
    return lambda x: [torch.from_numpy(np.array(y)) for y in evaluator.run(None, {"input_0": x.numpy()})]


def are_finite(outputs):
    return all(output.isfinite().all() for output in outputs)


def test_no_operator_hides_an_overflow_and_none_sees_one_that_is_not_there(tmp_path):
    module = Apply(lambda rows: [hide(F.leaky_relu(row)) for hide, row in zip(HIDING, rows, strict=True)])
    x = torch.randn(len(HIDING), 4, 4).half().float()
    run, expected = in_fp16(module, x, tmp_path), torch.utils._pytree.tree_leaves(module(x))
    *outputs, flag = run(x)
    close(outputs, expected, 0.01)
    assert flag.isfinite().all()
    for index in range(len(HIDING)):
        for value in 1e6, -1e6, torch.nan:
            large = x.clone()
            large[index, 1, 0] = value
            assert not are_finite(run(large)), (index, value)


@pytest.mark.parametrize("seed", range(3))
def test_a_random_network_s_result_is_right_or_not_finite_at_any_scale(seed, tmp_path):
    activations = random.Random(seed).choices([nn.ReLU, nn.ReLU6, nn.SiLU, nn.ELU, nn.GELU], k=4)
    layers = [layer for kind in activations for layer in (nn.Linear(16, 16), kind())]
    module = nn.Sequential(*layers, nn.Linear(16, 16))
    for layer, gain in zip(module[::2], (300, 3, 0.01, 1, 1), strict=True):
        layer.weight *= gain
    run, served = in_fp16(module, torch.randn(1, 16), tmp_path), []
    for scale in torch.logspace(0, 4, 60):
        x = scale * torch.randn(1, 16)
        (result,) = run(x)  # such a network needs no flag
        served.append(are_finite([result]))
        assert not served[-1] or (result - module(x)).norm() < 0.1 * module(x).norm()
    assert all(served[:20])
    assert not all(served)


@torch.library.custom_op("tests::saturate", mutates_args=())
def saturate(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(-1, 1)


saturate.register_fake(torch.empty_like)


def network(end, convolution=nn.Conv2d):
    layers = [layer for _ in range(3) for layer in (convolution(8, 8, 3, padding=1), nn.ReLU())]
    layers[0].weight *= 100
    return nn.Sequential(*layers, convolution(8, 8, 1), Apply(end))


def assert_answers(fast, module, x, backend, must_give_way):
    for scale in 1, 1, 1, 1e4, 1:  # no recheck is due on the fourth call
        result = fast(x * scale)
        assert relative_error([result], [module(x * scale)]) < 0.05
        assert record(fast).backend != "pytorch" or result.equal(module(x * scale))
        if scale == 1 or must_give_way:  # a library that computes in FP32 may get the right answer itself
            assert record(fast).backend == (backend if scale == 1 else "pytorch")
    assert len(record(fast).engines) == 1


@pytest.mark.parametrize(
    "end",
    [
        pytest.param(torch.neg, id="ReLU"),
        pytest.param(lambda x: F.max_pool2d(x, 2).mul(1e-4).tanh(), id="saturating"),
        pytest.param(lambda x: x.softmax(1).argmax(1), id="flag"),
        pytest.param(lambda x: saturate(x.tanh()), id="partition"),
    ],
)
def test_the_module_computes_a_call_that_overflows_between_rechecks(rig, end, monkeypatch):
    is_guarded_on_cpu = rig.device == "cpu" and end is not torch.neg
    if is_guarded_on_cpu:
        also_build_with_rtx(monkeypatch)
    module, x = network(end), rig.randn(4, 8, 16, 16)
    fast = rig.wrap(module, precision="fp16", fallback=True, partition=True)
    for batch in x, x[:3]:  # the short one is padded
        assert_answers(fast, module, batch, rig.backend, must_give_way=is_guarded_on_cpu)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("end", [lambda x: x.argmax(1), lambda x: F.max_pool3d(x, 2).flatten(1)[:, :1]])
def test_the_operators_beside_our_kernels_hide_no_overflow(end, device, tmp_path):
    module, x = network(end, nn.Conv3d).to(device), torch.randn(1, 8, 8, 8, 8, device=device)
    x[..., :7, :, :] *= 1e-4  # only the far end overflows
    assert_answers(
        TRTWrapper(module.eval(), backend="kernels", cache_dir=tmp_path), module, x * 3, "kernels", must_give_way=True
    )
