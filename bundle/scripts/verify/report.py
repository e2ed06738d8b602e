"""A verification as a summary and as Markdown for a bug report. Neither names a file or a patient."""

import platform
from importlib import metadata
from typing import Any

import numpy as np
import torch

from ..version import __version__
from .agreement import SMALLEST_JUDGED_VOXELS, Tolerance
from .run import Verification

WORST_CLASSES = 5


def summarise(verification: Verification, tolerance: Tolerance) -> dict[str, Any]:
    """A verification's verdict, counts, times, settings and versions, as plain values for JSON."""
    result = verification.result
    agreement = verification.agreement
    record = result.describe()
    model = result.origin.settings.model
    failures = tolerance.failures(agreement)
    on_gpu = verification.device.type == "cuda"
    return {
        "passed": not failures,
        "failures": failures,
        "tolerance": {"differing_percent": tolerance.differing_percent, "min_dice": tolerance.min_dice},
        "voxels": result.volume.voxels.size,
        "labelled_voxels": agreement.labelled,
        "differing_voxels": agreement.differing,
        "differing_percent": agreement.differing_percent,
        "seconds": {"ours": verification.our_seconds, "stock": verification.stock_seconds},
        "classes": [
            {"name": result.names[found.class_id], "dice": found.dice, **vars(found)} for found in agreement.classes
        ],
        "shape": list(result.volume.voxels.shape),
        "spacing": np.linalg.norm(result.affine[:3, :3], axis=0).round(3).tolist(),
        "stock_reader": "MONAI" if verification.stock_read_the_file else "vista3d-trt",
        "stock_upright": verification.stock_got_it_upright,
        "weights_sha256": record["weights"]["sha256"],
        "settings": {
            "pipeline": model.pipeline,
            "patch_size": list(model.patch_size),
            "resample_to_spacing": list(model.spacing),
            "overlap": model.overlap,
            "trt": model.trt,
            "edited_transforms": model.transforms is not None,
            "clean": result.origin.settings.output.clean,
            "classes": len(result.names),
        },
        "backend": result.backend,
        "device": torch.cuda.get_device_name(verification.device) if on_gpu else f"CPU ({platform.machine()})",
        "versions": _versions(on_gpu),
    }


def markdown(summary: dict[str, Any], tolerance: Tolerance) -> list[str]:
    """The lines to print for a summary."""
    verdict = "passed" if summary["passed"] else f"FAILED: {'; '.join(summary['failures'])}"
    seconds = summary["seconds"]
    upright = ", and set upright, as MONAI's working grid would lie elsewhere" if summary["stock_upright"] else ""
    lines = [
        f"### vista3d verify: {verdict}",
        "",
        f"- Tolerance: {tolerance}.",
        f"- Differing voxels: {summary['differing_voxels']:,} of {summary['labelled_voxels']:,} labelled "
        f"({summary['differing_percent']:.3g}%), in a scan of {summary['voxels']:,}",
        f"- Time from the scan to its labels: ours {seconds['ours']:.2f} s, stock FP32 {seconds['stock']:.2f} s",
        f"- Scan: {_dimensions(summary['shape'])} voxels of {_dimensions(summary['spacing'])} mm, "
        f"read for stock by {summary['stock_reader']}{upright}",
        f"- Weights: SHA-256 {summary['weights_sha256']}",
        f"- Settings: {', '.join(f'{key}={value}' for key, value in summary['settings'].items())}",
        f"- Ran on: {summary['device']}; {summary['backend']}",
        f"- Versions: {', '.join(f'{name} {version}' for name, version in summary['versions'].items())}",
    ]
    if summary["classes"]:
        lines += ["", "| Worst classes | Dice | Our voxels | Stock's voxels |", "|---|---|---|---|"]
    # Specks can have the worst Dice of all, and must not crowd out the classes that are judged.
    judged = [row for row in summary["classes"] if max(row["ours"], row["stock"]) >= SMALLEST_JUDGED_VOXELS]
    for row in summary["classes"]:
        if row in summary["classes"][:WORST_CLASSES] or row in judged[:WORST_CLASSES]:
            name = row["name"].replace("|", r"\|")
            lines.append(f"| {name} ({row['class_id']}) | {row['dice']:.4f} | {row['ours']:,} | {row['stock']:,} |")
    return lines


def _dimensions(numbers: list[float]) -> str:
    """Sizes in the form `512 x 512 x 300`."""
    return " x ".join(f"{number:g}" for number in numbers)


def _versions(on_gpu: bool) -> dict[str, str]:
    """The versions of all that can change the labels, with any installed TensorRT."""
    versions = {"vista3d-trt": __version__, "Python": platform.python_version(), "system": platform.system()}
    versions |= {"torch": str(torch.__version__), "monai": metadata.version("monai"), "numpy": np.__version__}
    if on_gpu:
        versions["CUDA"] = str(torch.version.cuda)
        versions["cuDNN"] = str(torch.backends.cudnn.version())  # type: ignore[no-untyped-call]
    for package in metadata.distributions():
        if (package.name or "").lower().startswith("tensorrt"):
            versions[package.name] = package.version
    return versions
