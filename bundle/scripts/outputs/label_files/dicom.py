"""Read a DICOM Segmentation or an RT Structure Set onto a scan's grid."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from nibabel.affines import apply_affine
from numpy.typing import NDArray
from pydicom import Dataset, dcmread
from pydicom.pixels.utils import iter_pixels

from ...anatomy.levels import level_of_name
from ...common.errors import InputError, Vista3dError
from ...volumes.geometry import LPS_TO_RAS
from ...volumes.slabs import Box
from ...volumes.volume import DicomSource
from ..contours import fill
from ..segments import NO_BOX, Colour, Segment, box_shape, enclosing_box, relative_box
from .grid import TOLERANCE, Grid, align, trim
from .numbering import assign_ids

_Part = tuple[NDArray[np.bool_], Box]
"""A segment's mask on one slice, and its box on the grid."""


class _Stored(NamedTuple):
    """A segment or an ROI, as the file has it."""

    name: str
    class_id: int | None
    """The id of its class, which only our own files give."""
    parts: list[_Part]
    colour: Colour | None = None


def read_dicom_labels(path: Path, grid: Grid, source: DicomSource | None) -> list[Segment]:
    """The file's segments on the grid. `source` is the scan's series, if the grid is that of a DICOM scan."""
    try:
        tags = dcmread(path, force=True)
        if tags.get("Modality") not in ("SEG", "RTSTRUCT"):
            raise InputError(f"{path} is DICOM, but neither a Segmentation nor an RT Structure Set. Give the labels.")
        _check_same_patient(tags, source, path, grid)
        slices = _Slices(grid, source, path)
        stored = _segments(tags, slices) if tags.Modality == "SEG" else _regions(tags, slices)
    except Vista3dError:
        raise
    except Exception as error:  # pydicom parses values on use, and has no one error for a broken file.
        raise InputError(f"Cannot read the labels in {path}: {error}. Export the file again.") from error
    ids = assign_ids([each.name for each in stored], [each.class_id for each in stored])
    return [_joined(class_id, each) for class_id, each in zip(ids, stored, strict=True)]


def _check_same_patient(tags: Dataset, source: DicomSource | None, path: Path, grid: Grid) -> None:
    """Refuse labels that were drawn in another frame of reference than the scan's."""
    if source is None:
        return
    own = {item.get("FrameOfReferenceUID") for item in [tags, *tags.get("ReferencedFrameOfReferenceSequence", [])]}
    own -= {None, ""}
    frame = source.series.tags.frame_of_reference
    if frame and own:
        differs = frame not in own
    else:
        differs = str(tags.get("PatientID") or "") != str(source.tags.get("PatientID") or "")
    if differs:
        raise InputError(
            f"{path} is of another patient or frame of reference than {grid.name}. Give this scan's labels."
        )


class _Slices:
    """Puts the masks of single slices on the grid. A scan with uneven spacing has more planes than slices."""

    def __init__(self, grid: Grid, source: DicomSource | None, path: Path) -> None:
        self.grid = grid
        self.path = path
        self.lps_to_index = np.linalg.solve(grid.affine, LPS_TO_RAS)
        self._planes = np.arange(grid.shape[2]) if source is None else np.array(source.planes)
        self._resampled = len(self._planes) != grid.shape[2]
        self._slice_of_plane = np.abs(np.arange(grid.shape[2])[:, None] - self._planes).argmin(axis=1)

    def planes_at(self, z: float) -> slice:
        """The grid's planes that the slice at this fractional index stands for: several where slices are sparse."""
        nearest = int(np.abs(self._planes - z).argmin())
        planes = np.flatnonzero(self._slice_of_plane == nearest)
        tolerance = TOLERANCE + 0.5 if self._resampled else TOLERANCE
        if abs(self._planes[nearest] - z) > tolerance:
            raise InputError(f"{self.path} has labels on a slice that {self.grid.name} lacks. Give this scan's labels.")
        return slice(int(planes[0]), int(planes[-1]) + 1) if planes.size else slice(0, 0)

    def place_frame(self, mask: NDArray[np.bool_], steps: NDArray[np.float64], position: Any) -> _Part:
        """Place a (columns, rows) mask, given its two steps and its first pixel in LPS millimetres."""
        to_index = np.eye(4)
        to_index[:3, :2] = self.lps_to_index[:3, :3] @ steps.T
        to_index[:3, 2] = np.cross(to_index[:3, 0], to_index[:3, 1]).round()
        to_index[:3, 3] = apply_affine(self.lps_to_index, position)
        if not to_index[:3, 2].any():
            raise InputError(f"{self.path} has finer pixels than {self.grid.name}. Export it on the scan's own slices.")
        planes = None
        if to_index[2, 2]:  # The frame lies along the scan's slices, and not across them.
            planes = self.planes_at(to_index[2, 3])
            to_index[2, 3] = planes.start
        turned, box = align(mask[:, :, None], self.grid.affine @ to_index, self.grid, self.path)
        turned, box = trim(turned, box, self.grid, self.path)
        return turned, box if planes is None else (*box[:2], planes)

    def place_contours(self, contours: list[NDArray[np.float64]]) -> list[_Part]:
        """Fill (N, 3) contours in LPS millimetres. On each slice, one that lies inside another is a hole."""
        by_slice = defaultdict(list)
        for contour in contours:
            points = apply_affine(self.lps_to_index, contour)
            if np.ptp(points[:, 2]) > TOLERANCE:
                raise InputError(f"{self.path} has contours that cross the slices of {self.grid.name}. Give its own.")
            planes = self.planes_at(points[:, 2].mean())
            by_slice[planes.start, planes.stop].append(points[:, :2])
        parts: list[_Part] = []
        for planes_range, polygons in by_slice.items():
            mask, box = fill(polygons, self.grid.shape[:2])
            parts.append((mask[:, :, None], (*box, slice(*planes_range))))
        return parts


def _segments(tags: Dataset, slices: _Slices) -> list[_Stored]:
    """The segments of a binary, a fractional or a label map Segmentation."""
    by_number = {}
    for segment in tags.SegmentSequence:
        described = re.fullmatch(r"Class (\d+)", str(segment.get("SegmentDescription", "")))
        name = str(segment.get("SegmentLabel") or f"segment {segment.SegmentNumber}")
        by_number[segment.SegmentNumber] = _Stored(name, int(described[1]) if described else None, [])
    by_number.pop(0, None)  # The background of a label map.

    shared = tags.get("SharedFunctionalGroupsSequence") or [Dataset()]
    for own, pixels in zip(tags.PerFrameFunctionalGroupsSequence, _frames(tags), strict=True):
        groups = own, shared[0]
        if tags.SegmentationType == "LABELMAP":
            masks = {number: pixels == number for number in np.unique(pixels).tolist() if number}
        else:
            number = _group(groups, "SegmentIdentificationSequence").ReferencedSegmentNumber
            masks = {number: pixels > int(tags.get("MaximumFractionalValue", 1)) // 2}
        directions = np.array(_group(groups, "PlaneOrientationSequence").ImageOrientationPatient, np.float64)
        spacing = np.array(_group(groups, "PixelMeasuresSequence").PixelSpacing, np.float64)
        steps = directions.reshape(2, 3) * spacing[::-1, None]
        position = np.array(_group(groups, "PlanePositionSequence").ImagePositionPatient, np.float64)
        for number, mask in masks.items():
            if mask.any():
                part, box = slices.place_frame(mask.T, steps, position)
                by_number[number].parts.append((part.copy("F"), box))
    return list(by_number.values())


def _group(groups: tuple[Dataset, Dataset], keyword: str) -> Any:
    """One of a frame's functional groups, from its own or else from the shared ones."""
    own, shared = groups
    return getattr(own if keyword in own else shared, keyword)[0]


def _frames(tags: Dataset) -> Iterator[NDArray[Any]]:
    """Each (rows, columns) frame. Frames of single bits need not begin on a byte, which pydicom expects."""
    if tags.BitsAllocated != 1 or tags.file_meta.TransferSyntaxUID.is_compressed:
        yield from iter_pixels(tags)
        return
    packed = np.frombuffer(tags.PixelData, np.uint8)
    size = tags.Rows * tags.Columns
    for index in range(int(tags.get("NumberOfFrames", 1))):
        first_byte, skipped = divmod(index * size, 8)
        bits = np.unpackbits(packed[first_byte : first_byte + size // 8 + 2], bitorder="little")
        yield bits[skipped : skipped + size].reshape(tags.Rows, tags.Columns)


def _regions(tags: Dataset, slices: _Slices) -> list[_Stored]:
    """The ROIs of a structure set, without those that are only points or open lines."""
    if "RTROIObservationsSequence" not in tags:  # It follows the contours, and pydicom accepts a file that ends early.
        raise ValueError("it is incomplete")
    drawn = {item.ReferencedROINumber: item for item in tags.ROIContourSequence}
    ours = tags.get("Manufacturer") == "vista3d-trt"
    regions = []
    for region in tags.StructureSetROISequence:
        item = drawn.get(region.ROINumber, Dataset())
        contours = item.get("ContourSequence", [])
        closed = [_points(contour) for contour in contours if contour.ContourGeometricType.startswith("CLOSED")]
        if contours and not closed:
            continue
        colour = None
        if item.get("ROIDisplayColor"):
            red, green, blue = (min(max(int(share), 0), 255) for share in item.ROIDisplayColor)
            colour = red, green, blue
        name = str(region.get("ROIName") or f"ROI {region.ROINumber}")
        regions.append(_Stored(name, int(region.ROINumber) if ours else None, slices.place_contours(closed), colour))
    return regions


def _points(contour: Dataset) -> NDArray[np.float64]:
    """(N, 3) LPS millimetres, from the raw text: pydicom would make an object of each number."""
    text: Any = contour.get_item("ContourData").value
    return np.array(text.rstrip(b"\0 ").split(b"\\"), np.float64).reshape(-1, 3)


def _joined(class_id: int, stored: _Stored) -> Segment:
    """Join a segment's slices into one mask."""
    parts = [(part, at) for part, at in stored.parts if all(box_shape(at))]
    box = enclosing_box(at for _, at in parts) if parts else NO_BOX
    mask = np.zeros(box_shape(box), np.bool_, order="F")
    for part, at in parts:
        mask[relative_box(at, box)] |= part
    return Segment(class_id, stored.name, level_of_name(stored.name), box, mask, stored.colour)
