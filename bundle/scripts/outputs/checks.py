"""Checks of a result's anatomy that need no truth: sides, order, the sequence of vertebrae, and organs in one piece."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from nibabel.affines import apply_affine
from numpy.typing import NDArray

from ..anatomy.classes import find_class
from ..anatomy.layout import DIRECTIONS, SINGLE_ORGANS, VERTEBRAE, Direction, usual_pairs
from .pieces import Pieces, coarse_steps, find_pieces

_SMALLEST_ML = 1.0
"""The least volume of a piece that counts. A smaller one says nothing about where a structure lies."""
_MARGIN_MM = 5.0
"""How far two centres must lie in the wrong order to be reported."""
_SECOND_PIECE_SHARE = 0.1
"""The share of an organ's largest piece from which a second piece is a split, and not a speck."""
_EXAMPLES = 3


class _Organ(NamedTuple):
    """A structure that was found in the coarse copy of the label map."""

    name: str
    pieces: NDArray[np.intp]
    """The numbers of its connected pieces, the largest first."""
    centre: NDArray[np.float64]
    """The centre of its largest piece, in RAS millimetres."""


def load_anatomy() -> None:
    """Work out the usual order of structures now, and not in the first check."""
    for direction in DIRECTIONS:
        usual_pairs(direction.axis)


def check_anatomy(organs: NDArray[Any], affine: NDArray[np.float64], names: Mapping[int, str]) -> tuple[str, ...]:
    """Sentences on what is unusual in an (X, Y, Z) label map of organs. Structures are known by their names.

    This runs on every result, so it looks only at a coarse copy.
    """
    steps = coarse_steps(organs.shape, affine)
    coarse_affine = affine @ np.diag([*steps, 1])
    sample_ml = abs(float(np.linalg.det(coarse_affine[:3, :3]))) / 1000
    pieces = find_pieces(organs[:: steps[0], :: steps[1], :: steps[2]])

    # Both go by VISTA3D's id for the name, whatever the label's own value.
    found: dict[int, _Organ] = {}
    absent: dict[int, str] = {}
    for label, name in names.items():
        class_id = find_class(name)
        if class_id is None:
            continue
        own = pieces.of(label)
        if not own.size:
            absent[class_id] = name
        elif pieces.sizes[own[0]] * sample_ml >= _SMALLEST_ML:
            found[class_id] = _Organ(name, own, apply_affine(coarse_affine, pieces.centres[own[0]]))

    findings = [finding for direction in DIRECTIONS for finding in _out_of_place(found, direction)]
    return (*findings, *_out_of_sequence(found, absent), *_split(found, pieces, sample_ml))


def _out_of_place(found: Mapping[int, _Organ], direction: Direction) -> list[str]:
    """A sentence if structures lie in an unusual order along one axis."""
    axis = direction.axis
    pairs = [(found[higher], found[lower]) for higher, lower in usual_pairs(axis) if {higher, lower} <= found.keys()]
    wrong = [
        f"{higher.name} lies {direction.lower} {lower.name}"
        for higher, lower in pairs
        if higher.centre[axis] < lower.centre[axis] - _MARGIN_MM
    ]
    if not wrong:
        return []
    meaning = direction.if_reversed if 2 * len(wrong) > len(pairs) else "Structures lie in an unusual order"
    return [f"{meaning}: {_some(wrong)}."]


def _out_of_sequence(found: Mapping[int, _Organ], absent: Mapping[int, str]) -> list[str]:
    """Sentences on vertebrae that lie in the wrong order, or are missing between two others."""
    present = [class_id for class_id in VERTEBRAE if class_id in found]
    wrong = []
    missing = []
    for upper, lower in pairwise(present):
        if found[upper].centre[2] < found[lower].centre[2]:
            wrong.append(f"{found[upper].name} lies below {found[lower].name}")
        between = VERTEBRAE[VERTEBRAE.index(upper) + 1 : VERTEBRAE.index(lower)]
        missing += [absent[class_id] for class_id in between if class_id in absent]
    findings = []
    if wrong:
        findings.append(f"The vertebrae are out of sequence: {_some(wrong)}.")
    if missing:
        findings.append(f"The spine has a gap: no voxel of {_some(missing)}.")
    return findings


def _split(found: Mapping[int, _Organ], pieces: Pieces, sample_ml: float) -> list[str]:
    """A sentence for each single organ that has a second large piece."""
    findings = []
    single = {find_class(name) for name in SINGLE_ORGANS}
    for class_id, organ in found.items():
        if class_id not in single:
            continue
        volumes = pieces.sizes[organ.pieces] * sample_ml
        large = organ.pieces[volumes >= max(_SECOND_PIECE_SHARE * volumes[0], _SMALLEST_ML)]
        if len(large) > 1 and not _may_join_outside(pieces, large):
            sizes = _some([f"{volume:,.0f} ml" for volume in volumes[: len(large)]])
            findings.append(f"{organ.name[0].upper()}{organ.name[1:]} is in {len(large)} pieces, of about {sizes}.")
    return findings


def _may_join_outside(pieces: Pieces, numbers: NDArray[np.intp]) -> bool:
    """Whether all these pieces reach one face of the scan, beyond which they may be connected."""
    faces = [(axis, index) for axis in range(3) for index in (0, -1)]
    return any(all(pieces.reaches(number, *face) for number in numbers) for face in faces)


def _some(items: list[str]) -> str:
    """The first few items, and how many more there are."""
    listed = ", ".join(items[:_EXAMPLES])
    return f"{listed}, and {len(items) - _EXAMPLES} more" if len(items) > _EXAMPLES else listed
