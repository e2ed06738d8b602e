"""An executor's steps as one CUDA graph, which spares Python's launches and the allocator's work on each call."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..export.operations import Operation, TensorType
from . import graph
from .cuda_graph import CudaGraph, Turns
from .executor import Executor
from .steps import NodeStep, Step

_WAITING_OPERATORS = {
    *("cholesky", "eig", "eigh", "eigvalsh", "inv", "inverse", "lstsq", "matrix_exp", "pinv", "pinverse"),
    *("solve", "svd", "svdvals"),
}
"""Operators that wait for the GPU, mostly to read a solver's error code."""


class Replay:
    """Runs an executor as a CUDA graph, and returns new tensors. Calls from threads and streams take turns.

    The first and the last steps run outside the graph, which spares a copy at each end. An input changes its layout
    straight into the graph's memory, and the steps after the last volume write to new memory.
    """

    def __init__(self, executor: Executor, inputs: Sequence[graph.Node], examples: Sequence[Tensor]) -> None:
        self._executor = executor
        self._device = executor.operators.device
        self._inputs = inputs
        given = dict(zip(inputs, examples, strict=True))
        entries = [step for step in executor.steps if _converts_input(step, inputs)]
        steps = [step for step in executor.steps if step not in entries]
        making_volumes = [index for index, step in enumerate(steps) if isinstance(step.result, graph.Volume)]
        cut = max(making_volumes, default=-1) + 1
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
        self._turns = Turns()

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        with self._turns.take(self._device):
            self._stage(dict(zip(self._inputs, inputs, strict=True)))
            values = self._graph()
            with torch.autocast("cuda", enabled=False):
                values = self._executor.run(self._tail, values)
            outputs = [values[node] for node in self._executor.outputs]
            return [x.clone() if _memory_of(x) in self._graph_memory else x for x in outputs]

    def _stage(self, given: Mapping[graph.Node, Tensor]) -> None:
        """Put a call's inputs where the graph reads them."""
        for node, copy in self._copies.items():
            copy.copy_(given[node])
        for node, samples in self._converted.items():
            for index, sample in enumerate(samples):
                self._executor.operators.elementwise.from_planar(given[node.inputs[0]][index], sample.values)

    def update_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Take new weights, after the calls that are under way."""
        with self._turns.take(self._device):
            self._executor.update_weights(weights)


def can_capture(operation: Operation, types: Mapping[str, TensorType]) -> bool:
    """Whether a CUDA graph can hold the operation. It can neither copy from the host's memory nor wait for the GPU.

    Trying is no way to find out: after a failed capture, PyTorch may refuse to draw random numbers on that GPU.
    """
    if operation.result and operation.result.device != "cuda":
        return False
    name = operation.short_name.removesuffix("_")
    if name == "index_put":  # It asks how many elements a mask selects.
        return not any(types[value].dtype == torch.bool for value in operation.reads() if value in types)
    if name == "masked_fill":  # It reads a value that is a tensor.
        return not operation.operator.endswith(".Tensor")
    return name.removeprefix("linalg_") not in _WAITING_OPERATORS


def _converts_input(step: Step, inputs: Sequence[graph.Node]) -> bool:
    return isinstance(step, NodeStep) and isinstance(step.result, graph.FromPlanar) and step.reads[0] in inputs


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
