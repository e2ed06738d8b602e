import numpy as np
import pytest
import torch
from monai.metrics import compute_dice, compute_hausdorff_distance, compute_surface_dice
from vista3d_trt.scripts.evaluation.metrics import compare_masks

from tests.networks import smooth_noise
from tests.volumes.scans import turned


@pytest.mark.parametrize("seed", range(6))
def test_the_metrics_equal_monais_on_anisotropic_grids(seed):
    rng = np.random.default_rng(seed)
    spacing = [0.7, 1.0, 2.0] if seed == 0 else rng.uniform(0.5, 4, 3).tolist()
    shape = tuple(rng.integers(9, 24, 3).tolist())
    truth = smooth_noise(shape, seed) > 0.55
    result = smooth_noise(shape, seed) + 0.6 * smooth_noise(shape, seed + 9) > 0.85
    pair = result[None, None], truth[None, None]
    axes = turned(np.diag([*spacing, 1]), *rng.uniform(-1, 1, 3))[:3, :3]

    ours = compare_masks(result.numpy(), truth.numpy(), axes, tolerance_mm=2.0)
    assert 0 < ours.dice == pytest.approx(float(compute_dice(*pair)), rel=1e-6)
    assert ours.surface_dice == pytest.approx(
        float(compute_surface_dice(*pair, [2.0], True, spacing=spacing)), rel=1e-6
    )
    hd95 = compute_hausdorff_distance(*pair, True, percentile=95, spacing=spacing)
    assert ours.hd95_mm == pytest.approx(float(hd95), rel=1e-5)
    assert ours.truth_volume_ml == pytest.approx(float(torch.sum(truth)) * np.prod(spacing) / 1000)


def test_an_absent_structure_has_no_distance():
    full, empty = np.ones((2, 1, 5), bool), np.zeros((2, 1, 5), bool)
    assert compare_masks(full, empty, np.eye(3), 1) == (0, 0, None, 0.01, 0)
    assert compare_masks(empty, empty, np.eye(3), 1) == (None, None, None, 0, 0)
    assert compare_masks(full, full, np.eye(3), 0) == (1, 1, 0, 0.01, 0.01)
