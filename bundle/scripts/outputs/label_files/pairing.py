"""Find the label files in a folder, and pair files that belong to one scan by their names."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from ...volumes.formats import SCAN_SUFFIXES
from ..destination import is_overlap_file
from ..record_file import read_record

Key = tuple[str, ...]
"""What a scan is called: the folders that lead to its file, and the file's stem."""
T = TypeVar("T")

_SUFFIXES = (*(suffix for suffix in SCAN_SUFFIXES if suffix != ".zip"), ".dcm")
_ENDINGS = re.compile(
    r"([._-](0000|seg|segmentation|label|labels|mask|gt|truth|trans|export|click|edit|rtstruct|ct|image))+$"
)
_GENERIC = frozenset({"ct", "image", "imaging", "img", "scan", "seg", "segmentation", "label", "labels", "mask", "gt"})
_IMAGE_FOLDER = re.compile(r"images(Tr|Ts|Val?)")
_DATA_SET_FOLDER = re.compile(r"(images|labels)(Tr|Ts|Val?)")


@dataclass(frozen=True)
class Pairs(Generic[T]):
    """The outcome of pairing some items with label files."""

    paired: dict[T, Path]
    lone_items: dict[T, str]
    """The items that have no file, each with the reason."""
    lone_files: dict[Path, str]
    """The files that have no item, each with the reason."""


def find_label_files(folder: Path, excluded: Collection[Path] = ()) -> dict[Path, Key]:
    """The files under a folder that may be label maps, with their keys.

    It leaves out the folders `excluded`, a data set's images, and the masks and other outputs of our own results.
    """
    found = {}
    ours: set[Path] = set()
    other_outputs: set[Path] = set()
    visited = {os.path.realpath(path) for path in (folder, *excluded)}
    for parent, folders, files in os.walk(folder, followlinks=True):
        here = Path(parent)
        for name in sorted(folders):
            target = os.path.realpath(here / name)
            if target in visited or name.startswith((".", "__MACOSX")) or _is_set_aside(name):
                folders.remove(name)
            visited.add(target)
        for record in (read_record(here / name) for name in files if name.endswith(".json")):
            if record and "input" in record:
                listed = [here / name for name in record["files"]]
                ours.update(listed)
                other_outputs.update(listed[1:])  # The first is the label map.
        among_images = any(_IMAGE_FOLDER.fullmatch(name) for name in here.relative_to(folder).parts)
        for path in (here / name for name in files if name.lower().endswith(_SUFFIXES) and not name.startswith(".")):
            if among_images and path not in ours:
                continue
            if path not in other_outputs and not _is_set_aside(path.name) and not is_overlap_file(path.name):
                found[path] = key_of(path.relative_to(folder), is_ours=path in ours)
    return dict(sorted(found.items()))


def stem_without_suffix(path: Path) -> str:
    """A file's name without its format's suffix."""
    suffix = next((suffix for suffix in (*_SUFFIXES, ".zip") if path.name.lower().endswith(suffix)), "")
    return path.name[: len(path.name) - len(suffix)]


def key_of(relative: Path, is_ours: bool = False) -> Key:
    """The key of a scan or a label file. `a/ct_7/ct_7_seg.nii.gz` and `a/ct_7.nrrd` both have ("a", "ct_7")."""
    folders = [name for name in relative.parts[:-1] if not _DATA_SET_FOLDER.fullmatch(name)]
    stem = stem_without_suffix(relative)
    if is_ours and folders and stem.startswith(f"{folders[-1]}_"):  # The rest is its `output_postfix`.
        stem = folders[-1]
    parts = [_ENDINGS.sub("", name) or name for name in (*folders, stem)]
    while len(parts) > 1 and (parts[-1] == parts[-2] or parts[-1].lower() in _GENERIC):
        parts.pop()
    return tuple(parts)


def pair_by_name(items: Mapping[T, Key], files: Mapping[Path, Key], item_kind: str, file_kind: str) -> Pairs[T]:
    """Pair each item with the one file of the same key, or else of a key that differs only in leading folders.

    Nothing is paired where there is a choice. The kinds are what the reasons call the two sides.
    """
    files_by_stem = _by_stem(files)
    items_by_stem = _by_stem(items)
    paired: dict[T, Path] = {}
    lone_items: dict[T, str] = {}
    for item, key in items.items():
        partners = _best_matches(key, files_by_stem[key[-1]])
        if not partners:
            lone_items[item] = f"no {file_kind} has its name"
        elif len(partners) > 1:
            lone_items[item] = f"it could belong to {partners[0]} or to {partners[1]}"
        elif _best_matches(files[partners[0]], items_by_stem[key[-1]]) != [item]:
            lone_items[item] = f"{partners[0]} could belong to another {item_kind}"
        else:
            paired[item] = partners[0]
    used = set(paired.values())
    lone_files = {path: f"no single {item_kind} has its name" for path in files if path not in used}
    return Pairs(paired, lone_items, lone_files)


def without_variants(files: Mapping[Path, Key]) -> tuple[dict[Path, Key], dict[Path, str]]:
    """Of several results in one scan's folder, keep that of `segment`. Also returns the others, with the reason."""
    main = {(path.parent, key): path for path, key in files.items() if stem_without_suffix(path).endswith("_seg")}
    others = {
        path: f"{main[path.parent, key].name} beside it is taken instead"
        for path, key in files.items()
        if (path.parent, key) in main and re.search(r"_(click|edit|export)$", stem_without_suffix(path))
    }
    return {path: key for path, key in files.items() if path not in others}, others


def _by_stem(keys: Mapping[T, Key]) -> dict[str, list[tuple[T, Key]]]:
    grouped = defaultdict(list)
    for item, key in keys.items():
        grouped[key[-1]].append((item, key))
    return grouped


def _best_matches(key: Key, candidates: Iterable[tuple[T, Key]]) -> list[T]:
    """The candidates with this very key, or else those of which one key ends with the other."""
    matching = [(item, other) for item, other in candidates if key[-len(other) :] == other[-len(key) :]]
    return [item for item, other in matching if other == key] or [item for item, _ in matching]


def _is_set_aside(name: str) -> bool:
    """Whether a later run has renamed this file or folder, to make way for its own."""
    return ".kept-" in name or name.endswith(".outdated")
