"""Find the DICOM volumes in any number of folders, in bounded memory, reading only headers that the index lacks.

An export may spread a series over folders, so folders that share a study or a series are surveyed as one group.
"""

import io
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

import xxhash

from ..common.errors import Vista3dError
from ..common.identity import Snapshot
from ..common.urls import Url, in_parallel
from ..volumes.dicom.series import Contents, Survey
from ..volumes.dicom.stacks import grouped
from ..volumes.dicom.survey import make_survey
from ..volumes.filesystem import FileSystem
from ..volumes.read import find_contents, survey
from .dicom_index import DicomIndex
from .dicom_volume import DicomVolume, pack, unpack

BATCH_SLICES = 20_000
"""How many slices' headers are gathered before they are sorted into volumes. As many are kept for the first jobs."""
_HEAD_BYTES = 1 << 15
_HEADS_AT_ONCE = 2000


@dataclass
class Findings:
    """What some DICOM files hold. `others` and `damaged` are as in a `Survey`."""

    volumes: list[DicomVolume] = field(default_factory=list)
    others: dict[Path, list[str]] = field(default_factory=dict)
    damaged: list[Path] = field(default_factory=list)

    @classmethod
    def from_json(cls, stored: dict[str, Any], kind: type[Path]) -> Self:
        """`kind` is `Path` or `Url`."""

        def path(text: str) -> Path:
            return kind("/", text)

        volumes = [DicomVolume.from_json(volume, path(volume["path"])) for volume in stored["volumes"]]
        others = {path(folder): phrases for folder, phrases in stored["others"].items()}
        return cls(volumes, others, [path(file) for file in stored["damaged"]])

    def to_json(self) -> dict[str, Any]:
        return {
            "volumes": [volume.to_json() for volume in self.volumes],
            "others": {str(folder): phrases for folder, phrases in self.others.items()},
            "damaged": [str(file) for file in self.damaged],
        }


@dataclass(frozen=True, eq=False)
class _Folder:
    """The files that lie directly in one folder."""

    path: Path
    stamp: str
    packed_names: str
    links: list[str]
    """A digest for each study and series that has slices here."""
    foreign: list[str]
    """The names of the files that are not DICOM."""


@dataclass(frozen=True)
class _Headers:
    """A folder's headers, and the state that its files were in before they were read."""

    contents: Contents
    files: Snapshot


class Surveyor:
    """Surveys DICOM for one listing. `add` each folder's files, and then `finish`."""

    def __init__(self, index: DicomIndex, modality: str) -> None:
        self.index = index
        self._modality = modality
        self._folders: list[_Folder] = []
        self._batch: dict[_Folder, _Headers] = {}
        self._batch_slices = 0
        self._surveyed_slices = 0
        self._fresh: dict[str, Findings] = {}
        """What this listing has found, by the key of the group of folders."""

    def survey_file(self, path: Path) -> Findings | None:
        """Survey a zip or a multi-frame file. Returns None if it holds a scan of another format."""
        files = Snapshot.of([path])
        if entry := self.index.get(path, files.stamp):
            return Findings.from_json(entry["findings"], type(path)) if entry["findings"] else None
        surveyed = survey(path, self._modality)
        findings = None if surveyed is None else self._condense(surveyed, files, in_folder=False)
        if not (findings and findings.damaged):
            self.index.put(path, {"stamp": files.stamp, "findings": findings.to_json() if findings else None})
        return findings

    def add(self, path: Path, files: Sequence[Path]) -> list[Path]:
        """Take in the files that lie directly in the folder `path`. Returns those that are not DICOM."""
        snapshot = _snapshot(files)
        packed = pack([file.name for file in files])
        stamp = _digest(snapshot.stamp, packed)
        if entry := self.index.get(path, stamp):
            folder = _Folder(path, stamp, packed, entry["links"], entry["foreign"])
        else:
            contents = self._read(path, files)
            dicom = {frame.path for frame in contents.frames}
            dicom.update(other.path for other in contents.others)
            dicom.update(contents.damaged)
            foreign = [file.name for file in files if file not in dicom and file.name.upper() != "DICOMDIR"]
            if not dicom:
                return [path / name for name in foreign]
            folder = _Folder(path, stamp, packed, _links(contents), foreign)
            self._batch[folder] = _Headers(contents, snapshot)
            self._batch_slices += len(contents.frames)
        self._folders.append(folder)
        if self._batch_slices >= BATCH_SLICES:
            for group in _groups(list(self._batch)):
                self._survey_group(group)
            self._clear_batch()
        return [path / name for name in folder.foreign]

    def finish(self) -> Findings:
        """What the folders that were added hold. The surveyor is then ready for others."""
        whole = Findings()
        for group in _groups(self._folders):
            findings = self._known(group) or self._survey_group(group)
            whole.volumes += findings.volumes
            whole.others |= findings.others
            whole.damaged += findings.damaged
        whole.volumes = sorted(_with_unique_keys(whole.volumes), key=lambda volume: volume.path.parts)
        self._folders = []
        self._fresh = {}
        self._clear_batch()
        return whole

    def _clear_batch(self) -> None:
        self._batch = {}
        self._batch_slices = 0

    def _known(self, group: Sequence[_Folder]) -> Findings | None:
        """What an earlier survey of exactly these folders found."""
        key = _group_key(group)
        if key in self._fresh:
            return self._fresh[key]
        first = group[0]
        entry = self.index.get(first.path, first.stamp)
        if entry and entry.get("group") == key:
            return Findings.from_json(entry["findings"], type(first.path))
        return None

    def _survey_group(self, group: Sequence[_Folder]) -> Findings:
        """Sort a group's slices into volumes, and note those in the index, under the group's first folder."""
        contents = Contents()
        states: dict[Path, os.stat_result] = {}
        for folder in group:
            headers = self._batch.get(folder) or self._read_again(folder)
            states |= headers.files.states
            for part in fields(Contents):
                getattr(contents, part.name).extend(getattr(headers.contents, part.name))
        surveyed = make_survey(group[0].path, contents, self._modality, by_folder=True)
        findings = self._condense(surveyed, Snapshot(states), in_folder=True)

        key = _group_key(group)
        self._fresh[key] = findings
        if findings.damaged:  # A read may have failed only this once, so these files are read again next time.
            return findings
        for folder in group:
            entry: dict[str, Any] = {"stamp": folder.stamp, "links": folder.links, "foreign": folder.foreign}
            if folder is group[0]:
                entry |= {"group": key, "findings": findings.to_json()}
            self.index.put(folder.path, entry)
        return findings

    def _condense(self, surveyed: Survey, files: Snapshot, *, in_folder: bool) -> Findings:
        volumes = []
        for series in surveyed.volumes:
            own = files
            if in_folder:
                own = Snapshot({file: files.states[file] for file in sorted(series.files) if file in files.states})
            has_room = self._surveyed_slices < BATCH_SLICES
            volumes.append(DicomVolume.of(series, own.stamp, in_folder=in_folder, keep_headers=has_room))
            self._surveyed_slices += len(series.stack)
        return Findings(volumes, surveyed.others, surveyed.damaged)

    def _read_again(self, folder: _Folder) -> _Headers:
        files = [folder.path / name for name in unpack(folder.packed_names)]
        snapshot = _snapshot(files)
        try:
            return _Headers(self._read(folder.path, files), snapshot)
        except (Vista3dError, OSError):
            return _Headers(Contents(damaged=files), snapshot)

    def _read(self, path: Path, files: Sequence[Path]) -> Contents:
        file_system = _ReadAhead(files) if isinstance(path, Url) else FileSystem()
        contents = find_contents(path, list(files), file_system)
        for file in contents.damaged:
            if isinstance(file, Url):
                file.read_bytes(0, 1)  # Raises if the service is at fault, so that no slice is left out for that.
        return contents


class _ReadAhead(FileSystem):
    """Opens files in object storage. The first bytes of the files that come next are fetched together."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._files = [file for file in files if isinstance(file, Url)]
        self._positions: dict[Path, int] = {file: position for position, file in enumerate(self._files)}
        self._heads: dict[Path, bytes] = {}

    def open(self, file: Path) -> io.BufferedIOBase:
        position = self._positions[file]
        if file not in self._heads:
            coming = self._files[position : position + _HEADS_AT_ONCE]
            self._heads = dict(zip(coming, in_parallel(_head, coming), strict=True))
        stream: io.BufferedIOBase = self._files[position].open(head=self._heads[file])
        return stream


def _head(file: Url) -> bytes:
    return file.read_bytes(0, _HEAD_BYTES) if file.stat().st_size else b""


def _snapshot(files: Iterable[Path]) -> Snapshot:
    """A snapshot that leaves out broken links."""
    states = {}
    for file in files:
        with suppress(OSError):
            states[file] = file.stat()
    return Snapshot(states)


def _digest(*parts: str) -> str:
    return xxhash.xxh64_hexdigest(ascii(parts).encode())


def _links(contents: Contents) -> list[str]:
    kinds = {frame.tags for frame in contents.frames}
    studies = {_digest("study", facts.patient, facts.study_uid) for facts in kinds}
    series = {_digest("series", facts.patient, facts.series_uid) for facts in kinds}
    return sorted(studies | series)


def _group_key(group: Sequence[_Folder]) -> str:
    return _digest(*(folder.stamp for folder in group))


def _groups(folders: Sequence[_Folder]) -> list[list[_Folder]]:
    """The folders that are connected by their links, each group in the order of its paths."""
    sharing: dict[str, list[_Folder]] = defaultdict(list)
    for folder in folders:
        for link in folder.links:
            sharing[link].append(folder)
    groups = []
    seen: set[_Folder] = set()
    for start in folders:
        group = []
        waiting = [start]
        while waiting:
            folder = waiting.pop()
            if folder not in seen:
                seen.add(folder)
                group.append(folder)
                waiting += [other for link in folder.links for other in sharing.pop(link, ())]
        if group:
            groups.append(sorted(group, key=lambda folder: folder.path.parts))
    return groups


def _with_unique_keys(volumes: Sequence[DicomVolume]) -> list[DicomVolume]:
    """Volumes of different groups can share a path and a key, if each is spread over subfolders of that path."""
    unique = []
    for namesakes in grouped(volumes, lambda volume: (volume.path, volume.key)):
        if len(namesakes) == 1:
            unique += namesakes
        else:
            unique += [replace(volume, key=f"{volume.key}-{n}") for n, volume in enumerate(namesakes, start=1)]
    return unique
