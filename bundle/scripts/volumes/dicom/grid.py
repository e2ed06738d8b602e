"""The even grid that a stack of slices lies on, or is resampled to."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...common.errors import InputError
from ..geometry import LPS_TO_RAS, check_affine, is_sheared, without_shear
from .stacks import ROUNDING_MM, Stack, are_in_line, heights, sideways_pixels, sideways_shifts, used_frames

_NOTED_OFFSET = 0.02
"""How far a slice may lie off an even grid, in steps, before a warning says so."""
_MAX_OFFSET = 0.2
"""How far it may lie off before the stack counts as uneven, or as having a hole."""
_MAX_ROUNDED_OFFSET = 0.3
"""The same where positions are rounded. A missing slice moves some slice by a third of a step at least."""
_SAME_GAP = 1.25
"""The ratio up to which two gaps are one spacing, with rounded positions."""


class StackGrid(NamedTuple):
    """The even grid that a stack is read onto."""

    affine: NDArray[np.float64]
    """4x4, from voxel indices to RAS millimetres."""
    indices: NDArray[np.float64]
    """Each slice's index on the grid's last axis. It is fractional where the slices must be resampled."""
    warnings: list[str]


def find_grid(path: Path, stack: Stack) -> StackGrid:
    """Fit an even grid to a stack. Refuse one with holes, or with slices that are shifted sideways."""
    frames = used_frames(stack)
    span = frames[-1].position - frames[0].position
    lps = np.eye(4)
    lps[:3] = np.column_stack([*frames[0].steps, span / (len(frames) - 1), frames[0].position])
    check_affine(path, lps)
    if not are_in_line(frames):
        raise InputError(
            f"{path} has slices that are shifted sideways against each other, by up to "
            f"{sideways_pixels(frames):.3g} pixels. Export the series again, or resample it to one grid."
        )

    indices, warnings = _slice_indices(path, stack)
    lps[:3, 2] = span / indices[-1]
    upright = without_shear(lps)
    drift = np.linalg.norm(lps[:3, 2] - upright[:3, 2]) * indices[-1]
    scatter = np.linalg.norm(sideways_shifts(frames), axis=1).max()
    # Rounded positions can make the last slice drift sideways from the first, by as much as the others scatter.
    if drift <= max(ROUNDING_MM, 2 * scatter):
        lps[:3, 2] = upright[:3, 2]
    elif is_sheared(lps):
        tilt = np.degrees(2 * np.arcsin(min(drift / np.linalg.norm(span) / 2, 1)))
        warnings.append(
            f"The series has a gantry tilt of {tilt:.1f} degrees. A NIfTI label map keeps it as a shear in its sform. "
            "Programs built on ITK show both the series and the label map without the shear."
        )
    return StackGrid(LPS_TO_RAS @ lps, indices, warnings)


def _slice_indices(path: Path, stack: Stack) -> tuple[NDArray[np.float64], list[str]]:
    """Return each slice's index on an even grid from the first slice to the last, and warnings."""
    along = heights(stack)
    gaps = np.diff(along)
    fractions = (along - along[0]) / (along[-1] - along[0])
    indices = np.arange(len(stack), dtype=np.float64)
    offset = np.abs(fractions * len(gaps) - indices).max()
    offset_mm = offset * gaps.mean()
    if offset <= _NOTED_OFFSET or (offset <= _MAX_ROUNDED_OFFSET and offset_mm <= ROUNDING_MM and _is_rounded(stack)):
        return indices, []

    spread = f"{gaps.min():.3g} to {gaps.max():.3g} mm apart"
    if offset <= _MAX_OFFSET:
        warning = (
            f"The slice spacing is slightly uneven: {spread}. The mean, {gaps.mean():.4g} mm, is used, "
            f"which moves no slice by more than {offset_mm:.2g} mm."
        )
        return indices, [warning]

    hole = _find_hole(gaps, [frame.instance_number for frame in used_frames(stack)])
    if hole is not None:
        raise InputError(
            f"{path} has missing slices or uneven spacing: its slices lie {spread}, with a gap of "
            f"{gaps[hole]:.3g} mm after slice {hole + 1} of {len(stack)}. Export the whole series again."
        )
    finest_step = min(np.median(gaps[run]) for run in _even_runs(gaps) if len(run) > 1)
    steps = round(gaps.sum() / finest_step)
    warning = (
        f"The slice spacing changes: the slices lie {spread}. From their true positions, the {len(stack)} slices "
        f"are resampled to {steps + 1} that lie {gaps.sum() / steps:.4g} mm apart, and the label map has that grid."
    )
    return fractions * steps, [warning]


def _is_rounded(stack: Stack) -> bool:
    """Whether every coordinate of every slice's position is a multiple of 0.1 mm."""
    positions = np.array([frame.position for frame in used_frames(stack)])
    return np.allclose(positions, positions.round(1), rtol=0, atol=1e-4)


def _even_runs(gaps: NDArray[np.float64]) -> list[NDArray[np.intp]]:
    """The indices of the gaps, cut into runs wherever the spacing changes."""
    changes = np.abs(np.diff(np.log(gaps))) > np.log(_SAME_GAP)
    return np.split(np.arange(len(gaps)), np.flatnonzero(changes) + 1)


def _find_hole(gaps: NDArray[np.float64], instance_numbers: list[int | None]) -> int | None:
    """The index of a gap where slices are missing. None if the series just has sections of different spacing."""
    if _skipped_numbers_explain(gaps, instance_numbers):
        return int(gaps.argmax())
    runs = _even_runs(gaps)
    spacings = np.zeros(len(gaps))  # 0 for a gap that belongs to no section
    for run in runs:
        is_at_an_end = run is runs[0] or run is runs[-1]
        if len(run) >= (2 if is_at_an_end else 3):
            spacings[run] = gaps[run]
    in_sections = np.flatnonzero(spacings)
    if not in_sections.size:
        return int(gaps.argmax())
    # Where two sections meet, the gap may be anything up to the wider spacing.
    for gap in np.flatnonzero(spacings == 0):
        nearest = np.concatenate([in_sections[in_sections < gap][-1:], in_sections[in_sections > gap][:1]])
        if gaps[gap] > _SAME_GAP * spacings[nearest].max():
            return int(gap)
    return None


def _skipped_numbers_explain(gaps: NDArray[np.float64], instance_numbers: list[int | None]) -> bool:
    """Whether every gap is in proportion to the difference of the instance numbers on its two sides."""
    if None in instance_numbers:
        return False
    differences = np.diff(np.array(instance_numbers, np.float64))
    return bool(differences.all() and np.allclose(gaps / differences, gaps[0] / differences[0], rtol=0.02))
