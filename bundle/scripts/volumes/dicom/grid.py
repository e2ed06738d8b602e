"""The even grid that a stack of slices lies on, or is resampled to."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...common.errors import InputError
from ..geometry import LPS_TO_RAS, check_affine, is_sheared
from .stacks import MAX_SIDEWAYS, Stack, heights, sideways

# How far a slice may lie from its place on an even grid, in voxels. Rounded positions stay below the limit;
# a missing slice moves some slice by a third of a voxel at least.
_NOTED_OFFSET, _MAX_OFFSET = 0.02, 0.2
_SAME_GAP = 1.25
"""The ratio up to which two gaps are one spacing, with rounded positions."""


def find_grid(path: Path, stack: Stack) -> tuple[NDArray[np.float64], NDArray[np.float64], list[str]]:
    """The grid's RAS affine, the fractional index of each slice on its last axis, and warnings."""
    positions = np.array([place[0].position for place in stack])
    along = heights(stack)
    gaps, share = np.diff(along), (along - along[0]) / (along[-1] - along[0])
    span = positions[-1] - positions[0]
    lps = np.eye(4)
    lps[:3] = np.column_stack([*stack[0][0].steps, span / len(gaps), positions[0]])
    check_affine(path, lps)

    if (shift := sideways([place[0] for place in stack])) > MAX_SIDEWAYS:
        raise InputError(
            f"{path} has slices that are shifted sideways against each other, by up to {shift:.3g} pixels. "
            "Export the series again, or resample it to one grid."
        )
    notes, spread = [], f"{gaps.min():.3g} to {gaps.max():.3g} mm apart"
    indices = np.arange(len(stack), dtype=np.float64)
    offset = np.abs(share * len(gaps) - indices).max()
    if offset > _MAX_OFFSET:
        if (hole := _hole(gaps, [place[0].instance_number for place in stack])) is not None:
            raise InputError(
                f"{path} has missing slices or uneven spacing: its slices lie {spread}, with a gap of "
                f"{gaps[hole]:.3g} mm after slice {hole + 1} of {len(stack)}. Export the whole series again."
            )
        count = round(gaps.sum() / min(np.median(gaps[run]) for run in _runs(gaps) if len(run) > 1))
        indices, lps[:3, 2] = share * count, span / count
        notes.append(
            f"The slice spacing changes: the slices lie {spread}. From their true positions, the {len(stack)} slices "
            f"are resampled to {count + 1} that lie {gaps.sum() / count:.4g} mm apart, and the label map has that grid."
        )
    elif offset > _NOTED_OFFSET:
        notes.append(
            f"The slice spacing is slightly uneven: {spread}. The mean, {gaps.mean():.4g} mm, is used, "
            f"which moves no slice by more than {offset * gaps.mean():.2g} mm."
        )
    if is_sheared(lps):
        tilt = np.degrees(np.arccos(min(gaps.sum() / np.linalg.norm(span), 1)))
        notes.append(
            f"The series has a gantry tilt of {tilt:.1f} degrees. It is kept as a shear in the result's sform, "
            "which some viewers ignore or refuse."
        )
    return LPS_TO_RAS @ lps, indices, notes


def _runs(gaps: NDArray[np.float64]) -> list[NDArray[np.intp]]:
    """The indices of the gaps, cut wherever the spacing changes."""
    changes = np.abs(np.diff(np.log(gaps))) > np.log(_SAME_GAP)
    return np.split(np.arange(len(gaps)), np.flatnonzero(changes) + 1)


def _hole(gaps: NDArray[np.float64], numbers: list[int | None]) -> int | None:
    """The index of a gap where slices are missing. None if the series just has sections of different spacing."""
    if None not in numbers and (counted := np.diff(np.array(numbers, np.float64))).all():
        per_number = gaps / counted
        if np.allclose(per_number, per_number[0], rtol=0.02):  # Skipped numbers account for every wider gap.
            return int(gaps.argmax())
    runs = _runs(gaps)
    sections = [run for run in runs if len(run) > (1 if run is runs[0] or run is runs[-1] else 2)]
    spacings = np.zeros(len(gaps))
    for section in sections:
        spacings[section] = gaps[section]
    # Where two sections meet, the gap may be anything up to the wider spacing.
    known = np.flatnonzero(spacings)
    for gap in np.flatnonzero(spacings == 0):
        nearest = np.concatenate([known[known < gap][-1:], known[known > gap][:1]])
        if not nearest.size:
            return int(gaps.argmax())
        if gaps[gap] > _SAME_GAP * spacings[nearest].max():
            return int(gap)
    return None
