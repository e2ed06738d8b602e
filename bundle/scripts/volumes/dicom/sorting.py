"""Sort the frames of a folder into stacks, each of which is one volume.

Frames are grouped by patient, direction and series. Each series is split into its passes, passes that continue one
another are joined, and slices that do not fit their stack are set aside.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator

import numpy as np

from .joining import join_stacks
from .odd_slices import remove_odd_slices
from .series import Frame
from .splitting import split_passes
from .stacks import SAME_POSITION_MM, WIDEST_STEP_MM, Stack, are_in_line, frame_heights, grouped, heights


def find_stacks(frames: list[Frame], *, folders_apart: bool = False) -> tuple[list[Stack], list[Frame]]:
    """Return the stacks, and the frames that are in none.

    With `folders_apart`, a copy of a series in another folder is a stack of its own.
    """
    stacks: list[Stack] = []
    loose: list[Frame] = []
    for parallel in parallel_series(frames):
        passes: list[Stack] = []
        for series in parallel:
            for group in _by_folder(series) if folders_apart else [series]:
                found, strays = split_passes(group)
                passes += found
                loose += strays
        for joined in join_stacks(passes):
            stack, odd = remove_odd_slices(joined)
            loose += odd
            if np.diff(heights(stack)).min(initial=np.inf) <= WIDEST_STEP_MM:
                stacks.append(stack)
            else:
                loose += itertools.chain(*stack)
    return stacks, loose


def parallel_series(frames: list[Frame]) -> Iterator[list[list[Frame]]]:
    """Yield each set of series that share their patient, kind of image and direction. A series is its frames."""
    for similar in grouped(frames, _patient_and_image_kind):
        for parallel in _by_direction(similar):
            yield _by_series(parallel)


def _patient_and_image_kind(frame: Frame) -> Hashable:
    return frame.tags.patient, frame.tags.modality, frame.tags.units, frame.tags.size


def _by_direction(frames: list[Frame]) -> list[list[Frame]]:
    """Group frames of one direction and pixel spacing: the image's far corner moves by under a quarter of a pixel."""
    groups: list[list[Frame]] = []
    known_steps = np.empty((0, 2, 3))
    for identical in grouped(frames, lambda frame: frame.steps.tobytes()):
        steps = identical[0].steps
        corner_shifts = np.abs(known_steps - steps).max(axis=(1, 2)) * max(identical[0].tags.size)
        alike = corner_shifts <= np.abs(steps).max() / 4
        if alike.any():
            groups[alike.argmax()] += identical
        else:
            groups.append(identical)
            known_steps = np.concatenate([known_steps, [steps]])
    return groups


def _by_series(frames: list[Frame]) -> list[list[Frame]]:
    """Group frames by series, in the order of the series numbers."""
    frames_per_uid = Counter(frame.tags.series_uid for frame in frames)

    def series(frame: Frame) -> Hashable:
        tags = frame.tags
        if frames_per_uid[tags.series_uid] > 1:
            return tags.number, tags.series_uid
        # Some anonymisers give every slice a series UID of its own.
        return tags.number, tags.study_uid, tags.description

    return sorted(grouped(frames, series), key=lambda group: group[0].tags.number or 0)


def _by_folder(frames: list[Frame]) -> list[list[Frame]]:
    """Group one series' frames by folder, but merge the folders that add slices to the largest one.

    An export may spread a series over folders. But folders may also hold copies, or other scans under the same UID.
    """
    height = dict(zip(frames, (frame_heights(frames) / SAME_POSITION_MM).round().tolist(), strict=True))
    merged, *folders = sorted(grouped(frames, lambda frame: frame.path.parent), key=len, reverse=True)
    groups = [merged]
    merged_uids = {height[frame]: frame.instance_uid for frame in merged}
    for folder in folders:
        uids = {height[frame]: frame.instance_uid for frame in folder}
        adds_slices = not uids.keys() <= merged_uids.keys()
        agrees = all(merged_uids.get(position, uid) == uid for position, uid in uids.items())
        ends = sorted([merged[0], merged[-1], folder[0], folder[-1]], key=height.__getitem__)
        if adds_slices and agrees and are_in_line(ends):
            merged += folder
            merged_uids |= uids
        else:
            groups.append(folder)
    return groups
