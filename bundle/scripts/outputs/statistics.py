"""Volume and density per structure: JSON and CSV for one scan, and one table for a cohort."""

import csv
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..common.atomic import replacing, write_json
from ..common.errors import InputError
from ..volumes.dicom.series import Series
from .cut_off import find_cut_off
from .segments import enclosing_box
from .structures import Labelled, Structure

_VERSION = 1
_COLUMNS = ("scan", "class_id", "name", "voxels", "volume_ml", "mean_hu", "std_hu", "touches_edge")
SERIES_COLUMNS = ("series_number", "series_description")
_PLAINLY_TEXT = re.compile(r"[^\W\d]|/|\.\./")
_WORDS_WITH_A_VALUE = re.compile(r"(?i)true|false|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\d ,./-]+")


def measure(scan: Labelled) -> dict[str, Any]:
    """A scan's statistics document. A class in `names` that was not found has 0 voxels and no density."""
    volume = scan.volume
    voxel_mm3 = abs(float(np.linalg.det(volume.affine[:3, :3])))
    found = {structure.class_id: structure for structure in scan.structures}
    densities: dict[int, tuple[float, float]] = {}
    cut_off: set[int] = set()
    for level, layer in scan.layers.arrays.items():
        structures = [structure for structure in scan.structures if structure.level == level]
        cut_off |= find_cut_off(layer, structures, volume.affine)
        if scan.hu:
            densities |= _densities(layer, structures, volume.voxels)

    rows = []
    for class_id in sorted({*scan.names, *found} - {0}):
        structure = found.get(class_id)
        voxels = structure.voxels if structure else 0
        mean, std = densities.get(class_id, (None, None))
        rows.append(
            {
                "class_id": int(class_id),
                "name": structure.name if structure else scan.names[class_id],
                "voxels": voxels,
                "volume_ml": round(voxels * voxel_mm3 / 1000, 9),
                "mean_hu": mean,
                "std_hu": std,
                "touches_edge": class_id in cut_off,
            }
        )
    return {"version": _VERSION, "scan": str(volume), **series_columns(volume.series), "structures": rows}


def series_columns(series: Series | None) -> dict[str, Any]:
    """The number and the description of a DICOM series, by column. Both are None for any other scan."""
    if series is None:
        return dict.fromkeys(SERIES_COLUMNS)
    return {"series_number": series.number, "series_description": series.description}


def write_statistics(scan: Labelled, document: Path, table: Path) -> None:
    """Write one scan's statistics as JSON and as CSV."""
    measured = measure(scan)
    write_json(measured, document)
    write_table([measured], table)


def write_table(documents: Iterable[Mapping[str, Any]], path: Path) -> None:
    """Write statistics documents as one CSV file, with a row for each scan and structure."""
    rows = (
        row | {key: document.get(key) for key in ("scan", *SERIES_COLUMNS)}
        for document in documents
        for row in document["structures"]
    )
    write_csv([*_COLUMNS, *SERIES_COLUMNS], rows, path)


def write_csv(columns: Sequence[str], rows: Iterable[Mapping[str, Any]], path: Path) -> None:
    """Write a table whose text stays text in a spreadsheet. A byte order mark makes Excel read it as UTF-8."""
    with (
        replacing(path) as temporary,
        temporary.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        table = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        table.writerow(map(_as_text, columns))
        table.writerows([_as_text(row.get(column)) for column in columns] for row in rows)


def load_statistics(path: Path) -> dict[str, Any]:
    """Read a scan's statistics document back from its JSON file."""
    remedy = "Segment that scan again with statistics among the outputs."
    try:
        document: dict[str, Any] = json.loads(path.read_bytes())
        if document["version"] != _VERSION:
            raise InputError(f"{path} has version {document['version']} of the statistics, not {_VERSION}. {remedy}")
        rows = [{column: row[column] for column in _COLUMNS[1:]} for row in document["structures"]]
        return document | {"structures": rows}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read the statistics in {path}: {error!r}. {remedy}") from error


def _densities(
    layer: NDArray[Any], structures: Sequence[Structure], values: NDArray[Any]
) -> dict[int, tuple[float, float]]:
    """The mean and the standard deviation (divisor n) of the scan's values in each structure of one layer."""
    box = enclosing_box(structure.box for structure in structures)
    classes = max((structure.class_id for structure in structures), default=0) + 1
    sums = np.zeros(classes)
    squares = np.zeros(classes)
    for plane, plane_values in zip(layer[box].T, values[box].T, strict=True):
        inside = plane != 0
        ids = plane[inside].astype(np.intp)
        samples = plane_values[inside].astype(np.float64)
        sums += np.bincount(ids, samples, classes)
        squares += np.bincount(ids, samples**2, classes)
    densities = {}
    for structure in structures:
        mean = float(sums[structure.class_id]) / structure.voxels
        variance = max(squares[structure.class_id] / structure.voxels - mean**2, 0)
        densities[structure.class_id] = round(mean, 6), round(math.sqrt(variance), 6)
    return densities


def _as_text(cell: Any) -> Any:
    """Put an apostrophe before a name that a spreadsheet would take for a formula, a number or a date."""
    if not cell or not isinstance(cell, str):
        return cell
    return cell if _PLAINLY_TEXT.match(cell) and not _WORDS_WITH_A_VALUE.fullmatch(cell) else f"'{cell}"
