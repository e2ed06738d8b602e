"""The JSON record of how a result was made. It is written last, so it also marks the result as complete."""

import json
import platform
import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import xxhash

from ..anatomy.clicking import UNNAMED
from ..anatomy.prompts import Prompt
from ..common import identity
from ..common.errors import Vista3dError
from ..config.settings import Settings
from ..version import __version__
from ..volumes.dicom.series import Series
from ..volumes.read import data_files
from .ownership import Record, is_whole, read_record
from .writers import per_scan

_LIBRARIES = ("torch", "monai", "numpy", "nibabel", "tensorrt", "tensorrt_rtx")


def record_path(label_map: Path) -> Path:
    return label_map.with_name(label_map.name.removesuffix(".gz")).with_suffix(".json")


def recorded_names(label_map: Path) -> dict[int, str]:
    """What the record beside a label map calls its ids. The first release's records tell only of a clicked object."""
    record = read_record(record_path(label_map)) or {}
    try:
        if "names" in record:
            return {int(class_id): str(name) for class_id, name in record["names"].items()}
        clicks = record["settings"]["clicks"]
        return {1: UNNAMED} if clicks["class_id"] is None and clicks["foreground"] == 1 else {}
    except (LookupError, TypeError, ValueError, AttributeError):
        return {}


def describe_input(path: Path, stamp: str) -> dict[str, Any]:
    """Identify a scan that was read under `stamp`. If it has changed since, no hash can stand for what was read."""
    files = path, *data_files(path)
    digest = identity.sha256(*files)
    return {"path": str(path), "sha256": digest if identity.stamp(*files) == stamp else None, "stamp": stamp}


def describe_settings(settings: Settings, prompt: Prompt) -> dict[str, Any]:
    """Everything that shapes a result's files, beside the scan and the weights, as JSON would give it back."""
    model = settings.model
    names = ("pipeline", "patch_size", "spacing", "overlap", "trt", "amp", "cpu_precision")
    described: dict[str, Any] = {"model": model.architecture} | {name: getattr(model, name) for name in names}
    described |= {"modality": settings.scan.modality, "series": settings.scan.series}
    described |= {"outputs": per_scan(settings.output.outputs), "output_dtype": settings.output.dtype}
    described["rewrites"] = sorted(model.rewrites)
    described["transforms"] = model.transforms and model.transforms.text
    described["classes"] = prompt.class_ids
    described["clicks"] = None if prompt.clicks is None else asdict(prompt.clicks)
    return dict(json.loads(json.dumps(described)))


def describe_versions() -> dict[str, str]:
    loaded = {name: str(getattr(sys.modules[name], "__version__", "")) for name in _LIBRARIES if sys.modules.get(name)}
    return {"vista3d-trt": __version__, "python": platform.python_version(), **loaded}


def describe_series(series: Series | None) -> str | None:
    """A digest that tells a DICOM volume from the others at its path, however it was picked, and gives no tag away."""
    if series is None:
        return None
    first = series.places[0][0]
    return xxhash.xxh64_hexdigest(ascii((series.uid, first.instance_uid, first.index, len(series.places))).encode())


def answers_the_same(earlier: Record, record: Record) -> bool:
    """Whether two results are for one scan and one prompt, so that the later may replace the earlier."""
    return (
        record["input"]["sha256"] is not None
        and record["input"]["sha256"] == earlier["input"].get("sha256")
        and _is_of_series(earlier, record["input"]["series"], record["settings"]["series"])
        and all(earlier["settings"].get(key) == record["settings"].get(key) for key in ("classes", "clicks", "base"))
        and earlier.get("names", record["names"]) == record["names"]
    )


def check_result(
    label_map: Path,
    scan: Path,
    series: Series | None,
    settings: Mapping[str, Any],
    weights_sha256: Callable[[], str | None],
) -> Record | str:
    """The record of a result that is whole, and is for this scan's content, settings and weights; or else why not."""
    record = read_record(record_path(label_map))
    if record is None or "input" not in record or label_map.name not in record["files"]:
        return "it has no result yet"
    try:
        if keys := differences(record, settings):
            return f"its result has other {', '.join(keys)}"
        if not is_whole(record, label_map.parent):
            return "a file of its result is missing or was edited"
        if record["weights"]["sha256"] != weights_sha256():
            return "its result has other weights"
        if _is_of_series(record, describe_series(series), settings["series"]) and is_of_scan(record, scan):
            return record
    except (LookupError, TypeError, Vista3dError):
        return "its record or the scan cannot be read"
    return "its result is of another scan"


def differences(record: Record, settings: Mapping[str, Any]) -> list[str]:
    """The settings in which a result falls short of these. It may have more outputs."""
    made = record["settings"]
    keys = [key for key in {**settings, **made} if made.get(key) != settings.get(key) and key != "series"]
    return [key for key in keys if key != "outputs" or not {*settings[key]} <= {*made[key]}]


def is_of_scan(record: Record, scan: Path) -> bool:
    files, made = (scan, *data_files(scan)), record["input"]
    return bool(made.get("stamp") == identity.stamp(*files) or made.get("sha256") == identity.sha256(*files))


def _is_of_series(record: Record, digest: str | None, setting: str | None) -> bool:
    """The first release's records have only the setting that picked the series."""
    if "series" in record["input"]:
        return bool(record["input"]["series"] == digest)
    return digest is None or record["settings"].get("series") == setting
