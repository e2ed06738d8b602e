"""The JSON record of how a result was made. It is written last, so it also marks the result as complete."""

import json
import platform
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ..anatomy.clicking import UNNAMED
from ..anatomy.prompts import Prompt
from ..common import identity
from ..common.atomic import replacing
from ..common.errors import ResourceError, Vista3dError
from ..config.settings import Settings
from ..version import __version__
from ..volumes.read import data_files

FORMAT_VERSION = 1
_LIBRARIES = ("torch", "monai", "numpy", "nibabel", "tensorrt", "tensorrt_rtx", "triton")


def record_path(label_map: Path) -> Path:
    return label_map.with_name(label_map.name.removesuffix(".gz").removesuffix(".nii") + ".json")


def is_record(path: Path) -> bool:
    return bool(_read(path))


def recorded_names(label_map: Path) -> dict[int, str]:
    """What the record beside a label map calls its ids. The first release's records tell only of a clicked object."""
    record = _read(record_path(label_map)) or {}
    try:
        if "names" in record:
            return {int(class_id): str(name) for class_id, name in record["names"].items()}
        clicks = record["settings"]["clicks"]
        return {1: UNNAMED} if clicks["class_id"] is None and clicks["foreground"] == 1 else {}
    except (LookupError, TypeError, ValueError, AttributeError):
        return {}


def describe_input(path: Path, stamp: str) -> dict[str, Any]:
    """Identify a scan that was read under `stamp`. If it has changed since, no hash can stand for what was read."""
    digest = identity.sha256(path, *data_files(path))
    return {
        "path": str(path),
        "sha256": digest if identity.stamp(path, *data_files(path)) == stamp else None,
        "stamp": stamp,
    }


def describe_settings(settings: Settings, prompt: Prompt) -> dict[str, Any]:
    """Everything that shapes a result's files, beside the scan and the weights, as JSON would give it back."""
    model = settings.model
    names = ("pipeline", "patch_size", "spacing", "overlap", "trt", "amp", "cpu_precision")
    described: dict[str, Any] = {"model": model.architecture} | {name: getattr(model, name) for name in names}
    described |= {"modality": settings.scan.modality, "series": settings.scan.series}
    described |= {"outputs": settings.output.outputs, "output_dtype": settings.output.dtype}
    described["rewrites"] = sorted(model.rewrites)
    described["transforms"] = model.transforms and model.transforms.text
    described["classes"] = prompt.class_ids
    described["clicks"] = None if prompt.clicks is None else asdict(prompt.clicks)
    return dict(json.loads(json.dumps(described)))


def write_record(
    files: Sequence[Path],
    *,
    scan: Mapping[str, Any],
    weights: Mapping[str, Any],
    settings: Mapping[str, Any],
    names: Mapping[int, str],
    backend: str,
    warnings: Sequence[str],
    seconds: Mapping[str, float],
) -> None:
    """Write the record beside the label map, which is the first of `files`."""
    path = record_path(files[0])
    loaded = {name: str(getattr(sys.modules[name], "__version__", "")) for name in _LIBRARIES if sys.modules.get(name)}
    record = {
        "format_version": FORMAT_VERSION,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "input": scan,
        "weights": weights,
        "settings": settings,
        "names": names,
        "backend": backend,
        "versions": {"vista3d-trt": __version__, "python": platform.python_version(), **loaded},
        "warnings": warnings,
        "seconds": {stage: round(value, 3) for stage, value in seconds.items()},
        "files": {file.relative_to(path.parent).as_posix(): file.stat().st_size for file in files},
    }
    lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in record.items())
    with replacing(path) as temporary:
        temporary.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")


def withdraw_record(label_map: Path) -> str | None:
    """Remove the record of a result that is about to be replaced. Returns the path of the scan that it came from."""
    path = record_path(label_map)
    record = _read(path)
    try:
        if record is None and path.exists():
            raise ResourceError(
                f"{path} is in the way of this result's record. Move it, or choose another infer#output_path."
            )
        path.unlink(missing_ok=True)
    except OSError as error:
        raise ResourceError(f"Cannot write {path}: {error.strerror}. Choose another infer#output_path.") from error
    return None if record is None else str(record.get("input", {}).get("path"))


def complete_record(
    label_map: Path, scan: Path, settings: Mapping[str, Any], weights_sha256: Callable[[], str]
) -> dict[str, Any] | None:
    """The record of a result, if the result is whole and is for this scan's content, settings and weights."""
    record = _read(record_path(label_map)) or {}
    try:
        complete = (
            record["format_version"] == FORMAT_VERSION
            and record["settings"] == settings
            and isinstance(record["warnings"], list)
            and label_map.name in record["files"]
            and all((label_map.parent / name).stat().st_size == size for name, size in record["files"].items())
            and record["weights"]["sha256"] == weights_sha256()
            and (
                record["input"]["stamp"] == identity.stamp(scan, *data_files(scan))
                or record["input"]["sha256"] == identity.sha256(scan, *data_files(scan))
            )
        )
    except (OSError, LookupError, TypeError, AttributeError, Vista3dError):
        return None
    return record if complete else None


def _read(path: Path) -> dict[str, Any] | None:
    """The record at `path`, which is empty if damaged. None if there is no file, or it is somebody else's JSON."""
    try:
        content = json.loads(path.read_bytes())
    except OSError:
        return None
    except ValueError:
        return {}
    return content if isinstance(content, dict) and "format_version" in content else None
