"""What the network makes of one window."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from trt_wrapper.kernels.operands import IDENTITY, Norm, Operand
from trt_wrapper.kernels.reference import Elementwise


@dataclass(frozen=True, eq=False)
class Features:
    """A window's (X, Y, Z, C) features, `relu(norm(values) + residual)`, with that last pass left to their reader."""

    values: Tensor
    check: Tensor
    """A float32 scalar, which is finite only if all the features are."""
    norm: Norm = IDENTITY
    residual: Tensor | None = None

    @classmethod
    def of(cls, values: Tensor) -> "Features":
        """Features that need no further pass."""
        return cls(values, values.sum(dtype=torch.float32))

    def dense(self, elementwise: Elementwise) -> Tensor:
        """The features themselves, after that last pass."""
        if self.norm.is_identity:
            return self.values
        return elementwise.normalise(Operand(self.values, self.norm), self.residual)


WindowFunction = Callable[[Tensor], Features]
"""From an (X, Y, Z) FP32 window on the device to its features."""
