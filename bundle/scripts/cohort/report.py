"""A cohort at a glance: one static page, and a table with a row for each scan.

Structures are compared by name, since labels from other tools may number them differently in each scan.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from ..outputs.statistics import SERIES_COLUMNS, write_csv

_FEWEST_SCANS = 8
"""The smallest cohort in which a scan can be called unusual."""
_OUTLYING = 3.5
"""Robust standard deviations from the median."""
_USUALLY_FOUND = 0.9
"""The share of the other scans that must have a structure for its absence to be a finding."""
_WEIGHTS = {"failed": 1e9, "empty": 1e8, "anatomy": 1e7, "warning": 1e6, "missing": _OUTLYING}
"""What puts a scan ahead among those to check. An outlier weighs its distance, and a cut-off structure little."""
_PLAIN_DOT, _CUT_OFF_DOT, _OUTLIER_DOT = range(3)
_MEASURES = ("volume_ml", "mean_hu")


@dataclass(frozen=True)
class Row:
    """Something that the listing found, and what came of it."""

    name: str
    scan: str
    outcome: str
    notes: Sequence[str] = ()
    """The scan's warnings, and why it failed or was passed over."""
    statistics: Mapping[str, Any] = field(default_factory=dict)
    preview: str | None = None
    """The picture's path, relative to the page."""
    findings: Sequence[str] = ()
    """What its record says is unusual in the anatomy."""

    @property
    def structures(self) -> dict[str, Mapping[str, Any]]:
        """The rows of its statistics by name. A second structure of one name has its id added."""
        by_name: dict[str, Mapping[str, Any]] = {}
        for structure in self.statistics.get("structures", ()):
            name = structure["name"]
            by_name[f"{name} {structure['class_id']}" if name in by_name else name] = structure
        return by_name


@dataclass(frozen=True)
class Finding:
    """A reason to look at a scan."""

    weight: float
    kind: str
    text: str
    structure: str | None = None

    @classmethod
    def of(cls, kind: str, text: str) -> "Finding":
        """A finding with the usual weight of its kind."""
        return cls(_WEIGHTS[kind], kind, text)


def write_page(rows: Sequence[Row], path: Path) -> None:
    """Write the page. Its script builds it from the data as text nodes, so no name can be taken for markup."""
    findings = find_suspects(rows)
    points: dict[str, list[tuple[int, float, int]]] = {name: [] for name in _class_names(rows)}
    for index, row in enumerate(rows):
        outlying = {finding.structure for finding in findings[index] if finding.kind == "outlier"}
        for name, structure in row.structures.items():
            dot = _CUT_OFF_DOT if structure["touches_edge"] else _PLAIN_DOT
            points[name].append((index, round(structure["volume_ml"], 3), _OUTLIER_DOT if name in outlying else dot))
    found = {name for row in rows for name, structure in row.structures.items() if structure["voxels"]}
    data = {
        "scans": [_describe(row, own) for row, own in zip(rows, findings, strict=True)],
        "plots": [{"name": name, "points": own} for name, own in points.items() if name in found],
        "absent": [name for name in points if name not in found],
    }
    text = json.dumps(data, separators=(",", ":")).replace("<", r"\u003c")
    path.write_text(Path(__file__).with_suffix(".html").read_text("utf-8").replace("/*DATA*/", text), "utf-8")


def write_wide_table(rows: Sequence[Row], path: Path) -> None:
    """Write a CSV file with a row for each scan. One that has no result gets empty cells."""

    def column(name: str, measure: str) -> str:
        return f"{name.replace(' ', '_')}_{measure}"

    def lines() -> Iterator[dict[str, Any]]:
        for row in rows:
            structures = row.structures
            yield {
                "scan": row.scan,
                "outcome": row.outcome,
                **{key: row.statistics.get(key) for key in SERIES_COLUMNS},
                "cut_off": "; ".join(name for name, structure in structures.items() if structure["touches_edge"]),
                **{column(name, key): structure[key] for name, structure in structures.items() for key in _MEASURES},
            }

    names = _class_names(rows)
    measures = dict.fromkeys(column(name, measure) for measure in _MEASURES for name in names)
    write_csv(["scan", "outcome", *SERIES_COLUMNS, "cut_off", *measures], lines(), path)


def find_suspects(rows: Sequence[Row]) -> list[list[Finding]]:
    """For each row, the reasons to look at it, the weightiest first."""
    findings: list[list[Finding]] = [[] for _ in rows]
    by_class: dict[str, dict[int, Mapping[str, Any]]] = defaultdict(dict)
    for index, row in enumerate(rows):
        structures = row.structures
        if row.outcome == "done":
            findings[index] += [Finding.of("anatomy", text) for text in row.findings]
            findings[index] += [Finding.of("warning", note) for note in row.notes]
        if row.outcome == "failed":
            findings[index].append(Finding.of("failed", row.notes[-1]))
        elif row.statistics and not any(structure["voxels"] for structure in structures.values()):
            findings[index].append(Finding.of("empty", "no structure was found"))
        else:
            for name, structure in structures.items():
                by_class[name][index] = structure
    for name, across_scans in by_class.items():
        for index, finding in _compare(name, across_scans).items():
            findings[index].append(finding)
    return [sorted(found, key=lambda finding: -finding.weight) for found in findings]


def _class_names(rows: Sequence[Row]) -> list[str]:
    """Every structure's name, in the order of the ids."""
    ids = {name: structure["class_id"] for row in rows for name, structure in row.structures.items()}
    return sorted(ids, key=ids.__getitem__)


def _describe(row: Row, findings: Sequence[Finding]) -> dict[str, Any]:
    """One scan, as the page's script wants it."""
    return {
        "name": row.name,
        "path": row.scan,
        "series": row.statistics.get("series_description") or None,
        "outcome": row.outcome,
        "notes": row.notes,
        "found": sum(structure["voxels"] > 0 for structure in row.structures.values()) if row.statistics else None,
        "preview": row.preview and quote(os.fsencode(row.preview)),
        "weight": sum(finding.weight for finding in findings),
        "findings": [(finding.kind, finding.text) for finding in findings],
    }


def _compare(name: str, structures: Mapping[int, Mapping[str, Any]]) -> dict[int, Finding]:
    """The findings on one class, by the index of the scan. A cut-off structure has no true volume, and sets no norm."""
    found = [structure for structure in structures.values() if structure["voxels"]]
    whole = np.array([structure["volume_ml"] for structure in found if not structure["touches_edge"]])
    median = 0.0
    spread = np.inf
    if len(whole) >= _FEWEST_SCANS:
        median = float(np.median(whole))
        # 1.4826 makes the median deviation a standard one. The floor keeps near-equal volumes from all standing out.
        spread = max(1.4826 * float(np.median(np.abs(whole - median))), 0.05 * median, 1e-9)
    expected = len(structures) >= _FEWEST_SCANS and len(found) >= _USUALLY_FOUND * (len(structures) - 1)

    findings = {}
    for index, structure in structures.items():
        volume = structure["volume_ml"]
        distance = abs(volume - median) / spread
        if not structure["voxels"]:
            if expected:
                findings[index] = Finding.of("missing", name)
        elif structure["touches_edge"]:
            rarity = (len(whole) + 1) / len(found)  # A structure that most scans cut off matters least.
            findings[index] = Finding(rarity / 1000, "cut off", name)
        elif distance > _OUTLYING:
            findings[index] = Finding(distance, "outlier", f"{name} {volume:,.1f} ml (median {median:,.1f})", name)
    return findings
