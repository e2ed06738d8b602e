"""A result as a download: one file, or a zip of several with the result's record."""

import io
import json
import time
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote

from fastapi import Response

from ..common import values
from ..common.errors import InputError
from ..outputs.destination import overlap_path
from ..outputs.record_file import FORMAT_VERSION, format_record, hash_file
from ..outputs.result import Result
from ..outputs.slicer import write_overlap
from ..outputs.writers import WRITERS, check_outputs, write_outputs
from ..volumes.formats import LABEL_SUFFIXES
from ..volumes.volume import Volume
from ..volumes.write import write_labels
from .service import Service

FORMATS = tuple(suffix.removeprefix(".") for suffix in LABEL_SUFFIXES)
"""The file formats of a label map. A client asks for these and for the other outputs in one list, of "kinds"."""
_MAX_WARNINGS_BYTES = 2500
"""nginx answers 502 if a reply's headers exceed 4 kB."""
_MAX_WARNING_CHARACTERS = 400


def parse_kinds(text: str) -> list[str]:
    """The formats and outputs in a client's list with commas. By default, the label map as .nii.gz."""
    words = values.words("outputs", text) or FORMATS[:1]
    return [values.choice("outputs", word, (*FORMATS, *WRITERS)) for word in dict.fromkeys(words)]


def outputs_among(kinds: Sequence[str]) -> list[str]:
    return [kind for kind in kinds if kind in WRITERS]


def result_reply(
    service: Service, result: Result, kinds: Sequence[str], extra: Mapping[str, bytes] | None = None
) -> Response:
    """Write these kinds of file and send them, with the `extra` ones, the result's warnings and its times."""
    began = time.perf_counter()
    name = result.volume.name
    warnings = (*result.volume.warnings, *result.warnings, *check_outputs(outputs_among(kinds), result.volume))
    result = replace(result, warnings=tuple(dict.fromkeys(warnings)))
    with service.data.scratch() as folder:
        written = _write(result, kinds, folder, in_zip=bool(extra))
        paths = {path.relative_to(folder).as_posix(): path for path in written}
        files = {member: path.read_bytes() for member, path in paths.items()} | dict(extra or {})
        if len(files) == 1:
            ((member, content),) = files.items()
            filename = member.rpartition("/")[2]
            media_type = "application/octet-stream"
        else:
            content = _zip(files | {f"{name}_seg.json": _record(result, kinds, paths)})
            filename = _zip_name(result.volume, kinds)
            media_type = "application/zip"
    writing = {"write": time.perf_counter() - began}
    service.metrics.count_stages(writing)
    timing = ", ".join(f"{stage};dur={1000 * value:.1f}" for stage, value in {**result.seconds, **writing}.items())
    headers = attachment(filename) | warnings_header(result.warnings) | {"Server-Timing": timing}
    return Response(content, media_type=media_type, headers=headers)


def attachment(filename: str) -> dict[str, str]:
    """The header that names a download, in ASCII for old clients and in UTF-8 for the others."""
    encoded = quote(filename, safe="")
    return {"Content-Disposition": f"attachment; filename=\"{encoded.replace('%', '_')}\"; filename*=UTF-8''{encoded}"}


def warnings_header(warnings: Sequence[str]) -> dict[str, str]:
    """The header X-Warnings, a JSON list. If that would be too long for a proxy, it says how many are left out."""
    shown = list(warnings)
    if len(json.dumps(shown)) > _MAX_WARNINGS_BYTES:
        shown = [warning[:_MAX_WARNING_CHARACTERS] for warning in warnings]
        while len(json.dumps(shown)) > _MAX_WARNINGS_BYTES:
            shown.pop()
        shown.append(f"These are {len(shown)} of {len(warnings)} warnings, cut short. A zip's record has them whole.")
    return {"X-Warnings": json.dumps(shown)}


def _write(result: Result, kinds: Sequence[str], folder: Path, in_zip: bool) -> list[Path]:
    """Write the files. In a zip, a label map also gets the file of what its overlapping structures hide."""
    # The statistics would name the server's path, which holds the scan's secret id.
    volume = replace(result.volume, source=replace(result.volume.source, path=None))
    labelled = replace(result.labelled, volume=volume)
    outputs = outputs_among(kinds)
    for kind in outputs:
        if not WRITERS[kind].files(labelled):
            raise InputError(f"No voxel has a label, so there is nothing to write as {kind}.")
    label_maps = [folder / f"{volume.name}_seg.{kind}" for kind in kinds if kind in FORMATS]
    for path in label_maps:
        write_labels(labelled.labels, volume, path)
    paths = label_maps + write_outputs(outputs, labelled, folder)
    if label_maps and (in_zip or len(paths) > 1):
        paths += write_overlap(labelled, overlap_path(label_maps[0]))
    return paths


def _zip_name(volume: Volume, kinds: Sequence[str]) -> str:
    if not any(kind in FORMATS for kind in kinds):
        return f"{'_'.join([volume.name, *kinds])}.zip"
    # `curl -OJ` will not save a reply under the name of the zip that it has just sent.
    came_as_zip = volume.source.path is not None and volume.source.path.suffix == ".zip"
    return f"{volume.name}_seg.zip" if came_as_zip else f"{volume.name}.zip"


def _record(result: Result, kinds: Sequence[str], paths: Mapping[str, Path]) -> bytes:
    """The record that the command would write beside these files, but without the server's paths."""
    record = {"format_version": FORMAT_VERSION, "finished": datetime.now(UTC).isoformat(timespec="seconds")}
    described = result.describe()
    described["input"] |= {"path": result.volume.name, "stamp": None}
    described["weights"]["path"] = None
    described["settings"] |= {"outputs": sorted(outputs_among(kinds)), "output_dtype": None}
    described["files"] = {member: path.stat().st_size for member, path in paths.items()}
    described["xxh128"] = {member: hash_file(path) for member, path in paths.items()}
    return format_record(record | described).encode()


def _zip(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for member, content in files.items():
            archive.writestr(member, content)
    return buffer.getvalue()
