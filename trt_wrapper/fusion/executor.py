"""Running fused steps: with their weights on the device, and with each value freed after its last use."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..kernels.transfer import copy_to_device
from . import graph
from .operators import Operators
from .steps import Context, ConvolutionStep, Fetch, NodeStep, Step, SumStep

Values = dict[graph.Node, Any]


class Executor:
    """Runs steps on PyTorch's current stream. It has copies of the weights, and its calls share nothing else.

    Making it chooses each step's implementation, which on a GPU may compile and time kernels.
    """

    def __init__(
        self, steps: Sequence[Step], outputs: Sequence[graph.Node], operators: Operators, weights: Mapping[str, Tensor]
    ) -> None:
        self.steps = steps
        self.outputs = outputs
        self.operators = operators
        operators.expect(step.problem for step in steps if isinstance(step, ConvolutionStep))
        self._weights = {step: step.load(operators, self._fetcher(weights)) for step in steps}
        self._last_reads = _last_reads(steps, outputs)
        _reuse_memory(steps, self._last_reads)

    def update_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Take new values of the same weights. They go into the same memory, so a CUDA graph of the steps follows."""
        for step, loaded in self._weights.items():
            fresh = step.load(self.operators, self._fetcher(weights))
            for old, new in zip(tree_leaves(loaded), tree_leaves(fresh), strict=True):
                if old is not None:
                    old.copy_(new)

    def __call__(self, inputs: Mapping[graph.Node, Any]) -> list[Any]:
        """The outputs' values. A volume, in or out, is a list of `Sample`s."""
        values = self.run(self.steps, inputs)
        return [values[output] for output in self.outputs]

    def run(self, steps: Sequence[Step], inputs: Mapping[graph.Node, Any]) -> Values:
        """Run some consecutive steps. Returns the values that later steps need, and the outputs so far."""
        values = dict(inputs)
        zeros = iter(self._zeros_for_moments(steps))
        for step in steps:
            values[step.result] = step.run(Context(self.operators, values, self._weights[step], zeros))
            for node in self._last_reads[step]:
                del values[node]
        return values

    def _zeros_for_moments(self, steps: Sequence[Step]) -> Sequence[Tensor]:
        """One vector for each sample whose moments the steps make, all cleared by one kernel."""
        shapes = [step.shape for step in steps if isinstance(step, SumStep) and step.makes_moments]
        if not shapes:
            return ()
        count = sum(shape.batch for shape in shapes)
        length = 2 * max(shape.channels for shape in shapes)
        return torch.zeros(count, length, dtype=torch.float64, device=self.operators.device).unbind()

    def _fetcher(self, weights: Mapping[str, Tensor]) -> Fetch:
        return lambda name: copy_to_device(weights[name].detach(), self.operators.device)


def _last_reads(steps: Sequence[Step], outputs: Sequence[graph.Node]) -> dict[Step, set[graph.Node]]:
    """For each step, the values that nobody reads after it."""
    needed_later = set(outputs)
    last_reads = {}
    for step in reversed(steps):
        last_reads[step] = set(step.reads) - needed_later
        needed_later.update(step.reads)
    return last_reads


def _reuse_memory(steps: Sequence[Step], last_reads: Mapping[Step, set[graph.Node]]) -> None:
    """Let each step write over an input that it is the last to read, unless anything else may share that memory."""
    # A step that only makes moments reads its own result, and has no memory of its own.
    own = {step.result for step in steps if isinstance(step, SumStep) and step.result not in step.reads}
    for step in steps:
        if isinstance(step, NodeStep) and isinstance(step.result, graph.OpaqueLayer):
            own -= set(step.reads)  # Its result may be a view of them.
    for step in steps:
        if isinstance(step, SumStep):
            target = step.could_overwrite
            if target in own and target in last_reads[step] and step.reads.count(target) == 1:
                step.overwrites = target
