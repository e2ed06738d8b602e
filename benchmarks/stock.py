"""The stock pipelines, from unmodified MONAI parts: the baseline for speed and the definition of a correct result.

As a script it is what a user without this project would run:

    python -m benchmarks.stock CHECKPOINT IMAGE OUTPUT_FOLDER
"""

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai import transforms as t
from monai.apps.vista3d.inferer import point_based_window_inferer
from monai.apps.vista3d.transforms import VistaPostTransformd
from monai.inferers.inferer import SlidingWindowInferer
from monai.networks.nets.vista3d import vista3d132

EVERYTHING = [i for i in range(1, 128) if i not in {2, 16, 18, 20, 21, 23, 24, 25, 26, 27}]


def load(checkpoint: Path, device: str) -> Any:
    network = vista3d132()
    network.load_state_dict(torch.load(checkpoint, weights_only=True))
    return network.to(device).eval()


def preparation(pipeline: str, spacing: Sequence[float] = (1.5, 1.5, 1.5)) -> list[Any]:
    """The transforms that follow loading."""
    intensity: Any = t.ScaleIntensityRanged("image", -963.8247715525971, 1053.678477684517, 0, 1, clip=True)
    ras = t.Orientationd("image", axcodes="RAS", labels=None)
    if pipeline == "research":
        return [intensity, ras, t.Spacingd("image", spacing, mode="bilinear", align_corners=True)]
    if pipeline == "ctmr":
        intensity = t.ScaleIntensityRangePercentilesd("image", 1, 99, 0, 1, clip=True)
    crop = t.CropForegroundd("image", source_key="image", margin=10, allow_smaller=True)
    return [t.Spacingd("image", spacing, mode="bilinear"), crop, intensity, ras]


@dataclass
class Stock:
    network: Any
    device: str = "cpu"
    amp: bool = False
    patch_size: Sequence[int] = (128, 128, 128)
    pipeline: str = "research"
    steps: Sequence[Any] | None = None
    """In place of the pipeline's own preparation."""

    def __post_init__(self) -> None:
        loading = [t.LoadImaged("image"), t.EnsureChannelFirstd("image")]
        self.transforms = t.Compose([*loading, *(self.steps or preparation(self.pipeline))])

    def prepare(self, image: Path) -> Any:
        """A (1, X, Y, Z) MetaTensor on the device."""
        return self.transforms({"image": image})["image"].to(self.device)

    def window(self, window: torch.Tensor, class_ids: Sequence[int] = EVERYTHING) -> Any:
        classes = torch.tensor(class_ids, device=self.device)[:, None]
        with torch.no_grad(), self._autocast():
            return self.network(window, class_vector=classes, transpose=True)

    def class_logits(self, image: Any, class_ids: Sequence[int]) -> Any:
        if self.pipeline == "research":
            inferer = SlidingWindowInferer(self.patch_size, overlap=0.625, mode="gaussian")
        else:
            inferer = SlidingWindowInferer(self.patch_size, padding_mode="replicate")
        return inferer(image[None], lambda window: self.window(window, class_ids))

    def click_logits(self, image: Any, points: Any, labels: Sequence[int], **options: Any) -> tuple[Any, Any]:
        """The logits, and the prompt in the form that `labels` takes. `points` are voxel indices of the file."""
        to_grid = np.linalg.solve(image.affine.cpu().numpy(), np.asarray(image.meta["original_affine"]))
        places = torch.tensor(np.array(points) @ to_grid[:3, :3].T + to_grid[:3, 3])[None].float().to(self.device)
        kinds = torch.tensor([labels], device=self.device)
        with torch.no_grad(), self._autocast():
            logits = point_based_window_inferer(
                image[None], self.patch_size, self.network, places, kinds, transpose=True, **options
            )
        return logits, {"points": places, "point_labels": kinds}

    def labels(self, image: Any, logits: Any, **prompt: Any) -> Any:
        """A (1, X, Y, Z) MetaTensor on the file's grid. Overwrites `logits`."""
        result = VistaPostTransformd("pred")({"image": image, "pred": logits[0], **prompt})
        return t.Invertd("pred", self.transforms, orig_keys="image", nearest_interp=True)(result)["pred"]

    def segment(self, path: Path, folder: Path) -> tuple[Path, dict[str, float]]:
        """File to file, with the seconds of each stage."""
        began = time.perf_counter()
        image = self.prepare(path)
        prepared = self._now()
        logits = self.class_logits(image, EVERYTHING)
        blended = self._now()
        labels = self.labels(image, logits, label_prompt=torch.tensor(EVERYTHING))
        save = t.SaveImage(folder, output_postfix="seg", resample=False, print_log=False, savepath_in_metadict=True)
        written = Path(save(labels).meta["saved_to"])
        done = self._now()
        return written, {"prepare": prepared - began, "windows": blended - prepared, "finish": done - blended}

    def _autocast(self) -> torch.autocast:
        return torch.autocast("cuda", enabled=self.amp)

    def _now(self) -> float:
        if self.device != "cpu":
            torch.cuda.synchronize()
        return time.perf_counter()


if __name__ == "__main__":
    weights, scan, output = map(Path, sys.argv[1:])
    Stock(load(weights, "cuda"), "cuda", amp=True).segment(scan, output)
