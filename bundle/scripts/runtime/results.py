"""The two ends of a scan's way through the product: reading it, and writing what came of it."""

import logging
import os
import time
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from ..anatomy.prompts import Prompt
from ..common import identity
from ..common.background import in_background
from ..common.errors import InputError, ResourceError
from ..config.settings import Settings
from ..outputs import record
from ..outputs.writers import write_outputs
from ..volumes.read import read_volume
from ..volumes.volume import Volume
from ..volumes.write import write_labels

if TYPE_CHECKING:
    from ..segment.segmenter import Segmentation

log = logging.getLogger("vista3d")


@dataclass(frozen=True)
class Input:
    """A scan that has been read."""

    volume: Volume
    stamp: str
    description: Future[dict[str, Any]]
    """For the record. Its hash is computed while the scan is segmented."""
    seconds: float


@dataclass(frozen=True)
class Result:
    source: Input
    prompt: Prompt
    labels: NDArray[Any]
    """(X, Y, Z), on the input's grid."""
    backend: str
    warnings: tuple[str, ...]
    seconds: dict[str, float]


def read_input(path: Path, settings: Settings, stem: str | None = None) -> Input:
    """Read a scan and log its warnings. `stem` replaces the name that its results are called after."""
    start = time.perf_counter()
    stamp = identity.stamp(path)
    volume = read_volume(path, series=settings.scan.series, expect_hu=settings.scan.expects_hu)
    description = in_background(lambda: record.describe_input(path, stamp))
    for warning in volume.warnings:
        log.warning("%s: %s", path, warning)
    return Input(replace(volume, name=stem or volume.name), stamp, description, time.perf_counter() - start)


def make_result(source: Input, prompt: Prompt, segmentation: "Segmentation", backend: str) -> Result:
    labels = segmentation.labels.numpy()
    warnings = (*prompt.warnings, *source.volume.warnings, *segmentation.warnings)
    if not any(plane.max() for plane in labels.T):
        cause = "the clicks lie on the object" if prompt.clicks else "the scan shows the classes that were asked for"
        warnings += (f"The result is empty: no voxel got a label. Check that {cause}.",)
        log.warning("%s: %s", source.volume, warnings[-1])
    return Result(source, prompt, labels, backend, warnings, {"read": source.seconds, **segmentation.seconds})


def label_map_path(settings: Settings, stem: str, subfolder: Path = Path()) -> Path:
    folder = settings.output.path / subfolder / (stem if settings.output.separate_folder else "")
    postfix = f"_{settings.output.postfix}" if settings.output.postfix else ""
    return folder / f"{stem}{postfix}{settings.output.ext}"


def check_destination(label_map: Path, scan: Path) -> None:
    """Refuse, before the work, a place that could not take the result or that holds the scan itself."""
    existing = next(folder for folder in label_map.parents if os.path.exists(folder))  # noqa: PTH110 - Path's raises
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise ResourceError(f"Cannot write {label_map}: {existing} is not a writable folder. Set infer#output_path.")
    if os.path.realpath(label_map) == os.path.realpath(scan):
        raise InputError(f"The label map would replace its own scan, {scan}. Set output_postfix.")


def write_result(result: Result, label_map: Path, settings: Settings, weights_sha256: Future[str]) -> float:
    """Write the label map, the other outputs and then the record. Returns the seconds taken."""
    start = time.perf_counter()
    volume, prompt = result.source.volume, result.prompt
    earlier = record.withdraw_record(label_map)
    if earlier not in (None, str(volume)):
        log.warning("%s held the result for another scan, %s, and is being replaced.", label_map, earlier)
    write_labels(result.labels, volume, label_map, dtype=settings.output.dtype)
    names = dict(zip(prompt.class_ids, prompt.names, strict=True))
    others = write_outputs(
        settings.output.outputs, result.labels, volume, names, label_map.parent, hu=settings.scan.expects_hu
    )
    scan, weights = result.source.description.result(), weights_sha256.result()
    seconds = time.perf_counter() - start
    record.write_record(
        [label_map, *others],
        scan=scan,
        weights={"path": str(settings.model.checkpoint), "sha256": weights},
        settings=record.describe_settings(settings, prompt),
        backend=result.backend,
        warnings=result.warnings,
        seconds={**result.seconds, "write": seconds},
    )
    for path in sorted({file if file.parent == label_map.parent else file.parent for file in others}):
        log.info("Wrote %s", path)
    return time.perf_counter() - start
