"""The click decoder and head: one window for each point. What a further click leaves the same is not run again."""

from collections.abc import Hashable

import torch
from torch import Tensor

from ..config.settings import ModelSettings
from ..network.backend import Backend
from ..network.click_head import ClickHead
from ..network.operations import Operations
from ..network.runner import FeatureRunner
from ..network.tensors import Network
from ..volumes.slabs import Box
from .clicks import Point, Window, window_at
from .lru import LRUCache
from .windows import Progress, not_finite


class ClickBranch:
    """It reaches the device with the first click."""

    def __init__(self, network: Network, settings: ModelSettings, backend: Backend) -> None:
        self.runner = FeatureRunner(network, "clicks", settings, backend)
        self.features: LRUCache[Tensor] = LRUCache(4)  # 200 MB each
        self.logits: LRUCache[tuple[Tensor, bool]] = LRUCache(32)  # 8 MB each
        self._network, self._patch, self._backend = network, settings.patch_size, backend
        self._heads: dict[torch.dtype, ClickHead] = {}

    def prime(self) -> None:
        self.runner.prime()
        self._head(self._backend.dtype)

    def release(self) -> None:
        self.runner.release()
        self._heads.clear()

    def windows(
        self,
        scan: Hashable,
        image: Tensor,
        points: list[Point],
        start: int,
        prompt_class: int | None,
        progress: Progress | None,
    ) -> list[Window]:
        """The window of each point from `start` on, which sees every point inside it."""
        boxes = [window_at(point.place, image.shape, self._patch) for point in points[start:] if point.label >= 0]
        places = [(scan, *(span.start for span in box)) for box in boxes]

        def window(box: Box, place: Hashable) -> Window:
            seen = [inside for point in points if point.label >= 0 and (inside := point.within(box))]
            key = place, *seen, prompt_class
            logits, redone = self.logits.get(key, lambda: self._run(image[box], place, seen, prompt_class))
            return Window(place, key, box, seen, logits.to(image.device), redone)

        # Windows whose features are at hand go first, before the others push those out.
        done: dict[int, Window] = {}
        for index in sorted(range(len(boxes)), key=lambda index: places[index] not in self.features):
            done[index] = window(boxes[index], places[index])
            if progress:
                progress(len(done), len(boxes))
        return [done[index] for index in range(len(boxes))]

    def _run(self, image: Tensor, place: Hashable, seen: list[Point], prompt_class: int | None) -> tuple[Tensor, bool]:
        """The logits, and whether they overflowed and were redone in FP32."""
        logits = self._head_logits(self.features.get(place, lambda: self.runner(image).clone()), seen, prompt_class)
        if logits.isfinite().all():
            return logits, False
        logits = self._head_logits(self.runner.exact(image), seen, prompt_class)
        if not logits.isfinite().all():
            raise not_finite()
        return logits, True

    def _head(self, dtype: torch.dtype) -> ClickHead:
        if dtype not in self._heads:
            operations = (
                self._backend.operations if dtype == self._backend.dtype else Operations(self._backend.device, dtype)
            )
            self._heads[dtype] = ClickHead(self._network, self._patch, operations)
        return self._heads[dtype]

    def _head_logits(self, features: Tensor, points: list[Point], prompt_class: int | None) -> Tensor:
        places, labels = [point.place for point in points], [point.label for point in points]
        return self._head(features.dtype)(features, places, labels, prompt_class)
