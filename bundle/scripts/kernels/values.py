"""What kernels and their twins take. Tensors are dense (X, Y, Z, C).

"Moments" are (2, C) float64: each channel's sum and sum of squares. A kernel adds to them, so they start as zeros.
"""

from dataclasses import dataclass, replace
from typing import Literal, Protocol

import torch
from torch import Tensor

Kind = Literal["same", "down", "up"]
"""A 3x3x3 convolution with padding 1: of stride 1, of stride 2, or transposed and of stride 2."""


@dataclass(frozen=True, eq=False)
class Norm:
    """An instance norm and a leaky ReLU. The default is the identity."""

    moments: Tensor | None = None
    gamma: Tensor | None = None
    beta: Tensor | None = None
    eps: float = 1e-5
    slope: float = 1.0

    def by(self, moments: Tensor | None) -> "Norm":
        return replace(self, moments=moments)

    @property
    def fields(self) -> tuple[Tensor | float | None, ...]:
        return self.moments, self.gamma, self.beta, self.eps, self.slope


IDENTITY = Norm()


@dataclass(frozen=True, eq=False)
class Features:
    """A window's features, `relu(norm(values) + skip)`, with that last pass left to whoever reads them."""

    values: Tensor
    check: Tensor
    """A float32 scalar, which is finite only if all the features are."""
    norm: Norm = IDENTITY
    skip: Tensor | None = None

    @classmethod
    def of(cls, values: Tensor) -> "Features":
        return cls(values, values.sum(dtype=torch.float32))


class Convolution(Protocol):
    def __call__(self, x: Tensor, norm: Norm, skip: Tensor | None, moments: Tensor | None) -> Tensor:
        """`convolve(norm(x)) + skip`, written over `skip`, with its moments. Only stride 1 takes a norm."""


def size_after(kind: Kind, size: tuple[int, ...]) -> tuple[int, ...]:
    return tuple({"same": n, "down": (n + 1) // 2, "up": 2 * n}[kind] for n in size)


def channels_of(kind: Kind, weight: Tensor) -> tuple[int, int]:
    """In and out."""
    outputs, inputs = weight.shape[:2]
    return (outputs, inputs) if kind == "up" else (inputs, outputs)
