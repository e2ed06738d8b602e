"""Each kernel's twin in PyTorch: its definition, its test and its fallback. They run on any device and float type."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .values import Features, Kind, Norm

LOGITS_AT_ONCE = 1 << 24


class Sums:
    """What lies between two convolutions."""

    def add(self, x: Tensor, skip: Tensor | None, moments: Tensor | None) -> Tensor:
        """`x + skip`, written over `skip`, with its moments."""
        x = x if skip is None else skip.add_(x)
        if moments is not None:
            # A reduction to few columns leaves a GPU idle, so several voxels stand side by side at first.
            channels = x.shape[-1]
            wide = x.view(-1, math.gcd(x.shape[:3].numel(), 16) * channels)
            total = wide.sum(0, dtype=torch.float32).double()
            square = torch.linalg.vector_norm(wide, dim=0, dtype=torch.float32).double().square()
            moments += torch.stack([total, square]).view(2, -1, channels).sum(1)
        return x

    def normalise(self, x: Tensor, norm: Norm, skip: Tensor | None, out: Tensor) -> Tensor:
        """`relu(norm(x) + skip)`, written to `out`, which may be `x`."""
        if norm.moments is None:
            return out.copy_(x)
        mean, square = norm.moments / x.shape[:3].numel()
        scale = ((square - mean * mean).abs() + norm.eps).rsqrt() * (1 if norm.gamma is None else norm.gamma)
        shift = (0 if norm.beta is None else norm.beta) - mean * scale
        torch.addcmul(shift.float(), x, scale.float(), out=out)
        return functional.leaky_relu_(out if skip is None else out.add_(skip), norm.slope)

    def dense(self, features: Features) -> Tensor:
        values = features.values
        if features.norm.moments is None:
            return values
        return self.normalise(values, features.norm, features.skip, torch.empty_like(values))


class Library:
    """PyTorch's own convolution, channels last. With `timed`, cuDNN tries its kernels once in each process."""

    def __init__(self, kind: Kind, weight: Tensor, sums: Sums, timed: bool = False) -> None:
        self._weight, self._sums = weight.contiguous(memory_format=torch.channels_last_3d), sums
        self._stride, self._up, self._timed = (1 if kind == "same" else 2,) * 3, kind == "up", timed

    def __call__(self, x: Tensor, norm: Norm, skip: Tensor | None, moments: Tensor | None) -> Tensor:
        x = x if norm.moments is None else self._sums.normalise(x, norm, None, torch.empty_like(x))
        # Only this form asks cuDNN to measure without a global switch. TF32 means nothing to FP16, but unlike
        # `benchmark`, it is part of the key under which PyTorch keeps cuDNN's pick.
        flags = {"benchmark": self._timed, "deterministic": False, "cudnn_enabled": True, "allow_tf32": self._timed}
        x, ones, extra = x[None].permute(0, 4, 1, 2, 3), (1, 1, 1), (int(self._up),) * 3
        y = torch._convolution(x, self._weight, None, self._stride, ones, ones, self._up, extra, 1, **flags)
        return self._sums.add(y[0].permute(1, 2, 3, 0).contiguous(), skip, moments)


class Ends:
    """The first and the last convolution of the U."""

    def stem(self, window: Tensor, weight: Tensor, moments: Tensor) -> Tensor:
        """A 3x3x3 convolution from (X, Y, Z) to (X, Y, Z, C), with its moments."""
        return Library("same", weight, Sums())(window[..., None], Norm(), None, moments)

    def head(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """A 1x1x1 convolution, C to C, which may overwrite `x`."""
        return functional.linear(x, weight.flatten(1), bias)


class Blending:
    """From windows' features to labels, by way of an (X, Y, Z, C) ring of planes that starts as zeros of `dtype`."""

    dtype = torch.float32
    """FP16 would halve the memory, but move more labels than stock FP16 does."""

    def blend(self, ring: Tensor, features: Features, weights: Tensor, start: Sequence[int]) -> None:
        """`ring += features * weights` from `start` on, wrapping round, if the features are finite."""
        if not features.check.isfinite():
            return
        values = Sums().dense(features).to(ring.device)
        for parts in itertools.product(*map(around_ring, start, weights.shape, ring.shape)):
            source, target = zip(*parts, strict=True)
            ring[target].addcmul_(values[source], weights[source][..., None])

    def sums(self, slab: Tensor) -> Tensor:
        """What a cut of the ring holds, in float32."""
        return slab

    def choose(self, slab: Tensor, vectors: Tensor, ids: Tensor) -> Tensor:
        """The id of each voxel's largest logit, the first on a tie, or 0 where none is above 0. `slab` cuts a ring."""
        labels = []
        for features in torch.split(slab, max(LOGITS_AT_ONCE // (slab.shape[1:3].numel() * len(ids)), 1)):
            top, index = (features @ vectors.T).max(dim=-1)
            labels.append(torch.where(top > 0, ids[index], 0))
        return torch.cat(labels)


def around_ring(start: int, count: int, length: int) -> list[tuple[slice, slice]]:
    """`count` planes from `start` on, as stretches that do not wrap: their places among the planes, and in the ring."""
    start %= length
    first = min(count, length - start)
    stretches = [(slice(0, first), slice(start, start + first)), (slice(first, count), slice(0, count - first))]
    return stretches[: 1 + (first < count)]
