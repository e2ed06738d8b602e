"""The stock pipeline of `vista3d verify`, with the clicks and the saving that only benchmarks and tests need.

As a script, it is what a user without this project would run:

    python -m benchmarks.stock CHECKPOINT IMAGE OUTPUT_FOLDER
"""

import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.apps.vista3d.inferer import point_based_window_inferer
from monai.networks.nets.vista3d import vista3d132
from monai.transforms.io.array import SaveImage
from vista3d_trt.scripts.verify.stock import StockPipeline

EVERYTHING = [i for i in range(1, 128) if i not in {2, 16, 18, 20, 21, 23, 24, 25, 26, 27}]
"""The 117 classes that upstream segments when none is named."""


def load(checkpoint: Path, device: str) -> Any:
    """MONAI's network with these weights."""
    network = vista3d132()
    network.load_state_dict(torch.load(checkpoint, weights_only=True))
    return network.to(device).eval()


class Stock(StockPipeline):
    def click_logits(self, image: Any, points: Any, labels: Sequence[int], **options: Any) -> tuple[Any, Any]:
        """The logits for `points`, which are voxel indices of the file, and the prompt that `labels` needs."""
        to_grid = np.linalg.solve(image.affine.cpu().numpy(), np.asarray(image.meta["original_affine"]))
        places = torch.tensor(np.array(points) @ to_grid[:3, :3].T + to_grid[:3, 3])[None].float().to(self.device)
        kinds = torch.tensor([labels], device=self.device)
        with torch.no_grad(), self.autocast():
            logits = point_based_window_inferer(
                image[None], self.patch_size, self.network, places, kinds, transpose=True, **options
            )
        return logits, {"points": places, "point_labels": kinds}

    def segment(self, path: Path, folder: Path) -> tuple[Path, dict[str, float]]:
        """Segment everything from file to file. Returns the label map's path, and the seconds of each stage."""
        began = time.perf_counter()
        image = self.prepare(path)
        prepared = self._now()
        logits = self.class_logits(image, EVERYTHING)
        blended = self._now()
        labels = self.labels(image, logits, label_prompt=torch.tensor(EVERYTHING))
        save = SaveImage(folder, output_postfix="seg", resample=False, print_log=False, savepath_in_metadict=True)
        written = Path(save(labels).meta["saved_to"])
        done = self._now()
        return written, {"prepare": prepared - began, "windows": blended - prepared, "finish": done - blended}

    def _now(self) -> float:
        if self.device != "cpu":
            torch.cuda.synchronize()
        return time.perf_counter()


if __name__ == "__main__":
    weights, scan, output = map(Path, sys.argv[1:])
    Stock(load(weights, "cuda"), "cuda", amp=True).segment(scan, output)
