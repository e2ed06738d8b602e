import numpy as np
import pytest
from vista3d_trt.scripts.server import runs
from vista3d_trt.scripts.server.runs import Runs
from vista3d_trt.scripts.volumes import slabs
from vista3d_trt.scripts.volumes.label_map import LabelMap

from tests.server.running import runs_in


@pytest.mark.parametrize("seed", range(40))
def test_runs_hold_exactly_what_changed_in_any_box(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    for module in (slabs, runs):
        monkeypatch.setattr(module, "SLAB_VOXELS", int(rng.choice([7, 100, 10_000])))
    shape, ids = tuple(rng.integers(1, 14, 3).tolist()), np.array([0, 3, 255], np.uint8)
    ids = np.array([0, 3, 500], np.uint16) if seed % 2 else ids

    def random_box():
        return tuple(slice(*sorted(rng.choice(size + 1, 2, replace=False).tolist())) for size in shape)

    before, under, over = (np.asfortranarray(rng.choice(ids, shape, p=[0.7, 0.2, 0.1])) for _ in range(3))
    box, own = random_box(), random_box()
    new, dense = LabelMap(shape, own, over[own], under if seed % 3 else None), under * (seed % 3 > 0)
    dense[own] = over[own]
    assert np.array_equal(new.array(), dense) and new.array().flags.f_contiguous
    expected, labels = before.copy(), before.copy("F")
    expected[box] = dense[box]

    packed = Runs.overwriting(labels, box, new).packed
    assert np.array_equal(labels, expected)
    difference = (before ^ expected).ravel("F")
    sent = [(start + at, value) for start, length, value in runs_in(packed) for at in range(length)]
    assert sent == [(place, difference[place]) for place in np.flatnonzero(difference)]
    Runs.unpacked(packed).toggle(labels)
    assert np.array_equal(labels, before)
    Runs.of(before).toggle(labels)
    assert not labels.any()
