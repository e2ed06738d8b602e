import numpy as np
import pytest
from vista3d_trt.scripts.anatomy.classes import class_names
from vista3d_trt.scripts.demo.phantom import ORGANS, make_phantom


def test_the_organs_carry_their_real_class_ids():
    assert len(ORGANS) >= 6
    assert ORGANS.items() <= dict(class_names()).items()


def test_the_seed_alone_decides_the_phantom():
    first, again, other = make_phantom(1), make_phantom(1), make_phantom(2)
    for part in (0, 1):
        assert np.array_equal(first[part], again[part])
        assert not np.array_equal(first[part], other[part])


@pytest.mark.parametrize(("shape", "spacing"), [((40, 30, 20), (2, 3, 4)), ((33, 90, 41), (0.8, 0.8, 1.5))])
def test_any_grid_holds_every_organ_on_its_own_side(shape, spacing):
    image, labels, affine = make_phantom(3, shape, spacing)
    assert (image.shape, image.dtype, labels.shape, labels.dtype) == (shape, np.int16, shape, np.uint8)
    assert np.array_equal(affine[:3, :3], np.diag(spacing))
    assert set(np.unique(labels)) == {0, *ORGANS}
    assert abs(image[0, 0].mean() + 1000) < 10
    right = {name: np.nonzero(labels == class_id)[0].mean() > shape[0] / 2 for class_id, name in ORGANS.items()}
    assert right["liver"] and right["right kidney"] and not right["spleen"] and not right["left kidney"]
