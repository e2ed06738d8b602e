"""A DICOM series as one volume: ordered and spaced by the slices' positions, and rescaled slice by slice."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...common.errors import InputError
from ..filesystem import FileSystem
from ..geometry import RawVolume, checked_shape
from ..parallel_gzip import usable_cores
from ..volume import DicomSource
from .grid import find_grid
from .headers import read_dataset
from .pixels import read_planes
from .series import Series
from .stacks import grouped

_MAX_THREADS = 8


def read_dicom(path: Path, series: Series, fs: FileSystem, modality: str) -> tuple[RawVolume, DicomSource]:
    affine, indices, notes = find_grid(path, series.places)
    shape = checked_shape(path, (*series.facts.size, round(indices[-1]) + 1))
    if series.kind != modality:
        expected = f"{modality} in HU" if series.facts.units and modality == "CT" else modality
        notes.append(f"Series {series.key} is {series.kind}, but the model expects {expected}.")
    values = _values(path, series, fs)
    if not np.array_equal(indices, np.arange(len(indices))):
        values = _resampled(values, indices, shape)
    first = series.places[0][0]
    with fs.open(first.path) as stream:
        tags = read_dataset(stream, pixels=False)
    source = DicomSource(path, series=series, planes=tuple(np.rint(indices).astype(int).tolist()), tags=tags)
    return RawVolume(values, affine, (*series.notes, *notes)), source


def _values(path: Path, series: Series, fs: FileSystem) -> NDArray[Any]:
    """int16, until a slice needs float32."""
    values: NDArray[Any] = np.zeros((*series.facts.size, len(series.places)), np.int16, order="F")
    heights = {frame: z for z, place in enumerate(series.places) for frame in place}
    files = grouped(heights, lambda frame: frame.path)
    filled: dict[int, Path] = {}
    pool = ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS))
    try:
        for frames, planes in zip(files, pool.map(lambda frames: read_planes(frames, fs), files), strict=True):
            for frame, plane in zip(frames, planes, strict=True):
                z = heights[frame]
                if z in filled and not np.array_equal(values[:, :, z], plane):
                    raise InputError(
                        f"{path} has several slices at one position, and their pixels differ: {filled[z].name} and "
                        f"{frame.path.name}. Remove the wrong one. If the series holds several time points or phases, "
                        "put the slices of one in a folder of their own."
                    )
                values = values.astype(np.promote_types(values.dtype, plane.dtype), copy=False)
                values[:, :, z], filled[z] = plane, frame.path
    finally:
        pool.shutdown(cancel_futures=True)
    return values


def _resampled(slices: NDArray[Any], indices: NDArray[np.float64], shape: tuple[int, int, int]) -> NDArray[Any]:
    """Linearly, from slices at fractional `indices` to whole ones."""
    values = np.empty(shape, slices.dtype, order="F")
    for z, place in enumerate(np.interp(np.arange(shape[2]), indices, np.arange(len(indices))).round(6).tolist()):
        below = min(int(place), len(indices) - 2)
        plane = slices[:, :, below] * (below + 1 - place) + slices[:, :, below + 1] * (place - below)
        values[:, :, z] = np.rint(plane) if values.dtype == np.int16 else plane
    return values
