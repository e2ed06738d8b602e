"""The kernels that memory bounds, each behind its twin's interface. They take FP16, on sm_75 and later."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from . import launch, plain
from .nvrtc import Program
from .values import Features, Norm

THREADS, ENDS_THREADS = 384, 256
NORM = Program("norm", shared_bytes=THREADS * 16 * 4)


def ends_program(channels: int) -> Program:
    return Program("ends", (("C", channels),), ENDS_THREADS // 32 * 2 * channels * 4)


def ring_program(channels: int) -> Program:
    return Program("ring", (("C", channels),), 128 * channels * 4)


class Sums(plain.Sums):
    def __init__(self, device: torch.device) -> None:
        self._add, self._normalise = (launch.load(NORM, name, device) for name in ("add", "normalise"))
        self._blocks = 4 * launch.processors(device)

    def add(self, x: Tensor, skip: Tensor | None, moments: Tensor | None) -> Tensor:
        if skip is not None or moments is not None:
            grid, sizes = self._strips(x)
            self._add(grid, THREADS, NORM.shared_bytes, x, skip, None, skip, moments, *sizes, 0)
        return x if skip is None else skip

    def add_slices(self, partial: Tensor, skip: Tensor | None, out: Tensor, moments: Tensor | None) -> None:
        """The same for the sum of (slices, X, Y, Z, C) in float32."""
        grid, sizes = self._strips(out)
        self._add(grid, THREADS, NORM.shared_bytes, None, skip, partial, out, moments, *sizes, len(partial))

    def normalise(self, x: Tensor, norm: Norm, skip: Tensor | None, out: Tensor) -> Tensor:
        grid, sizes = self._strips(x)
        self._normalise(grid, THREADS, 512, *norm.fields, x, skip, out, *sizes)
        return out

    def _strips(self, x: Tensor) -> tuple[tuple[int, int], tuple[int, int, int]]:
        voxels, cells = x.shape[:3].numel(), x.shape[3] // 8
        width = math.gcd(cells, 6)
        along = min(math.ceil(voxels * width / THREADS), math.ceil(self._blocks * width / cells))
        return (along, cells // width), (voxels, x.shape[3], width)


class Ends(plain.Ends):
    """For multiples of 16 channels."""

    def __init__(self, channels: int, device: torch.device) -> None:
        self._program, self._processors = ends_program(channels), launch.processors(device)
        self._stem, self._head = (launch.load(self._program, name, device) for name in ("stem", "head"))

    def stem(self, window: Tensor, weight: Tensor, moments: Tensor) -> Tensor:
        bordered, out = functional.pad(window, (1, 1) * 3).contiguous(), window.new_empty(*window.shape, len(weight))
        grid, shared_bytes = [4 * self._processors], self._program.shared_bytes
        self._stem(grid, ENDS_THREADS, shared_bytes, bordered, weight, out, moments, *window.shape)
        return out

    def head(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        self._head([12 * self._processors], ENDS_THREADS, 0, x, weight, bias, x.shape[:3].numel())
        return x


class Blending(plain.Blending):
    """Its ring takes 16 bits a value, in the form of `Packed` in ring.cu."""

    dtype = torch.int16

    def __init__(self, channels: int, device: torch.device) -> None:
        self._program, self._blocks = ring_program(channels), 12 * launch.processors(device)
        self._blend, self._choose = (launch.load(self._program, name, device) for name in ("blend", "choose"))

    def blend(self, ring: Tensor, features: Features, weights: Tensor, start: Sequence[int]) -> None:
        if features.values.dtype != torch.float16:  # A window that overflowed. Its size goes into the weights.
            scale = (features.values.abs().amax() / 2**15).clamp(min=1)
            features, weights = Features((features.values / scale).half(), features.check), weights * scale
        tensors = (features.values, features.skip, features.check, weights, ring)
        place = (index % size for index, size in zip(start, ring.shape, strict=False))
        sizes = (*weights.shape, *ring.shape[:3], *place)
        self._blend([self._blocks], THREADS, 8 * ring.shape[3], *features.norm.fields, *tensors, *sizes)

    def sums(self, slab: Tensor) -> Tensor:
        words = slab.view(torch.int32).view(*slab.shape[:3], -1, 4)
        shifts = torch.arange(23, 31, 2, dtype=torch.int32, device=slab.device)
        step = ((words & 3) << shifts).sum(4, keepdim=True, dtype=torch.int32).view(torch.float32)
        return ((torch.stack([words, words << 15], 5).flatten(4) >> 17) * step).flatten(3)

    def choose(self, slab: Tensor, vectors: Tensor, ids: Tensor) -> Tensor:
        labels = slab.new_empty(slab.shape[:3], dtype=torch.int16)
        plane, line, voxel, _ = slab.stride()
        sizes = (*labels.shape, plane // line, line // voxel, len(ids))
        grid = [math.ceil(labels.numel() / (2 * THREADS))]
        self._choose(grid, THREADS, self._program.shared_bytes, slab, vectors, ids.short(), labels, *sizes)
        return labels.to(ids.dtype)
