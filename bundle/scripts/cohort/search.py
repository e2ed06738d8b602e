"""Look through folders, so that everything in them is either a scan or passed over for a reason."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ..common import values
from ..common.errors import InputError, Vista3dError
from ..common.identity import files_under
from ..common.urls import UNREACHABLE, Url
from ..config.settings import Settings
from ..outputs.record_file import read_record
from ..volumes.dicom.series import select
from ..volumes.dicom.stacks import grouped
from ..volumes.formats import SCAN_SUFFIXES, ZIP, is_dicom
from ..volumes.read import data_files
from .dicom_index import DicomIndex
from .dicom_survey import Findings, Surveyor
from .dicom_volume import DicomVolume
from .folders import list_folder, map_at
from .scans import CohortScan, PassedOver

SET_ASIDE = re.compile(r"\.kept-\d+(\.|$)")
"""Found in the name of a file that a run renamed to make room."""
_DOCUMENTS = (".json", ".yaml", ".yml", ".xml", ".txt", ".md", ".log", ".csv", ".tsv", ".xlsx", ".pdf", ".html")
_SURELY_NO_SCAN = (*_DOCUMENTS, ".png", ".jpg", ".bval", ".bvec", ".py", ".pt", ".ini", ".db", ".outdated", "dicomdir")
_LABEL_FOLDERS = ("labelsTr", "labelsTs", "labelsVal")
"""Where nnU-Net and the Medical Segmentation Decathlon keep label maps."""
_FOLDERS_AT_ONCE = 64


@dataclass(frozen=True)
class _Glob:
    """A pattern, the paths that match it, and the folders that lead to those."""

    pattern: str
    matches: Collection[Path]
    leading: Collection[Path]


class Search:
    """Gathers scans, each once, and everything else. Both are keyed by path and DICOM volume."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.scans: dict[tuple[Path, str | None], CohortScan] = {}
        self.passed_over: dict[tuple[Path, str | None], PassedOver] = {}
        self.folders: list[Path] = []
        """The folders that were searched."""
        self._modality = "CT" if settings.scan.expects_hu else "MR"
        self._output = settings.output.path.resolve()
        self.index = DicomIndex(settings.output.path, self._modality)
        self._surveyor = Surveyor(self.index, self._modality)
        self._surveyed: tuple[Path, Findings | None] | None = None
        """The last path that was named. A list may name it once for each of its series."""

    def pass_over(self, path: Path, reason: str, *, notable: bool = False, key: str | None = None) -> None:
        self.passed_over[path, key] = PassedOver(path, reason, notable)

    def add_scan(self, path: Path, series: str | None = None) -> None:
        """Add one scan's file or folder. If it is DICOM, that is each of its volumes that `series` picks."""
        wanted = series or self.settings.scan.series
        if self._surveyed is None or self._surveyed[0] != path:
            self._surveyed = (path, self._survey(path))
        findings = self._surveyed[1]
        if findings and findings.volumes:
            self._choose(findings, wanted, path)
        elif findings and not findings.damaged and (findings.others or not path.is_dir()):
            held = ", ".join(phrase for phrases in findings.others.values() for phrase in phrases)
            self.pass_over(path, f"it holds no volume, only {held or 'other files'}", notable=True)
        else:
            self.scans[path, None] = CohortScan(path, wanted)

    def add_folder(self, root: Path, pattern: str | None = None) -> None:
        """Add every scan below `root`, or else each file or folder that matches the glob `pattern`."""
        if self._output == root.resolve():
            raise InputError(f"Results in {root} would be taken for scans. Choose another folder for them.")
        self.folders.append(root)
        earlier = len(self.scans)
        glob = None if pattern is None else _expand(root, pattern)

        # The surveyor takes one set of folders at a time, so what is named as a scan waits until the walk is over.
        named = list(self._walk(root, self._list(root), {root.resolve()}, glob))
        self._add_dicom(self._surveyor.finish())
        for path in named:
            self.add_scan(path)

        scans = list(self.scans.items())
        self.scans = dict(scans[:earlier] + sorted(scans[earlier:], key=lambda item: item[1].path.parts))

    def _survey(self, path: Path) -> Findings | None:
        """The DICOM at a path that is named as one scan. None if it is none, or if reading it will fail and say why."""
        with suppress(Vista3dError, OSError):
            if not path.is_dir():
                return self._surveyor.survey_file(path) if _may_hold_dicom(path) else None
            files = path.files() if isinstance(path, Url) else files_under(path)
            try:
                for siblings in grouped(files, lambda file: file.parent):
                    self._surveyor.add(siblings[0].parent, siblings)
            finally:
                findings = self._surveyor.finish()
            return findings
        return None

    def _walk(
        self, folder: Path, children: Sequence[tuple[Path, bool]], above: set[Path], glob: _Glob | None
    ) -> Iterator[Path]:
        """Yield the scans below a folder that their name or the glob shows. All other files go to the surveyor."""
        subfolders = []
        loose = []
        for path, is_folder in self._candidates(children):
            if glob and path in glob.matches:
                yield path
            elif glob and path not in glob.leading:
                self.pass_over(path, f"it does not match {glob.pattern}")
            elif is_folder:
                subfolders.append(path)
            elif path.name.lower().endswith(SCAN_SUFFIXES):
                yield path
            else:
                loose.append(path)
        self._add_loose(folder, loose)

        for start in range(0, len(subfolders), _FOLDERS_AT_ONCE):
            some = subfolders[start : start + _FOLDERS_AT_ONCE]
            for subfolder, held in zip(some, map_at([folder], self._list, some), strict=True):
                real = subfolder.resolve()
                if real in above:
                    self.pass_over(subfolder, "it links to a folder that holds it")
                else:
                    yield from self._walk(subfolder, held, above | {real}, glob)

    def _list(self, folder: Path) -> list[tuple[Path, bool]]:
        try:
            return list_folder(folder)
        except OSError as error:
            self._fail(folder, f"Cannot read {folder}: {error.strerror}.")
            return []

    def _fail(self, path: Path, error: str) -> None:
        self.scans[path, None] = CohortScan(path, error=error)

    def _candidates(self, children: Sequence[tuple[Path, bool]]) -> Iterator[tuple[Path, bool]]:
        """A folder's children, but for hidden ones, our own results, and the data files that belong to a header."""
        paths = [path for path, _ in children]
        parts = {part for path in paths for part in data_files(path)}
        results = _names_of_results(paths)
        is_dataset = any(path.name in ("dataset.json", "imagesTr") for path in paths)
        for path, is_folder in children:
            name = path.name
            if path in parts or (is_folder and name == self._output.name and path.resolve() == self._output):
                continue
            if isinstance(path, Url) and not path.is_reachable:
                self._add_unreachable(path)
            elif name.startswith(".") and (is_folder or name.lower().endswith(ZIP) or not _may_hold_dicom(path)):
                is_scan = name.lower().endswith(SCAN_SUFFIXES) and not name.startswith("._")  # macOS adds those.
                self.pass_over(path, "it is hidden", notable=is_scan)
            elif name in results or SET_ASIDE.search(name):
                self.pass_over(path, "an earlier run wrote it, or set it aside")
            elif is_folder and name in _LABEL_FOLDERS and is_dataset:
                self.pass_over(path, "it holds a dataset's labels")
            elif name.lower().endswith(".seg.nrrd"):
                self.pass_over(path, "it is a segmentation")
            else:
                yield path, is_folder

    def _add_unreachable(self, file: Url) -> None:
        if file.name.lower().endswith(_SURELY_NO_SCAN):
            self.pass_over(file, "it is in no format of scans that can be read")
        else:
            self._fail(file, f"Cannot read {file}: {UNREACHABLE}.")

    def _add_loose(self, folder: Path, files: Sequence[Path]) -> None:
        """Survey a folder's files that have no scan's suffix, and pass over those that are not DICOM either."""
        foreign = files
        if not all(file.name.lower().endswith(_SURELY_NO_SCAN) for file in files):
            try:
                foreign = self._surveyor.add(folder, files)
            except (Vista3dError, OSError) as error:
                self._fail(folder, str(error))
                return
        for file in foreign:
            notable = not file.name.lower().endswith(_SURELY_NO_SCAN)
            self.pass_over(file, "it is in no format of scans that can be read", notable=notable)

    def _add_dicom(self, findings: Findings) -> None:
        """Add the volumes of a walk, each under its own folder, and a failure for each folder with only damage."""
        self._choose(findings, self.settings.scan.series)
        if not findings.damaged:
            return
        with_volumes = {file.parent for volume in findings.volumes for file in volume.files}
        for file in findings.damaged:
            if file.parent not in with_volumes:
                cause = f"{file.parent} holds damaged DICOM, such as {file.name}, and no volume. Export it again."
                self.scans[file.parent, None] = CohortScan(file.parent, error=cause, is_damaged=True)

    def _choose(self, findings: Findings, wanted: str | None, named: Path | None = None) -> None:
        """Add the volumes that `wanted` picks, under the path that was `named`, or else each under its own folder."""
        chosen = set(select(findings.volumes, wanted))
        chosen_at = Counter(named or volume.path for volume in chosen)
        patients_at: dict[Path, set[str]] = defaultdict(set)
        for volume in findings.volumes:
            patients_at[named or volume.path].add(volume.tags.patient)

        for volumes in grouped(findings.volumes, lambda volume: volume.tags.patient):
            lacks_series = chosen.isdisjoint(volumes)
            first_usable = next((volume for volume in volumes if volume.usable), None)
            for volume in volumes:
                path = named or volume.path
                # A volume's own key is unique only within its own folder.
                key = "_".join((*volume.path.parts[len(path.parts) :], volume.key))
                if volume in chosen:
                    setting = None if wanted == "all" else wanted
                    if chosen_at[path] > 1:
                        setting = key
                    self._add_volume(CohortScan(path, setting, key, volume, len(patients_at[path])), volume)
                elif lacks_series and volume is first_usable:
                    held = "; ".join(f"{other.key} {other.tags.description}".strip() for other in volumes)
                    error = f"{path}: this patient has no series {wanted!r}, only: {held}. Name one of those in a list."
                    self.scans[path, key] = CohortScan(path, wanted, key, error=error)
                else:
                    expected = repr(wanted) if volume.usable else f"{self._modality} as the model expects it"
                    reason = f"series {key} ({volume.summary}) is not {expected}"
                    self.pass_over(path, reason, notable=lacks_series, key=key)
        for folder, phrases in findings.others.items():
            has_no_volume = (named or folder) not in patients_at
            self.pass_over(folder, f"no volume is made of {', '.join(phrases)}", notable=has_no_volume, key="")

    def _add_volume(self, scan: CohortScan, volume: DicomVolume) -> None:
        if scan.patient_count > 1:
            note = f"The scans here are of {scan.patient_count} patients. This is series {scan.key}."
            scan = replace(scan, dicom=replace(volume, notes=(*volume.notes, note)))
        self.scans[scan.path, scan.key] = scan


def _expand(root: Path, pattern: str) -> _Glob:
    try:
        matches = set(root.glob(pattern))
    except (ValueError, NotImplementedError):
        raise values.refusal("input_suffix", "a glob relative to the folder, such as *.nii.gz", pattern) from None
    return _Glob(pattern, matches, {parent for match in matches for parent in match.parents})


def _names_of_results(paths: Sequence[Path]) -> set[str]:
    """The names of our records among the paths of one folder, and of the files and subfolders that those list."""
    documents = [path for path in paths if path.name.endswith(".json") and not path.name.startswith(".")]

    def names(document: Path) -> list[str]:
        record = read_record(document)
        return [document.name, *record.get("files", ())] if record else []

    return {name.partition("/")[0] for listed in map_at(documents[:1], names, documents) for name in listed}


def _may_hold_dicom(file: Path) -> bool:
    name = file.name.lower()
    if name.endswith(SCAN_SUFFIXES):
        return name.endswith(ZIP)
    if name.endswith((".dcm", ".dicom", ".ima")) and not name.startswith("."):
        return True
    with suppress(OSError):
        return file.is_file() and is_dicom(file)
    return False
