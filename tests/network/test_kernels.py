"""On a GPU where there is one, and otherwise under Triton's interpreter."""

import pytest
import torch
from torch.nn import functional
from vista3d_trt.scripts.config.settings import REWRITES
from vista3d_trt.scripts.network.features import FeatureNet

from tests.networks import FULL, SMALL, overflowing_network, relative_error, shared_network

pytest.importorskip("triton")

from vista3d_trt.scripts.network.fused import FusedNet
from vista3d_trt.scripts.network.kernels import ends, hopper, norm, slab

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SHAPES = [
    (5, 7, 9, 48),
    (3, 1, 11, 8),
    (4, 6, 3, 96),
    (2, 3, 5, 192),
    pytest.param((65, 47, 51, 48), marks=pytest.mark.gpu),
]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def random(*shape, scale=1.0):
    return ((torch.rand(shape) * 1.5 - 0.5) * scale).half().to(DEVICE)


def zero_moments(channels):
    return torch.zeros(2, channels, dtype=torch.float64, device=DEVICE)


def assert_moments(moments, x, tolerance=1e-5):
    x = x.double().flatten(0, 2)
    assert relative_error(moments[0], x.sum(0)) < tolerance
    assert relative_error(moments[1], x.square().sum(0)) < tolerance


def first(x):
    return x.permute(3, 0, 1, 2)[None].double()


def last(x):
    return x[0].permute(1, 2, 3, 0)


def pad(x):
    return functional.pad(x, (0, 0, 1, 1))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("scale", [1.0, 65000.0])
@pytest.mark.parametrize("padded", [False, True])
def test_norm_sum_and_activation(shape, scale, padded):
    x, skip, moments = random(*shape, scale=scale), random(*shape), zero_moments(shape[3])
    weight, bias = random(shape[3]).float(), random(shape[3]).float()
    norm.measure(x, moments)
    assert_moments(moments, x)
    result = norm.normalize(x, moments, (weight, bias), 1e-5, 0.01, padded, pad(skip))
    normed = last(functional.instance_norm(first(x), weight=weight.double(), bias=bias.double()))
    expected = functional.leaky_relu(normed + skip, 0.01)
    torch.testing.assert_close(result, (pad(expected) if padded else expected).half(), atol=1e-3, rtol=2e-3)


def test_norm_of_values_far_from_zero_and_of_a_constant():
    x, moments = random(8, 8, 9, 16, scale=30) + 1000, zero_moments(16)
    x[..., 0] = 0
    norm.measure(x, moments)
    expected = last(functional.instance_norm(first(x))).relu()
    assert relative_error(norm.normalize(x, moments, None, 1e-5, 0.0, False), expected) < 5e-3


@pytest.mark.parametrize("shape", SHAPES)
def test_sum_with_its_statistics(shape):
    x, skip, moments = random(*shape, scale=32000), random(*shape, scale=32000), zero_moments(shape[3])
    expected = x + skip
    assert torch.equal(norm.add(x, skip, moments), expected)
    assert_moments(moments, expected)


@pytest.mark.parametrize("shape", SHAPES)
def test_depth_to_space_sum(shape):
    a, b, c, channels = shape
    phases, skip = random(a + 1, b + 1, c + 1, 8 * channels), random(2 * a, 2 * b, 2 * c, channels)
    spread = phases[1:, 1:, 1:].view(a, b, c, 2, 2, 2, channels).permute(0, 3, 1, 4, 2, 5, 6).reshape(skip.shape)
    expected = spread + skip
    assert torch.equal(norm.add(phases, skip, None), expected)


@pytest.mark.parametrize("shape", SHAPES[:2] + SHAPES[4:])
def test_first_and_last_convolution(shape):
    channels = shape[3]
    window, weight, moments = random(*shape[:3]), random(channels, 1, 3, 3, 3), zero_moments(channels)
    expected = last(functional.conv3d(window[None, None].double(), weight.double(), padding=1))
    assert relative_error(ends.stem(functional.pad(window, (1, 1) * 3), weight, moments), expected) < 1e-3
    assert_moments(moments, expected)

    x, weight, bias = random(*shape), random(channels, channels, 1, 1, 1), random(channels)
    expected = last(functional.conv3d(first(x), weight.double(), bias.double()))
    assert relative_error(ends.head(x, weight, bias, padded=True), pad(expected)) < 1e-3


@pytest.mark.parametrize("channels", hopper.GROUPS)
def test_the_hopper_convolution_compiles(channels):
    pytest.importorskip("cuda.bindings")
    assert hopper.compile_for(channels).startswith(b"\x7fELF")


needs_hopper = pytest.mark.skipif(not hopper.runs_on(DEVICE), reason="needs an H100 or an H200")


@needs_hopper
@pytest.mark.parametrize("channels", hopper.GROUPS)
@pytest.mark.parametrize("size", [(1, 1, 1), (2, 8, 16), (7, 9, 17), (37, 23, 5), (9, 100, 190), (64, 64, 64)])
@pytest.mark.parametrize("scale", [None, 1.0, 65000.0], ids=["no norm", "norm", "near the limit"])
def test_the_hopper_convolution(channels, size, scale):
    x, weight = random(*size, channels, scale=scale or 1), (random(channels, channels, 3, 3, 3) - 0.25) / 8
    source, moments, affine, skip, measured = first(x), None, None, None, zero_moments(channels)
    if scale and size != (1, 1, 1):
        norm.measure(x, moments := zero_moments(channels))
        affine, skip = (random(channels).float(), random(channels).float()), random(*size, channels, scale=scale)
        source = functional.leaky_relu(functional.instance_norm(source, None, None, *(a.double() for a in affine)), 0.1)
    expected = last(functional.conv3d(source, weight.double(), padding=1)) + (0 if skip is None else skip)
    slope = 1.0 if moments is None else 0.1
    result = hopper.convolve(x, hopper.pack(weight), moments, affine, 1e-5, slope, skip, measured)
    torch.testing.assert_close(result.double(), expected, atol=5e-3, rtol=2e-3)
    assert_moments(measured, result)


@needs_hopper
def test_an_overflow_in_the_hopper_convolution_spoils_all_that_follows():
    x, weights, moments = random(4, 8, 16, 48), hopper.pack(random(48, 48, 3, 3, 3)), zero_moments(48)
    x[2, 3, 4] = 60000
    y = hopper.convolve(x, weights, None, None, 0.0, 1.0, None, moments)
    assert y.isinf().any()
    assert hopper.convolve(y, weights, moments, None, 1e-5, 0.0, None, None).isnan().all()


@pytest.mark.parametrize("check", [3.0, float("inf"), float("-inf"), float("nan")])
def test_blend_adds_only_finite_windows_and_only_where_they_lie(check):
    ring, features, weights = random(9, 10, 13, 48).float(), random(5, 7, 9, 48), random(5, 7, 9).float()
    expected = ring.clone()
    if check == 3.0:
        expected[1:6, 2:9, 3:9] += features[:, :, 3:] * weights[:, :, 3:, None]
    slab.blend(ring[1:6, 2:9, 3:9], features[:, :, 3:], weights[:, :, 3:], torch.tensor(check, device=DEVICE))
    torch.testing.assert_close(ring, expected)


@pytest.mark.parametrize(("classes", "dtype"), [(1, torch.uint8), (117, torch.uint8), (140, torch.int16)])
def test_labels_take_the_first_largest_logit_above_zero(classes, dtype):
    # Small whole numbers make exact ties, and logits of exactly 0.
    ring, vectors = (torch.randint(-1, 2, shape, device=DEVICE).float() for shape in ((5, 7, 9, 48), (classes, 48)))
    ring[0] = 0
    ids, labels = (torch.randperm(classes) + 100).to(DEVICE, dtype), torch.ones(5, 7, 11, dtype=dtype, device=DEVICE)
    logits = (ring[:, :, 2:] @ vectors.T).cpu()
    expected = labels.cpu().clone()
    expected[:, :, 1:8] = torch.where(logits.amax(-1) > 0, ids.cpu()[logits.argmax(-1)], 0)
    slab.choose(ring[:, :, 2:], vectors, ids, labels[:, :, 1:8])
    assert torch.equal(labels.cpu(), expected)


@pytest.mark.parametrize(
    ("name", "size", "branch", "off"),
    [
        (SMALL, (8, 12, 20), "classes", set()),
        (SMALL, (12, 4, 8), "clicks", set()),
        (SMALL, (8, 12, 20), "classes", {"paired", "subpixel", "stem"}),
        pytest.param(FULL, (48, 80, 112), "classes", set(), marks=pytest.mark.gpu),
        pytest.param(FULL, (48, 80, 112), "classes", {"hopper"}, marks=pytest.mark.gpu),
    ],
)
def test_the_fused_network_is_the_plain_one(name, size, branch, off):
    net, window = FeatureNet(shared_network(name), branch), torch.rand(size)
    result = FusedNet(net, DEVICE, REWRITES - off, {})(window.half().to(DEVICE)[..., None])
    assert relative_error(result, last(net(window[None, None]))) < 0.01


def test_an_overflow_anywhere_reaches_the_output():
    fused = FusedNet(FeatureNet(overflowing_network(), "classes"), DEVICE, REWRITES, {})
    window = torch.rand(8, 8, 8, 1, device=DEVICE).half()
    assert fused(window / 20).isfinite().all()
    assert not fused(window / 20 + 0.9).isfinite().any()
