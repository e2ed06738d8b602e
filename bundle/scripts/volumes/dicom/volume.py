"""Read a DICOM series as one volume: ordered and spaced by the slices' positions, and rescaled slice by slice."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from ...common.errors import InputError
from ..filesystem import FileSystem
from ..geometry import RawVolume, checked_shape
from ..parallel_gzip import usable_cores
from .grid import find_grid
from .headers import read_dataset
from .odd_slices import oddness
from .pixels import read_planes
from .series import Frame, Series
from .stacks import grouped, used_frames
from .stripes import count_interleaved_passes

_MAX_THREADS = 8


class DicomScan(NamedTuple):
    """A series that has been read."""

    raw: RawVolume
    planes: tuple[int, ...]
    """For each slice, the nearest index on the grid's last axis."""
    tags: Dataset
    """The first slice's header."""


def read_dicom(path: Path, series: Series, fs: FileSystem, modality: str, air: float) -> DicomScan:
    """Read the pixels of `series`. `modality` is what the model expects, and `air` the value for padding pixels."""
    affine, indices, warnings = find_grid(path, series.stack)
    shape = checked_shape(path, (*series.tags.size, round(indices[-1]) + 1))
    if series.kind != modality:
        expected = f"{modality} in HU" if series.tags.units and modality == "CT" else modality
        warnings.append(f"Series {series.key} is {series.kind}, but the model expects {expected}.")

    values, rivals = _read_slices(series, fs, air)
    warnings += [_explain_rival(path, series, z, rival) for z, rival in rivals]
    if series.tags.modality == "CT":  # In MR, stripes are a common artefact of one pass.
        _check_one_pass(path, values)
    if not np.array_equal(indices, np.arange(len(indices))):
        values = _resampled(values, indices, shape)

    with fs.open(series.stack[0][0].path) as stream:
        tags = read_dataset(stream, pixels=False)
    planes = tuple(np.rint(indices).astype(int).tolist())
    return DicomScan(RawVolume(values, affine, (*series.notes, *warnings)), planes, tags)


def _read_slices(series: Series, fs: FileSystem, air: float) -> tuple[NDArray[Any], list[tuple[int, Frame]]]:
    """Return the (columns, rows, slices) values, as int16 unless a slice needs float32, and the rival frames.

    A rival lies at the position of a slice, whose index comes with it, and has other pixels.
    """
    values: NDArray[Any] = np.zeros((*series.tags.size, len(series.stack)), np.int16, order="F")
    index_of = {frame: z for z, at_position in enumerate(series.stack) for frame in at_position}
    slices = used_frames(series.stack)
    repeats = [frame for at_position in series.stack for frame in at_position[1:]]
    batches = grouped(slices, lambda frame: frame.path) + grouped(repeats, lambda frame: frame.path)
    rivals = []
    pool = ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS))
    try:
        for frames, planes in zip(batches, pool.map(lambda batch: read_planes(batch, fs, air), batches), strict=True):
            for frame, plane in zip(frames, planes, strict=True):
                z = index_of[frame]
                if frame is slices[z]:
                    values = values.astype(np.promote_types(values.dtype, plane.dtype), copy=False)
                    values[:, :, z] = plane
                elif not np.array_equal(values[:, :, z], plane):
                    rivals.append((z, frame))
    finally:
        pool.shutdown(cancel_futures=True)
    return values, rivals


def _explain_rival(path: Path, series: Series, z: int, rival: Frame) -> str:
    """Return a warning if the rival's tags show that it is the odd one at its position. Refuse the series if not."""
    used = series.stack[z][0]
    if oddness(rival, series.stack, z) <= oddness(used, series.stack, z):
        raise InputError(
            f"{path} has several slices at one position, and their pixels differ: {used.path.name} and "
            f"{rival.path.name}. Nothing in their tags says which belongs to the scan. Remove the wrong one. If the "
            "series holds several time points or phases, put the slices of one in a folder of their own."
        )
    return f"{rival.path.name} is left out: it lies at slice {z + 1}, and its tags differ from the other slices'."


def _check_one_pass(path: Path, values: NDArray[Any]) -> None:
    """Refuse a stack whose slices come from several passes in turn."""
    passes = count_interleaved_passes(values)
    if passes > 1:
        raise InputError(
            f"{path} seems to hold {passes} passes whose slices take turns: each slice is less like the next than like "
            f"the one {passes} further on. No standard tag tells them apart. Put the slices of one pass in a folder "
            "of their own, or export the passes as separate series."
        )


def _resampled(slices: NDArray[Any], indices: NDArray[np.float64], shape: tuple[int, int, int]) -> NDArray[Any]:
    """Interpolate linearly from slices at fractional `indices` to a slice at each whole index."""
    values = np.empty(shape, slices.dtype, order="F")
    sources = np.interp(np.arange(shape[2]), indices, np.arange(len(indices))).round(6)
    for z, source in enumerate(sources.tolist()):
        below = min(int(source), len(indices) - 2)
        weight = source - below
        plane = slices[:, :, below] * (1 - weight) + slices[:, :, below + 1] * weight
        values[:, :, z] = np.rint(plane) if values.dtype == np.int16 else plane
    return values
