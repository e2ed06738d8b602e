"""FP32 where 16 bits would break, and nowhere else."""

import inspect

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from trt_wrapper import TRTWrapper
from trt_wrapper.calls.arguments import Call
from trt_wrapper.export.flat import Flat
from trt_wrapper.export.graph import fill, outline
from trt_wrapper.export.trace import to_onnx, tracing
from trt_wrapper.modules import reference
from trt_wrapper.modules.contents import named_weights
from trt_wrapper.modules.measure import relative_error
from trt_wrapper.options import Options

from .conftest import close, record
from .networks import Apply, small_net
from .rtx import also_build_with_rtx


def in_place_epsilon(x):
    norm = (x * x).sum(1, keepdim=True).sqrt()
    norm += 1e-12
    return x / norm


def written_through_a_view(x):
    total = x.sum(1)
    total[:1].zero_()
    return total / 4096


FRAGILE = [
    lambda x: F.normalize(x, dim=1),
    lambda x: x / (x.pow(2).sum(1, keepdim=True).sqrt() + 1e-12),
    lambda x: x / x.norm(dim=1).clamp(min=1e-12).unsqueeze(1).expand_as(x),
    lambda x: x * torch.rsqrt((x**2).mean(1, keepdim=True) + 1e-10),
    lambda x: (x - x.mean(1, keepdim=True)) / (x.var(1, keepdim=True) + 1e-12).sqrt(),
    lambda x: x.sum(1) / x.shape[1],
    lambda x: x.sum(1),
    lambda x: F.layer_norm(x, x.shape[1:], eps=1e-12),
    lambda x: F.instance_norm(x[None], eps=1e-12),
    in_place_epsilon,
]


def extremes():
    """A row of zeros needs the epsilon; the other row's sum and squares overflow FP16."""
    return torch.stack([torch.zeros(4096), torch.randint(300, 900, (4096,)).float()])


def prepared(module, x, options):
    call = Call(inspect.signature(module.forward), (x,), {})
    return call, reference.compute(module, call, options)


def test_norms_and_reductions_keep_their_range_and_their_epsilon_in_an_fp16_engine(rig):
    module, x = Apply(lambda x: [function(x.relu()) for function in FRAGILE]), extremes().to(rig.device)
    close(rig.wrap(module, precision="fp16")(x), module(x))


@pytest.mark.parametrize("function", FRAGILE)
def test_the_same_holds_in_true_16_bit_arithmetic(function):
    module, x = Apply(lambda x: function(x.relu())).eval(), extremes()
    flat = Flat.converted(module, *prepared(module, x, Options()), "fp16", "cpu")
    close(flat(x), (module(x),))


def test_a_write_through_a_view_is_not_lost():
    module, x = Apply(written_through_a_view).eval(), torch.ones(2, 8)
    close(Flat.converted(module, *prepared(module, x, Options()), "fp16", "cpu")(x), (module(x),), tolerance=0)


class ExplicitRegion(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Conv3d(2, 2, 3, padding=1, bias=False) for _ in range(3))

    def forward(self, x):
        x = self.second(self.first(x).relu() + x.abs())
        wide = x.float()
        return self.third((wide - F.avg_pool3d(wide, 4)).to(self.third.weight.dtype))


@pytest.mark.parametrize(("precision", "element"), [("fp16", "FLOAT16"), ("bf16", "BFLOAT16")])
def test_an_explicit_fp32_region_stays_and_no_other_cast_is_added(tmp_path, precision, element):
    options = Options(precision=precision)
    x = torch.randn(1, 2, 4, 4, 4, dtype=getattr(torch, element.lower()))
    module = ExplicitRegion().eval()
    call, expected = prepared(module, x, options)
    flat = Flat.converted(module, call, expected, precision, "cpu")
    with tracing(flat, call):
        weights = named_weights(flat.module)
        fill(outline(to_onnx(flat, call, {}, options), weights), weights, lambda _: None, tmp_path / "model.onnx")
    graph = onnx.load(tmp_path / "model.onnx").graph
    types = {value.name: value.type.tensor_type.elem_type for value in [*graph.value_info, *graph.output]}
    nodes = [(node.op_type, onnx.TensorProto.DataType.Name(types[node.output[0]])) for node in graph.node]
    low = [(name, element) for name in ("Conv", "Relu", "Abs", "Add", "Conv", "Cast", "Conv")]
    assert nodes == [*low[:5], ("Cast", "FLOAT"), ("AveragePool", "FLOAT"), ("Sub", "FLOAT"), *low[5:]]


class MakesItsOwnTensors(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("huge", torch.full((4,), 1e6))

    def forward(self, x):
        return self.linear(x.float() + torch.arange(4.0, device=x.device)) * self.huge


def test_fp32_tensors_inside_the_module_do_not_break_an_fp16_engine(rig):
    module, x = MakesItsOwnTensors(), rig.randn(2, 4)
    close(rig.wrap(module, precision="fp16")(x) / 1e6, module(x) / 1e6, tolerance=1e-2)


@pytest.mark.gpu
def test_a_bf16_tensorrt_engine_matches(tmp_path):
    module, x = small_net().cuda(), torch.randn(2, 4, device="cuda")
    close(TRTWrapper(module, cache_dir=tmp_path, precision="bf16", fallback=False)(x), module(x), tolerance=0.15)


class Schedule(nn.Linear):
    """A diffusion model's noise schedule, whose first entries are too near 1 for FP16."""

    def __init__(self):
        super().__init__(8, 8)
        alphas = torch.cumprod(1 - torch.linspace(1e-4, 2e-2, 1000), 0)
        self.register_buffer("alphas", alphas)
        self.learnt = nn.Embedding.from_pretrained(alphas[:, None].clone())

    def forward(self, x, t):
        tables = self.alphas[t].float()[:, None], self.alphas.gather(0, t)[:, None], self.learnt(t).float()
        noise = super().forward(x)
        return [(x - alpha.sqrt() * noise) / (1 - alpha).sqrt() for alpha in tables]


def test_tables_stay_exact_in_an_fp16_engine(rig):
    module, x = Schedule(), rig.randn(2, 8)
    fast = rig.wrap(module, precision="fp16")
    for step in 999, 10, 2, 0:
        t = torch.tensor([step, 999], device=rig.device)
        assert relative_error(fast(x, t), module(x, t)) < 0.005
    assert record(fast).report is None


class Attention(nn.Module):
    def forward(self, x, mask):
        return F.scaled_dot_product_attention(x, x, x, attn_mask=mask)


def test_a_query_that_may_see_no_key_gets_zeros_as_after_padding_on_the_left(tmp_path, monkeypatch):
    also_build_with_rtx(monkeypatch)
    module, x = Attention().eval(), torch.randn(1, 2, 4, 8)
    fast = TRTWrapper(module, backend="onnxruntime", cache_dir=tmp_path, fallback=False)
    for padding in 0, 0, 0, 2:
        mask = (torch.ones(4, 4).tril() > 0) & (torch.arange(4) >= padding)
        close(fast(x, mask), module(x, mask), 0.01)
