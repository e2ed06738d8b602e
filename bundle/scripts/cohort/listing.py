"""Which scans a cohort holds, and where the result of each one goes."""

import json
import logging
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..common import values
from ..common.errors import InputError
from ..config.settings import Settings
from ..outputs.record import is_record, record_path
from ..outputs.save import label_map_path
from ..volumes.formats import NIFTI, NRRD, has_dicom_mark
from ..volumes.read import stem_of

log = logging.getLogger("vista3d")

_SECTIONS = ("training", "validation", "testing", "test")


@dataclass(frozen=True)
class Entry:
    scan: Path
    stem: str
    label_map: Path


def list_cohort(datalist: object, basedir: object, input_dir: object, glob: object, settings: Settings) -> list[Entry]:
    """Each scan once, in an order that every rank agrees on. Results mirror the scans' folders."""
    if values.is_unset(datalist) == values.is_unset(input_dir):
        raise InputError("Give either datalist, a JSON list of scans, or input_dir, a folder of them.")
    if values.is_unset(datalist):
        if not values.is_unset(basedir):
            raise InputError("basedir goes with datalist, not with input_dir. Leave it out.")
        root = _folder("input_dir", input_dir)
        scans = _in_folder(root, None if values.is_unset(glob) else values.text("input_suffix", glob), settings)
    else:
        if not values.is_unset(glob):
            raise InputError("input_suffix goes with input_dir, not with datalist. Leave it out.")
        source = values.path("datalist", datalist)
        images = _in_datalist(source, settings.scan.image_key)
        root = _folder("basedir", source.parent if values.is_unset(basedir) else basedir)
        scans = [_locate(image, root) for image in images]
    return _entries(list(dict.fromkeys(scans)), root, settings)


def _folder(name: str, value: object) -> Path:
    if not (folder := values.path(name, value)).is_dir():
        raise InputError(f"{name} {folder} is not a folder. Check the path.")
    return folder.resolve()


def _in_datalist(source: Path, image_key: str) -> list[str]:
    try:
        content = json.loads(source.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read the datalist {source}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise InputError(f"The datalist {source} is not valid UTF-8 JSON: {error}.") from error

    sections: dict[str, Any] = content if isinstance(content, dict) else {"the list": content}
    images = []
    for section, items in sections.items():
        if section.strip().lower() not in (*_SECTIONS, "the list") or items is None:
            if isinstance(items, list) and any(isinstance(item, dict) and "image" in item for item in items):
                log.warning("%s: the scans under %r are left out. Only %s count.", source, section, _SECTIONS)
            continue
        for number, item in enumerate(items if isinstance(items, list) else [items], start=1):
            image = item.get(image_key, item.get("image")) if isinstance(item, dict) else item
            image = image[0] if isinstance(image, list) and len(image) == 1 else image
            if not isinstance(image, str) or not image.strip():
                raise InputError(
                    f'{source}: entry {number} of {section} must be like {{"image": "scan.nii.gz"}}, '
                    f"not {json.dumps(item)[:80]}."
                )
            images.append(image)
    if not images:
        raise InputError(f'{source} lists no scan. Write it as {{"testing": [{{"image": "scan.nii.gz"}}]}}.')
    return images


def _locate(image: str, root: Path) -> Path:
    """A datalist's path, which may come from Windows or have stray spaces."""
    spellings = [root / os.path.expanduser(text) for text in (image, image.strip().replace("\\", "/"))]  # noqa: PTH111
    path = next(filter(os.path.exists, spellings), spellings[0])
    return path.resolve() if ".." in path.parts else path


def _in_folder(root: Path, glob: str | None, settings: Settings) -> list[Path]:
    output = settings.output.path.resolve()
    if output == root:
        raise InputError(f"Results in input_dir, {root}, would be taken for scans. Choose another infer#output_path.")
    try:
        found = _walk(root, set()) if glob is None else (path for path in root.glob(glob) if path.name[0] != ".")
        scans = sorted(path for path in found if not (output.is_relative_to(root) and path.is_relative_to(output)))
    except (ValueError, NotImplementedError):
        raise values.refusal("input_suffix", "a glob relative to input_dir, such as *.nii.gz", glob) from None
    scans = [path for path in scans if not _is_result(path)]
    if not scans:
        raise InputError(f"{root} holds no {glob or 'NIfTI file, NRRD file or DICOM folder'}. Check input_dir.")
    return scans


def _walk(folder: Path, above: set[Path]) -> Iterator[Path]:
    """Scan files, and folders that directly hold DICOM. Follows links, but not in circles."""
    if (real := folder.resolve()) in above:
        return
    try:
        children = [child for child in folder.iterdir() if not child.name.startswith(".")]
        subfolders = [child for child in children if child.is_dir()]
    except OSError:
        yield folder  # Reading it will fail too, and the summary will say why.
        return
    files = set(children) - set(subfolders)
    scans = {file for file in files if file.name.lower().endswith(NIFTI + NRRD)}
    yield from scans
    if any(map(_is_dicom, files - scans)):
        yield folder
    for subfolder in subfolders:
        yield from _walk(subfolder, above | {real})


def _is_dicom(file: Path) -> bool:
    if file.name.upper() == "DICOMDIR" or not file.is_file():
        return False
    return file.suffix.lower() == ".dcm" or (os.access(file, os.R_OK) and has_dicom_mark(file))


def _is_result(path: Path) -> bool:
    """Whether an earlier run, with another output path, wrote this file."""
    if path.name.lower().endswith(".seg.nrrd"):
        return True
    if path.parent.name.endswith("_masks"):
        stem = path.parent.name.removesuffix("_masks")
        return any(record.name.startswith(stem) and is_record(record) for record in path.parents[1].glob("*.json"))
    return is_record(record_path(path))


def _entries(scans: list[Path], root: Path, settings: Settings) -> list[Entry]:
    def entry(scan: Path, stem: str) -> Entry:
        base = root if scan.parent.is_relative_to(root) else scan.anchor
        return Entry(
            scan, stem, label_map_path(settings.output, stem, Path() if scan == root else scan.parent.relative_to(base))
        )

    entries = [entry(scan, stem_of(scan)) for scan in scans]
    uses = Counter(item.label_map for item in entries)
    entries = [item if uses[item.label_map] == 1 else entry(item.scan, item.scan.name) for item in entries]
    owners: dict[Path, Path] = {}
    for item in entries:
        if (other := owners.setdefault(item.label_map, item.scan)) != item.scan:
            raise InputError(f"{other} and {item.scan} would both be written to {item.label_map}. Rename one.")
    return entries
