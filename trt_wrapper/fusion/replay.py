"""An executor's steps as one CUDA graph, which spares Python's launches and the allocator's work on each call."""

import threading
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from . import graph
from .cuda_graph import CudaGraph
from .executor import Executor


class Replay:
    """A function from tensors to new tensors. Threads and streams may share it, and their calls take turns.

    The steps after the last volume run outside the graph. So the step that writes an output writes it to new memory,
    and no copy follows.
    """

    def __init__(self, executor: Executor, inputs: Sequence[graph.Node], examples: Sequence[Tensor]) -> None:
        self._executor = executor
        self._device = executor.operators.device
        self._inputs = {node: example.detach().clone() for node, example in zip(inputs, examples, strict=True)}
        steps = executor.steps
        cut = 1 + max(index for index, step in enumerate(steps) if isinstance(step.result, graph.Volume))
        self._tail = steps[cut:]
        staged = self._inputs  # The closure must not hold `self`, or only the garbage collector would free the graph.
        with torch.cuda.device(self._device):
            self._graph = CudaGraph(lambda: executor.run(steps[:cut], staged))
        kept = [leaf for leaf in tree_leaves(list(self._graph.result.values())) if isinstance(leaf, Tensor)]
        self._graph_memory = set(map(_memory_of, kept))
        self._lock = threading.Lock()
        self._finished = torch.cuda.Event()  # type: ignore[no-untyped-call]

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        stream = torch.cuda.current_stream(self._device)
        with self._lock:
            stream.wait_event(self._finished)
            for staged, given in zip(self._inputs.values(), inputs, strict=True):
                staged.copy_(given)
            values = self._graph()
            with torch.autocast("cuda", enabled=False):
                values = self._executor.run(self._tail, values)
            outputs = [values[node] for node in self._executor.outputs]
            outputs = [x.clone() if _memory_of(x) in self._graph_memory else x for x in outputs]
            self._finished.record(stream)
        return outputs

    def update_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Take new weights, after the calls that are under way."""
        stream = torch.cuda.current_stream(self._device)
        with self._lock:
            stream.wait_event(self._finished)
            self._executor.update_weights(weights)
            self._finished.record(stream)


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
