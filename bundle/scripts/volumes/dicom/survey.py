"""List the volumes in a DICOM folder or zip, and choose the one to segment."""

import os
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import replace
from pathlib import Path

from ...common.errors import InputError
from .series import Contents, Frame, NoVolumeError, Other, Series, Survey
from .sorting import find_stacks
from .stacks import Stack, grouped

_CUT_SHORT = "The scan may be cut short."


def make_survey(path: Path, found: Contents, modality: str, *, by_folder: bool) -> Survey:
    """With `by_folder`, each volume has the folder of its files as its path, and is named within that."""

    def home(held: Iterable[Path]) -> Path:
        return Path(os.path.commonpath({file.parent for file in held})) if by_folder else path

    stacks, loose = find_stacks(found.frames, folders_apart=by_folder)
    stacked = {place[0].instance_uid for stack in stacks for place in stack} - {""}
    lost = [frame for frame in loose if frame.instance_uid not in stacked]
    marks = {_mark(place[0]): place[0].facts.series_uid for stack in stacks for place in stack}
    strays = Counter(marks.get(_mark(frame), frame.facts.series_uid) for frame in lost)
    strays.update(other.series_uid for other in found.others if other.series_uid)
    others = found.others + [Other(frame.path, "picture{} in no stack", "") for frame in loose]
    others += [Other(file, "zip{} or scan{} of another format", "") for file in found.nested]

    volumes = []
    for group in grouped(stacks, lambda stack: home(place[0].path for place in stack)):
        folder = home(place[0].path for place in group[0])
        damaged = [file for file in found.damaged if file.is_relative_to(folder)]
        for key, stack in _named(group).items():
            facts, notes = stack[0][0].facts, _notes(stack, damaged, strays, found.nested)
            volumes.append(Series(folder, key, facts.modality == modality and not facts.units, stack, notes))
    by_home = grouped(others, lambda other: home([other.path]))
    phrases = {home([group[0].path]): _phrases(group) for group in by_home}
    return Survey(sorted(volumes, key=lambda series: series.path), phrases, found.damaged)


def choose_series(path: Path, survey: Survey, wanted: str | None, modality: str) -> Series:
    """The volume `wanted`, or else the only one of `modality`, with notes on that choice."""
    if not survey.volumes:
        if survey.damaged:
            raise InputError(
                f"{path} holds no whole DICOM volume. Files that are truncated, damaged or unreadable: "
                f"{_listed(survey.damaged)}. Export the series again, with its positions, directions and spacing."
            )
        raise NoVolumeError(
            f"{path} holds no DICOM volume, only {', '.join(survey.others.get(path, ['other files']))}. "
            "Give a NIfTI, NRRD or MetaImage file, or the folder with all the slices of a series."
        )
    matches, patients = survey.select(wanted), grouped(survey.volumes, lambda series: series.patient)
    if len(matches) != 1:
        if wanted in (None, "all"):
            problem = f"{len(matches) or 'no'} {modality} volumes"
            problem += " in HU" if not matches and any(series.facts.units for series in survey.volumes) else ""
        else:
            problem = f"{'several volumes in' if matches else 'no'} series {wanted!r}"
        problem = f"{len(patients)} patients, with {problem}" if len(patients) > 1 else problem
        raise InputError(f"{path} holds {problem}. Choose one of these:{_listing(patients)}")

    chosen, notes = matches[0], []
    if wanted is None and len(survey.volumes) > 1:
        notes.append(
            f"Took series {chosen.key} ({chosen.summary}), the only {modality} volume. "
            f"Other volumes left out: {len(survey.volumes) - 1}."
        )
    if len(patients) > 1:
        notes.append(f"There are scans of {len(patients)} patients. Check that series {chosen.key} is the right one.")
    return replace(chosen, notes=(*chosen.notes, *notes))


def _mark(frame: Frame) -> Hashable:
    """Shows where a slice belongs even if its series UID is garbled."""
    return frame.path.parent, frame.facts.number, frame.facts.size


def _notes(stack: Stack, damaged: list[Path], strays: Counter[str], nested: list[Path]) -> tuple[str, ...]:
    notes = []
    series = {place[0].facts.series_uid: place[0].facts.number for place in stack}
    if damaged:
        notes.append(f"Files left out that may be slices, but cannot be read: {_listed(damaged)}. {_CUT_SHORT}")
    if count := sum(strays[series_uid] for series_uid in series):
        notes.append(
            f"Images of this series left out, as they lack a position or do not fit its stack: {count}. {_CUT_SHORT}"
        )
    if nested:
        notes.append(f"Zips and scans of other formats inside the zip are left out: {_listed(nested)}.")
    if len(series) > 1:
        numbers = ", ".join(str(number) for number in dict.fromkeys(series.values()) if number is not None)
        notes.append(f"Joined {len(series)} series that continue one another (series number {numbers or 'unset'}).")
    return tuple(notes)


def _listed(files: list[Path]) -> str:
    return files[0].name + (f" and {len(files) - 1} more" if len(files) > 1 else "")


def _phrases(others: list[Other]) -> list[str]:
    counts = Counter(other.kind for other in others)
    return [f"{count} {kind.replace('{}', 's' if count > 1 else '')}" for kind, count in counts.items()]


def _listing(patients: list[list[Series]]) -> str:
    lines = []
    for number, volumes in enumerate(patients, start=1):
        lines += [f"Patient {number}:"] if len(patients) > 1 else []
        lines += [f"  --series {series.key}: {series.summary} {series.description}".rstrip() for series in volumes]
    return "".join(f"\n{line}" for line in lines)


def _named(stacks: list[Stack]) -> dict[str, Stack]:
    """By series number, with a, b, c... added where that is missing or shared."""
    stacks = sorted(stacks, key=lambda stack: (stack[0][0].facts.number or 0, stack[0][0].facts.series_uid))
    numbers = ["" if stack[0][0].facts.number is None else str(stack[0][0].facts.number) for stack in stacks]
    totals = Counter(numbers)
    seen: Counter[str] = Counter()
    named = {}
    for number, stack in zip(numbers, stacks, strict=True):
        name = number
        if not number or totals[number] > 1:
            laps, letter = divmod(seen[number], 26)
            name += "z" * laps + chr(ord("a") + letter)
            seen[number] += 1
        named[name] = stack
    return named
