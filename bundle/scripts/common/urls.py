"""Files in object storage, such as `s3://bucket/scans/ct.nii.gz`, as paths that fsspec reads and writes."""

import errno
import io
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from pathlib import Path, PosixPath
from typing import Any, Self, TypeVar

import xxhash

from .errors import InputError, ResourceError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# One slash is enough, because `pathlib` turns `s3://bucket` into `s3:/bucket`. One letter is a Windows drive.
_URL = re.compile(r"(?P<scheme>[a-z][a-z0-9+.-]+(::[a-z0-9+.-]+)*):(/+|$)(?P<rest>.*)", re.IGNORECASE | re.DOTALL)
_SECRETS = re.compile(r"(?P<keep>:/+)[^/\s:]*:\S*@|\?\S*=\S*")
"""A user's name with a password, or a query, which may be a signature."""
_SPECIAL_PARTS = ("", ".", "..")
"""A key may have these between its slashes, but in a path they would lead to another object."""
_ESCAPE = "\uffff"
"""Marks such a part in a `Url`, so that `pathlib` keeps it."""
_VERSION_FIELDS = ("ETag", "etag", "generation", "mtime", "last_modified", "created")
"""What storage services call the field that changes whenever an object is written."""
UNREACHABLE = "its key holds //, /./, /../ or ?versionId=, so it must be renamed"
_PARALLEL_REQUESTS = 16
_RANGE_BYTES = 1 << 15


class Url(PosixPath):
    """A file or folder in object storage. It can be joined, compared and read like a `Path`.

    The operating system never gets to see one: code that knows only local files refuses it with an `InputError`.
    Inside, `s3://bucket/key` is the absolute path `/s3:/bucket/key`.
    """

    _listed: os.stat_result | None = None
    """What its folder's listing said of it, which spares a request."""

    def __str__(self) -> str:
        return re.sub(r"^/([^/]+):/?", r"\1://", super().__str__()).replace(_ESCAPE, "")

    def __fspath__(self) -> str:
        if self.is_absolute():
            raise InputError(f"{self} is a URL, which only `segment` and cohorts can use. Give a local path.")
        return str(self)

    @property
    def is_reachable(self) -> bool:
        """False for a listed key such as `scans//ct.nii`, which would be taken for another. Requests for it fail."""
        text = super().__str__()
        return _ESCAPE not in text and "?versionId=" not in text

    def resolve(self, strict: bool = False) -> Self:
        return self

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        if self._listed is not None:
            return self._listed
        with self._request() as storage:
            return _as_stat(storage.info(str(self)))

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        return self.is_file() or self.is_dir()

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._has_type(stat.S_ISDIR)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._has_type(stat.S_ISREG)

    def iterdir(self) -> Any:
        """The files and folders in this one. A folder that is not reachable gives all the files below it instead."""
        with self._request() as storage:
            children = self._from_listing(storage.ls(str(self), detail=True))
        for child in children:
            if child.is_dir() and not child.is_reachable:
                yield from self.files(f"{child.relative_to(self)}/")
            else:
                yield child

    def glob(self, pattern: str, **_: Any) -> Any:
        with self._request() as storage:
            return iter(self._from_listing(storage.glob(f"{self}/{pattern}", detail=True).values()))

    def files(self, prefix: str = "") -> list[Self]:
        """The files at any depth below this folder whose path from it starts with `prefix`."""
        with self._request() as storage:
            found = self._from_listing(storage.find(str(self), detail=True, prefix=prefix).values())
        return [file for file in found if file.is_file() and str(file.relative_to(self)).startswith(prefix)]

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        with self._request() as storage:
            return bytes(storage.cat_file(str(self), start=start, end=end))

    def open(self, mode: str = "rb", *_: Any, head: bytes = b"", **__: Any) -> Any:
        """Open for reading, and fetch only the ranges that are read. `head` is the file's start, if that is at hand."""
        if mode != "rb":
            raise ValueError(f"A URL opens only with the mode rb, not {mode}.")
        return io.BufferedReader(_RangeReader(self, head), _RANGE_BYTES)

    def write_bytes(self, data: Any) -> int:
        with self._request() as storage:
            storage.pipe_file(str(self), data)
        return len(data)

    def unlink(self, missing_ok: bool = False) -> None:
        try:
            with self._request() as storage:
                storage.rm_file(str(self))
        except FileNotFoundError:
            if not missing_ok:
                raise

    def download(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        with self._request() as storage:
            storage.get_file(str(self), str(file))

    def upload(self, file: Path) -> None:
        with self._request() as storage:
            storage.put_file(str(file), str(self))

    def _has_type(self, test: Callable[[int], bool]) -> bool:
        try:
            return test(self.stat().st_mode)
        except FileNotFoundError:
            return False

    def _from_listing(self, listing: Iterable[Mapping[str, Any]]) -> list[Self]:
        """The entries that lie below this folder, in order. The markers that stand for empty folders are left out."""
        own = _storage(self.parts[1][:-1])._strip_protocol(str(self)).rstrip("/") + "/"
        urls = []
        for entry in listing:
            name = entry["name"].removeprefix(own)
            is_marker = name.endswith("/") and entry["type"] != "directory"
            if entry["name"].startswith(own) and (name or entry["type"] == "directory") and not is_marker:
                parts = name.removesuffix("/").split("/")
                url = self.joinpath(*(_ESCAPE + part if part in _SPECIAL_PARTS else part for part in parts))
                url._listed = _as_stat(entry)
                urls.append(url)
        return sorted(urls)

    @contextmanager
    def _request(self) -> Iterator[Any]:
        """Yield the URL's fsspec file system. Whatever that raises becomes an `OSError` that holds no credentials."""
        if not self.is_reachable:
            raise OSError(errno.EINVAL, UNREACHABLE, str(self))
        storage = _storage(self.parts[1][:-1])
        try:
            yield storage
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self)) from None
        except Exception as error:  # Each service's client has errors of its own.
            cause = _SECRETS.sub(r"\g<keep>", " ".join(str(error).split())).rstrip(".") or type(error).__name__
            raise OSError(errno.EIO, cause, str(self)) from None


class _RangeReader(io.RawIOBase):
    """Reads an object by range requests."""

    def __init__(self, url: Url, head: bytes) -> None:
        self.name = str(url)
        self._url = url
        self._head = head
        self._size = url.stat().st_size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        start = self._position
        end = min(start + len(buffer), self._size)
        if start >= end:
            return 0
        data = self._head[start:end] or self._url.read_bytes(start, end)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def is_url(value: object) -> bool:
    return isinstance(value, str | Path) and _URL.fullmatch(str(value).strip()) is not None


def without_secrets(url: object) -> str:
    """A URL as a message may show it."""
    return _SECRETS.sub(r"\g<keep>", re.sub(r":/+", "://", str(url), count=1))


def parse_url(text: str) -> Path:
    """The `Url` that a text stands for, or the local path of a `file://` URL. Refuses what cannot be reached."""
    match = _URL.fullmatch(text.strip())
    if match is None:
        raise InputError(f"{text} is not a URL. Write it like s3://bucket/folder.")
    scheme = match["scheme"].lower()
    if scheme == "file":
        return Path("/", match["rest"])
    if _SECRETS.search(text):
        raise InputError(
            f"The URL {without_secrets(text)} was given with a password or a query, which would end up in records and "
            "logs. Leave that out, and give credentials in the environment."
        )
    _storage(scheme)
    url = Url(os.path.normpath(f"/{scheme}:/{match['rest']}"))
    if url.parts[1:2] != (f"{scheme}:",) or len(url.parts) < 3:
        raise InputError(f"The URL {text} names no bucket. Write it like {scheme}://bucket/folder.")
    return url


def recorded_path(location: str) -> Path:
    """The path or `Url` that a record names. Its key may hold what `parse_url` would refuse as a query."""
    return Url("/", location) if is_url(location) else Path(location)


def in_parallel(request: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """Make a request for each item, several at a time, and return the answers in order."""
    pool = ThreadPoolExecutor(_PARALLEL_REQUESTS, "vista3d-request")
    try:
        return list(pool.map(request, items))
    finally:
        pool.shutdown(cancel_futures=True)


@cache
def _storage(scheme: str) -> Any:
    """The fsspec file system of a scheme. It caches no listing, since other processes write there too."""
    import fsspec

    try:
        return fsspec.filesystem(scheme, use_listings_cache=False)
    except ImportError as error:
        raise ResourceError(f"{scheme}:// needs a package that is not installed. {str(error).rstrip('.')}.") from None
    except (ValueError, TypeError):
        raise InputError(f"{scheme}:// is no known kind of object storage. Use one such as s3:// or gs://.") from None


def _as_stat(entry: Mapping[str, Any]) -> os.stat_result:
    """An fsspec entry in the form of `os.stat`. A hash of the object's version stands in for the inode."""
    kind = stat.S_IFDIR if entry["type"] == "directory" else stat.S_IFREG
    version = next((entry[field] for field in _VERSION_FIELDS if entry.get(field)), None)
    if version is None:
        version = os.urandom(8)  # Nothing vouches for the content, so no stamp may ever match.
    elif isinstance(version, datetime):
        version = version.timestamp()  # Listings may give a number where a single request gives a date.
    inode = xxhash.xxh64_intdigest(str(version).encode())
    fields = (kind | 0o755, inode, 0, 1, 0, 0, entry.get("size") or 0, 0, 0, 0)
    return os.stat_result(fields, {"st_mtime_ns": 0, "st_ctime_ns": 0})
