"""Work on seeded random tensors, by which the autotuner checks and times a candidate."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..kernels.convolution import Convolution, Filter, Problem
from ..kernels.operands import Norm, Operand
from ..kernels.reference import Elementwise

Run = Callable[[], Sequence[Tensor]]
"""Does the work once, and returns the tensors to compare. It can be captured in a CUDA graph."""


class RandomTensors:
    """The same tensors for every candidate, without a draw from PyTorch's own generator."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.float16, device=self._device, generator=self._generator)

    def zero_moments(self, channels: int) -> Tensor:
        return torch.zeros(2, channels, dtype=torch.float64, device=self._device)

    def normalised(self, x: Tensor, prelu: bool = False) -> Operand:
        """`x` as an operand with an instance norm and an activation."""
        moments = self.zero_moments(x.shape[3])
        Elementwise().add(x, None, moments)
        gamma, beta, slopes = (self.normal(x.shape[3]).float() for _ in range(3))
        has_spread = x.shape[:3].numel() > 1
        return Operand(x, Norm(moments if has_spread else None, gamma, beta, slopes if prelu else None, slope=0.0))


def convolution_trial(device: torch.device, problem: Problem, convolve: Convolution) -> Run:
    """One convolution of the problem's shape."""
    random = RandomTensors(device)
    inputs, outputs = sum(problem.inputs), problem.outputs
    tensors = [random.normal(*problem.size, channels) for channels in problem.inputs]
    operands = [random.normalised(x, problem.prelu) if problem.normalises else Operand(x) for x in tensors]
    weight = random.normal(*problem.geometry.weight_shape(inputs, outputs)) / math.sqrt(inputs)
    bias = random.normal(outputs) if problem.bias else None
    head = Filter(random.normal(outputs, outputs, 1, 1, 1) / outputs, random.normal(outputs)) if problem.head else None
    packed = convolve.pack(Filter(weight, bias, head))
    if problem.planar:
        return lambda: [convolve(operands, packed)]

    # One decision serves a shape with a residual and without. Networks add one where the channels do not grow.
    residual = random.normal(*problem.output_size, outputs) if inputs >= outputs else None
    if problem.head:
        return lambda: [convolve(operands, packed, residual, None, residual)]
    moments = random.zero_moments(outputs)
    return lambda: [convolve(operands, packed, residual, moments, residual), moments]


def elementwise_trial(device: torch.device, elementwise: Elementwise) -> Run:
    """Run each elementwise operator once, on a tensor of middling size."""
    random = RandomTensors(device)
    size = (48, 64, 56)
    channels = 32
    coarse = random.normal(24, 32, 28, channels)
    residual = random.normal(*size, channels)
    moments = random.zero_moments(channels)

    def run() -> list[Tensor]:
        fine = elementwise.upsample(coarse, size, False, residual, None)
        total = elementwise.add(fine, residual, moments)
        normalised = elementwise.normalise(Operand(total, Norm(moments, slope=0.1, group_channels=4)), fine)
        planar = elementwise.to_planar(Operand(normalised), total, fine.new_empty(channels, *size))
        return [planar, elementwise.from_planar(planar, torch.empty_like(fine)), moments]

    return run
