"""Where a result's files go, and whether they can go there."""

import os
import re
from pathlib import Path

from ..common.errors import InputError, ResourceError
from ..common.urls import Url
from ..config.settings import OutputSettings


def label_map_path(output: OutputSettings, name: str, subfolder: Path = Path()) -> Path:
    """The path of the label map of the scan called `name`."""
    folder = output.path / subfolder
    if output.separate_folder:
        folder /= name
    return folder / f"{name}{label_map_ending(output)}"


def label_map_ending(output: OutputSettings) -> str:
    """What follows the scan's name in a label map's file name, such as `_seg.nii.gz`."""
    return f"_{output.postfix}{output.ext}" if output.postfix else output.ext


def record_path(label_map: Path) -> Path:
    """The path of the record that lies beside a label map."""
    return label_map.with_name(label_map.name.removesuffix(".gz")).with_suffix(".json")


def overlap_path(label_map: Path) -> Path:
    """The path of the file that holds what inner structures hide in a label map."""
    return record_path(label_map).with_suffix(".overlap.seg.nrrd")


def is_overlap_file(name: str) -> bool:
    """Whether a file name is that of `overlap_path`, also after the file was set aside with its result."""
    return re.search(r"\.overlap(\.kept-\d+)?\.seg(\.kept-\d+)?\.nrrd$", name) is not None


def check_destination(label_map: Path, scan: Path | None) -> None:
    """Refuse, before the work, a place that could not take the result or that holds the scan itself."""
    existing = next(folder for folder in label_map.parents if os.path.exists(folder))  # noqa: PTH110 - Path's raises
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise ResourceError(f"Cannot write {label_map}: {existing} is not a writable folder. Choose another.")
    if scan is not None and not isinstance(scan, Url) and os.path.realpath(label_map) == os.path.realpath(scan):
        raise InputError(f"The label map would replace its own scan, {scan}. Set output_postfix.")
