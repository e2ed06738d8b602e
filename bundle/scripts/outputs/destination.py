"""Where a result's files go, and whether they can go there."""

import os
from pathlib import Path

from ..common.errors import InputError, ResourceError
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


def check_destination(label_map: Path, scan: Path | None) -> None:
    """Refuse, before the work, a place that could not take the result or that holds the scan itself."""
    existing = next(folder for folder in label_map.parents if os.path.exists(folder))  # noqa: PTH110 - Path's raises
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise ResourceError(f"Cannot write {label_map}: {existing} is not a writable folder. Choose another.")
    if scan is not None and os.path.realpath(label_map) == os.path.realpath(scan):
        raise InputError(f"The label map would replace its own scan, {scan}. Set output_postfix.")
