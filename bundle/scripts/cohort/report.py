"""A cohort at a glance: one static page, and a table with a row for each scan."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from ..outputs.statistics import SERIES_COLUMNS, write_csv

_FEWEST = 8  # scans, below which nothing is called unusual
_OUTLYING = 3.5  # robust standard deviations from the median
_USUALLY_FOUND = 0.9
# What puts a scan ahead among those to check. An outlier weighs its distance, and a cut-off structure next to nothing.
_FAILED = 1e9
_EMPTY = 1e8
_WARNING = 1e6
_MISSING = _OUTLYING


@dataclass(frozen=True)
class Row:
    """Something that the listing found, and what came of it."""

    name: str
    scan: str
    outcome: str
    notes: Sequence[str] = ()
    """Its warnings, and why it failed or was passed over."""
    statistics: Mapping[str, Any] = field(default_factory=dict)
    preview: str | None = None
    """Relative to the page."""

    @property
    def structures(self) -> Sequence[Mapping[str, Any]]:
        return list(self.statistics.get("structures", ()))


@dataclass(frozen=True)
class Finding:
    weight: float
    kind: str
    text: str
    class_id: int | None = None


def write_page(rows: Sequence[Row], path: Path) -> None:
    """The page's script builds it from the data, as text nodes, so that no name can be taken for markup."""
    findings = find_suspects(rows)
    plots: dict[int, dict[str, Any]] = {}
    for index, row in enumerate(rows):
        outlying = {finding.class_id for finding in findings[index] if finding.kind == "outlier"}
        for structure in row.structures:
            mark = 2 if structure["class_id"] in outlying else int(structure["touches_edge"])
            plot = plots.setdefault(structure["class_id"], {"name": structure["name"], "points": []})
            plot["points"].append((index, round(structure["volume_ml"], 3), mark))
    scans = [
        {
            "name": row.name,
            "path": row.scan,
            "outcome": row.outcome,
            "notes": row.notes,
            "found": sum(structure["voxels"] > 0 for structure in row.structures) if row.statistics else None,
            "preview": row.preview and quote(os.fsencode(row.preview)),
            "weight": sum(finding.weight for finding in found),
            "findings": [(finding.kind, finding.text) for finding in found],
        }
        for row, found in zip(rows, findings, strict=True)
    ]
    data = json.dumps({"scans": scans, "plots": [plots[key] for key in sorted(plots)]}, separators=(",", ":"))
    page = Path(__file__).with_suffix(".html").read_text("utf-8")
    path.write_text(page.replace("/*DATA*/", data.replace("<", r"\u003c")), "utf-8")


def write_wide_table(rows: Sequence[Row], path: Path) -> None:
    """A scan with no result has its row too, with empty cells."""
    names = {structure["class_id"]: structure["name"] for row in rows for structure in row.structures}
    titles = {class_id: names[class_id].replace(" ", "_") for class_id in sorted(names)}
    measures = [f"{title}_{measure}" for measure in ("volume_ml", "mean_hu") for title in titles.values()]
    table = []
    for row in rows:
        cells: dict[str, Any] = {"scan": row.scan, "outcome": row.outcome}
        cells |= {key: row.statistics.get(key) for key in SERIES_COLUMNS}
        cells["cut_off"] = "; ".join(structure["name"] for structure in row.structures if structure["touches_edge"])
        for structure in row.structures:
            cells |= {f"{titles[structure['class_id']]}_{key}": structure[key] for key in ("volume_ml", "mean_hu")}
        table.append(cells)
    write_csv(["scan", "outcome", *SERIES_COLUMNS, "cut_off", *measures], table, path)


def find_suspects(rows: Sequence[Row]) -> list[list[Finding]]:
    """For each row, the reasons to look at it, the weightiest first."""
    findings: list[list[Finding]] = [[] for _ in rows]
    by_class: dict[int, dict[int, Mapping[str, Any]]] = defaultdict(dict)
    for index, row in enumerate(rows):
        if row.outcome == "done":
            findings[index] += [Finding(_WARNING, "warning", note) for note in row.notes]
        if row.outcome == "failed":
            findings[index].append(Finding(_FAILED, "failed", row.notes[-1]))
        elif row.statistics and not any(structure["voxels"] for structure in row.structures):
            findings[index].append(Finding(_EMPTY, "empty", "no structure was found"))
        else:
            for structure in row.structures:
                by_class[structure["class_id"]][index] = structure
    for structures in by_class.values():
        for index, finding in _compare(structures).items():
            findings[index].append(finding)
    return [sorted(found, key=lambda finding: -finding.weight) for found in findings]


def _compare(structures: Mapping[int, Mapping[str, Any]]) -> dict[int, Finding]:
    """One class across the scans. A structure that is cut off has no true volume, so it sets no norm."""
    found = [structure for structure in structures.values() if structure["voxels"]]
    whole = np.array([structure["volume_ml"] for structure in found if not structure["touches_edge"]])
    median, spread = 0.0, np.inf
    if len(whole) >= _FEWEST:
        median = float(np.median(whole))
        # 1.4826 makes the median deviation a standard one. The floor keeps near-equal volumes from all standing out.
        spread = max(1.4826 * float(np.median(np.abs(whole - median))), 0.05 * median, 1e-9)
    expected = len(structures) >= _FEWEST and len(found) >= _USUALLY_FOUND * (len(structures) - 1)

    findings = {}
    for index, structure in structures.items():
        name, volume = structure["name"], structure["volume_ml"]
        if not structure["voxels"]:
            if expected:
                findings[index] = Finding(_MISSING, "missing", name)
        elif structure["touches_edge"]:
            findings[index] = Finding((len(whole) + 1) / len(found) / 1000, "cut off", name)
        elif (distance := abs(volume - median) / spread) > _OUTLYING:
            text = f"{name} {volume:,.1f} ml (median {median:,.1f})"
            findings[index] = Finding(distance, "outlier", text, structure["class_id"])
    return findings
