"""The stock pipelines, from unmodified MONAI parts: the definition of a correct result, and the baseline for speed.

This module uses none of this package's code, so that a fault of ours cannot reach both sides of a comparison.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from monai import transforms
from monai.apps.vista3d.transforms import VistaPostTransformd
from monai.inferers.inferer import SlidingWindowInferer

HU_RANGE = (-963.8247715525971, 1053.678477684517)


def preparation(pipeline: str, spacing: Sequence[float] = (1.5, 1.5, 1.5)) -> list[Any]:
    """The transforms that follow loading, in the pipeline `research`, `zoo` or `ctmr`."""
    scale: Any = transforms.ScaleIntensityRanged("image", *HU_RANGE, 0, 1, clip=True)
    orient = transforms.Orientationd("image", axcodes="RAS", labels=None)
    if pipeline == "research":
        return [scale, orient, transforms.Spacingd("image", spacing, mode="bilinear", align_corners=True)]
    if pipeline == "ctmr":
        scale = transforms.ScaleIntensityRangePercentilesd("image", 1, 99, 0, 1, clip=True)
    crop = transforms.CropForegroundd("image", source_key="image", margin=10, allow_smaller=True)
    return [transforms.Spacingd("image", spacing, mode="bilinear"), crop, scale, orient]


def load_image(path: Path) -> Any:
    """A file as MONAI reads it: a (1, X, Y, Z) MetaTensor."""
    return transforms.EnsureChannelFirst()(transforms.LoadImage()(path))


@dataclass
class StockPipeline:
    """MONAI's own VISTA3D, with the transforms and the inferer that NVIDIA's code puts around it."""

    network: Any
    """MONAI's module, on `device` and in eval mode."""
    device: str = "cpu"
    amp: bool = False
    """FP16 autocast on CUDA."""
    patch_size: Sequence[int] = (128, 128, 128)
    pipeline: str = "research"
    steps: Sequence[Any] | None = None
    """Transforms in place of the pipeline's own."""

    def __post_init__(self) -> None:
        self.transforms = transforms.Compose(list(self.steps or preparation(self.pipeline)))

    def prepare(self, image: Any) -> Any:
        """A file or a loaded image on the working grid: a (1, X, Y, Z) MetaTensor on the device."""
        loaded = load_image(image) if isinstance(image, Path) else image
        return self.transforms({"image": loaded})["image"].to(self.device)

    def window(self, window: torch.Tensor, class_ids: Sequence[int]) -> Any:
        """The (1, classes, X, Y, Z) logits of one (1, 1, X, Y, Z) window."""
        classes = torch.tensor(class_ids, device=self.device)[:, None]
        with torch.no_grad(), self.autocast():
            return self.network(window, class_vector=classes, transpose=True)

    def class_logits(self, image: Any, class_ids: Sequence[int]) -> Any:
        """The (1, classes, X, Y, Z) logits of a prepared image, blended on that image's device."""
        if self.pipeline == "research":
            inferer = SlidingWindowInferer(self.patch_size, overlap=0.625, mode="gaussian", sw_device=self.device)
        else:
            inferer = SlidingWindowInferer(self.patch_size, padding_mode="replicate", sw_device=self.device)
        return inferer(image[None], lambda window: self.window(window, class_ids))

    def labels(self, image: Any, logits: Any, **prompt: Any) -> Any:
        """Labels on the file's grid, as a (1, X, Y, Z) MetaTensor. Overwrites `logits`."""
        result = VistaPostTransformd("pred")({"image": image, "pred": logits[0], **prompt})
        return transforms.Invertd("pred", self.transforms, orig_keys="image", nearest_interp=True)(result)["pred"]

    def autocast(self) -> torch.autocast:
        return torch.autocast("cuda", enabled=self.amp)
