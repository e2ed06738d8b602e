"""What will run on this machine and why, and what to install for more. Downloads, builds and writes nothing."""

import platform
from importlib import metadata

from ..common.errors import DeviceError, Vista3dError
from ..config.settings import Settings
from ..network.download import check_weights
from ..outputs.destination import check_destination
from ..version import __version__
from .console import Answer

_EXTRAS = {
    "Reading DICOM": ("pydicom", "imagecodecs"),
    "Writing DICOM": ("pydicom", "highdicom"),
    "The server": ("fastapi", "httpx", "python-multipart", "uvicorn"),
}


def examine(settings: Settings) -> Answer:
    """Report on the versions, the device, the weights, the output folder and the extras."""
    versions = ", ".join(f"{name} {_version(name)}" for name in ("torch", "monai", "numpy", "nibabel"))
    lines = [f"Versions: vista3d-trt {__version__}, Python {platform.python_version()}, {versions}"]
    faults = []
    for name, check in {"Device": _device, "Weights": _weights, "Results": _results}.items():
        try:
            lines += check(settings)
        except Vista3dError as error:
            lines.append(f"{name}: {error}")
            faults.append(name)
    for purpose, packages in _EXTRAS.items():
        missing = " ".join(name for name in packages if _version(name) is None)
        if missing:
            lines.append(f"{purpose}: needs more. Run: pip install {missing}")
        else:
            lines.append(f"{purpose}: with " + ", ".join(f"{name} {_version(name)}" for name in packages))
    return Answer(lines, error=f"No scan can run yet. See {' and '.join(faults)}, above." if faults else None)


def _device(settings: Settings) -> list[str]:
    import torch

    from ..network.advice import describe
    from ..segment.device import missing_gpu_code

    name = settings.model.device
    index = int(name.partition(":")[2] or 0)
    if name != "cpu" and torch.cuda.is_available() and index < torch.cuda.device_count():
        problem = missing_gpu_code(index)
        if problem and name == "auto":
            return [f"Device: the CPU. {problem} To use the GPU, install a build of PyTorch for it."]
        if problem:
            raise DeviceError(f"{problem} Install a build of PyTorch for that GPU, or use `--device cpu`.")
    return describe(settings.model)


def _weights(settings: Settings) -> list[str]:
    check_weights(settings.model)
    checkpoint = settings.model.checkpoint
    source = settings.model.hub_file
    if source and not checkpoint.exists():
        return [f"Weights: not here yet. The first scan or `vista3d build` fetches {checkpoint} from {source.repo_id}."]

    from ..network.weights import load_network

    load_network(settings.model.architecture, checkpoint)  # Refuses a damaged file, and another network's.
    return [f"Weights: {checkpoint}, {checkpoint.stat().st_size / 1e6:,.1f} MB"]


def _results(settings: Settings) -> list[str]:
    check_destination(settings.output.path / "a result", None)
    return [f"Results: go to {settings.output.path}"]


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
