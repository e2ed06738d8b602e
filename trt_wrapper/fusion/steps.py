"""Fused steps: each is one operator for each sample of the batch, and stands for several nodes of the graph.

A tensor's moments are each channel's sum and sum of squares, from which a later norm gets its mean and variance.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.convolution import Convolution, Filter, Problem, size_text
from ..kernels.operands import Norm, Operand
from . import graph
from .operators import Operators

Fetch = Callable[[str], Tensor]
"""Returns a new copy of the named weight, on the device."""


class Sample(NamedTuple):
    """One image of a volume. The executor holds a volume as a list of these."""

    values: Tensor
    """The values, as a dense (X, Y, Z, C) tensor."""
    moments: Tensor | None = None
    """Each channel's sum and sum of squares, if a norm needs them."""


class Context(NamedTuple):
    """What a step runs with."""

    operators: Operators
    values: Mapping[graph.Node, Any]
    """The results of the steps before."""
    weights: Any
    """What the step's `load` returned."""
    zeros: Iterator[Tensor]
    """Vectors of zeros, each long enough for any moments."""


@dataclass(frozen=True)
class Source:
    """A volume, with the norm and the activation that its reader applies on the way in."""

    volume: graph.Volume
    norm: graph.Normalisation | None = None
    activation: graph.Activation | None = None

    @property
    def needs_moments(self) -> bool:
        return self.norm is not None and self.norm.running is None

    def load(self, fetch: Fetch) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """Gamma, beta and the slopes, with a batch norm's mean and variance folded in."""

        def vector(name: str | None) -> Tensor | None:
            return None if name is None else fetch(name).float().expand(self.volume.shape.channels).contiguous()

        norm = self.norm
        gamma, beta = (vector(norm.gamma), vector(norm.beta)) if norm else (None, None)
        if norm and norm.running:
            mean, variance = (fetch(name).float() for name in norm.running)
            gamma = (variance + norm.eps).rsqrt() * (1 if gamma is None else gamma)
            beta = (0 if beta is None else beta) - mean * gamma
        return gamma, beta, vector(self.activation.slopes if self.activation else None)

    def operand(self, sample: Sample, vectors: tuple[Tensor | None, Tensor | None, Tensor | None]) -> Operand:
        """One sample as a kernel reads it. `vectors` is what `load` returned."""
        moments = sample.moments if self.needs_moments else None
        slope = self.activation.slope if self.activation else 1.0
        eps = self.norm.eps if self.norm else 0.0
        group_channels = self.norm.group_channels if self.norm else 1
        return Operand(sample.values, Norm(moments, *vectors, eps, slope, group_channels))


@dataclass(eq=False)
class Step:
    """Computes one node's value."""

    result: graph.Node

    @property
    def reads(self) -> tuple[graph.Node, ...]:
        return self.result.inputs

    def load(self, operators: Operators, fetch: Fetch) -> Any:
        """Return the step's weights as `run` wants them: tensors and None, in tuples and lists."""

    def run(self, context: Context) -> Any:
        """Return the node's value: a list of `Sample`s for a volume."""
        raise NotImplementedError


@dataclass(eq=False)
class SumStep(Step):
    """Adds a residual to its source, and can make the moments of that sum. Subclasses compute something else first."""

    sources: tuple[Source, ...]
    residual: graph.Volume | None = None
    makes_moments: bool = field(default=False, init=False)
    overwrites: graph.Node | None = field(default=None, init=False)
    """The input whose memory the result takes over. The executor sets it."""

    @property
    def reads(self) -> tuple[graph.Node, ...]:
        volumes = tuple(source.volume for source in self.sources)
        return volumes if self.residual is None else (*volumes, self.residual)

    @property
    def could_overwrite(self) -> graph.Node | None:
        """The input whose memory the result could take over, if nothing else reads it afterwards."""
        return self.residual

    @property
    def shape(self) -> graph.Shape:
        volume = self.result.inputs[0] if isinstance(self.result, graph.ToPlanar) else self.result
        assert isinstance(volume, graph.Volume)
        return volume.shape

    def run(self, context: Context) -> Any:
        batch, size, channels = self.shape
        residuals = [None] * batch if self.residual is None else [x.values for x in context.values[self.residual]]
        if isinstance(node := self.result, graph.ToPlanar):
            device = context.operators.device
            planar = torch.empty_strided((batch, channels, *size), node.strides, dtype=node.dtype, device=device)
            for index, residual in enumerate(residuals):
                self.compute(context, index, residual, None, planar[index])
            return planar
        samples = []
        for index, residual in enumerate(residuals):
            out = context.values[self.overwrites][index].values if self.overwrites else None
            moments = next(context.zeros)[: 2 * channels].view(2, channels) if self.makes_moments else None
            samples.append(Sample(self.compute(context, index, residual, moments, out), moments))
        return samples

    def compute(
        self, context: Context, index: int, residual: Tensor | None, moments: Tensor | None, out: Tensor | None
    ) -> Tensor:
        """Return one sample of the result."""
        x = context.values[self.sources[0].volume][index].values
        return context.operators.elementwise.add(x, residual, moments, out)

    def __str__(self) -> str:
        return self._describe("Moments" if self.residual is None else "Sum")

    def _describe(self, name: str) -> str:
        return f"{name}, {self.shape.channels} channels on {size_text(self.shape.size)}"


@dataclass(eq=False)
class UpsampleStep(SumStep):
    """A trilinear interpolation of its source, plus the residual."""

    align_corners: bool = False

    def compute(
        self, context: Context, index: int, residual: Tensor | None, moments: Tensor | None, out: Tensor | None
    ) -> Tensor:
        x = context.values[self.sources[0].volume][index].values
        return context.operators.elementwise.upsample(x, self.shape.size, self.align_corners, residual, moments, out)

    def __str__(self) -> str:
        return self._describe("Upsampling")


@dataclass(eq=False)
class NormStep(SumStep):
    """`activation(norm(source) + residual)`, as a volume or as a `ToPlanar` node's tensor. It makes no moments."""

    @property
    def could_overwrite(self) -> graph.Node | None:
        return None if isinstance(self.result, graph.ToPlanar) else self.sources[0].volume

    def load(self, operators: Operators, fetch: Fetch) -> Any:
        return self.sources[0].load(fetch)

    def compute(
        self, context: Context, index: int, residual: Tensor | None, moments: Tensor | None, out: Tensor | None
    ) -> Tensor:
        (source,) = self.sources
        operand = source.operand(context.values[source.volume][index], context.weights)
        if isinstance(self.result, graph.ToPlanar) and out is not None:
            return context.operators.elementwise.to_planar(operand, residual, out)
        return context.operators.elementwise.normalise(operand, residual, out)

    def __str__(self) -> str:
        if not isinstance(self.result, graph.ToPlanar):
            return self._describe("Norm and activation")
        (source,) = self.sources
        return self._describe(
            "Norm, to PyTorch's layout" if source.norm or source.activation else "To PyTorch's layout"
        )


@dataclass(eq=False, kw_only=True)
class ConvolutionStep(SumStep):
    """A convolution of one source, or of two side by side. Its result is a volume, or a `ToPlanar` node's tensor."""

    conv: graph.Conv
    bias: str | None
    head: graph.Conv | None = None
    _convolve: Convolution | None = None

    @property
    def problem(self) -> Problem:
        return Problem(
            self.conv.geometry,
            self.sources[0].volume.shape.size,
            tuple(source.volume.shape.channels for source in self.sources),
            self.conv.shape.channels,
            normalises=any(source.norm or source.activation for source in self.sources),
            prelu=any(source.activation and source.activation.slopes for source in self.sources),
            bias=self.bias is not None,
            head=self.head is not None,
            planar=self.result.dtype if isinstance(self.result, graph.ToPlanar) else None,
        )

    def load(self, operators: Operators, fetch: Fetch) -> Any:
        self._convolve = self._convolve or operators.convolution(self.problem)
        head = Filter(fetch(self.head.weight), fetch(self.head.bias)) if self.head and self.head.bias else None
        weights = Filter(fetch(self.conv.weight), None if self.bias is None else fetch(self.bias), head)
        return self._convolve.pack(weights), [source.load(fetch) for source in self.sources]

    def compute(
        self, context: Context, index: int, residual: Tensor | None, moments: Tensor | None, out: Tensor | None
    ) -> Tensor:
        assert self._convolve is not None
        packed, vectors = context.weights
        operands = [
            source.operand(context.values[source.volume][index], own)
            for source, own in zip(self.sources, vectors, strict=True)
        ]
        return self._convolve(operands, packed, residual, moments, out)

    def __str__(self) -> str:
        return str(self.problem)


@dataclass(eq=False)
class NodeStep(Step):
    """A node that is fused with nothing."""

    def load(self, operators: Operators, fetch: Fetch) -> Any:
        return fetch(self.result.name).to(self.result.dtype) if isinstance(self.result, graph.Weight) else None

    def run(self, context: Context) -> Any:
        node = self.result
        operators = context.operators
        inputs = [context.values[each] for each in node.inputs]
        match node:
            case graph.Weight():
                return context.weights
            case graph.Opaque():
                return node.function(*inputs)
            case graph.OpaqueLayer():
                return [
                    Sample(node.function(*(x.values for x in row)).contiguous()) for row in zip(*inputs, strict=True)
                ]
            case graph.Concat():
                return [Sample(torch.cat([x.values for x in row], dim=3)) for row in zip(*inputs, strict=True)]
            case graph.FromPlanar():
                _, size, channels = node.shape
                outs = inputs[0].new_empty(len(inputs[0]), *size, channels, dtype=operators.dtype)
                return [
                    Sample(operators.elementwise.from_planar(x, out)) for x, out in zip(inputs[0], outs, strict=True)
                ]
        raise TypeError(f"No step computes a {type(node).__name__}.")
