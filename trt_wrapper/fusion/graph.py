"""A network as a graph of the layers that can be fused, and of opaque functions for all the others.

A `Volume` is a batch of 3D images that the executor keeps channels last. Any other node is a value as PyTorch has it.
Weights appear by name, so one graph serves any values of them.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..kernels.convolution import Geometry, Size

_serial_numbers = itertools.count()


@dataclass(eq=False)
class Node:
    """A value, and how it is computed. Nodes run in the order in which they were made."""

    inputs: tuple["Node", ...]
    serial: int = field(default_factory=_serial_numbers.__next__, init=False)


class Shape(NamedTuple):
    """A volume's batch size, spatial size and number of channels."""

    batch: int
    size: Size
    channels: int


@dataclass(eq=False)
class Volume(Node):
    """A node whose value is a batch of volumes. One with no inputs is given by the executor's caller."""

    shape: Shape


@dataclass(eq=False)
class Layer(Volume):
    """A volume that is computed from volumes."""

    inputs: tuple[Volume, ...]


@dataclass(eq=False)
class Conv(Layer):
    geometry: Geometry
    weight: str
    bias: str | None


@dataclass(eq=False)
class Normalisation(Layer):
    """An instance or group norm; or, with `running`, a batch norm in evaluation mode."""

    gamma: str | None = None
    beta: str | None = None
    eps: float = 1e-5
    group_channels: int = 1
    running: tuple[str, str] | None = None
    """The stored mean and variance."""


@dataclass(eq=False)
class Activation(Layer):
    """A ReLU, a leaky ReLU, or with `slopes` a PReLU."""

    slope: float = 0.0
    slopes: str | None = None


@dataclass(eq=False)
class Add(Layer):
    """The sum of two volumes."""


@dataclass(eq=False)
class Concat(Layer):
    """Volumes side by side along the channels."""


@dataclass(eq=False)
class Upsample(Layer):
    """A trilinear interpolation."""

    align_corners: bool


@dataclass(eq=False)
class OpaqueLayer(Layer):
    """Any function from one sample of each input to one sample, all (X, Y, Z, C). It leaves its inputs as they are."""

    function: Callable[..., torch.Tensor]


@dataclass(eq=False)
class FromPlanar(Volume):
    """A tensor of PyTorch's, (N, C, X, Y, Z), as a volume."""


@dataclass(eq=False)
class ToPlanar(Node):
    """A volume as a new tensor of PyTorch's, (N, C, X, Y, Z)."""

    inputs: tuple[Volume]
    dtype: torch.dtype
    strides: tuple[int, ...]


@dataclass(eq=False)
class Weight(Node):
    """A weight that an opaque function reads."""

    name: str
    dtype: torch.dtype


@dataclass(eq=False)
class Opaque(Node):
    """Any function of values as PyTorch has them."""

    function: Callable[..., Any]


def conv(x: Volume, geometry: Geometry, channels: int, weight: str, bias: str | None = None) -> Volume:
    """A convolution of `x` to that many channels."""
    return Conv((x,), Shape(x.shape.batch, geometry.size_after(x.shape.size), channels), geometry, weight, bias)
