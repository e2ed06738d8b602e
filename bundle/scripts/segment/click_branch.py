"""The click decoder and head: one window for each point. What a further click leaves the same is not run again."""

from collections.abc import Hashable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..config.settings import ModelSettings
from ..network.runner import FeatureRunner, Means, placed
from .clicks import Point, Window, window_at
from .recent import Recent
from .windows import Box, Progress, not_finite


class ClickBranch:
    """It reaches the device with the first click."""

    def __init__(self, network: Any, settings: ModelSettings, means: Means) -> None:
        self.runner = FeatureRunner(network, "clicks", settings, means)
        self.features: Recent[Tensor] = Recent(4)  # 200 MB each
        self.logits: Recent[tuple[Tensor, bool]] = Recent(32)  # 8 MB each
        self._network, self._patch, self._means = network, settings.patch_size, means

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
            return Window(key, box, seen, logits.to(image.device), redone)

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

    @cached_property
    def _head(self) -> torch.nn.Module:
        return placed(self._network.point_head, self._means.device, torch.float32)

    def _head_logits(self, features: Tensor, points: list[Point], prompt_class: int | None) -> Tensor:
        places = torch.tensor([[point.place for point in points]], device=features.device)
        labels = torch.tensor([[point.label for point in points]], device=features.device)
        prompt = None if prompt_class is None else torch.tensor([[prompt_class]])
        with torch.autocast(features.device.type, self._means.dtype, enabled=features.dtype != torch.float32):
            logits: Tensor = self._head(features[None].permute(0, 4, 1, 2, 3), places, labels, class_vector=prompt)
        return logits[0, 0].float()
