"""Write the output folder's summary and tables: of this run's scans, and of those that other runs have put there."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import xxhash

from ..common.access import PRIVATE, Access, access_to
from ..common.errors import Vista3dError
from ..common.logs import log
from ..common.urls import Url
from ..config.settings import Settings
from ..outputs.cohort_tables import summarised, summary_place, unlisted_tables
from ..outputs.place import Place
from ..outputs.record_file import Record, read_record, read_unedited_record
from ..outputs.statistics import write_table
from ..outputs.writers import per_scan
from .folders import map_at
from .listing import Listing
from .mirror import ChangedMeanwhileError, mirrored
from .other_runs import other_results
from .report import Row, write_page, write_wide_table
from .resume import Wanted, decide
from .rows import empty_row, proven_record, result_row, short_name
from .scans import CohortScan, Entry, Outcome
from .summary import TABLE_PREFIXES, Summary, describe_outcome, summarise

_ATTEMPTS = 8
"""How often the tables are made afresh when other runs publish theirs in object storage at the same moment."""
_ROWS_AT_ONCE = 256

_ScanId = tuple[str, str | None]
"""A scan's path and series, as a summary has them."""


class _Failure(NamedTuple):
    """A failed scan in an earlier summary, and the digest of the cohort in which it failed."""

    row: Record
    cohort: str


@dataclass(frozen=True)
class Tables:
    """The summary and tables of one run's output folder."""

    listing: Listing
    settings: Settings
    wanted: Wanted
    job_digest: str
    """Stands for the classes, settings and weights."""

    @cached_property
    def access(self) -> Access:
        """The accounts that can read all of this run's scans, and so may read what is written about them."""
        notable = [other.path for other in self.listing.passed_over if other.notable]
        return self._access_to([entry.scan for entry in self.listing.entries], notable)

    def write(self, outcomes: Mapping[Entry, Outcome], backends: Sequence[str], seconds: float) -> Summary:
        """Write them, and return the summary of this run's own scans."""
        for _ in range(_ATTEMPTS - 1):
            with suppress(ChangedMeanwhileError):
                return self._write(dict(outcomes), backends, seconds)
        return self._write(dict(outcomes), backends, seconds)

    def _write(self, own: dict[Entry, Outcome], backends: Sequence[str], seconds: float) -> Summary:
        output = self.settings.output
        with mirrored(output.path, TABLE_PREFIXES) as folder:
            place = summary_place(replace(output, path=folder), self.access)
            # The folder is looked at under the summary's lock, so that the last run to finish sees the results of all.
            with place.staging() as staged:
                failures = self._earlier_failures(place)
                own |= self._finished_by_others(own, failures)
                others = other_results(self.listing, self.settings, self.wanted)
                outcomes = own | others
                if others:  # The order of the rows must not depend on which run finishes last.
                    outcomes = dict(sorted(outcomes.items(), key=lambda item: item[0].scan.path.parts))
                known = {_scan_id(entry) for entry in outcomes}
                foreign = [item for scan, item in failures.items() if scan not in known and item.cohort != self._cohort]
                names = self._write_tables(outcomes, foreign, staged)

                summary = summarise(
                    {entry: outcomes[entry] for entry in own}, self.listing.passed_over, backends, seconds
                )
                summary["output_path"] = str(output.path)
                other_rows = [
                    describe_outcome(entry, outcomes[entry]) for entry in others if outcomes[entry].has_result
                ]
                document = self._folder_summary(summary, other_rows, foreign)
                # The earlier summary stands for the scans of the failures that are taken from it.
                access = self._access_to([entry.scan for entry in others], [place.record] if foreign else [])
                self._publish(replace(place, access=access & self.access), staged, names, document, outcomes)
        paths = [entry.label_map for entry in own if outcomes[entry].has_result]
        return Summary(summary, paths + [output.path / name for name in (*names, place.record.name)])

    @cached_property
    def _cohort(self) -> str:
        """A digest of the paths that this run was given, which tells its failures from those of other shards."""
        return xxhash.xxh64_hexdigest(ascii([str(path) for path in self.listing.given]).encode())

    def _folder_summary(self, own: Record, other_rows: Sequence[Record], foreign: Sequence[_Failure]) -> Record:
        """This run's summary with the other runs' scans. `failed_in` has the cohort of each failed scan, in order."""
        cohorts = [self._cohort for row in own["scans"] if row["outcome"] == "failed"]
        cohorts += [failure.cohort for failure in foreign]
        rows = [*own["scans"], *other_rows, *(failure.row for failure in foreign)]
        return own | {"scans": rows, "job": self.job_digest, "failed_in": cohorts}

    def _earlier_failures(self, place: Place) -> dict[_ScanId, _Failure]:
        """The failed scans in the folder's present summary, if that is of the same job."""
        earlier = read_unedited_record(place.record)
        if earlier is None or earlier.get("job") != self.job_digest:
            return {}
        rows = [row for row in earlier["scans"] if row["outcome"] == "failed"]
        failures = map(_Failure, rows, earlier.get("failed_in", ()))
        return {(failure.row["image"], failure.row["series"]): failure for failure in failures}

    def _publish(
        self, place: Place, staged: Path, names: Sequence[str], document: Record, entries: Iterable[Entry]
    ) -> None:
        """Put the staged tables in place. Earlier ones are replaced if these cover all their scans, and else kept."""
        label_maps = {entry.label_map for entry in entries}

        def supersedes(earlier: Record) -> bool:
            return summarised(earlier, self.settings.output) <= label_maps

        if unlisted := unlisted_tables(read_record(place.record)):
            place.make_way(unlisted, supersedes)
        place.publish(staged, names, document, supersedes)

    def _finished_by_others(
        self, own: Mapping[Entry, Outcome], failures: Mapping[_ScanId, _Failure]
    ) -> dict[Entry, Outcome]:
        """What has become of the scans that this run left to another task."""
        left = [entry for entry, outcome in own.items() if outcome.status == "left"]
        outcomes = {}
        for entry, outcome in decide(left, self.wanted).items():
            failure = failures.get(_scan_id(entry))
            if outcome.has_result:
                outcomes[entry] = replace(outcome, status="done", reason="another task segmented it")
            elif failure:
                outcomes[entry] = Outcome("failed", failure.row["error"])
            else:
                outcomes[entry] = Outcome("not run", "it fell to another task, which has not finished it")
        return outcomes

    def _write_tables(self, outcomes: dict[Entry, Outcome], failures: Sequence[_Failure], staged: Path) -> list[str]:
        """Write the tables that are asked for, and return their names. An unproven result becomes a failure."""
        outputs = self.settings.output.outputs
        if "statistics" not in per_scan(outputs):
            for _ in self._proven_rows(outcomes, with_numbers=False):
                pass
            return []
        rows = self._proven_rows(outcomes, with_numbers=True)
        if "report" not in outputs:
            write_table((row.statistics for row in rows if row.statistics), staged / "statistics.csv")
            return ["statistics.csv"]

        root = self.listing.root
        table = list(rows)
        table += [Row(row["image"], row["image"], "failed", [row["error"]]) for row, _ in failures]
        for other in self.listing.passed_over:
            if other.notable:
                table.append(Row(short_name(other.path, root), str(other.path), "passed over", [other.reason]))
        write_table((row.statistics for row in table if row.statistics), staged / "statistics.csv")
        write_page(table, staged / "report.html")
        write_wide_table(table, staged / "report.csv")
        return ["statistics.csv", "report.html", "report.csv"]

    def _proven_rows(self, outcomes: dict[Entry, Outcome], *, with_numbers: bool) -> Iterator[Row]:
        """Yield each scan's row, a few at a time. A scan whose result is no longer its own gets a failed outcome."""
        root = self.listing.root
        output_folder = self.settings.output.path

        def row_of(entry: Entry) -> Row:
            try:
                if outcomes[entry].has_result:
                    record = proven_record(entry, outcomes[entry], self.wanted)
                    if with_numbers:
                        return result_row(entry, outcomes[entry], record, root, output_folder)
            except Vista3dError as error:
                log.error("%s", error)
                outcomes[entry] = Outcome("failed", str(error))
            return empty_row(entry, outcomes[entry], root)

        entries = list(outcomes)
        for start in range(0, len(entries), _ROWS_AT_ONCE):
            yield from map_at([output_folder], row_of, entries[start : start + _ROWS_AT_ONCE])

    def _access_to(self, scans: Sequence[CohortScan], more: Sequence[Path]) -> Access:
        """Who can read all these scans and files. One slice stands for its DICOM volume."""
        states: dict[Path, os.stat_result] = {}
        for path in (*(scan.dicom.first_file if scan.dicom else scan.path for scan in scans), *more):
            if isinstance(path, Url):
                return PRIVATE  # Who may read it is not known.
            with suppress(OSError):
                states[path] = path.stat()
        folder = self.settings.output.path
        return access_to(states, Path("/") if isinstance(folder, Url) else folder)


def _scan_id(entry: Entry) -> _ScanId:
    return str(entry.scan.path), entry.scan.key
