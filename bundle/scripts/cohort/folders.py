"""Folders on disk and in object storage, looked at in the same way."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from ..common.urls import Url, in_parallel

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def list_folder(folder: Path) -> list[tuple[Path, bool]]:
    """What a folder holds, in the order of the names, and whether each is a folder. Raises `OSError`."""
    if isinstance(folder, Url):
        return [(child, child.is_dir()) for child in folder.iterdir()]
    with os.scandir(folder) as listing:
        children = sorted((child.name, child.is_dir()) for child in listing)
    return [(folder / name, is_folder) for name, is_folder in children]


def map_at(where: Iterable[Path], work: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """Apply `work`, which reads in the places `where`, to each item: side by side if it waits for object storage."""
    if any(isinstance(place, Url) for place in where):
        return in_parallel(work, items)
    return [work(item) for item in items]
