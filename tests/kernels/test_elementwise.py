"""Each elementwise kernel and its reference, against float64."""

import pytest
import torch
from torch.nn import functional

from tests.kernels.tensors import assert_moments, first, last, norm_of, normalised, random, zero_moments
from tests.networks import relative_error
from trt_wrapper.kernels.checksum import ChecksumKernel, can_check, check_finite
from trt_wrapper.kernels.elementwise import ElementwiseKernels
from trt_wrapper.kernels.operands import Norm, Operand
from trt_wrapper.kernels.reference import Elementwise

LARGE = pytest.param((65, 47, 56, 48), marks=pytest.mark.gpu)
SHAPES = [(5, 7, 9, 48), (3, 1, 11, 8), (4, 6, 3, 96), (2, 4, 5, 32), (2, 3, 5, 768), (2, 4, 3, 12), LARGE]


@pytest.fixture(params=["kernel", "reference"])
def elementwise(request, device):
    return ElementwiseKernels(device) if request.param == "kernel" else Elementwise()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("scale", "group_channels", "prelu"), [(1.0, 4, True), (65000.0, 1, False)])
def test_norm_sum_and_activation(elementwise, device, shape, scale, group_channels, prelu):
    x, residual = random(device, *shape, scale=scale), random(device, *shape)
    norm = norm_of(x, group_channels, prelu)
    expected = normalised(x, norm, residual).half()
    torch.testing.assert_close(elementwise.normalise(Operand(x, norm), residual, x), expected, atol=2e-3, rtol=2e-3)


def test_norm_of_values_far_from_zero_and_of_a_constant(elementwise, device):
    x, moments = random(device, 8, 8, 9, 16, scale=30) + 1000, zero_moments(16, device)
    x[..., 0] = 0
    expected = last(functional.instance_norm(first(x))).relu()
    assert elementwise.add(x, None, moments) is x
    assert relative_error(elementwise.normalise(Operand(x, Norm(moments, slope=0.0))), expected) < 5e-3


@pytest.mark.parametrize("shape", SHAPES)
def test_sum_with_its_moments(elementwise, device, shape):
    (x, residual), moments = random(device, 2, *shape, scale=32000), zero_moments(shape[3], device)
    expected = x + residual
    assert torch.equal(elementwise.add(x, residual, moments, residual), expected)
    assert_moments(moments, expected)


@pytest.mark.parametrize("size", [(6, 2, 10), (7, 1, 4), pytest.param((96, 50, 70), marks=pytest.mark.gpu)])
@pytest.mark.parametrize("align_corners", [False, True])
def test_upsampling_with_a_sum_and_its_moments(elementwise, device, size, align_corners):
    x, residual, moments = random(device, 3, 1, 5, 24), random(device, *size, 24), zero_moments(24, device)
    expected = last(functional.interpolate(first(x), size, mode="trilinear", align_corners=align_corners)) + residual
    result = elementwise.upsample(x, size, align_corners, residual, moments, residual)
    torch.testing.assert_close(result.double(), expected, atol=2e-3, rtol=2e-3)
    assert_moments(moments, result)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_changes_of_layout(elementwise, device, shape, dtype):
    x = random(device, *shape)
    planar = elementwise.to_planar(Operand(x), None, x.new_empty(shape[3], *shape[:3], dtype=dtype))
    assert torch.equal(planar, x.permute(3, 0, 1, 2).to(dtype))
    assert torch.equal(elementwise.from_planar(planar, torch.empty_like(x)), x)
    norm, residual = norm_of(x), random(device, *shape)
    elementwise.to_planar(Operand(x, norm), residual, planar)
    torch.testing.assert_close(planar.permute(1, 2, 3, 0).double(), normalised(x, norm, residual), atol=2e-3, rtol=2e-3)


def test_the_checksum_shows_any_bit_and_any_order(device):
    memory = torch.randint(256, (2**17 + 100,), dtype=torch.uint8, device=device)
    checksum = ChecksumKernel([memory[:70_003], memory[70_003:70_050], memory[70_064:]])
    seen = {int(checksum()), int(checksum())}
    assert len(seen) == 1
    for index in (0, 7, 2**16, 70_002, 70_003, 70_049, len(memory) - 1):
        memory[index] ^= 128
        seen.add(int(checksum()))
    memory[:32] = memory[:32].roll(16)
    memory[70_055] += 1  # It lies between two vectors.
    assert len(seen | {int(checksum())}) == 9


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("value", [float("nan"), float("inf"), float("-inf"), None])
def test_one_value_that_is_not_finite_is_found(device, dtype, value):
    for index in (0, 4001, 9999):
        x = torch.full((10_000,), torch.finfo(dtype).max, dtype=dtype, device=device)
        x[index] = value or 0
        assert can_check(x.view(100, 100).T)
        assert not can_check(x[::2])
        check_finite(x, finite := torch.ones(1, dtype=torch.bool, device=device))
        assert bool(finite) == (value is None)
