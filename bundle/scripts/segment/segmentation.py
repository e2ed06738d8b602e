"""What the segmenter returns, and how labels get there from the device."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ..volumes.label_map import LabelMap
from .grid import on_host, unsigned
from .resample import Patch
from .windows import Progress

WINDOWS_BEFORE_PINNING = 12


@dataclass(frozen=True, eq=False)
class Segmentation:
    """Labels on the file's grid, in host memory."""

    label_maps: tuple[LabelMap, ...]
    """One for each layer that was asked for. A click gives one."""
    seconds: dict[str, float]
    """The time taken by the stages `windows` and `restore`."""
    warnings: tuple[str, ...]
    pinned: bool = False
    """Whether the labels lie in pinned memory, which is quick to fill but too scarce to keep for long."""
    logits: Tensor | None = None
    """After clicks without a base: the logits on the padded working grid, from which a `Prior` can be made."""

    @property
    def labels(self) -> Tensor:
        """The only layer, as (X, Y, Z) uint8 or uint16 in Fortran order."""
        (label_map,) = self.label_maps
        return torch.from_numpy(label_map.array())


def pinning_meanwhile(size: int, progress: Progress | None) -> Progress:
    """`progress`, which also pins `size` bytes for the labels once the GPU has windows queued to fill that time.

    PyTorch keeps the block for `bring_to_host`, which would otherwise wait 40 ms for it in a process's first scan.
    """

    def report(done: int, total: int) -> None:
        if done == min(WINDOWS_BEFORE_PINNING, total):
            torch.empty(size, dtype=torch.uint8, pin_memory=True)
        if progress is not None:
            progress(done, total)

    return report


def bring_to_host(
    patches: Iterable[Patch],
    began: float,
    warnings: tuple[str, ...],
    device: torch.device,
    *,
    under: NDArray[Any] | None = None,
    whole: bool = False,
) -> Segmentation:
    """Wait for the windows that started at `began`, and copy boxes of labels to the host.

    Each box lies over `under`, or over zeros. With `whole`, it is widened to the whole grid first.
    """
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    windows_done = time.perf_counter()
    label_maps = []
    pinned = False
    for patch in patches:
        if whole:
            patch = Patch.of(patch.whole())
        # A click's box that fills the grid is handed to the caller uncopied, so it must not be pinned.
        pin = patch.values.is_cuda and (whole or patch.values.shape != patch.shape)
        label_maps.append(LabelMap(patch.shape, patch.box, unsigned(on_host(patch.values, pin)), under))
        pinned |= pin
    seconds = {"windows": windows_done - began, "restore": time.perf_counter() - windows_done}
    return Segmentation(tuple(label_maps), seconds, warnings, pinned)
