"""Every setting of a run, as one frozen value. `config.load` builds it from files and flags, and checks it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

REWRITES = frozenset({"subpixel", "pooled_norm", "paired", "stem", "kernels", "hopper", "graph", "split"})
CONFIGS = Path(__file__).parents[1] / "configs"
DEMO_CHECKPOINT = Path(__file__).parents[1] / "models" / "demo.pt"


@dataclass(frozen=True)
class HubFile:
    """A file on the Hugging Face hub."""

    repo_id: str
    filename: str
    revision: str


@dataclass(frozen=True)
class Settings:
    trt: bool = True
    amp: bool = True
    """FP16 on CUDA."""
    cpu_precision: Literal["fp32", "bf16"] = "fp32"
    device: str = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    patch_size: tuple[int, int, int] = (128, 128, 128)
    spacing: tuple[float, float, float] = (1.5, 1.5, 1.5)
    """Of the working grid, in millimetres."""
    overlap: float = 0.625
    pipeline: Literal["research", "zoo", "ctmr"] = "research"
    """How a scan is prepared and its windows are blended."""
    transforms: Callable[[Any], Any] | None = None
    """An edited `transforms_infer`: a MONAI `Compose` over `image_key`. None takes the fast path."""
    transforms_text: str | None = None
    """The edited list as its config gives it, for the record."""
    rewrites: frozenset[str] = REWRITES
    """The speed-ups that are switched on."""
    engine_cache: Path | None = None
    """None is the user's own cache."""

    model: str = "vista3d_segresnet_d"
    modality: str | None = None
    """What the CT+MR model is looking at."""
    checkpoint: Path = Path("models/model.pt")
    hub_file: HubFile | None = None
    """Where a missing checkpoint comes from. None forbids a download."""
    required_folders: tuple[Path, ...] = ()
    """Folders that the user named for the weights."""

    image_key: str = "image"
    series: str | None = None
    """Which series of a DICOM folder to read."""

    output_path: Path = Path("prediction")
    output_postfix: str = "seg"
    output_ext: str = ".nii.gz"
    output_dtype: str | None = None
    """None keeps the labels' own type."""
    separate_folder: bool = True
    outputs: tuple[str, ...] = ()
    """What to write beside the label map."""
    log_file: Path | None = None

    @property
    def expects_hu(self) -> bool:
        return self.modality in (None, "CT_BODY")
