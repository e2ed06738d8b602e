import numpy as np
import pytest
from scipy import ndimage
from skimage.measure import grid_points_in_poly
from vista3d_trt.scripts.outputs.contours import trace


@pytest.mark.parametrize("density", [0, 0.1, 0.4, 0.6, 0.75, 0.9, 1])
def test_one_polygon_for_each_island_gives_back_any_mask(density):
    rng = np.random.default_rng(round(100 * density))
    for _ in range(60):
        mask = rng.random(rng.integers(1, 20, 2)) < density
        polygons = trace(mask)
        assert len(polygons) == ndimage.label(mask)[1]
        # A sum, so no polygon may cover another.
        assert np.array_equal(sum((grid_points_in_poly(mask.shape, one) for one in polygons), 0 * mask), mask)
        for polygon in polygons:
            assert mask[*np.rint(polygon).astype(int).T].all()
            assert len(np.unique(polygon, axis=0)) == len(polygon)
        area = sum(abs(np.dot(y, np.roll(x, 1)) - np.dot(x, np.roll(y, 1))) / 2 for y, x in map(np.transpose, polygons))
        assert area == pytest.approx(mask.sum(), rel=0.04)
