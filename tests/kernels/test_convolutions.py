"""Each convolution, against float64."""

import math
from dataclasses import replace

import pytest
import torch

from tests.kernels.tensors import assert_moments, first, last, norm_of, normalised, random, zero_moments
from trt_wrapper.fusion.operators import Operators
from trt_wrapper.kernels import marching, pointwise, stem, tiled
from trt_wrapper.kernels.convolution import DOWN, POINTWISE, POINTWISE_UP, SAME, UP, Filter, Geometry, Problem
from trt_wrapper.kernels.operands import Norm, Operand

KINDS = {"same": SAME, "down": DOWN, "up": UP}
NEAR_THE_LIMIT = 60000.0
LARGE_SIZES = [(1, 1, 1), (8, 8, 8), (37, 23, 5), (9, 50, 95)]


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def convolved(x, geometry, weights):
    bias = None if weights.bias is None else weights.bias.double()
    settings = geometry.stride, geometry.padding, geometry.dilation, geometry.transposed, geometry.output_padding
    return last(torch.convolution(first(x), weights.weight.double(), bias, *settings, geometry.groups))


def check(convolve, problem, device, with_residual):
    """A problem that normalises gets values near FP16's limit, with a group norm on its second operand."""
    inputs, outputs, scale = sum(problem.inputs), problem.outputs, NEAR_THE_LIMIT if problem.normalises else 1
    tensors = [random(device, *problem.size, channels, scale=scale) for channels in problem.inputs]
    operands, sources = list(map(Operand, tensors)), tensors
    if problem.normalises:
        groups = [4 if math.prod(problem.size) == 1 else 1, 8]
        operands = [Operand(x, norm_of(x, group, problem.prelu)) for x, group in zip(tensors, groups, strict=False)]
        sources = [normalised(operand.values, operand.norm) for operand in operands]
    weight = (random(device, *problem.geometry.weight_shape(inputs, outputs)) - 0.25) / inputs**0.5
    head = Filter((random(device, outputs, outputs, 1, 1, 1) - 0.25) / 4, random(device, outputs))
    weights = Filter(weight, random(device, outputs) if problem.bias else None, head if problem.head else None)

    expected = convolved(torch.cat(sources, dim=3), problem.geometry, weights)
    residual = random(device, *expected.shape, scale=1 if problem.head else scale) if with_residual else None
    if with_residual:
        expected += residual
    if problem.head:
        expected = convolved(expected, POINTWISE, head)
    moments = None if problem.head or problem.planar else zero_moments(outputs, device)
    result = convolve(operands, convolve.pack(weights), residual, moments, residual)
    if problem.planar:
        assert (result.dtype, result.is_contiguous()) == (problem.planar, True)
        result = result.permute(1, 2, 3, 0)
    torch.testing.assert_close(result.double(), expected, atol=5e-3, rtol=2e-3)
    if moments is not None:
        assert_moments(moments, result)


def check_all(variants, problem, device):
    """Each variant on the problem as it is, and with a norm before and a residual after."""
    assert variants
    if device.type == "cuda":
        variants = [variant for variant in variants if variant.program.runs_on(torch.cuda.get_device_capability())]
        if not variants:
            pytest.skip("this GPU lacks the instructions")
    for variant in variants:
        plain = replace(problem, prelu=False)
        check(variant.load(plain, device), plain, device, with_residual=False)
        full = replace(problem, normalises=sum(problem.inputs) >= 16)
        check(variant.load(full, device), full, device, with_residual=not problem.planar)


@pytest.mark.parametrize("hopper", [False, True], ids=["mma.sync", "wgmma"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("size", "inputs", "outputs", "extras"),
    [
        ((5, 9, 3), (16, 32), 48, True),
        ((1, 2, 17), (3,), 48, False),
        ((2, 1, 3), (64,), 48, True),
        ((9, 2, 3), (16,), 16, False),
        ((1, 3, 2), (32,), 192, True),
        *(on_gpu(size, (32, 32), n, n % 64 == 0) for size in LARGE_SIZES for n in (32, 48, 64, 96)),
        on_gpu((8, 8, 8), (768,), 384, False),
        on_gpu((8, 7, 8), (512, 256), 320, True),
    ],
)
def test_the_tiled_convolution(device, hopper, kind, size, inputs, outputs, extras):
    problem = Problem(KINDS[kind], size, inputs, outputs, bias=extras, prelu=extras)
    check_all(tiled.variants(problem, hopper), problem, device)


MARCHES = [((48,), 48, False), ((48,), 48, True), ((32, 32), 32, False), ((96,), 48, False)]
MORE_MARCHES = [((16,), 16, True), ((32,), 32, False), ((64,), 64, False), ((48, 32), 32, False), ((32,), 96, False)]


@pytest.mark.parametrize(
    ("size", "inputs", "outputs", "head"),
    [
        *(((3, 9, 5), *march) for march in MARCHES),
        *(on_gpu(size, *march) for size in [*LARGE_SIZES, (64, 64, 64)] for march in MARCHES + MORE_MARCHES),
    ],
)
def test_the_marching_convolution(device, size, inputs, outputs, head):
    problem = Problem(SAME, size, inputs, outputs, head=head)
    check_all(marching.variants(problem), problem, device)


@pytest.mark.parametrize("size", [(5, 7, 9), (2, 2, 3), on_gpu((65, 47, 52))])
@pytest.mark.parametrize(
    ("geometry", "inputs", "outputs", "planar"),
    [
        (POINTWISE, (32, 16), 48, None),
        (POINTWISE, (32,), 25, torch.float16),
        (POINTWISE, (16,), 105, torch.float32),
        (POINTWISE_UP, (32,), 16, None),
        (POINTWISE_UP, (16,), 48, None),
        on_gpu(POINTWISE, (256,), 128, None),
        on_gpu(POINTWISE, (32,), 2, torch.float16),
    ],
)
def test_the_pointwise_convolution(device, size, geometry, inputs, outputs, planar):
    problem = Problem(geometry, size, inputs, outputs, bias=outputs != 16, prelu=outputs == 48, planar=planar)
    check_all(pointwise.variants(problem), problem, device)


@pytest.mark.parametrize(("size", "outputs"), [((5, 7, 9), 48), ((3, 1, 35), 16), on_gpu((65, 47, 51), 32)])
def test_the_first_convolution(device, size, outputs):
    problem = Problem(SAME, size, (1,), outputs, bias=outputs < 48)
    check_all(stem.variants(problem), problem, device)


def test_an_image_may_be_fp32_and_the_stem_sees_what_fp16_would_round_away(device):
    problem = Problem(SAME, (3, 4, 9), (1,), 16)
    image = 0.5 + torch.rand(*problem.size, 1, device=device) / 5000
    weight = torch.zeros(16, 1, 3, 3, 3, device=device)
    weight[:, 0, 1, 1, :2] = torch.tensor([-1000, 1000])
    expected = convolved(image, SAME, Filter(weight))

    def error(convolve):
        return (convolve([Operand(image)], convolve.pack(Filter(weight))) - expected)[:, :, 1:].abs().max()

    assert error(stem.Stem(16).load(problem, device)) < 1e-3
    assert 0.1 < error(tiled.variants(problem, hopper=False)[0].load(problem, device)) < 0.21


@pytest.mark.parametrize(
    "problem",
    [
        Problem(SAME, (5, 9, 3), (16,), 8, head=True),
        Problem(DOWN, (5, 9, 3), (8, 16), 5, normalises=True, prelu=True, bias=True),
        Problem(UP, (5, 9, 3), (16,), 8, normalises=True),
        Problem(POINTWISE, (5, 9, 3), (16,), 3, planar=torch.float32),
        Problem(Geometry((1, 3, 3), (1, 2, 1), (0, 2, 2), (1, 2, 2), groups=2), (5, 9, 3), (16,), 8),
    ],
    ids=str,
)
def test_the_reference(device, problem):
    check(Operators(device, torch.float16).convolution(problem), problem, device, with_residual=not problem.planar)


def test_an_overflow_spoils_all_that_follows(device):
    problem = Problem(SAME, (2, 4, 4), (48,), 48, normalises=True)
    variants = [tiled.variants(problem, hopper=False)[0], *marching.variants(problem)]
    usable = [v for v in variants if device.type == "cpu" or v.program.runs_on(torch.cuda.get_device_capability())]
    for convolve in [Operators(device, torch.float16).convolution(problem), *(v.load(problem, device) for v in usable)]:
        x, packed = random(device, 2, 4, 4, 48), convolve.pack(Filter(random(device, 48, 48, 3, 3, 3)))
        x[1, 2, 3] = NEAR_THE_LIMIT
        y = convolve([Operand(x)], packed, None, moments := zero_moments(48, device))
        assert y.isinf().any()
        assert convolve([Operand(y, Norm(moments, slope=0.0))], packed).isnan().all()
