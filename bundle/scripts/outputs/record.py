"""What a result's JSON record says of how it was made, and whether a result on disk is the one that is wanted."""

import json
import platform
import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..anatomy.prompts import Prompt
from ..common.errors import Vista3dError
from ..config.settings import Settings
from ..version import __version__
from ..volumes.identity import ScanIdentity
from .destination import record_path
from .outdated import known_fault
from .record_file import Record, is_whole, read_record
from .writers import per_scan

_LIBRARIES = ("torch", "monai", "numpy", "nibabel", "tensorrt", "tensorrt_rtx")
_MODEL_SETTINGS = ("pipeline", "patch_size", "spacing", "overlap", "trt", "amp", "cpu_precision")
_PROMPT_SETTINGS = ("classes", "clicks", "base")


@dataclass(frozen=True)
class Origin:
    """The settings, scan and weights that a result comes from. Hashes take time, so only saving waits for them."""

    settings: Settings
    scan: ScanIdentity
    weights_sha256: Callable[[], str] | None = None
    """A function that gives the weights' hash, or None if no network made the labels."""
    server: Mapping[str, Any] | None = None
    """The `url` and the software's `versions` of the server, if one ran the network."""

    def describe(self) -> Record:
        """The sections of a record that tell of the scan, the weights and the software."""
        weights: dict[str, str | None] = {"path": None, "sha256": None}
        if self.weights_sha256 is not None:
            weights = {"path": str(self.settings.model.checkpoint), "sha256": self.weights_sha256()}
        described = {"input": self.scan.describe(), "weights": weights, "versions": describe_versions()}
        if self.server is not None:
            described["server"] = dict(self.server)
        return described


def describe_settings(settings: Settings, prompt: Prompt) -> dict[str, Any]:
    """Everything that shapes a result's files, beside the scan and the weights, as JSON would give it back."""
    model = settings.model
    described = {
        "model": model.architecture,
        **{name: getattr(model, name) for name in _MODEL_SETTINGS},
        "modality": settings.scan.modality,
        "series": settings.scan.series,
        "hu_offset": settings.scan.hu_offset or None,
        "outputs": per_scan(settings.output.outputs),
        "output_dtype": settings.output.dtype,
        "rewrites": sorted(model.rewrites),
        "transforms": model.transforms and model.transforms.text,
        "classes": prompt.class_ids,
        "clicks": None if prompt.clicks is None else asdict(prompt.clicks),
    }
    # These are left out where they do not apply, so that the results of earlier releases still count as complete.
    if len(prompt.layers) > 1:
        described["layers"] = list(prompt.layers.values())
    if settings.class_table is not None:
        described["class_table"] = {name: class_id for class_id, name in settings.class_table.names.items()}
    if settings.output.clean and prompt.clicks is None:
        described["clean"] = True
    return dict(json.loads(json.dumps(described)))


def describe_versions() -> dict[str, str]:
    """The versions of this package, of Python, and of the libraries that this process has loaded."""
    loaded = {name: str(getattr(sys.modules[name], "__version__", "")) for name in _LIBRARIES if sys.modules.get(name)}
    return {"vista3d-trt": __version__, "python": platform.python_version(), **loaded}


def answers_the_same(earlier: Record, record: Record, scan: ScanIdentity) -> bool:
    """Whether `earlier` is for the same scan and prompt as `record`, which is of `scan`, and so may be replaced."""
    return (
        "input" in earlier
        and scan.sha256() is not None
        and all(earlier["settings"].get(key) == record["settings"].get(key) for key in _PROMPT_SETTINGS)
        and earlier.get("names", record["names"]) == record["names"]
        and is_of_scan(earlier, scan, record["settings"]["series"])
    )


def check_result(
    label_map: Path, scan: ScanIdentity, settings: Mapping[str, Any], weights_sha256: Callable[[], str | None]
) -> Record | str:
    """Return the record of a result that is whole and is of this scan, settings and weights; or else say why not."""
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
        if not is_of_scan(record, scan, settings["series"]):
            return "its result is of another scan"
        if fault := known_fault(record):
            return fault
    except (LookupError, TypeError, Vista3dError):
        return "its record or the scan cannot be read"
    return record


def differences(record: Record, settings: Mapping[str, Any]) -> list[str]:
    """The settings in which a result falls short of these. It may have more outputs, and another `trt`."""
    made = record["settings"]
    keys = [key for key in {**settings, **made} if made.get(key) != settings.get(key) and key not in ("series", "trt")]
    return [key for key in keys if key != "outputs" or not {*settings[key]} <= {*made[key]}]


def is_of_scan(record: Record, scan: ScanIdentity, series_setting: str | None) -> bool:
    """Whether a record is of this scan's content, and of the same DICOM series in it.

    The first release's records name no series, but only the setting that picked it.
    """
    if "series" in record["input"]:
        same_series = record["input"]["series"] == scan.series
    else:
        same_series = scan.series is None or record["settings"].get("series") == series_setting
    return same_series and scan.matches(record["input"])
