"""Replaying an engine from CUDA graphs, which spares the host its launches."""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

Run = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]


class Graphed:
    """Runs an engine from one graph for each set of shapes. Inputs are copied in and outputs out, so any will do."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._graphs: dict[tuple[torch.Size, ...], _Graph] = {}
        self._lock = threading.Lock()
        self._latest = torch.cuda.Event()  # type: ignore[no-untyped-call]

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if torch.cuda.is_current_stream_capturing():  # the caller's own graph
            return self._run(inputs)
        shapes = tuple(tensor.shape for tensor in inputs)
        with self._lock, torch.cuda.device(inputs[0].device):
            if shapes not in self._graphs:
                self._graphs[shapes] = self._capture(inputs)
            graph, static_inputs, static_outputs = self._graphs[shapes]
            self._latest.wait()  # a call on another stream may still be using the graph's memory
            for static, tensor in zip(static_inputs, inputs, strict=True):
                static.copy_(tensor)
            graph.replay()
            outputs = [tensor.clone() for tensor in static_outputs]
            self._latest.record()
        return outputs

    def _capture(self, inputs: Sequence[torch.Tensor]) -> _Graph:
        with torch.inference_mode(False), torch.no_grad():  # later calls write to these tensors, in either mode
            static = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]
            self._run(static)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):  # type: ignore[no-untyped-call]
                outputs = self._run(static)
        return _Graph(graph, static, outputs)
