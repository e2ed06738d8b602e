"""Sliding windows whose features are blended in a ring of planes, and handed on a slab at a time."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from monai.data.utils import compute_importance_map, dense_patch_slices
from torch import Tensor
from torch.nn import functional

from ..common.errors import ResourceError
from ..config.settings import ModelSettings
from ..network.runner import FeatureRunner, Means

Box = tuple[slice, ...]
Progress = Callable[[int, int], None]

LOGITS_AT_ONCE = 1 << 24


def pad_to_window(image: Tensor, patch: Sequence[int]) -> tuple[Tensor, Box]:
    """Zeros on both sides of each axis that is shorter than a window, and where the image lies in the result."""
    missing = [max(want - size, 0) for want, size in zip(patch, image.shape, strict=True)]
    inner = tuple(slice(n // 2, n // 2 + size) for n, size in zip(missing, image.shape, strict=True))
    if any(missing):
        image = functional.pad(image, [side for n in reversed(missing) for side in (n // 2, n - n // 2)])
    return image, inner


def window_boxes(shape: Sequence[int], patch: Sequence[int], overlap: float) -> list[Box]:
    """MONAI's windows over a grid that is at least one window large."""
    return dense_patch_slices(shape, patch, [max(int(size * (1 - overlap)), 1) for size in patch])


def _cut(axis: int, start: int, stop: int, box: Box = (slice(None),) * 3) -> Box:
    return (*box[:axis], slice(start, stop), *box[axis + 1 :])


def _around_ring(start: int, stop: int, length: int) -> Iterator[tuple[int, int, int]]:
    """Planes `start` to `stop` as stretches that do not wrap: each one's first plane, place in the ring and size."""
    while start < stop:
        size = min(stop - start, length - start % length)
        yield start, start % length, size
        start += size


@dataclass
class Sweep:
    """One pass over a padded working grid. The blend lives on the image's device, which need not be the network's."""

    image: Tensor
    runner: FeatureRunner
    means: Means
    settings: ModelSettings
    progress: Progress | None = None
    """Called after each window with how many are done, and of how many. What it raises ends the sweep."""
    redone: int = field(default=0, init=False)
    """How many windows overflowed and ran again in FP32."""

    def __post_init__(self) -> None:
        patch, mode = self.settings.patch_size, self.settings.recipe.blend
        self._boxes = window_boxes(self.image.shape, patch, self.settings.overlap)
        self._weights = compute_importance_map(patch, mode, device=self.image.device)
        # The ring is one window thick. It is smallest across the axis that holds the most windows.
        self._axis = max(range(3), key=lambda axis: self.image.shape[axis] / patch[axis])

    def labels(self, vectors: Tensor, ids: Tensor) -> Tensor:
        """The id of each voxel's largest logit, the first on a tie, or 0 where none is above 0."""
        vectors, ids = vectors.to(self.image.device).contiguous(), ids.to(self.image.device)
        labels = ids.new_empty(self.image.shape)
        # Neither the sign nor the order of the logits needs the division by the weights' sum.
        for planes, slab in self._slabs(vectors.shape[1]):
            self._choose(slab, vectors, ids, labels[planes])
        return labels

    def logits(self, vector: Tensor) -> Tensor:
        """The blended logit of one class."""
        vector, logits = vector.to(self.image.device), torch.zeros_like(self.image)
        for box in self._boxes:
            logits[box] += self._weights
        for planes, slab in self._slabs(len(vector)):
            for plane, result in zip(slab, logits[planes], strict=True):
                torch.div(plane @ vector, result, out=result)
        return logits

    def _slabs(self, channels: int) -> Iterator[tuple[Box, Tensor]]:
        """Each stretch of planes, with its (X, Y, Z, C) weighted sum of features, once no further window reaches it."""
        axis, shape = self._axis, list(self.image.shape)
        end, shape[axis] = shape[axis], self.settings.patch_size[axis]
        ring = self.image.new_zeros(*shape, channels)
        starts = sorted({box[axis].start for box in self._boxes})
        done = itertools.count(1)
        for start, stop in itertools.pairwise([*starts, end]):
            self._add_row(ring, [box for box in self._boxes if box[axis].start == start], done)
            for first, place, size in _around_ring(start, stop, shape[axis]):
                slab = ring[_cut(axis, place, place + size)]
                yield _cut(axis, first, first + size), slab
                slab.zero_()

    def _add_row(self, ring: Tensor, boxes: list[Box], done: Iterator[int]) -> None:
        checks = []
        for box in boxes:
            checks.append(self._add(ring, box, self.runner(self.image[box])))
            if self.progress:
                self.progress(next(done), len(self._boxes))
        # Reading the checks waits for the device, so it happens once a row.
        for box, check in zip(boxes, torch.stack(checks).tolist(), strict=True):
            if not math.isfinite(check):
                self.redone += 1
                if not self._add(ring, box, self.runner.exact(self.image[box])).isfinite():
                    raise not_finite()

    def _add(self, ring: Tensor, box: Box, features: Tensor) -> Tensor:
        """Blend a window in, if its features are all finite. The scalar that comes back is finite if they are."""
        check = features.sum(dtype=torch.float32)
        axis, start = self._axis, box[self._axis].start
        features = features.to(ring.device)
        for first, place, size in _around_ring(start, box[axis].stop, ring.shape[axis]):
            part = _cut(axis, first - start, first - start + size)
            slab = ring[_cut(axis, place, place + size, box)]
            if self._fused:
                from ..network.kernels.slab import blend

                blend(slab, features[part], self._weights[part], check)
            elif check.isfinite():
                slab.addcmul_(features[part], self._weights[part][..., None])
        return check

    def _choose(self, slab: Tensor, vectors: Tensor, ids: Tensor, labels: Tensor) -> None:
        if self._fused:
            from ..network.kernels.slab import choose

            choose(slab, vectors, ids, labels)
            return
        planes = max(LOGITS_AT_ONCE // (labels[0].numel() * len(ids)), 1)
        for features, result in zip(torch.split(slab, planes), torch.split(labels, planes), strict=True):
            top, index = (features @ vectors.T).max(dim=-1)
            result.copy_(torch.where(top > 0, ids[index], 0))

    @property
    def _fused(self) -> bool:
        return self.means.kernels and self.image.device == self.means.device


def not_finite() -> ResourceError:
    return ResourceError(
        "The network gives NaN or infinity even in FP32, so there are no labels. "
        "Check the checkpoint, and transforms_infer if you edited it."
    )
