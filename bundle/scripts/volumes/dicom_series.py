"""Sort a folder's slices into volumes, and choose the one to segment."""

from collections import Counter
from pathlib import Path

import numpy as np

from ..common.errors import InputError
from .dicom_frames import Frame
from .stored import size_text

SAME_PLACE_MM = 0.01


def choose_series(path: Path, frames: list[Frame], wanted: str | None, modality: str) -> tuple[list[Frame], list[str]]:
    """The slices of the series `wanted`, or else of the only volume of `modality`, and notes on that choice."""
    volumes = _named([part for stack in _stacks(frames) for part in _acquisitions(stack) if len(part) > 1])
    if not volumes:
        raise InputError(
            f"{path} holds no DICOM volume, only 2D images or other files. "
            "Give a NIfTI or NRRD file, or the folder with all the slices of a series."
        )
    if wanted is None:
        matches = [name for name, stack in volumes.items() if stack[0].modality == modality]
        problem = f"{len(matches) or 'no'} {modality} volumes"
    else:
        matches = [name for name, stack in volumes.items() if wanted in (name, stack[0].series_uid)]
        problem = f"{'several volumes in' if matches else 'no'} series {wanted!r}"
    if len(matches) != 1:
        listing = "".join(
            f"\n  --series {name}: {_summary(stack)} {stack[0].description}".rstrip() for name, stack in volumes.items()
        )
        raise InputError(f"{path} holds {problem}. Choose one of these:{listing}")

    # Notes end up in the result's record, so they leave out the description, which is free text.
    chosen, notes = volumes[matches[0]], []
    if (others := len(frames) - len(chosen)) and wanted is None:
        notes.append(
            f"Took series {matches[0]} ({_summary(chosen)}), the only {modality} volume. "
            f"Other images left out: {others}."
        )
    if chosen[0].modality != modality:
        notes.append(f"Series {matches[0]} is {chosen[0].modality}, but the model expects {modality}.")
    return chosen, notes


def heights(stack: list[Frame]) -> list[float]:
    """Each slice's position along the slices' normal, in millimetres."""
    normal = np.cross(*stack[0].steps)
    normal /= np.linalg.norm(normal) or 1
    return [float(frame.position @ normal) for frame in stack]


def _stacks(frames: list[Frame]) -> list[list[Frame]]:
    """One series can hold images of several sizes and directions: a stack is of one."""
    groups: dict[tuple[str, str, tuple[int, int]], list[list[Frame]]] = {}
    for frame in frames:
        stacks = groups.setdefault((frame.series_uid, frame.series_number, frame.size), [])
        for stack in stacks:
            # Alike means that the far corner of the image moves by less than a quarter of a pixel.
            if np.abs(stack[0].steps - frame.steps).max() * max(frame.size) <= np.abs(frame.steps).max() / 4:
                stack.append(frame)
                break
        else:
            stacks.append([frame])
    return [stack for stacks in groups.values() for stack in stacks]


def _acquisitions(stack: list[Frame]) -> list[list[Frame]]:
    """Split contrast phases that share a series. One volume may span acquisitions too, so only where slices repeat."""
    parts: dict[str, list[Frame]] = {}
    for frame in stack:
        parts.setdefault(frame.acquisition, []).append(frame)
    if _repeats(stack) and all(len(part) > 1 and not _repeats(part) for part in parts.values()):
        return [parts[acquisition] for acquisition in sorted(parts, key=lambda number: (len(number), number))]
    return [stack]


def _repeats(stack: list[Frame]) -> bool:
    return bool((np.diff(sorted(heights(stack))) < SAME_PLACE_MM).any())


def _named(stacks: list[list[Frame]]) -> dict[str, list[Frame]]:
    """By series number, with a, b, c... added where that is missing or shared."""
    stacks = sorted(stacks, key=lambda stack: (int(stack[0].series_number or 0), stack[0].series_uid))
    totals = Counter(stack[0].series_number for stack in stacks)
    seen: Counter[str] = Counter()
    named = {}
    for stack in stacks:
        name = number = stack[0].series_number
        if not number or totals[number] > 1:
            laps, letter = divmod(seen[number], 26)
            name += "z" * laps + chr(ord("a") + letter)
            seen[number] += 1
        named[name] = stack
    return named


def _summary(stack: list[Frame]) -> str:
    return f"{stack[0].modality}, {size_text((*stack[0].size, len(stack)))}"
