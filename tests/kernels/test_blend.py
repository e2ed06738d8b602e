"""The bundle's blend kernels and their reference, against float64."""

import pytest
import torch
from torch.nn import functional
from vista3d_trt.scripts.network.window import Features
from vista3d_trt.scripts.segment.blend import Blending, BlendingKernels

from tests.kernels.tensors import norm_of, normalised, random
from tests.networks import relative_error


@pytest.fixture(params=["kernel", "reference"])
def make(request, device):
    return lambda channels: BlendingKernels(channels, device) if request.param == "kernel" else Blending()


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
    weights, norm, blending = random(device, 5, 7, 70).float(), norm_of(x), make(channels)
    features = Features(x, weights.sum(), norm, skip) if pending else Features.of(x)
    weighted = (normalised(x, norm, skip) if pending else x) * weights[..., None]
    expected = before + functional.pad(weighted, (0, 0, 0, 5, 0, 3, 0, 4)).roll(start, (0, 1, 2))
    blending.blend(ring := ring_of(blending, before), features, weights, start)
    torch.testing.assert_close(blending.sums(ring), expected.float(), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("scale", [1e-25, 1e-3, 1.0, 65000.0, 1e30])
def test_the_ring_rounds_far_less_than_fp16_at_any_scale(make, device, scale):
    windows = functional.leaky_relu(torch.randn(27, 4, 5, 6, 48), 0.01).half().to(device)
    weights, blending = torch.rand(27, 4, 5, 6, device=device) ** 4, make(48)
    ring, narrow = torch.zeros_like(windows[0], dtype=blending.dtype), torch.zeros_like(windows[0])
    for x, weight in zip(windows, weights, strict=True):
        blending.blend(ring, Features.of(x), weight * scale, (0, 0, 0))
        narrow = (narrow + x * weight[..., None]).half()
    expected = (windows.double() * weights[..., None]).sum(0)
    assert relative_error(blending.sums(ring).double() / scale, expected) < relative_error(narrow, expected) / 4


@pytest.mark.parametrize("sign", [1, -1])
def test_sums_just_below_a_power_of_two_keep_their_sign(make, device, sign):
    weights = (1 - torch.arange(600, device=device) * 2.0**-22).view(6, 10, 10)
    x, blending = torch.full((6, 10, 10, 8), sign * 4.0, device=device).half(), make(8)
    blending.blend(ring := torch.zeros_like(x, dtype=blending.dtype), Features.of(x), weights, (0, 0, 0))
    torch.testing.assert_close(blending.sums(ring), x * weights[..., None], atol=0, rtol=1e-4)


@pytest.mark.parametrize("scale", [1.0, 1e9])
def test_a_window_that_was_redone_in_fp32_joins_the_ring(make, device, scale):
    x, blending = torch.randn(3, 4, 5, 48, device=device) * scale, make(48)
    assert relative_error(blending.sums(ring_of(blending, x)), x) < 3e-4


@pytest.mark.parametrize("check", [float("inf"), float("-inf"), float("nan")])
def test_a_window_that_is_not_finite_stays_out_of_the_blend(make, device, check):
    (before, x), blending = random(device, 2, 3, 4, 5, 48), make(48)
    ring, features = ring_of(blending, before), Features(x, torch.tensor(check, device=device))
    blending.blend(ring, features, random(device, 3, 4, 5).float(), (0, 0, 0))
    assert torch.equal(ring, ring_of(blending, before))


@pytest.mark.parametrize(("classes", "dtype"), [(1, torch.uint8), (117, torch.uint8), (140, torch.int16)])
@pytest.mark.parametrize("axis", range(3))
def test_labels_take_the_first_largest_logit_above_zero(make, device, classes, dtype, axis):
    # Small whole numbers make exact ties, and logits of exactly 0.
    sums, vectors = (torch.randint(-1, 2, shape).float() for shape in ((9, 11, 13, 48), (classes, 48)))
    sums[3], blending = 0, make(48)
    ids, logits = (torch.randperm(classes) + 100).to(dtype), sums.narrow(axis, 2, 6) @ vectors.T
    slab = ring_of(blending, sums.half().to(device)).narrow(axis, 2, 6)
    labels = blending.choose(slab, vectors.to(device), ids.to(device))
    assert labels.dtype == dtype
    assert torch.equal(labels.cpu(), torch.where(logits.amax(-1) > 0, ids[logits.argmax(-1)], 0))
    assert torch.equal(blending.sums(slab).cpu(), sums.narrow(axis, 2, 6))
