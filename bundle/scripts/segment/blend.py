"""Blending windows' features in a ring buffer, and turning them into labels: in PyTorch, and by blend.cu's kernels."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from trt_wrapper.fusion.operators import OURS, PYTORCH, Operators, TunedOperators
from trt_wrapper.fusion.trials import RandomTensors, Run
from trt_wrapper.kernels import launch
from trt_wrapper.kernels.convolution import Size, size_text
from trt_wrapper.kernels.nvrtc import Program
from trt_wrapper.kernels.operands import AFFINE_BYTES, Norm
from trt_wrapper.kernels.reference import Elementwise

from ..network.window import Features

LOGITS_AT_ONCE = 1 << 24
THREADS = 384
CLASSES_AT_ONCE = 128
"""How many class vectors the kernel holds in shared memory."""


class Blending:
    """Blends windows and chooses labels in PyTorch: the reference implementation.

    A ring is a circular buffer of summed features. It is (X, Y, Z, C), and starts as zeros of `dtype`.
    """

    dtype = torch.float32
    """The type of the ring. FP16 would halve the memory, but move more labels than stock FP16 does."""

    def blend(self, ring: Tensor, features: Features, weights: Tensor, start: Sequence[int]) -> None:
        """`ring += features * weights` from `start` on, wrapping round, if the features are finite."""
        if not features.check.isfinite():
            return
        values = features.dense(Elementwise()).to(ring.device)
        for parts in itertools.product(*map(around_ring, start, weights.shape, ring.shape)):
            source, target = zip(*parts, strict=True)
            ring[target].addcmul_(values[source], weights[source][..., None])

    def sums(self, slab: Tensor) -> Tensor:
        """Return what a slab of the ring holds, in float32."""
        return slab

    def choose(self, slab: Tensor, vectors: Tensor, ids: Tensor) -> Tensor:
        """Return the id of each voxel's largest logit: the first on a tie, or 0 where none is above 0."""
        labels = []
        planes_at_once = max(LOGITS_AT_ONCE // (slab.shape[1:3].numel() * len(ids)), 1)
        for features in torch.split(slab, planes_at_once):
            top, index = (features @ vectors.T).max(dim=-1)
            labels.append(torch.where(top > 0, ids[index], 0))
        return torch.cat(labels)


@dataclass
class Extent:
    """A size or a position along the three axes, as blend.cu takes it."""

    x: int
    y: int
    z: int


@dataclass
class BlendArguments:
    """The arguments of the kernel that blends a window. They mirror the structure of this name in blend.cu."""

    norm: Norm
    input: Tensor
    residual: Tensor | None
    check: Tensor
    weights: Tensor
    ring: Tensor
    size: Extent
    ring_size: Extent
    start: Extent


@dataclass
class ChooseArguments:
    """The arguments of the kernel that chooses labels. They mirror the structure of this name in blend.cu."""

    slab: Tensor
    vectors: Tensor
    ids: Tensor
    labels: Tensor
    size: Extent
    ring_y: int
    ring_z: int
    classes: int


def blend_program(channels: int) -> Program:
    constants = (("CHANNELS", channels), ("CLASSES_AT_ONCE", CLASSES_AT_ONCE))
    file = Path(__file__).with_name("blend.cu")
    return Program(file, (BlendArguments, ChooseArguments), constants, CLASSES_AT_ONCE * channels * 4)


class BlendingKernels(Blending):
    """Blends and chooses with CUDA kernels. Their ring takes 16 bits a value, in the form of `Packed` in blend.cu."""

    dtype = torch.int16

    def __init__(self, channels: int, device: torch.device) -> None:
        self._program = blend_program(channels)
        self._blend = launch.load(self._program, "blend", device)
        self._choose = launch.load(self._program, "choose", device)
        self._blocks = 12 * launch.multiprocessors(device)

    def blend(self, ring: Tensor, features: Features, weights: Tensor, start: Sequence[int]) -> None:
        if features.values.dtype != torch.float16:  # A window that overflowed. Its size goes into the weights.
            scale = (features.values.abs().amax() / 2**15).clamp(min=1)
            features = Features((features.values / scale).half(), features.check)
            weights = weights * scale
        start = [index % size for index, size in zip(start, ring.shape[:3], strict=True)]
        extents = Extent(*weights.shape), Extent(*ring.shape[:3]), Extent(*start)
        tensors = features.values, features.residual, features.check, weights, ring
        arguments = BlendArguments(features.norm, *tensors, *extents)
        self._blend([self._blocks], THREADS, AFFINE_BYTES * ring.shape[3], arguments)

    def sums(self, slab: Tensor) -> Tensor:
        words = slab.view(torch.int32).view(*slab.shape[:3], -1, 4)
        # Each word's two lowest bits go to their place in a float32's exponent.
        shifts = torch.arange(23, 31, 2, dtype=torch.int32, device=slab.device)
        unit = ((words & 3) << shifts).sum(4, keepdim=True, dtype=torch.int32).view(torch.float32)
        counts = torch.stack([words, words << 15], 5).flatten(4) >> 17
        return (counts * unit).flatten(3)

    def choose(self, slab: Tensor, vectors: Tensor, ids: Tensor) -> Tensor:
        labels = slab.new_empty(slab.shape[:3], dtype=torch.int16)
        plane, line, voxel, _ = slab.stride()
        arguments = ChooseArguments(
            slab, vectors, ids.short(), labels, Extent(*labels.shape), plane // line, line // voxel, len(ids)
        )
        self._choose([math.ceil(labels.numel() / (2 * THREADS))], THREADS, self._program.shared_bytes, arguments)
        return labels.to(ids.dtype)


def fastest_blending(operators: Operators, size: Size, channels: int) -> Blending:
    """The kernels if they run here, agree with the reference and are faster, for windows of that size."""
    fits = math.prod(size) * channels < launch.MAX_VALUES
    if not (fits and isinstance(operators, TunedOperators) and operators.can_run(blend_program(channels))):
        return Blending()
    candidates: dict[str, Callable[[], Blending]] = {
        PYTORCH: Blending,
        f"{OURS}kernels": partial(BlendingKernels, channels, operators.device),
    }
    part = f"Blend and labels on {size_text((*size, channels))}"
    return operators.tune(part, candidates, lambda blending: _trial(operators.device, size, channels, blending))


def _trial(device: torch.device, size: Size, channels: int, blending: Blending) -> Run:
    random = RandomTensors(device)
    x = random.normal(*size, channels)
    weights = random.normal(*size).float()
    ring = torch.zeros_like(x, dtype=blending.dtype)
    vectors = torch.eye(channels, device=device)
    ids = torch.arange(channels, device=device).byte() + 1
    # The reference reads the check on the host, and could not wait for the GPU inside a CUDA graph.
    features = Features.of(x) if isinstance(blending, BlendingKernels) else Features(x, torch.zeros(()))
    blending.blend(ring, features, weights, (0, 0, 0))

    def run() -> list[Tensor]:
        blending.blend(ring, features, weights, (1, 2, 3))
        return [blending.sums(ring[::7, ::5]), blending.choose(ring[:8], vectors, ids)]

    return run


def around_ring(start: int, count: int, length: int) -> list[tuple[slice, slice]]:
    """Split `count` planes from `start` on where they wrap round. A part is its place among them, and in the ring."""
    start %= length
    before_end = min(count, length - start)
    parts = [(slice(0, before_end), slice(start, start + before_end))]
    if before_end < count:
        parts.append((slice(before_end, count), slice(0, count - before_end)))
    return parts
