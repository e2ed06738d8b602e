"""Volume and density per structure: JSON and CSV for one scan, and one table for a cohort."""

import csv
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..common.atomic import replacing
from ..common.errors import InputError
from ..volumes.dicom.series import Series
from ..volumes.volume import Volume
from .structures import Labelled, Structure

_VERSION = 1
_COLUMNS = ("scan", "class_id", "name", "voxels", "volume_ml", "mean_hu", "std_hu", "touches_edge")
SERIES_COLUMNS = ("series_number", "series_description")
_PLAINLY_TEXT = re.compile(r"[^\W\d]|/|\.\./")
_WORDS_WITH_A_VALUE = re.compile(r"(?i)true|false|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\d ,./-]+")


def measure(scan: Labelled) -> dict[str, Any]:
    """A scan's statistics document. A class in `names` that was not found has 0 voxels and no density."""
    structures, volume, names, hu = scan.structures, scan.volume, scan.names, scan.hu
    voxel_mm3 = abs(float(np.linalg.det(volume.affine[:3, :3])))
    found = {structure.class_id: structure for structure in structures}
    rows = []
    for class_id in sorted({*names, *found} - {0}):
        structure = found.get(class_id)
        voxels = structure.voxels if structure else 0
        rows.append(
            {
                "class_id": int(class_id),
                "name": structure.name if structure else names[class_id],
                "voxels": voxels,
                "volume_ml": round(voxels * voxel_mm3 / 1000, 9),
                "mean_hu": round(structure.mean, 6) if structure and hu else None,
                "std_hu": round(structure.std, 6) if structure and hu else None,
                "touches_edge": structure is not None and _touches_edge(structure, volume),
            }
        )
    return {"version": _VERSION, "scan": str(volume), **series_columns(volume.series), "structures": rows}


def series_columns(series: Series | None) -> dict[str, Any]:
    return dict(zip(SERIES_COLUMNS, (series.number, series.description) if series else (None, None), strict=True))


def write_table(documents: Iterable[Mapping[str, Any]], path: Path) -> None:
    """One row per scan and structure."""
    rows = (
        row | {key: document.get(key) for key in ("scan", *SERIES_COLUMNS)}
        for document in documents
        for row in document["structures"]
    )
    write_csv([*_COLUMNS, *SERIES_COLUMNS], rows, path)


def write_csv(columns: Sequence[str], rows: Iterable[Mapping[str, Any]], path: Path) -> None:
    """Text stays text in a spreadsheet. The byte order mark makes Excel read it as UTF-8."""
    with (
        replacing(path) as temporary,
        temporary.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        table = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        table.writerow(map(_as_text, columns))
        table.writerows([_as_text(row.get(column)) for column in columns] for row in rows)


def load_statistics(path: Path) -> dict[str, Any]:
    remedy = "Segment that scan again with statistics among the outputs."
    try:
        document: dict[str, Any] = json.loads(path.read_bytes())
        if document["version"] != _VERSION:
            raise InputError(f"{path} has version {document['version']} of the statistics, not {_VERSION}. {remedy}")
        rows = [{column: row[column] for column in _COLUMNS[1:]} for row in document["structures"]]
        return document | {"structures": rows}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read the statistics in {path}: {error!r}. {remedy}") from error


def _touches_edge(structure: Structure, volume: Volume) -> bool:
    sides = zip(structure.box, volume.voxels.shape, strict=True)
    return any(span.start == 0 or span.stop == size for span, size in sides)


def _as_text(cell: Any) -> Any:
    """An apostrophe stops a spreadsheet from taking a name for a formula, a number or a date, quoted or not."""
    if not cell or not isinstance(cell, str):
        return cell
    return cell if _PLAINLY_TEXT.match(cell) and not _WORDS_WITH_A_VALUE.fullmatch(cell) else f"'{cell}"
