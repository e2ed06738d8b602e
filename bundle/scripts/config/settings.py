"""The settings of the model, the scan and the results, each checked when it is made. `load` reads them from configs."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ..anatomy.table import ClassTable, standard_table
from ..common.errors import InputError
from ..common.values import refusal

REWRITES = frozenset({"subpixel", "pooled_norm", "paired", "stem", "kernels", "hopper", "graph", "split"})
"""The speed-ups that can be switched off one by one. docs/performance.md says what each does."""
PATCH_MULTIPLES = {"vista3d_segresnet_d": 16, "vista3d_demo": 4}
"""For each network, the number that a window's sides must be multiples of."""
PIPELINES = ("research", "zoo", "ctmr")
"""The published ways to prepare a scan and blend its windows: the research code's, the model zoo's, and CT+MR."""


@dataclass(frozen=True)
class HubFile:
    """A file on the Hugging Face hub."""

    repo_id: str
    filename: str
    revision: str


@dataclass(frozen=True)
class EditedTransforms:
    """A `transforms_infer` that is not the stock list."""

    compose: Callable[[Any], Any]
    """A MONAI `Compose` over dictionaries."""
    key: str = "image"
    text: str = ""
    """The list as its config gives it, for a result's record."""


@dataclass(frozen=True)
class ModelSettings:
    """How a volume becomes labels: the network, its weights, the working grid and the windows."""

    trt: bool | Literal["auto"] = "auto"
    """Whether a TensorRT engine runs a part of the network. With "auto", only where that has been measured to gain."""
    amp: bool = True
    """Whether to compute in FP16 on CUDA."""
    cpu_precision: Literal["fp32", "bf16"] = "fp32"
    device: str = "auto"
    patch_size: tuple[int, int, int] = (128, 128, 128)
    spacing: tuple[float, float, float] = (1.5, 1.5, 1.5)
    """The voxel size of the working grid, in millimetres."""
    overlap: float = 0.625
    pipeline: str = "research"
    transforms: EditedTransforms | None = None
    """The user's edited list of MONAI transforms. None means the stock list, which runs through our own code."""
    rewrites: frozenset[str] = REWRITES
    """The speed-ups that are switched on."""
    engine_cache: Path | None = None
    """The folder of the engines. None is the user's own cache."""

    architecture: str = "vista3d_segresnet_d"
    """The network's name, which configs call `model`."""
    checkpoint: Path = Path("models/model.pt")
    hub_file: HubFile | None = None
    """Where a missing checkpoint comes from. None forbids a download."""
    required_folders: tuple[Path, ...] = ()
    """Folders that the user named for the weights. They must exist, so that a typo brings no download."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]*))?", self.device):
            raise refusal("device", "auto, cpu, cuda or cuda:N", self.device)
        sizes = list(self.patch_size)
        multiple = PATCH_MULTIPLES[self.architecture]
        # Instance norm needs more than one voxel at the network's deepest level.
        if any(size <= 0 or size % multiple for size in sizes) or max(sizes) == multiple:
            raise refusal("patch_size", f"multiples of {multiple}, at least one of them above {multiple}", sizes)
        if min(self.spacing) <= 0:
            raise refusal("resample_to_spacing", "millimetres above 0", list(self.spacing))
        if not 0 <= self.overlap < 1:
            raise refusal("overlap", "a fraction from 0 to below 1", self.overlap)

    @property
    def ctmr(self) -> bool:
        """Whether this is the CT+MR model, which scales intensities by percentiles and has more classes."""
        return self.pipeline == "ctmr"

    @property
    def crops(self) -> bool:
        """Whether the pipeline resamples, crops to the body, scales and reorients, in that order.

        The research pipeline scales, reorients and resamples, and does not crop.
        """
        return self.pipeline != "research"

    @property
    def blend(self) -> Literal["gaussian", "constant"]:
        """How the pipeline weights the voxels of overlapping windows."""
        return "gaussian" if self.pipeline == "research" else "constant"

    @property
    def repository(self) -> str:
        """The Hugging Face repository of the pipeline's weights."""
        return "nvidia/NV-Segment-CTMR" if self.ctmr else "nvidia/NV-Segment-CT"


@dataclass(frozen=True)
class ScanSettings:
    """How a scan is found and read."""

    modality: str | None = None
    """The kind of scan, for the CT+MR model: CT_BODY, MRI_BODY or MRI_BRAIN."""
    series: str | None = None
    """Which series of a DICOM folder to read."""
    hu_offset: float = 0
    """Added to every value of a CT, to correct a lost or doubled rescale intercept."""
    check_hu: bool = True
    """Whether to refuse a CT whose histogram does not look like Hounsfield units."""
    check_labels: bool = True
    """Whether to refuse given labels that were made from another scan."""
    image_key: str = "image"

    def __post_init__(self) -> None:
        if self.hu_offset and not self.expects_hu:
            raise InputError(f"hu_offset is for CT, and the modality is {self.modality}. Leave it out.")

    @property
    def expects_hu(self) -> bool:
        """Whether the scans are CT, in Hounsfield units."""
        return self.modality in (None, "CT_BODY")


@dataclass(frozen=True)
class OutputSettings:
    """What is written, and where. `outputs.writers.WRITERS` lists the `outputs` that there are."""

    path: Path = Path("prediction")
    postfix: str = "seg"
    ext: str = ".nii.gz"
    dtype: str | None = None
    """The label map's type. None is uint8, or uint16 where the ids need it."""
    separate_folder: bool = True
    outputs: tuple[str, ...] = ()
    """What to write beside the label map."""
    clean: bool = False
    """Whether small islands are removed from the organs."""
    log_file: Path | None = None

    def __post_init__(self) -> None:
        if re.search(r"[/\\]", self.postfix):
            raise refusal("output_postfix", "part of a file name, without slashes", self.postfix)


@dataclass(frozen=True)
class Settings:
    """All the settings of a run."""

    model: ModelSettings = field(default_factory=ModelSettings)
    scan: ScanSettings = field(default_factory=ScanSettings)
    output: OutputSettings = field(default_factory=OutputSettings)
    class_table: ClassTable | None = None
    """The classes of a fine-tuned checkpoint. None means VISTA3D's own."""
    given: frozenset[str] = field(default=frozenset(), compare=False)
    """The keys that the user set, in a file or a flag. With `--server`, the server's values count for the rest."""

    def __post_init__(self) -> None:
        if not self.model.ctmr and not self.scan.expects_hu:
            raise InputError(f"The CT model cannot segment {self.scan.modality}. Add configs/ctmr.yaml to config_file.")

    @property
    def classes(self) -> ClassTable:
        """The classes that the model can segment."""
        return self.class_table or standard_table(self.model.ctmr, self.scan.modality)
