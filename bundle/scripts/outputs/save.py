"""Where a result goes, and the one way by which it is written."""

import logging
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from ..common.errors import InputError, ResourceError
from ..config.settings import OutputSettings
from ..volumes.write import write_labels
from . import record
from .writers import check_outputs, write_outputs

if TYPE_CHECKING:
    from .result import Result

log = logging.getLogger("vista3d")


def label_map_path(output: OutputSettings, name: str, subfolder: Path = Path()) -> Path:
    folder = output.path / subfolder / (name if output.separate_folder else "")
    postfix = f"_{output.postfix}" if output.postfix else ""
    return folder / f"{name}{postfix}{output.ext}"


def check_destination(label_map: Path, scan: Path | None) -> None:
    """Refuse, before the work, a place that could not take the result or that holds the scan itself."""
    existing = next(folder for folder in label_map.parents if os.path.exists(folder))  # noqa: PTH110 - Path's raises
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise ResourceError(f"Cannot write {label_map}: {existing} is not a writable folder. Set infer#output_path.")
    if scan is not None and os.path.realpath(label_map) == os.path.realpath(scan):
        raise InputError(f"The label map would replace its own scan, {scan}. Set output_postfix.")


def save_result(result: "Result", label_map: Path, output: OutputSettings) -> list[Path]:
    """Write the label map, the other outputs and then the record. Returns the paths of all but the record."""
    start = time.perf_counter()
    volume, origin = result.volume, result.origin
    check_destination(label_map, volume.source.path)
    check_outputs(output.outputs, volume)
    earlier = record.withdraw_record(label_map)
    if earlier not in (None, str(volume.source.path)):
        log.warning("%s held the result for another scan, %s, and is being replaced.", label_map, earlier)
    write_labels(result.labels, volume, label_map, dtype=output.dtype)
    files = [label_map, *write_outputs(output.outputs, result.labelled, label_map.parent)]

    settings = record.describe_settings(replace(origin.settings, output=output), result.prompt)
    weights = (
        {"path": None, "sha256": None}
        if origin.weights_sha256 is None
        else {"path": str(origin.settings.model.checkpoint), "sha256": origin.weights_sha256()}
    )
    given = result.labels if origin.weights_sha256 is None else result.label_map.under
    if given is not None:  # The settings alone would not make these labels again.
        settings["base"] = xxhash.xxh128_hexdigest(given.ravel("F").data)
    seconds = {stage: value for stage, value in result.seconds.items() if stage != "load"}
    record.write_record(
        files,
        scan=origin.scan(),
        weights=weights,
        settings=settings,
        names=result.names,
        backend=result.backend,
        warnings=result.warnings,
        seconds=seconds | {"write": time.perf_counter() - start},
    )
    return files
