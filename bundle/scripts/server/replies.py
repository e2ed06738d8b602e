"""Labels and outputs as downloads."""

import io
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from fastapi import Response

from ..common import values
from ..common.errors import InputError
from ..outputs.structures import Labelled
from ..outputs.writers import WRITERS, check_outputs
from ..volumes.formats import LABEL_SUFFIXES
from ..volumes.volume import Volume
from ..volumes.write import write_labels

FORMATS = tuple(suffix[1:] for suffix in LABEL_SUFFIXES)


def check_kinds(kinds: Sequence[str], volume: Volume | None = None) -> list[str]:
    """`kinds` are formats of the label map, and outputs. Returns what to warn of, if `volume` is given."""
    for kind in kinds:
        values.choice("outputs", kind, (*FORMATS, *WRITERS))
    return [] if volume is None else check_outputs([kind for kind in kinds if kind in WRITERS], volume)


def render(scan: Labelled, kinds: Sequence[str], folder: Path) -> dict[str, bytes]:
    """Each file by its name. On the disk they go by numbers, because a client chose part of that name."""
    # The statistics would name the server's path, which holds the key to the scan.
    scan = replace(scan, volume=replace(scan.volume, source=replace(scan.volume.source, path=None)))
    files: dict[str, bytes] = {}
    for kind in kinds:
        names = [f"{scan.volume.name}_seg.{kind}"] if kind in FORMATS else WRITERS[kind].files(scan)
        if not names:
            raise InputError(f"No voxel has a label, so there is nothing to write as {kind}.")
        ending = kind if kind in FORMATS else "nii.gz" if names[0].endswith(".gz") else names[0].rpartition(".")[2]
        paths = [folder / f"{kind}-{index}.{ending}" for index in range(len(names))]
        if kind in FORMATS:
            write_labels(scan.labels, scan.volume, paths[0])
        else:
            WRITERS[kind].write(scan, *paths)
        files |= {name: path.read_bytes() for name, path in zip(names, paths, strict=True)}
    return files


def download(files: Mapping[str, bytes], name: str, headers: Mapping[str, str] | None = None) -> Response:
    """The one file, or a zip called `name` of several."""
    if len(files) == 1:
        ((filename, content),) = files.items()
    else:
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for member, content in files.items():
                archive.writestr(member, content)
        filename, content = f"{name}.zip", buffer.getvalue()
    kind = "application/zip" if len(files) > 1 else "application/octet-stream"
    return Response(content, media_type=kind, headers={**attachment(filename.rpartition("/")[2]), **(headers or {})})


def attachment(filename: str) -> dict[str, str]:
    encoded = quote(filename, safe="")
    return {"Content-Disposition": f"attachment; filename=\"{encoded.replace('%', '_')}\"; filename*=UTF-8''{encoded}"}
