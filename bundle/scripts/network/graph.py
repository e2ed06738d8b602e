"""Replaying a function of one tensor as a CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor


class Replayed:
    """Every input must have the first one's shape. Each call overwrites the previous call's result."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self._function = function
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if self._graph is None:
            self._input = x.clone()
            self._function(self._input)  # Kernels compile, and cuDNN plans, outside the capture.
            graph = torch.cuda.CUDAGraph()
            # A cohort's reader may use the GPU meanwhile, which the default mode would take for an error.
            stream = torch.cuda.Stream(x.device)  # type: ignore[no-untyped-call]
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self._output = self._function(self._input)
            self._graph = graph
        self._input.copy_(x)
        self._graph.replay()
        return self._output
