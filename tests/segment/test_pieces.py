import numpy as np
import pytest
import torch
from skimage.measure import label
from vista3d_trt.scripts.segment.pieces import MaskPieces


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("density", [0.0, 0.03, 0.08, 0.11, 0.3, 1.0])
@pytest.mark.parametrize("seed", range(3))
def test_pieces_are_those_of_scikit_image(seed, density, device):
    rng = np.random.default_rng(seed)
    mask = rng.random(rng.integers(1, 30, 3)) < density
    expected, pieces = label(mask, connectivity=3), MaskPieces(torch.from_numpy(np.stack([~mask, mask])).to(device))
    points, found = rng.integers(0, mask.shape, (20, 3)).tolist(), []
    for point in points:
        around = (expected[tuple(slice(max(p - m, 0), p + m + 1) for p in point)].max() for m in range(3))
        found.append(next((name for name in around if name), -1))
        assert np.array_equal(pieces.at([[], [point]], margin=2)[1].cpu().numpy(), expected == found[-1])
        assert pieces.at([[], [point]]).any() == mask[tuple(point)]
    assert np.array_equal(pieces.at([points, points], margin=2)[1].cpu().numpy(), np.isin(expected, found))
    assert not pieces.at([[], []]).any()
