"""Each kernel and its twin, against float64."""

import pytest
import torch
from torch.nn import functional
from vista3d_trt.scripts.kernels import passes, plain
from vista3d_trt.scripts.kernels.values import Features, Norm

from tests.kernels.tensors import assert_moments, first, last, norm_of, normalised, random, zero_moments
from tests.networks import relative_error

LARGE = pytest.param((65, 47, 51, 48), marks=pytest.mark.gpu)
SHAPES = [(5, 7, 9, 48), (3, 1, 11, 8), (4, 6, 3, 96), (2, 3, 5, 32), (2, 3, 5, 768), LARGE]


@pytest.fixture(params=["kernel", "twin"])
def make(request, device):
    def either(name, *arguments):
        return getattr(passes, name)(*arguments, device) if request.param == "kernel" else getattr(plain, name)()

    return either


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("scale", [1.0, 65000.0])
def test_norm_sum_and_activation(make, device, shape, scale):
    x, skip = random(device, *shape, scale=scale), random(device, *shape)
    norm = norm_of(x)
    expected = normalised(x, norm, skip).half()
    torch.testing.assert_close(make("Sums").normalise(x, norm, skip, x), expected, atol=1e-3, rtol=2e-3)


def test_norm_of_values_far_from_zero_and_of_a_constant(make, device):
    x, moments, sums = random(device, 8, 8, 9, 16, scale=30) + 1000, zero_moments(16, device), make("Sums")
    x[..., 0] = 0
    expected = last(functional.instance_norm(first(x))).relu()
    assert sums.add(x, None, moments) is x
    assert relative_error(sums.normalise(x, Norm(moments, slope=0.0), None, x), expected) < 5e-3


@pytest.mark.parametrize("shape", SHAPES)
def test_sum_with_its_statistics(make, device, shape):
    (x, skip), moments = random(device, 2, *shape, scale=32000), zero_moments(shape[3], device)
    expected = x + skip
    assert torch.equal(make("Sums").add(x, skip, moments), expected)
    assert_moments(moments, expected)


@pytest.mark.parametrize("shape", [(5, 7, 9, 48), (3, 1, 35, 16), LARGE])
@pytest.mark.parametrize("scale", [1.0, 3000.0])
def test_first_and_last_convolution(make, device, shape, scale):
    channels, ends = shape[3], make("Ends", shape[3])
    window, weight = random(device, *shape[:3], scale=scale), random(device, channels, 1, 3, 3, 3)
    result = ends.stem(window, weight, moments := zero_moments(channels, device))
    assert (
        relative_error(result, last(functional.conv3d(window[None, None].double(), weight.double(), padding=1))) < 1e-3
    )
    assert_moments(moments, result)

    x, weight = random(device, *shape, scale=scale), random(device, channels, channels, 1, 1, 1)
    bias = random(device, channels)
    expected = last(functional.conv3d(first(x), weight.double(), bias.double()))
    assert relative_error(ends.head(x, weight, bias), expected) < 1e-3


def ring_of(blending, values):
    """With `values` blended into it."""
    ring = torch.zeros_like(values, dtype=blending.dtype)
    blending.blend(ring, Features.of(values), torch.ones(values.shape[:3], device=values.device), (0, 0, 0))
    return ring


@pytest.mark.parametrize("channels", [8, 48])
@pytest.mark.parametrize("start", [(1, 2, 3), (7, 0, 0), (0, 28, 0), (0, 0, 69)])
@pytest.mark.parametrize("pending", [False, True], ids=["dense", "with the last norm"])
def test_a_window_is_blended_where_it_lies_in_the_ring(make, device, channels, start, pending):
    before, (x, skip) = random(device, 9, 10, 75, channels), random(device, 2, 5, 7, 70, channels)
    weights, norm, blending = random(device, 5, 7, 70).float(), norm_of(x), make("Blending", channels)
    features = Features(x, weights.sum(), norm, skip) if pending else Features.of(x)
    weighted = (normalised(x, norm, skip) if pending else x) * weights[..., None]
    expected = before + functional.pad(weighted, (0, 0, 0, 5, 0, 3, 0, 4)).roll(start, (0, 1, 2))
    blending.blend(ring := ring_of(blending, before), features, weights, start)
    torch.testing.assert_close(blending.sums(ring), expected.float(), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("scale", [1e-25, 1e-3, 1.0, 65000.0, 1e30])
def test_the_ring_rounds_far_less_than_fp16_at_any_scale(make, device, scale):
    windows = functional.leaky_relu(torch.randn(27, 4, 5, 6, 48), 0.01).half().to(device)
    weights, blending = torch.rand(27, 4, 5, 6, device=device) ** 4, make("Blending", 48)
    ring, narrow = torch.zeros_like(windows[0], dtype=blending.dtype), torch.zeros_like(windows[0])
    for x, weight in zip(windows, weights, strict=True):
        blending.blend(ring, Features.of(x), weight * scale, (0, 0, 0))
        narrow = (narrow + x * weight[..., None]).half()
    expected = (windows.double() * weights[..., None]).sum(0)
    assert relative_error(blending.sums(ring).double() / scale, expected) < relative_error(narrow, expected) / 4


@pytest.mark.parametrize("sign", [1, -1])
def test_sums_just_below_a_power_of_two_keep_their_sign(make, device, sign):
    weights = (1 - torch.arange(600, device=device) * 2.0**-22).view(6, 10, 10)
    x, blending = torch.full((6, 10, 10, 8), sign * 4.0, device=device).half(), make("Blending", 8)
    blending.blend(ring := torch.zeros_like(x, dtype=blending.dtype), Features.of(x), weights, (0, 0, 0))
    torch.testing.assert_close(blending.sums(ring), x * weights[..., None], atol=0, rtol=1e-4)


@pytest.mark.parametrize("scale", [1.0, 1e9])
def test_a_window_that_was_redone_in_fp32_joins_the_ring(make, device, scale):
    x, blending = torch.randn(3, 4, 5, 48, device=device) * scale, make("Blending", 48)
    assert relative_error(blending.sums(ring_of(blending, x)), x) < 3e-4


@pytest.mark.parametrize("check", [float("inf"), float("-inf"), float("nan")])
def test_a_window_that_is_not_finite_stays_out_of_the_blend(make, device, check):
    (before, x), blending = random(device, 2, 3, 4, 5, 48), make("Blending", 48)
    ring, features = ring_of(blending, before), Features(x, torch.tensor(check, device=device))
    blending.blend(ring, features, random(device, 3, 4, 5).float(), (0, 0, 0))
    assert torch.equal(ring, ring_of(blending, before))


@pytest.mark.parametrize(("classes", "dtype"), [(1, torch.uint8), (117, torch.uint8), (140, torch.int16)])
@pytest.mark.parametrize("axis", range(3))
def test_labels_take_the_first_largest_logit_above_zero(make, device, classes, dtype, axis):
    # Small whole numbers make exact ties, and logits of exactly 0.
    sums, vectors = (torch.randint(-1, 2, shape).float() for shape in ((9, 11, 13, 48), (classes, 48)))
    sums[3], blending = 0, make("Blending", 48)
    ids, logits = (torch.randperm(classes) + 100).to(dtype), sums.narrow(axis, 2, 6) @ vectors.T
    slab = ring_of(blending, sums.half().to(device)).narrow(axis, 2, 6)
    labels = blending.choose(slab, vectors.to(device), ids.to(device))
    assert labels.dtype == dtype
    assert torch.equal(labels.cpu(), torch.where(logits.amax(-1) > 0, ids[logits.argmax(-1)], 0))
    assert torch.equal(blending.sums(slab).cpu(), sums.narrow(axis, 2, 6))
