"""Plan how to free some file names without losing anybody's work. This module only reads; `place` applies the plan."""

import itertools
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path, PurePosixPath

from .record_file import Record, is_listed, read_unedited_record

_SUFFIX = re.compile(r"(\.nii\.gz|\.seg\.nrrd|\.[a-z]+)?$")
_FILE_TABLES = ("files", "xxh128")
"""The fields of a record that are keyed by file name."""


@dataclass(frozen=True)
class Moves:
    """The steps that free the names, in the order of these fields. All names are relative to the record's folder."""

    withdrawn: list[str]
    """Records that are removed first, so that none is ever on disk while it is untrue."""
    deleted: list[str]
    """Files of ours that the new result replaces."""
    renamed: dict[str, str]
    """The new name of each file that is kept."""
    rewritten: dict[str, tuple[str, Record]]
    """For each withdrawn record that comes back: its new name, and its content with its files' new names."""
    warning: str | None


def plan_moves(record_path: Path, stem: str, names: Collection[str], supersedes: Callable[[Record], bool]) -> Moves:
    """Plan to free `names` and `record_path`, for a result whose file names start with `stem`.

    An earlier result at `record_path` gives way if `supersedes` says so of its record. Otherwise it is kept whole,
    under new names. So is anything else that is in the way.
    """
    folder = record_path.parent
    earlier = read_unedited_record(record_path)
    ours = [name for name in earlier.get("files", ()) if is_listed(earlier, folder, name)] if earlier else []
    obstacles = (_obstacle(folder, name) for name in names)
    kept = list(dict.fromkeys(filter(None, obstacles)))
    owners = _other_owners(record_path, stem, set(kept) - set(ours))

    outdated: list[str] = []
    deleted: list[str] = []
    if earlier is None:
        if os.path.lexists(record_path):
            kept.append(record_path.name)
    elif supersedes(earlier):
        outdated = [name for name in ours if name not in names]
        deleted = [name for name in ours if name in names and _is_untouched(earlier, record_path, name)]
        kept = [name for name in kept if name not in deleted]
    else:
        kept = list(dict.fromkeys([*ours, *kept]))
        owners[record_path.name] = _listing_only(earlier, ours)

    new_names = _kept_names(folder, [*kept, record_path.name])
    withdrawn = list(owners)
    if earlier is not None and record_path.name not in owners:
        withdrawn.append(record_path.name)
    return Moves(
        withdrawn,
        deleted,
        renamed={name: _outdated_name(folder, name) for name in outdated} | {name: new_names[name] for name in kept},
        rewritten={name: (new_names.get(name, name), _renaming(record, new_names)) for name, record in owners.items()},
        warning=_warning(record_path, kept, new_names, owners.get(record_path.name)),
    )


def _obstacle(folder: Path, name: str) -> str | None:
    """The name of what lies where this file goes, or where its subfolder does."""
    first = name.partition("/")[0]
    if os.path.lexists(folder / first) and not (folder / first).is_dir():
        return first
    return name if os.path.lexists(folder / name) else None


def _other_owners(record_path: Path, stem: str, names: set[str]) -> dict[str, Record]:
    """The other records in the folder that list any of these files, by name."""
    if not names:
        return {}
    folder = record_path.parent
    owners = {}
    for path in folder.iterdir():
        if path.name.startswith(stem) and path.suffix == ".json" and path != record_path:
            record = read_unedited_record(path)
            if record and any(is_listed(record, folder, name) for name in names):
                owners[path.name] = record
    return owners


def _is_untouched(record: Record, record_path: Path, name: str) -> bool:
    """Whether a listed file is surely unedited. Without hashes, only its time tells of an edit that kept the size."""
    if "xxh128" in record:
        return True
    try:
        finished = datetime.fromisoformat(record["finished"]).timestamp() + 1  # It is rounded down.
    except (LookupError, TypeError, ValueError):
        return False
    return (record_path.parent / name).stat().st_mtime <= min(finished, record_path.stat().st_mtime)


def _listing_only(record: Record, names: Collection[str]) -> Record:
    """A copy of the record that lists only these files."""
    return record | {key: {name: record[key].get(name) for name in names} for key in _FILE_TABLES if key in record}


def _renaming(record: Record, new_names: Mapping[str, str]) -> Record:
    """A copy of the record that lists its files under their new names."""
    return record | {
        key: {new_names.get(name, name): fact for name, fact in record[key].items()}
        for key in _FILE_TABLES
        if key in record
    }


def _outdated_name(folder: Path, name: str) -> str:
    """The first free one of `NAME.outdated`, `NAME.2.outdated` and so on."""
    numbered = (f"{name}.{number}.outdated" for number in itertools.count(2))
    return next(new for new in itertools.chain([f"{name}.outdated"], numbered) if not os.path.lexists(folder / new))


def _kept_names(folder: Path, names: Collection[str]) -> dict[str, str]:
    """New names such as `ct_seg.kept-1.nii.gz` and `ct_masks.kept-1/liver.nii.gz`, with one number for all."""
    number = 1
    while any(os.path.lexists(folder / _kept_name(name, number).partition("/")[0]) for name in names):
        number += 1
    return {name: _kept_name(name, number) for name in names}


def _kept_name(name: str, number: int) -> str:
    subfolder, slash, rest = name.partition("/")
    if slash:
        return f"{subfolder}.kept-{number}/{rest}"
    return _SUFFIX.sub(rf".kept-{number}\g<0>", name, count=1)


def _warning(record_path: Path, kept: list[str], new_names: Mapping[str, str], earlier: Record | None) -> str | None:
    """Tell the user what was kept. `earlier` is the record of a result that is kept whole."""
    if earlier is not None:
        scan = earlier.get("input", {}).get("path")
        of_scan = f" of {scan}," if scan else ""
        cause = f"is an earlier result,{of_scan} which this run does not renew"
        kept = [*kept, record_path.name]
    elif kept:
        cause = "is in the way, and is not this run's to replace"
    else:
        return None
    first, *others = kept
    along = dict.fromkeys(PurePosixPath(new_names[name]).parts[0] for name in others)
    also = f", along with {', '.join(along)}" if along else ""
    return f"{record_path.parent / first} {cause}. It is kept as {new_names[first]}{also}."
