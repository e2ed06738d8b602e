"""Sliding windows whose features are blended in a ring of planes, and handed on a slab at a time."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from ..common.errors import ResourceError
from ..config.settings import ModelSettings
from ..kernels.plain import Blending, around_ring
from ..kernels.values import Features
from ..network.backend import Backend
from ..network.runner import FeatureRunner
from ..volumes.slabs import Box

Progress = Callable[[int, int], None]

LIGHTEST = 1e-3
"""MONAI's floor under the weights."""


def pad_to_window(image: Tensor, patch: Sequence[int]) -> tuple[Tensor, Box]:
    """Zeros on both sides of each axis that is shorter than a window, and where the image lies in the result."""
    missing = [max(want - size, 0) for want, size in zip(patch, image.shape, strict=True)]
    inner = tuple(slice(n // 2, n // 2 + size) for n, size in zip(missing, image.shape, strict=True))
    if any(missing):
        image = functional.pad(image, [side for n in reversed(missing) for side in (n // 2, n - n // 2)])
    return image, inner


def window_boxes(shape: Sequence[int], patch: Sequence[int], overlap: float) -> list[Box]:
    """MONAI's windows over a grid that is at least one window large."""
    return list(itertools.product(*(_spans(size, n, overlap) for size, n in zip(shape, patch, strict=True))))


def _spans(size: int, patch: int, overlap: float) -> list[slice]:
    starts = (*range(0, size - patch, max(int(patch * (1 - overlap)), 1)), size - patch)
    return [slice(start, start + patch) for start in starts]


def _profile(size: int, blend: str) -> Tensor:
    """A window's weights along one axis."""
    offsets = torch.arange(size) - (size - 1) / 2
    return torch.exp(offsets**2 / (-2 * (size / 8) ** 2)) if blend == "gaussian" else torch.ones_like(offsets)


@dataclass
class Sweep:
    """One pass over a padded working grid. The blend lives on the image's device, which need not be the network's."""

    image: Tensor
    runner: FeatureRunner
    backend: Backend
    settings: ModelSettings
    progress: Progress | None = None
    """Called after each window with how many are done, and of how many. What it raises ends the sweep."""
    redone: int = field(default=0, init=False)
    """How many windows overflowed and ran again in FP32."""

    def __post_init__(self) -> None:
        shape, patch, overlap = self.image.shape, self.settings.patch_size, self.settings.overlap
        self._boxes = window_boxes(shape, patch, overlap)
        # The ring is one window thick. It is smallest across the axis that holds the most windows.
        self._axis = max(range(3), key=lambda axis: shape[axis] / patch[axis])

        x, y, z = (_profile(size, self.settings.recipe.blend).to(self.image.device) for size in patch)
        self._weights = (x[:, None, None] * y[:, None] * z).clamp_(min=LIGHTEST)

    def labels(self, vectors: Tensor, ids: Tensor) -> Tensor:
        """The id of each voxel's largest logit, the first on a tie, or 0 where none is above 0."""
        vectors, ids = vectors.to(self.image.device).contiguous(), ids.to(self.image.device)
        labels = ids.new_empty(self.image.shape)
        # Neither the sign nor the order of the logits needs the division by the weights' sum.
        for planes, slab in self._slabs(vectors.shape[1]):
            labels[planes] = self._blending.choose(slab, vectors, ids)
        return labels

    def logits(self, vector: Tensor) -> Tensor:
        """The blended logit of one class."""
        vector, logits = vector.to(self.image.device), torch.zeros_like(self.image)
        for box in self._boxes:
            logits[box] += self._weights
        for planes, slab in self._slabs(len(vector)):
            for part, result in zip(torch.split(slab, 8), torch.split(logits[planes], 8), strict=True):
                torch.div(self._blending.sums(part) @ vector, result, out=result)
        return logits

    def _slabs(self, channels: int) -> Iterator[tuple[Box, Tensor]]:
        """Each stretch of planes, with its (X, Y, Z, C) weighted sum of features, once no further window reaches it."""
        axis, shape = self._axis, list(self.image.shape)
        end, shape[axis] = shape[axis], self.settings.patch_size[axis]
        self.runner.prime()  # Setting up takes memory too, so it comes before the ring.
        beside = self.image.device.type == self.backend.device.type
        self._blending = self.backend.operations.blending if beside else Blending()
        self._ring = self.image.new_zeros(*shape, channels, dtype=self._blending.dtype)
        starts = sorted({box[axis].start for box in self._boxes})
        done = itertools.count(1)
        for start, stop in itertools.pairwise([*starts, end]):
            self._add_row([box for box in self._boxes if box[axis].start == start], done)
            for planes, place in around_ring(start, stop - start, shape[axis]):
                slab = self._ring[(slice(None),) * axis + (place,)]
                yield (slice(None),) * axis + (slice(start + planes.start, start + planes.stop),), slab
                slab.zero_()
        del self._ring

    def _add_row(self, boxes: list[Box], done: Iterator[int]) -> None:
        checks = []
        for box in boxes:
            self._add(box, features := self.runner.features(self.image[box]))
            checks.append(features.check.clone())
            if self.progress:
                self.progress(next(done), len(self._boxes))
        # Reading the checks waits for the device, so it happens once a row.
        for box, check in zip(boxes, torch.stack(checks).tolist(), strict=True):
            if not math.isfinite(check):
                self.redone += 1
                if not (features := Features.of(self.runner.exact(self.image[box]))).check.isfinite():
                    raise not_finite()
                self._add(box, features)

    def _add(self, box: Box, features: Features) -> None:
        self._blending.blend(self._ring, features, self._weights, [span.start for span in box])


def not_finite() -> ResourceError:
    return ResourceError(
        "The network gives NaN or infinity even in FP32, so there are no labels. "
        "Check the checkpoint, and transforms_infer if you edited it."
    )
