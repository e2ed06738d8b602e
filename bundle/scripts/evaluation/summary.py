"""What an evaluation has gathered: every structure's metrics, the worst cases, and what could not be paired."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..anatomy.classes import name_key
from ..outputs.label_files.grid import Grid
from .compare import Comparison
from .metrics import Metrics
from .pictures import Section

WORST_CASES = 12
_CASES_OF_ONE_SCAN = 3
"""How many worst cases a scan has while other scans have any, so that one bad scan cannot hide the rest."""


class StructureRow(NamedTuple):
    """One structure of one scan."""

    scan: str
    name: str
    metrics: Metrics


class Case(NamedTuple):
    """One of the worst rows, with what is needed to draw it."""

    row: StructureRow
    section: Section
    grid: Grid
    result_path: Path


@dataclass
class Evaluation:
    """The metrics of all scans so far, the worst cases, and all that was left out. `add` takes in one scan."""

    tolerance_mm: float
    scans: int = 0
    rows: list[StructureRow] = field(default_factory=list)
    worst: list[Case] = field(default_factory=list)
    """The cases with the lowest Dice, the worst first."""
    unpaired_files: dict[Path, str] = field(default_factory=dict)
    """The files that have no partner, each with the reason."""
    failed: dict[Path, str] = field(default_factory=dict)
    """The results that could not be measured, each with the error."""
    only_in_results: Counter[str] = field(default_factory=Counter)
    """For each structure that the truth has no name for, the number of results that have it."""
    only_in_truth: Counter[str] = field(default_factory=Counter)
    """For each structure that the results have no name for, the number of scans whose truth has it."""
    ignored_shares: dict[str, float] = field(default_factory=dict)
    """For each scan whose truth has the label `ignore`, the share of its voxels that count on neither side."""
    _spellings: dict[str, str] = field(default_factory=dict)

    def add(self, scan: str, result_path: Path, comparison: Comparison) -> None:
        """Take in one scan. A structure keeps the spelling that it had in the first."""
        self.scans += 1
        self.only_in_results.update(comparison.only_in_result)
        self.only_in_truth.update(comparison.only_in_truth)
        if comparison.ignored_share:
            self.ignored_shares[scan] = comparison.ignored_share
        for name, metrics, section in comparison.structures:
            row = StructureRow(scan, self._spellings.setdefault(name_key(name), name), metrics)
            self.rows.append(row)
            if section is not None:
                self.worst.append(Case(row, section, comparison.grid, result_path))
        self.worst = _worst_cases(self.worst)

    def by_class(self) -> dict[str, list[StructureRow]]:
        """The rows, grouped by the structure's name."""
        grouped: dict[str, list[StructureRow]] = {}
        for row in self.rows:
            grouped.setdefault(row.name, []).append(row)
        return grouped

    def describe(self) -> dict[str, Any]:
        """Everything but the rows, for JSON."""
        return {
            "scans": self.scans,
            "tolerance_mm": self.tolerance_mm,
            "classes": {name: summarise_class(rows) for name, rows in self.by_class().items()},
            "unpaired_files": {str(path): reason for path, reason in self.unpaired_files.items()},
            "only_in_results": dict(self.only_in_results),
            "only_in_truth": dict(self.only_in_truth),
            "ignored_shares": self.ignored_shares,
            "failed": {str(path): reason for path, reason in self.failed.items()},
        }


def summarise_class(rows: list[StructureRow]) -> dict[str, Any]:
    """In how many scans a class is on both sides, on one or on neither, and the means of its defined metrics."""
    sides = Counter((row.metrics.volume_ml > 0, row.metrics.truth_volume_ml > 0) for row in rows)
    summary: dict[str, Any] = {
        "in_both": sides[True, True],
        "missed": sides[False, True],
        "extra": sides[True, False],
        "in_neither": sides[False, False],
    }
    for metric in ("dice", "surface_dice", "hd95_mm"):
        values = [getattr(row.metrics, metric) for row in rows]
        defined = [value for value in values if value is not None]
        summary[f"mean_{metric}"] = round(sum(defined) / len(defined), 6) if defined else None
    return summary


def _worst_cases(cases: list[Case]) -> list[Case]:
    """The cases to show, the worst first. Each scan's worst few go before any scan's further ones."""
    worst_of_their_scans: list[Case] = []
    further: list[Case] = []
    counts: Counter[str] = Counter()
    for case in sorted(cases, key=_badness, reverse=True):
        counts[case.row.scan] += 1
        if counts[case.row.scan] <= _CASES_OF_ONE_SCAN:
            worst_of_their_scans.append(case)
        else:
            further.append(case)
    chosen = [*worst_of_their_scans, *further][:WORST_CASES]
    return sorted(chosen, key=_badness, reverse=True)


def _badness(case: Case) -> tuple[float, float]:
    """The key that ranks cases: a lower Dice is worse, and at equal Dice a larger structure is."""
    metrics = case.row.metrics
    return -(metrics.dice or 0), metrics.volume_ml + metrics.truth_volume_ml
