"""List the volumes in a DICOM folder or zip, and choose the one to segment."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from pathlib import Path

from ...common.errors import InputError
from ...common.identity import common_folder
from .series import Contents, Frame, NoVolumeError, Other, Series, Survey
from .sorting import find_stacks
from .stacks import Stack, grouped, stack_tags, used_frames

_CUT_SHORT = "The scan may be cut short."
Sort = Callable[[list[Frame]], tuple[list[Stack], list[Frame]]]
"""Gives the stacks among some frames, and the frames that are in none."""


def make_survey(path: Path, contents: Contents, modality: str, *, by_folder: bool, sort: Sort | None = None) -> Survey:
    """Sort the frames under `path` into named volumes, each with warnings about what was left out of it.

    With `by_folder`, each volume has the folder of its files as its path, and is named within that folder.
    `sort` takes the place of `find_stacks`.
    """

    def home(files: Iterable[Path]) -> Path:
        return common_folder({file.parent for file in files}) if by_folder else path

    stacks, loose = sort(contents.frames) if sort else find_stacks(contents.frames, folders_apart=by_folder)
    left_out = _count_left_out(stacks, loose, contents.others)
    volumes = []
    for neighbours in grouped(stacks, lambda stack: home(frame.path for frame in used_frames(stack))):
        folder = home(frame.path for frame in used_frames(neighbours[0]))
        damaged = [file for file in contents.damaged if file.is_relative_to(folder)]
        for key, stack in _named(neighbours).items():
            tags = stack_tags(stack)
            usable = tags.modality == modality and not tags.units
            volumes.append(Series(folder, key, usable, stack, _notes(stack, damaged, left_out, contents.nested)))

    others = contents.others + [Other(frame.path, "picture{} in no stack", "") for frame in loose]
    others += [Other(file, "zip{} or scan{} of another format", "") for file in contents.nested]
    phrases = {home([group[0].path]): _phrases(group) for group in grouped(others, lambda other: home([other.path]))}
    return Survey(sorted(volumes, key=lambda series: series.path), phrases, contents.damaged)


def choose_series(path: Path, survey: Survey, wanted: str | None, modality: str) -> Series:
    """Return the volume `wanted`, or else the only one of `modality`, with notes on that choice."""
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
    matches = survey.select(wanted)
    patients = grouped(survey.volumes, lambda series: series.patient)
    if len(matches) != 1:
        problem = _describe_matches(survey, matches, wanted, modality)
        if len(patients) > 1:
            problem = f"{len(patients)} patients, with {problem}"
        raise InputError(f"{path} holds {problem}. Choose one of these:{_listing(patients)}")

    chosen = matches[0]
    notes = []
    if wanted is None and len(survey.volumes) > 1:
        notes.append(
            f"Took series {chosen.key} ({chosen.summary}), the only {modality} volume. "
            f"Other volumes left out: {len(survey.volumes) - 1}."
        )
    if len(patients) > 1:
        notes.append(f"There are scans of {len(patients)} patients. Check that series {chosen.key} is the right one.")
    return replace(chosen, notes=(*chosen.notes, *notes))


def _describe_matches(survey: Survey, matches: list[Series], wanted: str | None, modality: str) -> str:
    """Say that no volume matches, or that several do."""
    if wanted not in (None, "all"):
        return f"several volumes in series {wanted!r}" if matches else f"no series {wanted!r}"
    if matches:
        return f"{len(matches)} {modality} volumes"
    has_other_units = any(series.tags.units for series in survey.volumes)
    return f"no {modality} volumes in HU" if has_other_units else f"no {modality} volumes"


def _count_left_out(stacks: list[Stack], loose: list[Frame], others: list[Other]) -> Counter[str]:
    """For each series UID, count its images that are in no stack, and are no copy of one that is."""

    def neighbourhood(frame: Frame) -> Hashable:
        # This shows where a slice belongs even if its series UID is garbled.
        return frame.path.parent, frame.tags.number, frame.tags.size

    slices = [frame for stack in stacks for frame in used_frames(stack)]
    used = {(frame.instance_uid, frame.index) for frame in slices if frame.instance_uid}
    series_uids = {neighbourhood(frame): frame.tags.series_uid for frame in slices}
    lost = [frame for frame in loose if (frame.instance_uid, frame.index) not in used]
    counts = Counter(series_uids.get(neighbourhood(frame), frame.tags.series_uid) for frame in lost)
    counts.update(other.series_uid for other in others if other.series_uid)
    return counts


def _notes(stack: Stack, damaged: list[Path], left_out: Counter[str], nested: list[Path]) -> tuple[str, ...]:
    """The warnings for a stack: which files were left out, and which series were joined."""
    notes = []
    series = {frame.tags.series_uid: frame.tags.number for frame in used_frames(stack)}
    if damaged:
        notes.append(f"Files left out that may be slices, but cannot be read: {_listed(damaged)}. {_CUT_SHORT}")
    count = sum(left_out[series_uid] for series_uid in series)
    if count:
        notes.append(
            f"Images of this series left out, as they lack a position or do not fit its stack: {count}. {_CUT_SHORT}"
        )
    if nested:
        notes.append(f"Zips and scans of other formats beside the DICOM files are left out: {_listed(nested)}.")
    if len(series) > 1:
        numbers = ", ".join(str(number) for number in dict.fromkeys(series.values()) if number is not None)
        notes.append(f"Joined {len(series)} series that continue one another (series number {numbers or 'unset'}).")
    return tuple(notes)


def _listed(files: list[Path]) -> str:
    return files[0].name + (f" and {len(files) - 1} more" if len(files) > 1 else "")


def _phrases(others: list[Other]) -> list[str]:
    """Count files by their kind, as in `2 scouts`."""
    counts = Counter(other.kind for other in others)
    return [f"{count} {kind.replace('{}', 's' if count > 1 else '')}" for kind, count in counts.items()]


def _listing(patients: list[list[Series]]) -> str:
    """One line for each volume, with the option that chooses it."""
    lines = []
    for number, volumes in enumerate(patients, start=1):
        if len(patients) > 1:
            lines.append(f"Patient {number}:")
        lines += [f"  --series {series.key}: {series.summary} {series.description}".rstrip() for series in volumes]
    return "".join(f"\n{line}" for line in lines)


def _named(stacks: list[Stack]) -> dict[str, Stack]:
    """Name each stack by its series number, with a, b, c... added where that is missing or shared."""
    ordered = sorted(stacks, key=lambda stack: (stack_tags(stack).number or 0, stack_tags(stack).series_uid))
    named = {}
    for namesakes in grouped(ordered, lambda stack: stack_tags(stack).number):
        number = stack_tags(namesakes[0]).number
        if number is not None and len(namesakes) == 1:
            named[str(number)] = namesakes[0]
            continue
        prefix = "" if number is None else str(number)
        named |= {prefix + _letters(index): stack for index, stack in enumerate(namesakes)}
    return named


def _letters(index: int) -> str:
    """Count as a spreadsheet's columns do: a to z, then aa, ab and so on."""
    laps, letter = divmod(index, 26)
    return (_letters(laps - 1) if laps else "") + chr(ord("a") + letter)
