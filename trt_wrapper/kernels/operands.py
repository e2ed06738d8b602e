"""What kernels and their reference implementations read. A tensor is one sample, dense (X, Y, Z, C).

Moments are (2, C) float64: each channel's sum and sum of squares. An operator adds to them, so they start as zeros.
"""

from dataclasses import dataclass, field

from torch import Tensor

AFFINE_BYTES = 12
"""The size of `Affine` in common.cuh: one channel's norm and activation, in shared memory."""


@dataclass(frozen=True, eq=False)
class Norm:
    """A norm and then a leaky ReLU. The default is the identity. Vectors are (C,) float32."""

    moments: Tensor | None = None
    """The moments of the tensor to normalise. Without them only gamma and beta apply, as in a folded batch norm."""
    gamma: Tensor | None = None
    beta: Tensor | None = None
    slopes: Tensor | None = None
    """A PReLU's, in place of `slope`."""
    eps: float = 1e-5
    slope: float = 1.0
    """0 for a ReLU, and 1 for no activation."""
    group_channels: int = 1
    """How many neighbouring channels share their mean and variance: 1 for an instance norm."""

    @property
    def is_identity(self) -> bool:
        return self.slope == 1 and all(part is None for part in (self.moments, self.gamma, self.beta, self.slopes))


IDENTITY = Norm()


@dataclass(eq=False)
class Operand:
    """A tensor, with the norm and activation that its reader applies."""

    values: Tensor
    norm: Norm = IDENTITY
    channels: int = field(init=False)

    def __post_init__(self) -> None:
        self.channels = self.values.shape[3]


@dataclass(frozen=True, eq=False)
class Input:
    """A convolution's input as a kernel takes it: two operands, concatenated along the channels."""

    first: Operand
    second: Operand

    @classmethod
    def of(cls, first: Operand, second: Operand | None = None) -> "Input":
        return cls(first, second or Operand(first.values[..., :0]))
