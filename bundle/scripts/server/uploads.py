"""Forms that stream to disk. A client's file name is only ever shown, and its suffix looked up."""

import json
import re
import zipfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from fastapi import Request
from python_multipart import MultipartParser
from python_multipart.multipart import parse_options_header

from ..common import values
from ..common.errors import InputError, Vista3dError
from ..volumes.formats import SCAN_SUFFIXES
from ..volumes.read import data_files, stem_of
from .guard import BODY_LIMIT, too_large

MAX_PARTS = 20_000
_FIELD_BYTES = 1 << 20


@dataclass(frozen=True)
class Upload:
    field: str
    filename: str
    path: Path

    @property
    def parts(self) -> list[str]:
        return [part for part in re.split(r"[/\\\0]", self.filename[-1000:]) if part.strip(".")] or ["scan"]

    def suffix(self, known: Sequence[str] = SCAN_SUFFIXES) -> str:
        return next((suffix for suffix in known if self.filename.lower().endswith(suffix)), "")


@dataclass
class Form:
    fields: dict[str, str] = field(default_factory=dict)
    files: list[Upload] = field(default_factory=list)

    def named(self, name: str) -> list[Upload]:
        return [file for file in self.files if file.field == name]

    def allow(self, names: Collection[str]) -> None:
        for name in {*self.fields, *(file.field for file in self.files)} - set(names):
            raise InputError(f"The form has an unknown field {name[:40]!r}.{values.suggestion(name, names)}")

    def params(self) -> dict[str, Any]:
        """MONAI Label's field of that name."""
        try:
            params = json.loads(self.fields.get("params") or "{}")
        except (ValueError, RecursionError):
            params = None
        if not isinstance(params, dict):
            raise InputError("The field params must be a JSON object.")
        return params


async def read_form(request: Request, folder: Path, limit: int) -> Form:
    """Files go into `folder`, under numbers. A field that is repeated becomes a list with commas."""
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind != b"multipart/form-data" or not options.get(b"boundary"):
        raise InputError("Send a multipart form, as `curl -F file=@ct.nii.gz` does.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large(limit)
    request.scope[BODY_LIMIT] = limit
    with ExitStack() as stack:
        parts = _Parts(folder, stack)
        try:
            parser = MultipartParser(options[b"boundary"], parts.callbacks())
            async for chunk in request.stream():
                parser.write(chunk)
        except ValueError as error:
            raise InputError(f"The form is damaged ({error}). Send it again.") from error
    if not parts.ended:
        raise InputError("The form is damaged or cut short. Send it again.")
    return parts.form


class _Parts:
    """What the parser calls, under the names that it gives them."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.form, self.ended = Form(), False
        self._folder, self._stack, self._text_bytes = folder, stack, 0
        self._header, self._value, self._text = bytearray(), bytearray(), bytearray()
        self._disposition: dict[bytes, bytes] = {}
        self._file: BinaryIO | None = None

    def callbacks(self) -> Any:
        return {name: getattr(self, name) for name in dir(self) if name.startswith("on_")}

    def on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def on_header_end(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition = parse_options_header(bytes(self._value))[1]
        self._header, self._value = bytearray(), bytearray()

    def on_headers_finished(self) -> None:
        if len(self.form.files) + len(self.form.fields) >= MAX_PARTS:
            raise InputError(f"The form has more than {MAX_PARTS:,} parts. Send one study at a time.")
        if b"filename" in self._disposition:
            path = self._folder / f"{len(self.form.files):05}"
            self.form.files.append(Upload(self._said(b"name"), self._said(b"filename"), path))
            self._file = self._stack.enter_context(path.open("wb"))

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._file is not None:
            self._file.write(memoryview(data)[start:end])
            return
        self._text += data[start:end]
        self._text_bytes += end - start
        if self._text_bytes > _FIELD_BYTES:
            raise InputError(
                "The form's text is longer than 1 MB. Send a scan as a file, as `-F file=@ct.nii.gz` does."
            )

    def on_part_end(self) -> None:
        if self._file is None:
            name, text, fields = self._said(b"name"), self._text.decode(errors="replace"), self.form.fields
            fields[name] = f"{fields[name]},{text}" if name in fields else text
        self._stack.close()
        self._file, self._disposition, self._text = None, {}, bytearray()

    def on_end(self) -> None:
        self.ended = True

    def _said(self, key: bytes) -> str:
        return self._disposition.get(key, b"").decode(errors="replace")


def assemble(files: Sequence[Upload], folder: Path) -> tuple[Path, str]:
    """Make the files of one scan into something in `folder` that the readers take. Also returns the scan's name."""
    if not files:
        raise InputError("The form holds no scan. Send one as a file, as `curl -F file=@ct.nii.gz` does.")
    scans = [file for file in files if file.suffix()]
    if len(scans) == len(files) > 1:
        raise InputError(f"These files are {len(scans)} scans. Send one at a time.")
    first = (scans or files)[0]
    if len(files) == 1:
        path, name = first.path.rename(folder / f"upload{first.suffix()}"), shown(stem_of(Path(first.parts[-1])))
        if data_files(path):  # They would be the server's files.
            raise InputError(f"{name} is a header whose voxels lie in another file. Send both, or a zip of them.")
        return path, name
    # In a zip the files keep their names, by which a header finds its data, and no name can lead outside.
    with zipfile.ZipFile(path := folder / "upload.zip", "w") as archive:
        for file in files:
            member = "/".join(file.parts)
            archive.write(file.path, f"{file.path.name}/{member}" if member in archive.NameToInfo else member)
            file.path.unlink()
    return path, shown(stem_of(Path(first.parts[0])) if scans or first.parts[1:] else "DICOM")


def shown(name: str) -> str:
    """A client's name for something, as one short line that is fit for the name of a download."""
    return re.sub(r'[/\\:*?"<>|]', "_", "".join(filter(str.isprintable, name))).strip(". ")[:100] or "scan"


@contextmanager
def calling(path: Path, name: str) -> Iterator[None]:
    """Errors speak of the client's name for a scan, not of the server's path."""
    try:
        yield
    except Vista3dError as error:
        raise type(error)(str(error).replace(str(path), name)) from error


def form_schema(**fields: str) -> dict[str, Any]:
    """For OpenAPI, which cannot see a form that a route reads itself. Fields that start with `file` are files."""
    properties = {
        name: {"type": "string", "description": text} | ({"format": "binary"} if name.startswith("file") else {})
        for name, text in fields.items()
    }
    return {
        "requestBody": {"content": {"multipart/form-data": {"schema": {"type": "object", "properties": properties}}}}
    }
