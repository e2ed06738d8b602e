"""A seeded, CT-like abdomen whose labels are known exactly.

Each organ has its own brightness, further apart than in a patient, so that a very small network can learn them.
The vertebra holds a denser lesion, which is no class: only a click finds it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_AIR_HU = -1000
_WALL_HU = -50
_FAT_HU = -110
_NOISE_HU = 10


class _Organ(NamedTuple):
    """An ellipsoid, in RAS coordinates that run from -1 to 1 across the field of view."""

    class_id: int
    name: str
    hu: int
    centre: tuple[float, float, float]
    radii: tuple[float, float, float]
    turn: float = 0.0
    """About the body's long axis, in radians."""


# Later organs are drawn over earlier ones.
_ORGANS = (
    _Organ(1, "liver", 100, (0.38, 0.22, 0.30), (0.42, 0.36, 0.58), -0.6),
    _Organ(12, "stomach", 20, (-0.33, 0.36, 0.25), (0.27, 0.21, 0.45), 0.4),
    _Organ(3, "spleen", 175, (-0.62, -0.08, 0.36), (0.14, 0.28, 0.40), 0.2),
    _Organ(5, "right kidney", 250, (0.42, -0.36, -0.22), (0.15, 0.19, 0.44), -0.4),
    _Organ(14, "left kidney", 330, (-0.38, -0.38, -0.12), (0.15, 0.19, 0.44), 0.4),
    _Organ(6, "aorta", 430, (-0.09, -0.06, 0.0), (0.085, 0.105, 4.0)),
    _Organ(37, "vertebrae L1", 750, (0.02, -0.42, 0.05), (0.16, 0.19, 0.32)),
)
ORGANS = {organ.class_id: organ.name for organ in sorted(_ORGANS)}
"""The phantom's organs under VISTA3D's class ids."""
_VERTEBRA = 37
_LESION = _Organ(255, "lesion", 1100, (0.02, -0.42, 0.05), (0.09, 0.11, 0.15))
LESION_ID = _LESION.class_id


def make_phantom(
    seed: int,
    shape: Sequence[int] = (104, 84, 60),
    spacing: Sequence[float] = (1.6, 1.6, 2.0),
    label_lesion: bool = False,
) -> tuple[NDArray[np.int16], NDArray[np.uint8], NDArray[np.float64]]:
    """(X, Y, Z) HU, (X, Y, Z) labels, both in Fortran order, and the affine from voxels to RAS millimetres.

    The body fills the field of view. The seed sets each organ's place, size, outline and brightness, and the noise.
    The lesion is labelled as vertebra, or as `LESION_ID` with `label_lesion`.
    """
    rng = np.random.default_rng(seed)
    x, y, z = ((np.arange(size, dtype=np.float32) + 0.5) * (2 / size) - 1 for size in shape)
    labels = np.zeros(tuple(shape), np.uint8, order="F")
    organ_hu = np.zeros(256, np.float32)
    for organ in _ORGANS:
        _draw(labels, organ, (x, y, z), rng)
        organ_hu[organ.class_id] = organ.hu + rng.uniform(-8, 8)
    is_vertebra = labels == _VERTEBRA
    with_lesion = labels.copy("F")
    _draw(with_lesion, _LESION, (x, y, z), np.random.default_rng([seed, LESION_ID]))
    np.copyto(with_lesion, labels, where=~is_vertebra)
    organ_hu[LESION_ID] = _LESION.hu

    width, depth = rng.uniform(0.90, 0.97), rng.uniform(0.82, 0.92)
    radius = (np.abs(x / width) ** 2.5 + np.abs(y[:, None] / depth) ** 2.5) ** 0.4
    body = np.select([radius < 0.92, radius < 1], [_FAT_HU, _WALL_HU], _AIR_HU).astype(np.float32)
    image = np.empty(labels.shape, np.int16, order="F")
    for plane, ids in zip(image.T, with_lesion.T, strict=True):
        noise = rng.standard_normal(ids.shape, np.float32) * _NOISE_HU
        plane[...] = np.rint(np.where(ids, organ_hu[ids], body) + noise)

    affine = np.diag([*spacing, 1.0])
    affine[:3, 3] = -(np.array(shape) - 1) * spacing / 2
    return image, with_lesion if label_lesion else labels, affine


def _draw(
    labels: NDArray[np.uint8], organ: _Organ, axes: Sequence[NDArray[np.floating]], rng: np.random.Generator
) -> None:
    centre = organ.centre + rng.uniform(-0.03, 0.03, 3)
    radii = organ.radii * rng.uniform(0.88, 1.1, 3)
    turn = organ.turn + rng.uniform(-0.2, 0.2)
    phase = rng.uniform(0, 2 * np.pi, 3)

    reach = 1.15 * np.array([radii[:2].max(), radii[:2].max(), radii[2]])
    box = [slice(*np.searchsorted(axis, [c - r, c + r])) for axis, c, r in zip(axes, centre, reach, strict=True)]
    dx, dy = axes[0][box[0]] - centre[0], axes[1][box[1], None] - centre[1]
    u = (dx * np.cos(turn) + dy * np.sin(turn)) / radii[0]
    v = (dy * np.cos(turn) - dx * np.sin(turn)) / radii[1]
    across = u**2 + v**2
    lumps = 0.2 * np.sin(2.5 * u + phase[0]) * np.sin(2.5 * v + phase[1])
    for plane, height in zip(labels[tuple(box)].T, axes[2][box[2]], strict=True):
        w = (height - centre[2]) / radii[2]
        plane[across + lumps * np.sin(2.5 * w + phase[2]) < 1 - w**2] = organ.class_id
