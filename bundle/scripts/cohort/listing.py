"""Which scans a cohort holds, where the result of each one goes, and what else was found."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..common import values
from ..common.errors import InputError
from ..config.settings import Settings
from ..outputs.destination import label_map_path
from ..volumes.read import stem_of
from .lists import LIST_SUFFIXES, read_list
from .search import Found, PassedOver, Search


@dataclass(frozen=True)
class Entry:
    found: Found
    stem: str
    label_map: Path


@dataclass(frozen=True)
class Listing:
    root: Path
    """The folder that the results mirror."""
    entries: Sequence[Entry]
    """Each scan once, in an order that does not change from run to run."""
    passed_over: Sequence[PassedOver]
    is_one_scan: bool
    """One path was given, and that is the scan."""


def list_cohort(datalist: object, basedir: object, input_dir: object, glob: object, settings: Settings) -> Listing:
    """The cohort that the arguments of `batch_infer_everything` name."""
    if values.is_unset(datalist) == values.is_unset(input_dir):
        raise InputError("Give either datalist, a list of scans, or input_dir, a folder of them.")
    search = Search(settings)
    if values.is_unset(datalist):
        if not values.is_unset(basedir):
            raise InputError("basedir goes with datalist, not with input_dir. Leave it out.")
        root = _folder("input_dir", input_dir)
        search.folder(root, None if values.is_unset(glob) else values.text("input_suffix", glob))
    else:
        if not values.is_unset(glob):
            raise InputError("input_suffix goes with input_dir, not with datalist. Leave it out.")
        root = _search_list(search, values.path("datalist", datalist), basedir)
    return _listing(search, root, ())


def list_paths(
    paths: Sequence[Path], settings: Settings, basedir: Path | None = None, glob: str | None = None
) -> Listing:
    """The cohort of any scans, folders and lists. Results mirror the deepest folder that holds them all."""
    search, roots = Search(settings), []
    paths = [path.resolve() if ".." in path.parts else path for path in paths]
    for path in paths:
        if path.is_dir():
            search.folder(path, glob)
            roots.append(path if len(paths) == 1 else path.parent)
        elif path.name.lower().endswith(LIST_SUFFIXES):
            roots.append(_search_list(search, path, basedir))
        else:
            search.scan(path)
            roots.append(path.parent)
    return _listing(search, Path(os.path.commonpath(roots)), paths)


def _folder(name: str, value: object) -> Path:
    if not (folder := values.path(name, value)).is_dir():
        raise InputError(f"{name} {folder} is not a folder. Check the path.")
    return folder.resolve()


def _search_list(search: Search, source: Path, basedir: object) -> Path:
    root = source.parent.resolve() if values.is_unset(basedir) else _folder("basedir", basedir)
    for listed in read_list(source, root, search.settings.scan.image_key):
        if listed.left_out:
            search.pass_over(listed.scan, listed.left_out, notable=True)
        else:
            search.scan(listed.scan, listed.series)
    return root


def _listing(search: Search, root: Path, given: Sequence[Path]) -> Listing:
    scans = list(search.found.values())
    if not scans:
        first = sorted(search.passed_over.values(), key=lambda passed: not passed.notable)[:3]
        reasons = "".join(f" {passed.path.name}: {passed.reason}." for passed in first)
        where = given[0] if len(given) == 1 else root
        raise InputError(f"{where} holds no scan to segment.{reasons} Give scans, or a folder that holds them.")
    volumes = Counter(found.path for found in scans)

    def entry(found: Found, stem: str) -> Entry:
        scan = found.path
        base = root if scan.parent.is_relative_to(root) else scan.anchor
        stem += f"_{found.key}" if volumes[scan] > 1 and found.key else ""
        subfolder = Path() if scan == root else scan.parent.relative_to(base)
        return Entry(found, stem, label_map_path(search.settings.output, stem, subfolder))

    entries = [entry(found, stem_of(found.path)) for found in scans]
    uses = Counter(item.label_map for item in entries)
    entries = [item if uses[item.label_map] == 1 else entry(item.found, item.found.path.name) for item in entries]
    owners: dict[Path, Entry] = {}
    for item in entries:
        if item.found.error:
            continue
        if (other := owners.setdefault(item.label_map, item)) is not item:
            raise InputError(
                f"{other.found.path} and {item.found.path} would both be written to {item.label_map}. Rename one."
            )
        if item.label_map in volumes and item.label_map != item.found.path:
            raise InputError(
                f"The result of {item.found.path} would replace a scan, {item.label_map}. Set output_postfix."
            )
    passed_over = [passed for key, passed in search.passed_over.items() if key not in search.found]
    return Listing(root, entries, passed_over, len(scans) == 1 and [*given] == [scans[0].path])
