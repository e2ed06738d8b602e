"""A module whose further outputs are samples of each submodule's result, to find where an engine goes wrong."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from ..calls.arguments import tensors_in
from .flat import Flat

_SAMPLE_SIZE = 8191  # about how many elements of each result are compared; a prime, so that they spread over all axes


class Tapped(nn.Module):
    """Runs a `Flat`, and returns an FP32 sample of each submodule's first floating-point result, and then its own."""

    def __init__(self, flat: Flat) -> None:
        super().__init__()
        self.module = flat.module
        paths: list[str] = []  # no attribute, since the exporter puts those back as they were
        self.paths = paths.copy  #: Returns whose result each output of the latest run is; "" for the module's own.

        def run(inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
            samples: list[torch.Tensor] = []
            paths.clear()

            def tap(path: str, _: Any, args: Any, result: Any) -> None:
                if floats := [tensor for tensor in tensors_in(result) if tensor.is_floating_point() and tensor.numel()]:
                    paths.append(path)
                    samples.append(_sample(floats[0]))

            with ExitStack() as hooks:
                for path, layer in list(flat.module.named_modules())[1:]:
                    hooks.enter_context(layer.register_forward_hook(partial(tap, path)))
                outputs = flat(*inputs)
            paths.extend("" for _ in outputs)
            return (*samples, *map(_sample, outputs))

        self._run = run  # a closure, so that the weights have the names that they have in `Flat`

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self._run(inputs)


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """A copy, since a later layer may work in place."""
    stride = tensor.numel() // _SAMPLE_SIZE | 1
    return tensor.flatten()[::stride].to(torch.float32, copy=True)
