"""Replaying an engine from CUDA graphs, which spares the host its launches."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ..fusion.cuda_graph import CudaGraph, Turns

Run = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]


class _Graph(NamedTuple):
    replay: CudaGraph[list[torch.Tensor]]
    inputs: list[torch.Tensor]


class Graphed:
    """Runs an engine from one graph for each set of shapes. Inputs are copied in and outputs out, so any will do."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._graphs: dict[tuple[torch.Size, ...], _Graph] = {}
        self._turns = Turns()

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if torch.cuda.is_current_stream_capturing():  # the caller's own graph
            return self._run(inputs)
        device = inputs[0].device
        shapes = tuple(tensor.shape for tensor in inputs)
        with torch.cuda.device(device), self._turns.take(device):
            if shapes not in self._graphs:
                self._graphs[shapes] = self._capture(inputs)
            graph = self._graphs[shapes]
            for static, tensor in zip(graph.inputs, inputs, strict=True):
                static.copy_(tensor)
            return [tensor.clone() for tensor in graph.replay()]

    def _capture(self, inputs: Sequence[torch.Tensor]) -> _Graph:
        run = self._run
        with torch.inference_mode(False), torch.no_grad():  # later calls write to these tensors, in either mode
            static = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]
            run(static)
            return _Graph(CudaGraph(lambda: run(static)), static)
