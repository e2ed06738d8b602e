import json
import operator

import numpy as np
from vista3d_trt.scripts.editing.brush import Stroke
from vista3d_trt.scripts.editing.mask import Mask
from vista3d_trt.scripts.volumes.volume import Volume

SHAPE = (70, 33, 40)


def array_of(mask, shape=SHAPE):
    inside = np.zeros(shape, bool)
    mask.paint(inside, True)
    return inside


def random_mask(rng):
    corner = rng.integers(SHAPE)
    part = rng.random(rng.integers(1, np.subtract(SHAPE, corner) + 1)) < rng.choice([0.001, 0.5, 1])
    whole = np.zeros(SHAPE, bool)
    whole[tuple(map(slice, corner, corner + part.shape))] = part
    return Mask.of(part, corner.tolist()), whole


def test_masks_behave_as_boolean_arrays_do():
    rng = np.random.default_rng(0)
    for _ in range(25):
        (first, first_array), (second, second_array) = random_mask(rng), random_mask(rng)
        for operation in (operator.or_, operator.and_, operator.xor):
            assert operation(first, second) == Mask.of(operation(first_array, second_array))
        assert np.array_equal(array_of(first - second), first_array & ~second_array)
        assert first.count == first_array.sum() and bool(first) == first_array.any()
        assert Mask.decode(json.loads(json.dumps(first.encode()))) == first
        by_label = Mask.by_label(np.where(first_array, 300, second_array * 2).astype(np.uint16))
        assert (by_label.get(300, Mask()), by_label.get(2, Mask())) == (first, second - first)


def test_a_stroke_covers_the_voxels_within_its_radius_in_millimetres():
    rng, spacing = np.random.default_rng(0), np.array([0.8, 1.1, 2.5])
    volume = Volume(np.zeros(SHAPE, np.int16, order="F"), np.diag([*-spacing, 1]), "scan")
    centres = np.indices(SHAPE).transpose(1, 2, 3, 0) * spacing
    for _ in range(3):
        start, end = rng.uniform(-5, 45, (2, 3))
        samples = np.linspace(start, end, 60) * spacing
        distance = np.min([np.linalg.norm(centres - sample, axis=-1) for sample in samples], axis=0)
        covered = array_of(Stroke([start, end], 6).cover(volume))
        assert covered[distance <= 6].all() and not covered[distance > 6.1].any()
    assert np.argwhere(array_of(Stroke([(3, 4, 5.2)], 0.1, axis=2).cover(volume))).tolist() == [[3, 4, 5]]
    assert not Stroke([(-90, 4, 5), (-50, 400, 5)], 3).cover(volume)
