"""Runs the network's click decoder and head on windows, and caches what a further click leaves unchanged."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from trt_wrapper.fusion.operators import Operators

from ..config.settings import ModelSettings
from ..network import click_graph
from ..network.backend import Backend
from ..network.click_head import ClickHead
from ..network.click_prompt import prompt_table
from ..network.runner import FeatureRunner
from ..network.tensors import Network
from ..volumes.slabs import Box
from .clicks import ClickWindow
from .lru import LRUCache
from .points import Point, points_in
from .windows import Progress, not_finite


@dataclass(frozen=True)
class _Request:
    """Everything that one window's logits depend on."""

    place_key: Hashable
    """The scan, and the box's first voxel."""
    points: tuple[Point, ...]
    prompt_class: int | None
    box: Box = field(compare=False)


class ClickBranch:
    """Predicts one object's logits in windows around clicks. Its weights reach the device with the first click."""

    def __init__(self, network: Network, settings: ModelSettings, backend: Backend) -> None:
        self.runner = FeatureRunner(network, "clicks", settings, backend)
        self._network = network
        self._patch = settings.patch_size
        self._backend = backend
        self._heads: dict[torch.dtype, ClickHead] = {}
        self._replays = backend.device.type == "cuda" and "graph" in settings.rewrites
        self._graph: click_graph.ClickGraph | None = None
        self._embeddings: LRUCache[Tensor] = LRUCache(16)  # 25 MB each
        self._logits: LRUCache[tuple[Tensor, bool]] = LRUCache(32)  # 8 MB each

    def prime(self) -> None:
        """Set up now, and not with the first click."""
        self.runner.prime()
        self._head(self._backend.dtype)

    def forget(self) -> None:
        """Empty the caches."""
        self._embeddings.clear()
        self._logits.clear()

    def release(self) -> None:
        """Give back the weights' memory on the device."""
        self.runner.release()
        self._heads.clear()
        self._graph = None

    def windows(
        self,
        scan_key: Hashable,
        image: Tensor,
        boxes: Sequence[Box],
        points: Sequence[Point],
        prompt_class: int | None,
        progress: Progress | None,
    ) -> list[ClickWindow]:
        """The prediction in each box of `image`, from all the points that lie in that box."""
        requests = [
            _Request((scan_key, *(span.start for span in box)), points_in(box, points), prompt_class, box)
            for box in boxes
        ]
        results = self._logits.get_all(requests, lambda missing: self._run(image, missing, progress))
        return [
            ClickWindow(request.box, request.points, logits.to(image.device), overflowed, request.place_key, request)
            for request, (logits, overflowed) in zip(requests, results, strict=True)
        ]

    def _run(self, image: Tensor, requests: list[_Request], progress: Progress | None) -> list[tuple[Tensor, bool]]:
        """Each request's logits, and whether they overflowed and ran again in FP32."""
        predictions = []
        for request in requests:
            predictions.append(self._predict(self._cached_embedding(image, request), request))
            if progress:
                progress(len(predictions), len(requests))
        # Reading a check waits for the device, so all the windows are queued first.
        checks = torch.stack([logits.isfinite().all() for logits in predictions]).tolist()
        results = []
        for request, logits, finite in zip(requests, predictions, checks, strict=True):
            results.append((logits, False) if finite else (self._in_fp32(image, request), True))
        return results

    def _cached_embedding(self, image: Tensor, request: _Request) -> Tensor:
        return self._embeddings.get(request.place_key, lambda: self._embed(image[request.box]))

    def _in_fp32(self, image: Tensor, request: _Request) -> Tensor:
        logits = self._predict(self._embed(image[request.box], exact=True), request)
        if not logits.isfinite().all():
            raise not_finite()
        return logits

    def _embed(self, window: Tensor, exact: bool = False) -> Tensor:
        """All of the network that no point affects. `exact` runs it in FP32."""
        features = self.runner.exact(window) if exact else self.runner(window)
        return self._head(features.dtype).embed(features)

    def _predict(self, embedding: Tensor, request: _Request) -> Tensor:
        places = [point.place for point in request.points]
        labels = [point.label for point in request.points]
        prompt = prompt_table(places, labels, request.prompt_class, self._patch)
        head = self._head(embedding.dtype)
        if not (self._replays and embedding.dtype == torch.float16 and len(prompt) <= click_graph.TOKENS):
            return head.predict(embedding, prompt)
        self._graph = self._graph or click_graph.ClickGraph(head, embedding, prompt)
        return self._graph.predict(embedding, prompt)

    def _head(self, dtype: torch.dtype) -> ClickHead:
        if dtype not in self._heads:
            backend = self._backend
            operators = backend.operators if dtype == backend.dtype else Operators(backend.device, dtype)
            self._heads[dtype] = ClickHead(self._network, self._patch, operators)
        return self._heads[dtype]
