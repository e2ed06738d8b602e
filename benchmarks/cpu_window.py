"""One window on the CPU, stock against ours, with seeded weights: `python -m benchmarks.cpu_window [SIDE]`."""

import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from monai.networks.nets.vista3d import vista3d132
from torch import Tensor
from vista3d_trt.scripts.config.settings import ModelSettings
from vista3d_trt.scripts.network.features import class_vectors
from vista3d_trt.scripts.segment.segmenter import Segmenter

from . import report
from .stock import EVERYTHING, Stock

WARM_UP_SIDE = 32


def measure(side: int) -> dict[str, Any]:
    """Stock's seconds and ours from a window to 117 logits in FP32, and the logits' relative L2 distance."""
    torch.manual_seed(0)
    network = vista3d132().eval()
    vectors = class_vectors(network, EVERYTHING)

    def stock(window: Tensor) -> Tensor:
        logits: Tensor = Stock(network).window(window[None, None], EVERYTHING)[0]
        return logits.movedim(0, 3)

    def ours(window: Tensor) -> Tensor:
        settings = ModelSettings(trt=False, device="cpu", patch_size=(len(window),) * 3)
        return Segmenter(settings, network).features(window) @ vectors.T

    window = torch.rand(side, side, side)
    with torch.no_grad():
        stock_times, expected = _timed(stock, window)
        our_times, logits = _timed(ours, window)
    error = float((logits - expected).double().norm() / expected.double().norm())
    return {"side": side, "threads": torch.get_num_threads(), "stock": stock_times, "ours": our_times, "error": error}


def _timed(run: Callable[[Tensor], Tensor], window: Tensor) -> tuple[dict[str, float], Tensor]:
    run(torch.rand([WARM_UP_SIDE] * 3))
    wall, cpu = time.perf_counter(), time.process_time()
    logits = run(window)
    return {"wall_s": time.perf_counter() - wall, "cpu_s": time.process_time() - cpu}, logits


if __name__ == "__main__":
    print("\n".join(report.cpu_table(measure(int(sys.argv[1]) if len(sys.argv) > 1 else 128))))
