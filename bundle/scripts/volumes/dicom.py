"""A DICOM series as one volume: ordered and spaced by the slices' positions, and rescaled slice by slice."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import dcmread
from pydicom.pixels.decoders.base import get_decoder

from ..common.errors import InputError
from .dicom_frames import Frame, find_frames
from .dicom_series import SAME_PLACE_MM, choose_series, heights
from .stored import LPS_TO_RAS, Stored, check_affine, checked_shape, header_for, is_sheared
from .values import AIR

# How far a slice may lie from its place on an even grid, in voxels. Rounded positions stay below the limit;
# a missing slice moves some slice by a third of a voxel at least.
_NOTED_OFFSET, _MAX_OFFSET = 0.02, 0.2
_DENSEST_HU = 3071


def read_dicom(path: Path, series: str | None, modality: str) -> Stored:
    frames, damaged = find_frames(path)
    if damaged and not frames:
        raise InputError(
            f"{path} holds only DICOM images that are truncated or lack their position, direction or pixel spacing. "
            "Export the series again."
        )
    stack, notes = choose_series(path, frames, series, modality)
    if damaged:
        notes.append(f"DICOM files left out for a damaged or incomplete header: {damaged}. The scan may be cut short.")
    stack = [stack[index] for index in np.argsort(heights(stack))]
    shape = checked_shape(path, (*stack[0].size, len(stack)))
    affine = _affine(path, stack, notes)
    return Stored(_values(stack, shape), affine, header_for(shape, affine), tuple(notes))


def _affine(path: Path, stack: list[Frame], notes: list[str]) -> NDArray[np.float64]:
    positions = np.array([frame.position for frame in stack])
    lps = np.eye(4)
    lps[:3] = np.column_stack([*stack[0].steps, (positions[-1] - positions[0]) / (len(stack) - 1), positions[0]])
    gaps = np.diff(heights(stack))
    if gaps.min() < SAME_PLACE_MM and np.cross(*stack[0].steps).any():
        raise InputError(
            f"{path} has several slices at one position: the series holds several time points or phases. "
            "Put the slices of one in a folder of their own."
        )
    check_affine(path, lps)

    offsets = np.linalg.solve(lps[:3, :3], (positions - positions[0]).T)
    offsets[2] -= np.arange(len(stack))
    along, sideways = np.abs(offsets[2]).max(), np.abs(offsets[:2]).max()
    spread = f"{gaps.min():.3g} to {gaps.max():.3g} mm apart"
    if along > _MAX_OFFSET:
        widest = int(gaps.argmax())
        raise InputError(
            f"{path} has missing slices or uneven spacing: its slices lie {spread}, with the widest gap after slice "
            f"{widest + 1} of {len(stack)}. Export the whole series again, or resample it to an even spacing."
        )
    if sideways > 0.5:
        raise InputError(
            f"{path} has slices that are shifted sideways against each other, by up to {sideways:.3g} pixels. "
            "Export the series again, or resample it to one grid."
        )
    if along > _NOTED_OFFSET:
        notes.append(
            f"The slice spacing is slightly uneven: {spread}. The mean, {gaps.mean():.4g} mm, is used, "
            f"which moves no slice by more than {along * gaps.mean():.2g} mm."
        )
    if is_sheared(lps):
        tilt = np.degrees(np.arccos(min(gaps.mean() / np.linalg.norm(lps[:3, 2]), 1)))
        notes.append(
            f"The series has a gantry tilt of {tilt:.1f} degrees. It is kept as a shear in the result's sform, "
            "which some viewers ignore or refuse."
        )
    return LPS_TO_RAS @ lps


def _values(stack: list[Frame], shape: tuple[int, int, int]) -> NDArray[Any]:
    """int16, until a slice needs float32."""
    values: NDArray[Any] = np.zeros(shape, np.int16, order="F")
    by_file: dict[Path, list[int]] = {}
    for z, frame in enumerate(stack):
        by_file.setdefault(frame.path, []).append(z)
    for file, places in by_file.items():
        pixels, padding = _decode(file, stack[places[0]].size)
        for z in places:
            frame = stack[z]
            plane = pixels[frame.index].T * frame.slope + frame.intercept
            # Low padding is handled for every format. Unsigned files can also pad with a value above any tissue.
            if padding is not None and padding * frame.slope + frame.intercept > _DENSEST_HU and frame.modality == "CT":
                plane[padding == pixels[frame.index].T] = AIR
            if values.dtype == np.int16 and not np.array_equal(plane, np.rint(plane).clip(-(2**15), 2**15 - 1)):
                values = values.astype(np.float32)
            values[:, :, z] = plane
    return values


def _decode(file: Path, size: tuple[int, int]) -> tuple[NDArray[Any], int | None]:
    """A file's (frames, rows, columns) stored values, and the value that it pads with."""
    try:
        image = dcmread(file)
        syntax = image.file_meta.TransferSyntaxUID
        if get_decoder(syntax).is_available:
            frames = len(image.get("PerFrameFunctionalGroupsSequence") or [image])
            return image.pixel_array.reshape(frames, size[1], size[0]), image.get("PixelPaddingValue")
    except MemoryError:
        raise
    except Exception as error:  # each of pydicom's decoders has errors of its own
        raise InputError(
            f"{file} is truncated, or its pixels cannot be decoded ({' '.join(str(error).split())}). "
            "Copy it again, or export the series uncompressed."
        ) from error
    raise InputError(
        f"{file} is compressed as {syntax.name}, which no installed decoder reads. "
        "Run: pip install 'vista3d-trt[dicom]'. If that does not help, export the series uncompressed."
    )
