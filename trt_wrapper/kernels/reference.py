"""Each kernel in plain PyTorch: its definition, its test and its fallback. They run on any device and float type."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .convolution import Convolution, Filter, Problem, Size
from .operands import Operand


def as_planar(x: Tensor) -> Tensor:
    """A (1, C, X, Y, Z) view of (X, Y, Z, C)."""
    return x[None].permute(0, 4, 1, 2, 3)


def as_channels_last(x: Tensor) -> Tensor:
    """Dense (X, Y, Z, C) from (1, C, X, Y, Z). It copies nothing if PyTorch kept the channels last."""
    return x[0].permute(1, 2, 3, 0).contiguous()


class Elementwise:
    """What lies between convolutions. Each result goes to `out` if that is given, which may be one of the inputs."""

    def add(self, x: Tensor, residual: Tensor | None, moments: Tensor | None, out: Tensor | None = None) -> Tensor:
        """Return `x + residual`, and add up its moments. With neither a residual nor `out`, that is `x` itself."""
        if residual is not None:
            x = torch.add(x, residual, out=out)
        elif out is not None:
            x = out.copy_(x)
        if moments is not None:
            # A reduction to few columns leaves a GPU idle, so several voxels stand side by side at first.
            channels = x.shape[-1]
            wide = x.view(-1, math.gcd(x.shape[:3].numel(), 16) * channels)
            total = wide.sum(0, dtype=torch.float32).double()
            square = torch.linalg.vector_norm(wide, dim=0, dtype=torch.float32).double().square()
            moments += torch.stack([total, square]).view(2, -1, channels).sum(1)
        return x

    def normalise(self, operand: Operand, residual: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """Return `activation(norm(operand) + residual)`. `out` may be the operand's values, but not `residual`."""
        x = operand.values
        norm = operand.norm
        scale = x.new_ones(operand.channels, dtype=torch.float32) if norm.gamma is None else norm.gamma
        shift = torch.zeros_like(scale) if norm.beta is None else norm.beta
        if norm.moments is not None:
            of_groups = norm.moments.view(2, -1, norm.group_channels).mean(2, keepdim=True) / x.shape[:3].numel()
            mean, square = of_groups.expand(-1, -1, norm.group_channels).flatten(1)
            scale = scale * ((square - mean * mean).abs() + norm.eps).rsqrt()
            shift = shift - mean * scale
        out = torch.addcmul(shift.float(), x, scale.float(), out=torch.empty_like(x) if out is None else out)
        if residual is not None:
            out += residual
        if norm.slopes is not None:
            return torch.where(out < 0, out * norm.slopes.to(out.dtype), out, out=out)
        return out if norm.slope == 1 else functional.leaky_relu_(out, norm.slope)

    def upsample(
        self,
        x: Tensor,
        size: Size,
        align_corners: bool,
        residual: Tensor | None,
        moments: Tensor | None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Return `x`, interpolated trilinearly to `size`, plus `residual`, and add up the moments of that."""
        y = functional.interpolate(as_planar(x), size, mode="trilinear", align_corners=align_corners)
        return self.add(as_channels_last(y), residual, moments, out)

    def to_planar(self, operand: Operand, residual: Tensor | None, out: Tensor) -> Tensor:
        """Like `normalise`, into an `out` that is (C, X, Y, Z), with any strides and float type."""
        x = operand.values if operand.norm.is_identity and residual is None else self.normalise(operand, residual)
        return out.copy_(x.permute(3, 0, 1, 2))

    def from_planar(self, x: Tensor, out: Tensor) -> Tensor:
        """Copy (C, X, Y, Z), with any strides and float type, into `out`, which is (X, Y, Z, C)."""
        return out.copy_(x.permute(1, 2, 3, 0))


class LibraryConvolution:
    """PyTorch's own convolution, channels last. With `benchmark`, cuDNN times its kernels once in each process."""

    def __init__(self, problem: Problem, elementwise: Elementwise, dtype: torch.dtype, benchmark: bool = False) -> None:
        self._problem = problem
        self._elementwise = elementwise
        self._dtype = dtype
        self._benchmark = benchmark

    def pack(self, weights: Filter) -> Filter:
        weight = weights.weight.to(self._dtype).contiguous(memory_format=torch.channels_last_3d)
        return Filter(weight, None if weights.bias is None else weights.bias.to(self._dtype))

    def __call__(
        self,
        operands: Sequence[Operand],
        packed: Filter,
        residual: Tensor | None = None,
        moments: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        parts = [part.values if part.norm.is_identity else self._elementwise.normalise(part) for part in operands]
        x = parts[0] if len(parts) == 1 else torch.cat(parts, dim=3)
        y = as_channels_last(self._convolve(as_planar(x.to(self._dtype)), packed))
        if self._problem.planar is None:
            return self._elementwise.add(y, residual, moments, out)
        if out is None:
            out = y.new_empty(y.shape[3], *y.shape[:3], dtype=self._problem.planar)
        return self._elementwise.to_planar(Operand(y), None, out)

    def _convolve(self, x: Tensor, packed: Filter) -> Tensor:
        # Only this form asks cuDNN to measure without a global switch. TF32 means nothing to FP16, but unlike
        # `benchmark`, it is part of the key under which PyTorch keeps cuDNN's pick.
        geometry = self._problem.geometry
        return torch._convolution(
            x,
            packed.weight,
            packed.bias,
            geometry.stride,
            geometry.padding,
            geometry.dilation,
            geometry.transposed,
            geometry.output_padding,
            geometry.groups,
            benchmark=self._benchmark,
            deterministic=False,
            cudnn_enabled=True,
            allow_tf32=self._benchmark,
        )


class ConvolutionThenHead:
    """A convolution and its 1x1x1 head, one after the other."""

    def __init__(self, convolution: Convolution, head: Convolution) -> None:
        self._convolution = convolution
        self._head = head

    def pack(self, weights: Filter) -> Filter:
        assert weights.head is not None
        return self._convolution.pack(weights._replace(head=None))._replace(head=self._head.pack(weights.head))

    def __call__(
        self,
        operands: Sequence[Operand],
        packed: Filter,
        residual: Tensor | None = None,
        moments: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        assert packed.head is not None
        return self._head(
            [Operand(self._convolution(operands, packed._replace(head=None), residual, None, out))], packed.head
        )
