"""The fusion pass: from a graph's nodes to steps.

It goes backwards from the outputs. Each value that somebody needs in memory gets a step, which takes over as many of
the nodes before it as its operator can. What that step reads is then needed in its turn.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from ..kernels.convolution import POINTWISE, SAME
from . import graph
from .steps import ConvolutionStep, NodeStep, NormStep, Source, Step, SumStep, UpsampleStep


def fuse(outputs: Sequence[graph.Node], with_moments: Collection[graph.Node] = ()) -> list[Step]:
    """The steps that compute `outputs`, in order. The volumes in `with_moments` come with their moments."""
    nodes = _ancestors(outputs)
    patterns = _Patterns(nodes, outputs)
    needed = set(outputs)
    need_moments = set(with_moments)
    steps: list[Step] = []
    for node in reversed(nodes):
        if node not in needed:
            continue
        is_input = type(node) in (graph.Node, graph.Volume)
        step = None if is_input else patterns.step_for(node, node in need_moments)
        if node in need_moments:
            assert isinstance(node, graph.Volume)
            if isinstance(step, SumStep) and not isinstance(step, NormStep):
                step.makes_moments = True
            else:  # The moments take a pass of their own.
                moments_step = SumStep(node, (Source(node),))
                moments_step.makes_moments = True
                steps.append(moments_step)
        if step is not None:
            steps.append(step)
            needed.update(step.reads)
        if isinstance(step, SumStep):
            need_moments.update(source.volume for source in step.sources if source.needs_moments)
    return steps[::-1]


def _ancestors(outputs: Sequence[graph.Node]) -> list[graph.Node]:
    """The outputs and all that they depend on, in the order in which they run."""
    found = set(outputs)
    pending = list(outputs)
    while pending:
        new = set(pending.pop().inputs) - found
        found |= new
        pending += new
    return sorted(found, key=lambda node: node.serial)


class _Patterns:
    """The groups of nodes that one operator can compute."""

    def __init__(self, nodes: Sequence[graph.Node], outputs: Sequence[graph.Node]) -> None:
        self._readers: dict[graph.Node, list[graph.Node | None]] = defaultdict(list)
        for node in nodes:
            for source in node.inputs:
                self._readers[source].append(node)
        for output in outputs:
            self._readers[output].append(None)

    def step_for(self, node: graph.Node, needs_moments: bool) -> Step:
        """The step that computes the node, and with it as many of the nodes before it as possible."""
        match node:
            case graph.Conv() if needs_moments:
                return self._convolution(node, node)
            case graph.Conv():
                return self._headed(node) or self._convolution(node, node)
            case graph.Upsample():
                return _upsampling(node, node)
            case graph.Add():
                return self._sum(node)
            case graph.Normalisation() | graph.Activation():
                return self._norm(node)
            case graph.ToPlanar(inputs=(graph.Conv() as last,)) if self._is_planar_head(node, last):
                return self._convolution(node, last)
            case graph.ToPlanar(inputs=(graph.Normalisation() | graph.Activation() as last,)):
                return replace(self._norm(last), result=node) if self._has_one_reader(last) else _copy(node)
            case graph.ToPlanar():
                return _copy(node)
        return NodeStep(node)

    def _has_one_reader(self, node: graph.Node) -> bool:
        """Whether only one node reads this one, and so may compute it without storing it."""
        return len(self._readers[node]) == 1

    def _convolution(
        self, result: graph.Node, conv: graph.Conv, residual: graph.Volume | None = None
    ) -> ConvolutionStep:
        """The step that computes `result` by `conv`, with the norms, activations and concatenation before that."""
        (x,) = conv.inputs
        parts = x.inputs if isinstance(x, graph.Concat) and len(x.inputs) == 2 else (x,)
        bias = None if all(map(_is_instance_norm, self._readers[conv])) else conv.bias  # The norm would subtract it.
        return ConvolutionStep(result, tuple(map(_source, parts)), residual, conv=conv, bias=bias)

    def _sum(self, node: graph.Add) -> SumStep:
        """The step for a sum. If a term's own step can add the other as its residual, that is it."""
        earlier, later = sorted(node.inputs, key=lambda term: term.serial)
        for term, other in ((later, earlier), (earlier, later)):
            if isinstance(term, graph.Conv) and self._has_one_reader(term):
                return self._convolution(node, term, other)
            if isinstance(term, graph.Upsample) and self._has_one_reader(term):
                return _upsampling(node, term, other)
        return self._norm_with_residual(node) or SumStep(node, (Source(later),), earlier)

    def _norm(self, node: graph.Layer) -> NormStep:
        return self._norm_with_residual(node) or NormStep(node, (_split_norm(node),))

    def _norm_with_residual(self, node: graph.Layer) -> NormStep | None:
        """`norm(x) + residual`, with an activation after it or without."""
        activation = node if isinstance(node, graph.Activation) else None
        total = node.inputs[0] if activation else node
        if not isinstance(total, graph.Add) or (activation and not self._has_one_reader(total)):
            return None
        for term, other in (total.inputs, total.inputs[::-1]):
            if isinstance(term, graph.Normalisation) and self._has_one_reader(term):
                return NormStep(node, (Source(term.inputs[0], term, activation),), other)
        return None

    def _headed(self, head: graph.Conv) -> ConvolutionStep | None:
        """One step for a residual block's last convolution, its sum, and `head`: a 1x1x1 one that keeps the width."""
        (total,) = head.inputs
        if head.geometry != POINTWISE or head.bias is None or head.shape != total.shape:
            return None
        if not isinstance(total, graph.Add) or not self._has_one_reader(total):
            return None
        step = self._sum(total)
        if not isinstance(step, ConvolutionStep) or step.conv.geometry != SAME:
            return None
        step.result = step.head = head
        return step

    def _is_planar_head(self, node: graph.ToPlanar, last: graph.Conv) -> bool:
        """Whether `last` is a 1x1x1 convolution that can write PyTorch's contiguous layout itself."""
        _, size, channels = last.shape
        axes = (channels, *size)
        contiguous = all(axes[i] == 1 or node.strides[i + 1] == math.prod(axes[i + 1 :]) for i in range(4))
        dense_batch = node.strides[0] == math.prod(axes) or last.shape.batch == 1
        return last.geometry == POINTWISE and self._has_one_reader(last) and contiguous and dense_batch


def _source(volume: graph.Volume) -> Source:
    """A volume as a convolution takes it: an activation, and a norm before that, cost nothing on the way in."""
    if isinstance(volume, graph.Activation) and _follows_normalised_sum(volume):
        return Source(volume)
    return _split_norm(volume)


def _split_norm(volume: graph.Volume) -> Source:
    """Split a volume into its last activation, the norm before that, and what they are applied to."""
    norm = activation = None
    if isinstance(volume, graph.Activation):
        activation = volume
        (volume,) = volume.inputs
    if isinstance(volume, graph.Normalisation):
        norm = volume
        (volume,) = volume.inputs
    return Source(volume, norm, activation)


def _follows_normalised_sum(activation: graph.Activation) -> bool:
    """Whether the pass that makes the activation's input can apply it too."""
    (total,) = activation.inputs
    return isinstance(total, graph.Add) and any(isinstance(term, graph.Normalisation) for term in total.inputs)


def _copy(node: graph.ToPlanar) -> NormStep:
    """The step that changes only the layout."""
    return NormStep(node, (Source(node.inputs[0]),))


def _upsampling(result: graph.Node, node: graph.Upsample, residual: graph.Volume | None = None) -> UpsampleStep:
    return UpsampleStep(result, (Source(node.inputs[0]),), residual, node.align_corners)


def _is_instance_norm(node: graph.Node | None) -> bool:
    return isinstance(node, graph.Normalisation) and node.running is None and node.group_channels == 1
