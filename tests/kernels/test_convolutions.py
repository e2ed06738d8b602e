"""Each convolution, against float64."""

from functools import partial

import pytest
import torch
from torch.nn import functional
from vista3d_trt.scripts.kernels import plain
from vista3d_trt.scripts.kernels.marching import Marching, marches_for
from vista3d_trt.scripts.kernels.tiled import Tiled, tiles_for
from vista3d_trt.scripts.kernels.values import IDENTITY, Norm

from tests.kernels.tensors import assert_moments, first, last, norm_of, normalised, random, zero_moments

HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
KINDS = ("same", "down", "up")
TILES = {tile for kind in KINDS for n in (48, 96) for own in (False, True) for tile in tiles_for(kind, 48, n, own)}
SCALES = pytest.mark.parametrize("scale", [None, 60000.0], ids=["alone", "with norm and sum, near the limit"])
needs_hopper = pytest.mark.skipif(not HOPPER, reason="needs an H100 or an H200")


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def check(make, device, kind, size, inputs, outputs, scale):
    normalises = scale and kind == "same" and size != (1, 1, 1)
    x = random(device, *size, inputs, scale=scale if normalises else 1)
    weight = (random(device, *((inputs, outputs) if kind == "up" else (outputs, inputs)), 3, 3, 3) - 0.25) / inputs**0.5
    norm = norm_of(x) if normalises else IDENTITY
    source = first(normalised(x, norm) if normalises else x)
    if kind == "up":
        expected = last(functional.conv_transpose3d(source, weight.double(), None, 2, 1, 1))
    else:
        expected = last(functional.conv3d(source, weight.double(), None, 1 + (kind == "down"), 1))
    skip = scale and random(device, *expected.shape, scale=scale)
    expected += 0 if skip is None else skip
    result = make(weight)(x, norm, skip, moments := zero_moments(outputs, device))
    torch.testing.assert_close(result.double(), expected, atol=5e-3, rtol=2e-3)
    assert_moments(moments, result)


@pytest.mark.parametrize("tile", sorted(TILES, key=repr), ids=lambda tile: "-".join(map(str, vars(tile).values())))
@pytest.mark.parametrize(
    ("size", "inputs", "groups"),
    [
        ((5, 9, 3), 32, 1),
        ((1, 2, 17), 16, 2),
        ((2, 1, 3), 64, 1),
        on_gpu((1, 1, 1), 48, 1),
        on_gpu((8, 8, 8), 768, 4),
        on_gpu((37, 23, 5), 96, 2),
        on_gpu((9, 50, 95), 48, 1),
    ],
)
@SCALES
def test_the_tiled_convolution(device, tile, size, inputs, groups, scale):
    if device.type == "cuda" and not tile.program.runs_on(torch.cuda.get_device_capability()):
        pytest.skip("this GPU lacks its instructions")
    check(
        lambda weight: Tiled(tile, weight), device, tile.kind, size, inputs, groups * tile.columns >> tile.pairs, scale
    )


@needs_hopper
@pytest.mark.parametrize("march", marches_for(48) + marches_for(96), ids=repr)
@pytest.mark.parametrize("size", [(1, 1, 1), (2, 8, 16), (7, 9, 17), (37, 23, 5), (9, 100, 190), (64, 64, 64)])
@SCALES
def test_the_marching_convolution(device, march, size, scale):
    check(partial(Marching, march), device, "same", size, march.channels, march.channels, scale)


@needs_hopper
@pytest.mark.parametrize("size", [(1, 1, 1), (7, 9, 17), (37, 23, 5)])
@pytest.mark.parametrize("march", marches_for(48, head=True), ids=repr)
def test_the_marching_convolution_with_the_head(device, march, size):
    (x, skip), weight = random(device, 2, *size, 48), (random(device, 48, 48, 3, 3, 3) - 0.25) / 8
    head = (random(device, 48, 48, 1, 1, 1) - 0.25) / 4, random(device, 48)
    summed = functional.conv3d(first(x), weight.double(), padding=1) + first(skip)
    expected = last(functional.conv3d(summed, *(tensor.double() for tensor in head)))
    result = Marching(march, weight, *head)(x, IDENTITY, skip, None)
    torch.testing.assert_close(result.double(), expected, atol=5e-3, rtol=2e-3)


@pytest.mark.parametrize("kind", KINDS)
@SCALES
def test_the_twin(device, kind, scale):
    check(lambda weight: plain.Library(kind, weight, plain.Sums()), device, kind, (5, 9, 3), 16, 8, scale)


@pytest.mark.parametrize(
    "make",
    [
        lambda weight: plain.Library("same", weight, plain.Sums()),
        lambda weight: Tiled(tiles_for("same", 48, 48, False)[0], weight),
        *(pytest.param(partial(Marching, march), marks=needs_hopper) for march in marches_for(48)),
    ],
    ids=["twin", "tiled", "marching", "winograd"],
)
def test_an_overflow_spoils_all_that_follows(device, make):
    x, convolve = random(device, 4, 8, 8, 48), make(random(device, 48, 48, 3, 3, 3))
    x[2, 3, 4] = 60000
    y = convolve(x, IDENTITY, None, moments := zero_moments(48, device))
    assert y.isinf().any()
    assert convolve(y, Norm(moments, slope=0.0), None, None).isnan().all()
