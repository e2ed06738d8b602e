"""Looking through folders, so that everything in them is either a scan or passed over for a reason."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..common import values
from ..common.errors import InputError, Vista3dError
from ..config.settings import Settings
from ..outputs.record_file import read_record
from ..volumes.dicom.series import Series, Survey
from ..volumes.formats import SCAN_SUFFIXES, ZIP, is_dicom
from ..volumes.read import data_files, survey

_SURELY_NO_SCAN = (
    *(
        ".json",
        ".yaml",
        ".yml",
        ".xml",
        ".txt",
        ".md",
        ".log",
        ".csv",
        ".tsv",
        ".xlsx",
        ".pdf",
        ".html",
        ".png",
        ".jpg",
    ),
    *(".bval", ".bvec", ".py", ".pt", ".ini", ".db", ".outdated", "dicomdir"),
)
_SET_ASIDE = re.compile(r"\.kept-\d+(\.|$)")


@dataclass(frozen=True)
class Found:
    """One volume to segment."""

    path: Path
    wanted: str | None = None
    """The setting `series` that picks it, for the record."""
    key: str | None = None
    """Tells it from the other volumes at this path."""
    series: Series | None = field(default=None, compare=False)
    error: str | None = None
    """Why it cannot be read, if the search has shown that already."""


@dataclass(frozen=True)
class PassedOver:
    path: Path
    reason: str
    notable: bool
    """It may be a scan that the user expects a result for."""


class Search:
    """Gathers scans, each once, and everything else. Both go by path and series."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.found: dict[tuple[Path, str | None], Found] = {}
        self.passed_over: dict[tuple[Path, str | None], PassedOver] = {}
        self._modality = "CT" if settings.scan.expects_hu else "MR"
        self._output = settings.output.path.resolve()

    def pass_over(self, path: Path, reason: str, *, notable: bool = False, key: str | None = None) -> None:
        self.passed_over[path, key] = PassedOver(path, reason, notable)

    def scan(self, path: Path, series: str | None = None) -> None:
        """Add one scan's file or folder. If it is DICOM, that is each of its volumes that `series` picks."""
        wanted = series or self.settings.scan.series
        try:
            contents = survey(path, self._modality) if path.is_dir() or _may_hold_dicom(path) else None
        except (Vista3dError, OSError):
            contents = None  # Reading it will fail too, and say why.
        if contents and contents.volumes:
            self._choose(contents, wanted, path)
        elif contents and not contents.damaged and (contents.others or not path.is_dir()):
            held = ", ".join(phrase for phrases in contents.others.values() for phrase in phrases)
            self.pass_over(path, f"it holds no volume, only {held or 'other files'}", notable=True)
        else:
            self.found[path, None] = Found(path, wanted)

    def folder(self, root: Path, glob: str | None = None) -> None:
        """Add every scan below `root`, or else each file or folder that matches `glob`."""
        if self._output == root.resolve():
            raise InputError(f"Results in {root} would be taken for scans. Choose another folder for them.")
        try:
            matches = None if glob is None else set(root.glob(glob))
        except (ValueError, NotImplementedError):
            raise values.refusal("input_suffix", "a glob relative to the folder, such as *.nii.gz", glob) from None
        leading = {parent for match in matches or () for parent in match.parents}
        before, loose = len(self.found), []

        def visit(folder: Path, above: frozenset[str]) -> None:
            for path, is_folder in self._children(folder):
                if matches is not None and path in matches:
                    self.scan(path)
                elif matches is not None and path not in leading:
                    self.pass_over(path, f"it does not match {glob}")
                elif is_folder and (real := os.path.realpath(path)) in above:
                    self.pass_over(path, "it links to a folder that holds it")
                elif is_folder:
                    visit(path, above | {real})
                elif path.name.lower().endswith(SCAN_SUFFIXES):
                    self.scan(path)
                else:
                    loose.append(path)

        visit(root, frozenset([os.path.realpath(root)]))
        self._sort_out(root, loose)
        scans = list(self.found.items())
        self.found = dict([*scans[:before], *sorted(scans[before:], key=lambda item: item[1].path)])

    def _children(self, folder: Path) -> Iterator[tuple[Path, bool]]:
        """What a folder holds, and whether each is a folder, but for hidden things, results and parts of scans."""
        try:
            with os.scandir(folder) as listing:
                children = sorted((child.name, child.is_dir()) for child in listing)
        except OSError as error:
            self.found[folder, None] = Found(folder, error=f"Cannot read {folder}: {error.strerror}.")
            return
        paths = [folder / name for name, _ in children]
        parts = {part for path in paths for part in data_files(path)}
        records = [
            (path.name, read_record(path)) for path in paths if path.name.endswith(".json") and path.name[0] != "."
        ]
        ours = {name.partition("/")[0] for own, record in records if record for name in (own, *record.get("files", ()))}
        for path, (name, is_folder) in zip(paths, children, strict=True):
            if path in parts or (is_folder and name == self._output.name and path.resolve() == self._output):
                continue
            if name.startswith(".") and (is_folder or name.lower().endswith(ZIP) or not _may_hold_dicom(path)):
                self.pass_over(path, "it is hidden", notable=name.lower().endswith(SCAN_SUFFIXES) and name[1] != "_")
            elif name in ours or _SET_ASIDE.search(name):
                self.pass_over(path, "an earlier run wrote it, or set it aside")
            elif name.lower().endswith(".seg.nrrd"):
                self.pass_over(path, "it is a segmentation")
            else:
                yield path, is_folder

    def _sort_out(self, root: Path, files: Sequence[Path]) -> None:
        """Files of no other format. They are surveyed together, since an export may spread a series over folders."""
        dicom = {file for file in files if _may_hold_dicom(file)}
        folders = {file.parent for file in dicom if file.name.upper() != "DICOMDIR"}
        if folders:
            try:
                contents = survey(root, self._modality, [file for file in files if file.parent in folders])
            except (Vista3dError, OSError) as error:
                self.found |= {(folder, None): Found(folder, error=str(error)) for folder in folders}
            else:
                assert contents is not None
                self._choose(contents, self.settings.scan.series)
                slices = {file for series in contents.volumes for file in series.files}
                dicom |= slices | {*contents.damaged}
                with_volumes = {file.parent for file in slices}
                for file in contents.damaged:
                    if file.parent not in with_volumes:
                        cause = (
                            f"{file.parent} holds damaged DICOM, such as {file.name}, and no volume. Export it again."
                        )
                        self.found[file.parent, None] = Found(file.parent, error=cause)
        for file in files:
            if file not in dicom:
                notable = not file.name.lower().endswith(_SURELY_NO_SCAN)
                self.pass_over(file, "it is in no format of scans that can be read", notable=notable)

    def _choose(self, contents: Survey, wanted: str | None, named: Path | None = None) -> None:
        """Add the volumes that `wanted` picks, under the path that was `named`, or else each under its own folder."""
        chosen = set(contents.select(wanted))
        homes = Counter(named or series.path for series in chosen)
        patients: dict[str, list[Series]] = defaultdict(list)
        sharing: dict[Path, set[str]] = defaultdict(set)
        for series in contents.volumes:
            patients[series.patient].append(series)
            sharing[named or series.path].add(series.patient)

        for volumes in patients.values():
            lacking = chosen.isdisjoint(volumes)
            for series in volumes:
                path = named or series.path
                # A key is unique within the series' own folder only.
                key = "_".join((*series.path.relative_to(path).parts, series.key))
                if series in chosen:
                    count = len(sharing[path])
                    notes = [f"The scans here are of {count} patients. This is series {key}."] * (count > 1)
                    setting = key if homes[path] > 1 else None if wanted == "all" else wanted
                    self.found[path, key] = Found(path, setting, key, replace(series, notes=(*series.notes, *notes)))
                elif lacking and series is next((other for other in volumes if other.usable), None):
                    held = "; ".join(f"{other.key} {other.description}".strip() for other in volumes)
                    error = f"{path}: this patient has no series {wanted!r}, only: {held}. Name one of those in a list."
                    self.found[path, key] = Found(path, wanted, key, error=error)
                else:
                    cause = (
                        f"is not {wanted!r}" if series.usable else f"is not {self._modality} as the model expects it"
                    )
                    self.pass_over(path, f"series {key} ({series.summary}) {cause}", notable=lacking, key=key)
        for folder, phrases in contents.others.items():
            alone = (named or folder) not in sharing
            self.pass_over(folder, f"no volume is made of {', '.join(phrases)}", notable=alone, key="")


def _may_hold_dicom(file: Path) -> bool:
    name = file.name.lower()
    if name.endswith(SCAN_SUFFIXES):
        return name.endswith(ZIP)
    if name.endswith((".dcm", ".dicom", ".ima")) and name[0] != ".":
        return True
    with suppress(OSError):
        return file.is_file() and is_dicom(file)
    return False
