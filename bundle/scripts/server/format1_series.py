"""Find the DICOM volume of a scan that was stored in format 1 of the data folder.

Format 1 names that volume only by its number or its place in a list. Both refer to the way in which release 87bddeb
sorted slices, which is repeated here. It told passes apart only where they shared positions, and joined only parts
that did not overlap.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..volumes.dicom.series import Frame, Series
from ..volumes.dicom.sorting import parallel_series
from ..volumes.dicom.stacks import (
    WIDEST_STEP_MM,
    Stack,
    frame_heights,
    grouped,
    heights,
    sideways_pixels,
    stack_tags,
    stacked,
    used_frames,
)
from ..volumes.dicom.survey import choose_series, make_survey
from ..volumes.filesystem import FileSystem, open_filesystem
from ..volumes.read import find_contents


class OldVolume(NamedTuple):
    """A volume as 87bddeb made it, and how it compares with this release's."""

    series: Series
    is_unchanged: bool
    """Whether this release makes a volume of just the same slices."""
    is_striped: bool
    """Whether its slices belong, by turns, to several of this release's volumes."""


def find_old_volume(upload: Path, facts: Mapping[str, Any], modality: str) -> OldVolume:
    """The volume that `facts`, a scan.json of format 1, stands for."""
    with open_filesystem(upload) as fs:
        contents = find_contents(upload, fs.files(upload), fs)
        old_contents = replace(contents, frames=_without_classic_multi_frame(contents.frames, fs))
    old_survey = make_survey(upload, old_contents, modality, by_folder=False, sort=_find_stacks)
    if "choice" in facts:
        series = old_survey.select(None)[facts["choice"]]
    else:
        series = choose_series(upload, old_survey, facts.get("series"), modality)

    volumes = make_survey(upload, contents, modality, by_folder=False).volumes
    volume_of = {frame: volume for volume in volumes for at_position in volume.stack for frame in at_position}
    owners = [volume_of[at_position[0]] for at_position in series.stack if at_position[0] in volume_of]
    runs = [owner for owner, _ in itertools.groupby(owners)]
    is_unchanged = len(runs) == 1 and len(runs[0].stack) == len(owners) == len(series.stack)
    return OldVolume(series, is_unchanged, is_striped=len(runs) > len(set(runs)))


def _without_classic_multi_frame(frames: list[Frame], fs: FileSystem) -> list[Frame]:
    """Leave out the multi-frame files that have no functional groups, which 87bddeb did not read."""
    from ..volumes.dicom.headers import read_dataset  # It needs pydicom, which is an extra.

    unread = set()
    for path in {frame.path for frame in frames if frame.index is not None}:
        with fs.open(path) as stream:
            if not read_dataset(stream, pixels=False).get("PerFrameFunctionalGroupsSequence"):
                unread.add(path)
    return [frame for frame in frames if frame.path not in unread]


def _find_stacks(frames: list[Frame]) -> tuple[list[Stack], list[Frame]]:
    """Return the stacks, and the frames that are in none."""
    stacks: list[Stack] = []
    loose: list[Frame] = []
    for parallel in parallel_series(frames):
        for stack in _join([phase for series in parallel for phase in _split_phases(series)]):
            if np.diff(heights(stack)).min(initial=np.inf) <= WIDEST_STEP_MM:
                stacks.append(stack)
            else:
                loose += itertools.chain(*stack)
    return stacks, loose


def _split_phases(frames: list[Frame]) -> list[Stack]:
    """Split a series by the first known tag that differs between frames at one position, and then split its parts."""
    stack = stacked(frames)
    for index in range(len(_phase_tags(frames[0]))):
        tag = _tag_reader(index)
        if any(len({tag(frame) for frame in at_position}) > 1 for at_position in stack):
            phases = sorted(grouped(frames, tag), key=lambda phase: (len(tag(phase[0])), tag(phase[0])))
            if all(len(stacked(phase)) > 1 for phase in phases):
                return [part for phase in phases for part in _split_phases(phase)]
    return [stack]


def _phase_tags(frame: Frame) -> tuple[str, ...]:
    return (*frame.phase, frame.tags.kernel, frame.tags.description)


def _tag_reader(index: int) -> Callable[[Frame], str]:
    return lambda frame: _phase_tags(frame)[index]


def _join(parts: list[Stack]) -> list[Stack]:
    """Join parts that continue one another. Where several could, only those of one description and kernel do."""
    pairs = itertools.permutations(range(len(parts)), 2)
    links = [(lower, upper) for lower, upper in pairs if _continues(parts[lower], parts[upper])]
    links_up = Counter(lower for lower, _ in links)
    links_down = Counter(upper for _, upper in links)
    next_part: dict[int, int] = {}
    for lower, upper in links:
        one, other = stack_tags(parts[lower]), stack_tags(parts[upper])
        is_alike = (one.description, one.kernel) == (other.description, other.kernel)
        is_only_link = links_up[lower] == links_down[upper] == 1
        if lower not in next_part and upper not in next_part.values() and (is_alike or is_only_link):
            next_part[lower] = upper

    stacks = []
    for index in sorted(set(range(len(parts))) - set(next_part.values())):
        stack = list(parts[index])
        while index in next_part:
            index = next_part[index]
            stack += parts[index]
        stacks.append(stack)
    return stacks


def _continues(lower: Stack, upper: Stack) -> bool:
    """Whether `upper` begins one step after `lower` ends, on the same line and in the same frame of reference."""
    one, other = stack_tags(lower), stack_tags(upper)
    if (one.study_uid, one.frame_of_reference) != (other.study_uid, other.frame_of_reference):
        return False
    ends = used_frames([*lower[-2:], *upper[:2]])
    gaps = np.diff(frame_heights(ends))
    seam = min(len(lower), 2) - 1
    steps = np.delete(gaps, seam)
    if not steps.size or not 0 < gaps[seam] <= WIDEST_STEP_MM:
        return False
    return bool(0.8 * steps.min() <= gaps[seam] <= 1.2 * steps.max() and sideways_pixels(ends) <= 0.5)
