"""The scans that other runs of the same job have put into the output folder, such as the other shards of an array."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..common.errors import Vista3dError
from ..common.urls import Url, recorded_path
from ..config.settings import OutputSettings, Settings
from ..outputs.destination import label_map_ending, record_path
from ..outputs.outdated import known_fault
from ..outputs.record import differences
from ..outputs.record_file import Record, is_whole, read_record
from ..volumes.formats import LABEL_SUFFIXES
from .folders import list_folder, map_at
from .listing import Listing
from .resume import Wanted, decide
from .scans import CohortScan, Entry, Outcome
from .search import SET_ASIDE, Search

_REASON = "another run made its result"


def other_results(listing: Listing, settings: Settings, wanted: Wanted) -> dict[Entry, Outcome]:
    """The complete results in the output folder that are not of this listing's scans, but were made like theirs.

    Each is checked against its scan, as in a rerun. Where the scan is out of reach, as on another node's disk, the
    record alone counts, unless this run has searched the folder and so knows that the scan is gone.
    """
    output = settings.output
    ours = {entry.label_map for entry in listing.entries}
    label_maps = [label_map for label_map in _find_label_maps(output) if label_map not in ours]

    def made_alike(label_map: Path) -> Record | None:
        """The part of the record that is needed below. 50,000 whole ones would fill the memory."""
        record = read_record(record_path(label_map))
        with suppress(LookupError, TypeError):
            if (
                record
                and record["input"]["path"]
                and label_map.name in record["files"]
                and not differences(record, wanted.settings)
                and not known_fault(record)
                and not wanted.missing_mark(record)
                and record["weights"]["sha256"] == wanted.weights_sha256()
            ):
                return dict(record["input"], setting=record["settings"].get("series"))
        return None

    recorded = zip(label_maps, map_at([output.path], made_alike, label_maps), strict=True)
    inputs = {label_map: made for label_map, made in recorded if made}
    if not inputs:
        return {}
    scans = _ScansOnRecord(settings)
    own_scans = {(entry.scan.path, entry.scan.key) for entry in listing.entries}
    reachable = []
    outcomes = {}
    for label_map, made in sorted(inputs.items(), key=lambda item: str(item[1]["path"])):
        stem = label_map.name.removesuffix(label_map_ending(output))
        path = recorded_path(made["path"])
        if _exists(path):
            scan = scans.find(path, made)
            if scan and (scan.path, scan.key) not in own_scans:
                reachable.append(Entry(scan, stem, label_map))
        elif not any(path.is_relative_to(folder) for folder in listing.searched):
            record = read_record(record_path(label_map))
            if record and is_whole(record, label_map.parent):
                outcome = Outcome("skipped", warnings=record.get("warnings", ()), scan_sha256=made.get("sha256"))
                outcomes[Entry(CohortScan(path), stem, label_map)] = outcome
    outcomes |= decide(reachable, wanted)
    scans.search.index.save()
    return {entry: replace(outcome, reason=_REASON) for entry, outcome in outcomes.items() if outcome.has_result}


class _ScansOnRecord:
    """Finds the scan that a record names, as it is today."""

    def __init__(self, settings: Settings) -> None:
        self.search = Search(settings)
        self._path: Path | None = None
        self._by_digest: dict[str | None, CohortScan] = {}

    def find(self, path: Path, made: Record) -> CohortScan | None:
        """Find the scan at `path` that a record names. `made` is the record's `input`, plus the series `setting`."""
        if "series" not in made:  # The first release's records have only the setting.
            scans = self._scans_at(path, made["setting"])
            return replace(scans[0], series_setting=made["setting"]) if len(scans) == 1 else None
        if path != self._path:
            self._path = path
            self._by_digest = {scan.dicom.digest if scan.dicom else None: scan for scan in self._scans_at(path, "all")}
        return self._by_digest.get(made["series"])

    def _scans_at(self, path: Path, series: str | None) -> Sequence[CohortScan]:
        self.search.scans.clear()
        self.search.add_scan(path, series or "all")
        return list(self.search.scans.values())


def _find_label_maps(output: OutputSettings) -> Iterator[Path]:
    """Yield the label maps at any depth of the output folder, but not from a subfolder with a summary of its own."""
    ending = label_map_ending(output)
    folders = [output.path]
    while folders:
        listings = zip(folders, map_at([output.path], _visible_children, folders), strict=True)
        folders = []
        for folder, children in listings:
            if folder != output.path and any(name == "summary.json" for name, _ in children):
                continue
            for name, is_folder in children:
                if is_folder:
                    folders.append(folder / name)
                elif name.endswith(ending):
                    yield folder / name


def _visible_children(folder: Path) -> list[tuple[str, bool]]:
    """The names in a folder that may be or hold results, and whether each is a folder."""
    try:
        children = list_folder(folder)
    except OSError:
        return []
    return [
        (path.name, is_folder)
        for path, is_folder in children
        if not path.name.startswith(".")
        and not SET_ASIDE.search(path.name)
        and (is_folder or path.name.endswith((".json", *LABEL_SUFFIXES)))
        and not (is_folder and not isinstance(path, Url) and path.is_symlink())
    ]


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except (OSError, Vista3dError):
        return False
