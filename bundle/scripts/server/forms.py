"""Multipart forms, whose files stream to the data folder as they arrive."""

import json
import os
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastapi import Request
from python_multipart.multipart import Field, File, FormParser, parse_options_header

from ..common import values
from ..common.errors import InputError
from .limits import BODY_LIMIT, too_large
from .uploads import MAX_FILES, Upload

_MAX_FIELDS = 200
_MAX_FIELD_BYTES = 1 << 20
_HOW_TO_SEND = "as `curl -F file=@ct.nii.gz` does"


@dataclass
class Form:
    """A form's text fields and files. A field that was repeated holds a list with commas."""

    folder: Path
    """The scratch folder in which its files lie."""
    fields: dict[str, str] = field(default_factory=dict)
    files: list[Upload] = field(default_factory=list)

    def files_of(self, field_name: str) -> list[Upload]:
        return [file for file in self.files if file.field == field_name]

    def allow(self, names: Collection[str]) -> None:
        """Refuse any field but these."""
        for name in {*self.fields, *(file.field for file in self.files)} - set(names):
            raise InputError(f"The form has an unknown field {name[:40]!r}.{values.suggestion(name, names)}")

    def params(self) -> dict[str, Any]:
        """The JSON object in the field `params`, which MONAI Label's clients send."""
        try:
            params = json.loads(self.fields.get("params") or "{}")
        except (ValueError, RecursionError):
            params = None
        if not isinstance(params, dict):
            raise InputError("The field params must be a JSON object.")
        return params


async def read_form(request: Request, folder: Path, limit: int) -> Form:
    """Read a form of at most `limit` bytes. Its files go into `folder`, under names that no client chose."""
    content_type, options = parse_options_header(request.headers.get("content-type"))
    if content_type != b"multipart/form-data" or not options.get(b"boundary"):
        raise InputError(f"Send a multipart form, {_HOW_TO_SEND}.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large(limit)
    request.scope[BODY_LIMIT] = limit
    form = Form(folder)
    has_ended = False

    def on_field(part: Field) -> None:
        name, text = _text(part.field_name), _text(part.value)
        form.fields[name] = f"{form.fields[name]},{text}" if name in form.fields else text

    def on_file(part: File) -> None:
        if part.in_memory:  # It is empty.
            part.flush_to_disk()
        part.close()
        path = Path(os.fsdecode(part.actual_file_name or b""))
        form.files.append(Upload(_text(part.field_name), _text(part.file_name), path))
        if len(form.files) > MAX_FILES:
            raise InputError(f"The form has more than {MAX_FILES:,} files. Send one study at a time.")

    def on_end() -> None:
        nonlocal has_ended
        has_ended = True

    config = {
        "UPLOAD_DIR": str(folder),
        "UPLOAD_DELETE_TMP": False,
        "MAX_MEMORY_FILE_SIZE": 0,
        "MAX_FIELDS": _MAX_FIELDS,
        "MAX_FIELD_SIZE": _MAX_FIELD_BYTES,
    }
    try:
        parser = FormParser("multipart/form-data", on_field, on_file, on_end, options[b"boundary"], config=config)
        async for chunk in request.stream():
            parser.write(chunk)
    except ValueError as error:
        if isinstance(error, OSError):  # The library's error for a file that it cannot create is both.
            raise (error.__context__ or error) from None
        cause = str(error)[:200].rstrip(".")
        raise InputError(f"The form is damaged ({cause}). Send the scan as a file, {_HOW_TO_SEND}.") from error
    if not has_ended:
        raise InputError("The form is damaged or cut short. Send it again.")
    return form


def form_schema(**fields: str) -> dict[str, Any]:
    """Describe a form for OpenAPI, from each field's meaning. Fields whose names start with `file` are files."""
    properties = {name: {"type": "string", "description": text} for name, text in fields.items()}
    for name in fields:
        if name.startswith("file"):
            properties[name]["format"] = "binary"
    schema = {"type": "object", "properties": properties}
    return {"requestBody": {"content": {"multipart/form-data": {"schema": schema}}}}


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")
