"""Decode and rescale the pixels of a DICOM file."""

import importlib.util
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames
from pydicom.pixels.processing import apply_modality_lut

from ...common.errors import InputError, ResourceError
from ..filesystem import FileSystem
from .headers import frame_count, read_dataset
from .series import Frame

# The name of imagecodecs' decoder for each transfer syntax. pydicom itself reads uncompressed and RLE pixels.
_DECODERS = {
    **dict.fromkeys(uid.JPEGTransferSyntaxes, "jpeg8_decode"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls_decode"),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, "jpeg2k_decode"),
}
_END_OF_IMAGE = b"\xff\xd9"
_DENSEST_BONE_HU = 2000


def read_planes(frames: list[Frame], fs: FileSystem, air: float) -> list[NDArray[Any]]:
    """Return the (columns, rows) values of some frames of one file: int16 where that holds them, or else float32.

    Padding pixels get the value `air`.
    """
    file = frames[0].path
    columns, rows = frames[0].tags.size
    with fs.open(file) as stream:
        content = io.BytesIO(stream.read())
    try:
        image = read_dataset(content, pixels=True)
        count = frame_count(image)
        pixels = _decode(image, count, frames[0]).reshape(count, rows, columns)
        return [_rescaled(pixels[frame.index or 0].T, frame, image, air) for frame in frames]
    except (MemoryError, ResourceError):
        raise
    except Exception as error:  # each decoder has errors of its own
        raise InputError(
            f"{file} is truncated, or its pixels cannot be decoded ({' '.join(str(error).split())}). "
            "Copy it again, or export the series uncompressed."
        ) from error


def _decode(image: Dataset, count: int, frame: Frame) -> NDArray[Any]:
    """Return the stored values of all `count` frames of a file."""
    syntax = image.file_meta.TransferSyntaxUID
    if syntax not in _DECODERS:
        return image.pixel_array
    if importlib.util.find_spec("imagecodecs") is None:
        raise ResourceError(f"{frame.path} is compressed as {syntax.name}. To read that, run: pip install imagecodecs")
    import imagecodecs

    packed = list(generate_frames(image.PixelData, number_of_frames=count))
    if not all(_END_OF_IMAGE in data for data in packed):  # A decoder would make up the rest.
        raise ValueError("the compressed image has no end")
    pixels: NDArray[Any] = np.stack([getattr(imagecodecs, _DECODERS[syntax])(data) for data in packed])
    if image.PixelRepresentation and pixels.dtype.kind == "u":
        # JPEG has no sign: it lies in the highest stored bit.
        spare = max(8 * pixels.itemsize - image.BitsStored, 0)
        pixels = (pixels << spare).view(f"i{pixels.itemsize}") >> spare
    return pixels


def _rescaled(stored: NDArray[Any], frame: Frame, image: Dataset, air: float) -> NDArray[Any]:
    """Apply a frame's lookup table, or its slope and intercept, and replace its padding."""
    plane: NDArray[Any]
    is_whole_shift = frame.slope == 1 and frame.intercept % 1 == 0
    fits_int32 = stored.itemsize <= 2 and abs(frame.intercept) < 2**30
    if image.get("ModalityLUTSequence"):
        plane = apply_modality_lut(stored, image).astype(np.float64)
    elif is_whole_shift and fits_int32:
        plane = stored.astype(np.int32) + int(frame.intercept)
    else:
        plane = stored * frame.slope + frame.intercept
    padding = _padding(stored, frame, image, air) if frame.tags.modality == "CT" else None
    if padding is not None:
        plane[padding] = air
    with np.errstate(invalid="ignore", over="ignore"):
        short = plane.astype(np.int16)
        return short if np.array_equal(short, plane) else plane.astype(np.float32)


def _padding(stored: NDArray[Any], frame: Frame, image: Dataset, air: float) -> NDArray[np.bool_] | None:
    """A mask of the pixels outside the scanner's field of view. None if their value is no higher than air's."""
    ends = [end for end in map(image.get, ("PixelPaddingValue", "PixelPaddingRangeLimit")) if isinstance(end, int)]
    if not ends:
        return None
    limits = np.array(ends).astype(stored.dtype)  # The tags often have the wrong sign for the pixels.
    values = limits * frame.slope + frame.intercept
    if values.max() <= air:
        return None
    padding: NDArray[np.bool_] = (stored >= limits.min()) & (stored <= limits.max())
    if values.min() > _DENSEST_BONE_HU:
        return padding
    # Tissue has these values too, so only what reaches either end of its row is padding.
    from_start = np.logical_and.accumulate(padding)
    from_end = np.logical_and.accumulate(padding[::-1])[::-1]
    return from_start | from_end
