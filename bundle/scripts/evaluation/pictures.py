"""Pictures of a structure and its truth as two outlines, on the axial slice where they differ most."""

import base64
import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from nibabel import orientations
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from ..volumes.slabs import Box

RESULT_COLOUR = (255, 140, 0)
TRUTH_COLOUR = (0, 200, 255)
_SIDE_PIXELS = 360
_MARGIN_MM = 20.0
_WINDOW_HU = (-200.0, 400.0)


@dataclass(frozen=True, eq=False)
class Section:
    """A structure and its truth on one slice, as two masks of the shape of `box`."""

    result: NDArray[np.bool_]
    truth: NDArray[np.bool_]
    box: Box
    """Where the masks lie on the (X, Y, Z) grid. It is one voxel thick along `axis`."""
    axis: int

    @property
    def index(self) -> int:
        """The slice's index along `axis`."""
        return int(self.box[self.axis].start)


def worst_section(
    result: NDArray[np.bool_], truth: NDArray[np.bool_], box: Box, affine: NDArray[np.float64]
) -> Section | None:
    """The axial slice with the most differing voxels of two masks that lie in `box`. None if they are equal."""
    axis = orientations.io_orientation(affine)[:, 0].tolist().index(2)  # The one that runs between feet and head.
    differing = [np.count_nonzero(plane) for plane in np.moveaxis(result ^ truth, axis, 0)]
    if not any(differing):
        return None
    worst = int(np.argmax(differing))
    cut = tuple(slice(worst, worst + 1) if along == axis else slice(None) for along in range(3))
    placed = list(box)
    placed[axis] = slice(box[axis].start + worst, box[axis].start + worst + 1)
    return Section(result[cut].copy(), truth[cut].copy(), tuple(placed), axis)


def draw_section(
    section: Section, shape: tuple[int, ...], affine: NDArray[np.float64], scan: NDArray[Any] | None
) -> str:
    """A PNG as a data URL: both outlines, over the (X, Y, Z) `scan` in HU if there is one. It is seen from the feet."""
    turn = orientations.io_orientation(affine)
    spacing = np.linalg.norm(affine[:3, :3], axis=0)[np.argsort(turn[:, 0])]
    whole_slice = tuple(span if along == section.axis else slice(None) for along, span in enumerate(section.box))
    within_slice = tuple(slice(None) if along == section.axis else span for along, span in enumerate(section.box))
    slice_shape = [1 if along == section.axis else size for along, size in enumerate(shape)]

    def as_seen(plane: NDArray[Any]) -> NDArray[Any]:
        """Turn a slice so that its rows run from front to back, and its columns from the patient's right to left."""
        return np.asarray(orientations.apply_orientation(plane, turn)[::-1, ::-1, 0].T)

    masks = []  # The truth, and then the result.
    for mask in (section.truth, section.result):
        plane = np.zeros(slice_shape, np.bool_)
        plane[within_slice] = mask
        masks.append(as_seen(plane))
    samples, on_scan = _square_around(masks[0] | masks[1], spacing[1::-1])

    grey = np.zeros(on_scan.shape)
    if scan is not None:
        grey = np.interp(as_seen(scan[whole_slice])[samples], _WINDOW_HU, (0, 220)) * on_scan
    picture = np.repeat(grey[..., None], 3, axis=2).astype(np.uint8)
    # The truth's line is the wider one, so that both show where they coincide.
    for mask, colour, width in zip(masks, (TRUTH_COLOUR, RESULT_COLOUR), (4, 2), strict=True):
        picture[_outline(mask[samples] & on_scan, width)] = colour
    stream = io.BytesIO()
    Image.fromarray(picture).save(stream, "PNG")
    return "data:image/png;base64," + base64.b64encode(stream.getvalue()).decode()


def _square_around(mask: NDArray[np.bool_], spacing: NDArray[np.float64]) -> tuple[Any, NDArray[np.bool_]]:
    """The indices that enlarge a square around a 2D mask to a picture, and which of its pixels lie on the array."""
    filled = np.argwhere(mask)
    low = filled.min(axis=0)
    high = filled.max(axis=0) + 1
    side_mm = ((high - low) * spacing).max() + 2 * _MARGIN_MM
    offsets_mm = ((np.arange(_SIDE_PIXELS) + 0.5) / _SIDE_PIXELS - 0.5) * side_mm
    rows, columns = np.floor((low + high)[:, None] / 2 + offsets_mm / spacing[:, None]).astype(np.intp)
    inside = np.outer((rows >= 0) & (rows < mask.shape[0]), (columns >= 0) & (columns < mask.shape[1]))
    return np.ix_(rows.clip(0, mask.shape[0] - 1), columns.clip(0, mask.shape[1] - 1)), inside


def _outline(mask: NDArray[np.bool_], width: int) -> NDArray[np.bool_]:
    """The pixels of a 2D mask that lie within `width` of its edge."""
    return np.asarray(mask & ~ndimage.binary_erosion(mask, iterations=width))
