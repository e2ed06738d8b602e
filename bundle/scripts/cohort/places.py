"""Give each scan the place of its result. A scan that has a result keeps its place, whatever has come beside it."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

from ..common.errors import InputError, Vista3dError
from ..config.settings import OutputSettings
from ..outputs.destination import label_map_ending, label_map_path, record_path
from ..outputs.record_file import Record, read_record
from ..volumes.dicom.stacks import grouped
from ..volumes.read import stem_of
from .folders import list_folder, map_at
from .resume import listed_identity
from .scans import CohortScan, Entry


def place_scans(scans: Sequence[CohortScan], root: Path, output: OutputSettings, *, alone: bool) -> list[Entry]:
    """An entry for each scan, in their order. Results mirror the folders below `root`.

    `alone` says that the user named one scan, whose result is then simply called after its path.
    """

    def place(group: list[CohortScan]) -> dict[CohortScan, Entry]:
        return _ResultFolder(group, _subfolder(group[0].path, root), output, alone).entries()

    groups = grouped(scans, lambda scan: _subfolder(scan.path, root))
    placed = {scan: entry for entries in map_at([output.path], place, groups) for scan, entry in entries.items()}
    entries = [placed[scan] for scan in scans]

    paths = {scan.path for scan in scans}
    for entry in entries:
        if entry.label_map in paths and entry.label_map != entry.scan.path and not entry.scan.error:
            raise InputError(
                f"The result of {entry.scan.path} would replace a scan, {entry.label_map}. Set output_postfix."
            )
    return entries


def _subfolder(path: Path, root: Path) -> Path:
    """Where a scan's result lies, from the output path. A scan outside `root` is mirrored with its whole path."""
    if path == root:
        return Path()
    folders = path.parts[:-1]
    if folders[: len(root.parts)] == root.parts:
        return Path(*folders[len(root.parts) :])
    return Path(*(folder.removesuffix(":") for folder in folders[1:]))  # A URL starts with a part such as `s3:`.


class _ResultFolder:
    """Chooses the stems of the scans whose results share one folder."""

    def __init__(self, scans: Sequence[CohortScan], subfolder: Path, output: OutputSettings, alone: bool) -> None:
        self._scans = scans
        self._subfolder = subfolder
        self._output = output
        self._existing = self._list_stems()
        volumes_at = Counter(scan.path for scan in scans)
        self._stem_of_path = {path: stem_of(path) for path in volumes_at}
        self._choices = {scan: self._stems_for(scan, volumes_at[scan.path], alone) for scan in scans}
        self._stems: dict[CohortScan, str] = {}
        self._taken: set[str] = set()
        self._first_release_settings: dict[CohortScan, str | None] = {}

    def entries(self) -> dict[CohortScan, Entry]:
        readable = [scan for scan in self._scans if not scan.error]
        first_choices = Counter(self._choices[scan][0] for scan in readable)
        for namesakes in grouped(readable, lambda scan: scan.path):
            usual = self._choices[namesakes[0]][0]
            stems = self._existing_for(namesakes[0])
            is_plain = len(namesakes) == 1 and first_choices[usual] == 1 and stems <= {usual}
            if not is_plain:
                self._find_results(namesakes, sorted(stems))
        self._name_newcomers([scan for scan in readable if scan not in self._stems])
        return {scan: self._entry(scan) for scan in self._scans}

    def _entry(self, scan: CohortScan) -> Entry:
        stem = self._stems.get(scan, self._choices[scan][0])
        if scan in self._first_release_settings:
            scan = replace(scan, series_setting=self._first_release_settings[scan])
        return Entry(scan, stem, self._label_map(stem))

    def _label_map(self, stem: str) -> Path:
        return label_map_path(self._output, stem, self._subfolder)

    def _stems_for(self, scan: CohortScan, volume_count: int, alone: bool) -> list[str]:
        """The stems that a scan without a result may get, the best first."""
        stem = self._stem_of_path[scan.path]
        suffix = f"_{scan.key}" if volume_count > 1 and scan.key else ""
        plain = [stem + suffix, (scan.path.name or stem) + suffix]
        volume = scan.dicom
        if volume is None:
            return plain
        # Letters such as that of `2a` depend on what else is in the folder. These do not.
        number = "" if volume.tags.number is None else f"_{volume.tags.number}"
        ids = (volume.short_id(), volume.short_id(volume.digest), volume.short_id(str(scan.key), scan.path.name))
        lasting = [f"{stem}{number}_{short_id}" for short_id in ids]
        if scan.patient_count > 1 and not (alone and stem not in self._existing):
            return lasting
        return plain + lasting

    def _list_stems(self) -> list[str]:
        """The stems that may have a result in the folder, in order."""
        try:
            children = list_folder(self._output.path / self._subfolder)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return []
        if self._output.separate_folder:
            return sorted(path.name for path, is_folder in children if is_folder)
        ending = label_map_ending(self._output)
        return sorted(path.name.removesuffix(ending) for path, _ in children if path.name.endswith(ending))

    def _existing_for(self, scan: CohortScan) -> set[str]:
        """The stems in the folder that may ever have been given to a scan at this path."""
        stems = set()
        for base in {self._stem_of_path[scan.path], scan.path.name}:
            stems.update(self._between(base, base + "\0"))
            if scan.dicom:
                stems.update(self._between(base + "_", base + chr(ord("_") + 1)))
        return stems

    def _between(self, first: str, beyond: str) -> list[str]:
        return self._existing[bisect.bisect_left(self._existing, first) : bisect.bisect_left(self._existing, beyond)]

    def _find_results(self, scans: Sequence[CohortScan], stems: Sequence[str]) -> None:
        """Give the scans of one path those of `stems` whose records are of them."""
        name = scans[0].path.name
        inputs = map_at([self._output.path], lambda stem: self._recorded_input(stem, name), stems)
        recorded = {stem: made for stem, made in zip(stems, inputs, strict=True) if made}

        def match(of_record: Callable[[str], Hashable], of_scan: Callable[[CohortScan], Hashable]) -> None:
            free: dict[Hashable, list[str]] = defaultdict(list)
            for stem in recorded:
                if stem not in self._taken:
                    free[of_record(stem)].append(stem)
            for scan in scans:
                if scan not in self._stems and (own := free[of_scan(scan)]):
                    stem = next((stem for stem in self._choices[scan] if stem in own), own[0])
                    own.remove(stem)
                    self._give(scan, stem)

        # Copies of a series share their digest, so the files' stamp goes first.
        match(
            lambda stem: (recorded[stem].get("series"), recorded[stem].get("stamp")),
            lambda scan: scan.dicom and (scan.dicom.digest, scan.dicom.stamp),
        )
        match(lambda stem: recorded[stem].get("series"), lambda scan: scan.dicom and scan.dicom.digest)
        for stem, made in recorded.items():
            if "series" not in made and stem not in self._taken:
                self._find_first_release(scans, stem, made)

    def _recorded_input(self, stem: str, name: str) -> Record | None:
        """What the record under `stem` says of its scan, if that was called `name`."""
        record = read_record(record_path(self._label_map(stem)))
        if record is None or PurePosixPath(str(record.get("input", {}).get("path"))).name != name:
            return None
        return dict(record["input"], series_setting=record["settings"].get("series"))

    def _find_first_release(self, scans: Sequence[CohortScan], stem: str, made: Record) -> None:
        """The first release's records name no DICOM volume, so only the content shows whose they are."""
        setting = made["series_setting"]
        for scan in scans:
            if scan in self._stems or not scan.dicom or not scan.dicom.matches(setting or "all"):
                continue
            with suppress(Vista3dError):
                if listed_identity(scan, record_path(self._label_map(stem))).matches(made):
                    self._first_release_settings[scan] = setting
                    self._give(scan, stem)
                    return

    def _name_newcomers(self, scans: list[CohortScan]) -> None:
        """Give each scan the first of its choices that is neither taken nor wanted by another just as much."""
        rank = 0
        while scans:
            wishes = {scan: self._choices[scan][min(rank, len(self._choices[scan]) - 1)] for scan in scans}
            wishers = Counter(wishes.values())
            for scan, stem in wishes.items():
                if wishers[stem] == 1 and stem not in self._taken:
                    self._give(scan, stem)
            scans = [scan for scan in scans if scan not in self._stems]
            rank += 1
            if scans and all(rank >= len(self._choices[scan]) for scan in scans):
                raise self._collision(scans[0], wishes)

    def _collision(self, scan: CohortScan, wishes: dict[CohortScan, str]) -> InputError:
        stem = wishes[scan]
        other = next(other for other, own in (wishes | self._stems).items() if own == stem and other != scan)
        return InputError(f"{other.path} and {scan.path} would both be written to {self._label_map(stem)}. Rename one.")

    def _give(self, scan: CohortScan, stem: str) -> None:
        self._stems[scan] = stem
        self._taken.add(stem)
