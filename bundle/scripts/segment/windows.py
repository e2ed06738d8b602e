"""Sliding-window inference that blends the windows' features in a ring buffer, and labels it a slab at a time."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..common.errors import ResourceError
from ..config.settings import ModelSettings
from ..network.backend import Backend
from ..network.runner import FeatureRunner
from ..network.window import Features
from ..volumes.slabs import Box
from .blend import Blending, around_ring, fastest_blending

Progress = Callable[[int, int], None]
"""Called after each window with how many are done, and how many there are. What it raises ends the work."""
Classes = tuple[Tensor, Tensor]
"""Classes that compete for voxels: their (N, C) vectors, and their (N,) ids."""

MIN_WEIGHT = 1e-3
"""MONAI's floor under the blending weights."""


def window_boxes(shape: Sequence[int], patch: Sequence[int], overlap: float) -> list[Box]:
    """MONAI's windows over a grid that is at least one window large."""
    return list(itertools.product(*(_spans(size, side, overlap) for size, side in zip(shape, patch, strict=True))))


def _spans(size: int, side: int, overlap: float) -> list[slice]:
    step = max(int(side * (1 - overlap)), 1)
    starts = [*range(0, size - side, step), size - side]
    return [slice(start, start + side) for start in starts]


def _weights(patch: Sequence[int], blend: str, device: torch.device) -> Tensor:
    """The (X, Y, Z) weight of each voxel of a window in the blend."""
    profiles = []
    for side in patch:
        offsets = torch.arange(side) - (side - 1) / 2
        sigma = side / 8
        profile = torch.exp(offsets**2 / (-2 * sigma**2)) if blend == "gaussian" else torch.ones_like(offsets)
        profiles.append(profile.to(device))
    x, y, z = profiles
    return (x[:, None, None] * y[:, None] * z).clamp_(min=MIN_WEIGHT)


class Sweep:
    """One pass of windows over a padded working grid.

    Windows run a row at a time: all those that start at one plane of the ring's axis. The ring lies on the image's
    device, which need not be the network's.

    Args:
        depth: The grid's length on its last axis, if `image` holds only the first planes for now.
    """

    def __init__(
        self,
        image: Tensor,
        runner: FeatureRunner,
        backend: Backend,
        settings: ModelSettings,
        progress: Progress | None = None,
        depth: int = 0,
    ) -> None:
        self.image = image
        self.shape = (*image.shape[:2], max(image.shape[2], depth))
        self.progress = progress
        self.began = time.perf_counter()
        self.overflowed = 0
        """How many windows overflowed and ran again in FP32."""
        self._runner = runner
        self._backend = backend
        self._patch = settings.patch_size
        self._weights = _weights(self._patch, settings.blend, image.device)
        # The ring is one window thick. It is smallest across the axis that holds the most windows.
        self._axis = max(range(3), key=lambda axis: self.shape[axis] / self._patch[axis])
        # Within a row, windows follow the last axis, along which a file's voxels arrive.
        boxes = window_boxes(self.shape, self._patch, settings.overlap)
        self._boxes = sorted(boxes, key=lambda box: (box[self._axis].start, box[2].start))
        self._checks: list[Tensor] = []
        """For each window that has run, a number that is finite if its features are."""

    def start(self) -> None:
        """Run the leading windows that need only the image's first `patch_size[2]` planes."""
        self._allocate_ring()
        for box in itertools.takewhile(lambda box: box[2].start == box[self._axis].start == 0, self._boxes):
            self._run(box)

    def labels(self, layers: Sequence[Classes]) -> list[Tensor]:
        """For each layer, the id of each voxel's largest logit: the first on a tie, or 0 where none is above 0."""
        device = self.image.device
        layers = [(vectors.to(device).contiguous(), ids.to(device)) for vectors, ids in layers]
        results = [ids.new_empty(self.image.shape) for _, ids in layers]
        # Neither the sign nor the order of the logits needs the division by the weights' sum.
        for planes, slab in self._slabs():
            for labels, (vectors, ids) in zip(results, layers, strict=True):
                labels[planes] = self._blending.choose(slab, vectors, ids)
        return results

    def logits(self, vector: Tensor) -> Tensor:
        """The blended logits of the class that has this (C,) vector."""
        vector = vector.to(self.image.device)
        logits = torch.zeros_like(self.image)  # Holds the weights' sum, until each slab replaces it.
        for box in self._boxes:
            logits[box] += self._weights
        for planes, slab in self._slabs():
            for part, result in zip(torch.split(slab, 8), torch.split(logits[planes], 8), strict=True):
                torch.div(self._blending.sums(part) @ vector, result, out=result)
        return logits

    def _allocate_ring(self) -> None:
        channels = self._runner.channels
        self._runner.prime()  # Setting up takes memory too, so it comes before the ring.
        if self.image.device.type == self._backend.device.type:
            self._blending = fastest_blending(self._backend.operators, self._patch, channels)
        else:
            self._blending = Blending()
        shape = list(self.shape)
        shape[self._axis] = self._patch[self._axis]
        self._ring = self.image.new_zeros(*shape, channels, dtype=self._blending.dtype)

    def _slabs(self) -> Iterator[tuple[Box, Tensor]]:
        """Yield each stretch of planes once no further window reaches it, with its (X, Y, Z, C) sum of features."""
        if not self._checks:
            self._allocate_ring()
        axis = self._axis
        other_axes = (slice(None),) * axis
        starts = sorted({box[axis].start for box in self._boxes})
        for start, stop in itertools.pairwise([*starts, self.shape[axis]]):
            self._run_row([index for index, box in enumerate(self._boxes) if box[axis].start == start])
            for planes, in_ring in around_ring(start, stop - start, self._patch[axis]):
                slab = self._ring[(*other_axes, in_ring)]
                yield (*other_axes, slice(start + planes.start, start + planes.stop)), slab
                slab.zero_()
        self._checks.clear()
        del self._ring

    def _run_row(self, row: list[int]) -> None:
        """Blend the windows with these indices, but for those that `start` has blended."""
        for index in row:
            if index >= len(self._checks):
                self._run(self._boxes[index])
            if self.progress:
                self.progress(index + 1, len(self._boxes))
        # Reading the checks waits for the device, so it happens once a row.
        checks = torch.stack([self._checks[index] for index in row]).tolist()
        for index, check in zip(row, checks, strict=True):
            if not math.isfinite(check):
                self._run_in_fp32(self._boxes[index])

    def _run(self, box: Box) -> None:
        features = self._runner.features(self.image[box])
        self._blend(box, features)
        self._checks.append(features.check.clone())

    def _run_in_fp32(self, box: Box) -> None:
        self.overflowed += 1
        features = Features.of(self._runner.exact(self.image[box]))
        if not features.check.isfinite():
            raise not_finite()
        self._blend(box, features)

    def _blend(self, box: Box, features: Features) -> None:
        """Add a window to the ring, unless its features are not finite."""
        self._blending.blend(self._ring, features, self._weights, [span.start for span in box])


def not_finite() -> ResourceError:
    """The error for a window that fails in FP32 too."""
    return ResourceError(
        "The network gives NaN or infinity even in FP32, so there are no labels. "
        "Check the checkpoint, and transforms_infer if you edited it."
    )
