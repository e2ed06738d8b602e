"""A cache of what DICOM headers said, kept in the output folder, so that a resumed cohort need not read them again."""

import gzip
import json
import zlib
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from ..common.access import PRIVATE
from ..common.errors import ResourceError
from ..common.logs import log
from ..common.urls import Url
from ..outputs.place import Place
from ..version import __version__
from ..volumes.dicom.series import SeriesTags

_NAME = ".dicom-index.json.gz"
_FORMAT = 1


class DicomIndex:
    """Entries by the path of a folder, zip or file. Each holds the stamp that the files had when they were read.

    A stamp is a digest of what the file system says of some files, so it changes when they do.
    An index that is damaged, or that another version wrote, counts as empty.
    """

    def __init__(self, output_folder: Path, modality: str) -> None:
        self._file = output_folder / _NAME
        self._version = [_FORMAT, __version__, modality, *SeriesTags._fields]
        self._added: dict[str, str] = {}

    def get(self, path: Path, stamp: str) -> dict[str, Any] | None:
        """The entry for `path`, if its files still have that stamp."""
        line = self._added.get(str(path)) or self._stored.get(str(path))
        entry = json.loads(line) if line else None
        return entry if entry and entry["stamp"] == stamp else None

    def put(self, path: Path, entry: dict[str, Any]) -> None:
        self._added[str(path)] = json.dumps(entry)

    def save(self) -> None:
        """Add the new entries to the file, beside those that other runs have added meanwhile."""
        if not self._added:
            return
        try:
            if isinstance(self._file, Url):
                self._file.write_bytes(self._merged())
            else:
                with Place(self._file, _NAME).staging() as staged:
                    (staged / _NAME).write_bytes(self._merged())
                    PRIVATE.restrict(staged / _NAME)  # It holds UIDs and descriptions.
                    (staged / _NAME).replace(self._file)
        except (OSError, ResourceError) as error:
            log.warning("Cannot keep %s, so a rerun will read the DICOM headers again. %s", self._file, error)

    @cached_property
    def _stored(self) -> dict[str, str]:
        return self._read()

    def _read(self) -> dict[str, str]:
        """The file's entries. Each stays JSON text until it is asked for, which takes a fraction of the memory."""
        with suppress(OSError, EOFError, ValueError, LookupError, TypeError, zlib.error):
            stored = json.loads(gzip.decompress(self._file.read_bytes()))
            if stored["version"] == self._version:
                return dict(stored["entries"])
        return {}

    def _merged(self) -> bytes:
        stored = {"version": self._version, "entries": self._read() | self._added}
        return gzip.compress(json.dumps(stored).encode(), compresslevel=1)
