"""An executor's steps as one CUDA graph, which spares Python's launches and the allocator's work on each call."""

import threading
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from . import graph
from .cuda_graph import CudaGraph
from .executor import Executor
from .steps import NodeStep, Step


class Replay:
    """A function from tensors to new tensors. Threads and streams may share it, and their calls take turns.

    The edges run outside the graph, so that neither needs a copy. An input changes its layout straight into the graph's
    memory, and the steps after the last volume write to new memory.
    """

    def __init__(self, executor: Executor, inputs: Sequence[graph.Node], examples: Sequence[Tensor]) -> None:
        self._executor = executor
        self._device = executor.operators.device
        self._inputs = inputs
        given = dict(zip(inputs, examples, strict=True))
        entries = [step for step in executor.steps if _converts_input(step, inputs)]
        steps = [step for step in executor.steps if step not in entries]
        cut = 1 + max((index for index, step in enumerate(steps) if isinstance(step.result, graph.Volume)), default=-1)
        self._tail = steps[cut:]

        # The graph's own inputs: the converted ones, and a copy of each that another step reads as it is.
        read = {node for step in steps for node in step.reads}
        self._converted = {step.result: executor.run([step], given)[step.result] for step in entries}
        self._copies = {node: example.detach().clone() for node, example in given.items() if node in read}
        staged = self._converted | self._copies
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
            self._stage(dict(zip(self._inputs, inputs, strict=True)))
            values = self._graph()
            with torch.autocast("cuda", enabled=False):
                values = self._executor.run(self._tail, values)
            outputs = [values[node] for node in self._executor.outputs]
            outputs = [x.clone() if _memory_of(x) in self._graph_memory else x for x in outputs]
            self._finished.record(stream)
        return outputs

    def _stage(self, given: Mapping[graph.Node, Tensor]) -> None:
        for node, copy in self._copies.items():
            copy.copy_(given[node])
        for node, samples in self._converted.items():
            for index, sample in enumerate(samples):
                self._executor.operators.elementwise.from_planar(given[node.inputs[0]][index], sample.values)

    def update_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Take new weights, after the calls that are under way."""
        stream = torch.cuda.current_stream(self._device)
        with self._lock:
            stream.wait_event(self._finished)
            self._executor.update_weights(weights)
            self._finished.record(stream)


def _converts_input(step: Step, inputs: Sequence[graph.Node]) -> bool:
    return isinstance(step, NodeStep) and isinstance(step.result, graph.FromPlanar) and step.reads[0] in inputs


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
