"""Inference in PyTorch: on the inputs' device, and with engines for the children when descending."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..calls.arguments import tensors_in
from ..options import Options
from .reference import place, run_matching


class Fallback:
    def __init__(self, module: nn.Module, options: Options, wrap: Callable[..., nn.Module]) -> None:
        self._module, self.wrap = module, wrap
        self._child_options = vars(dataclasses.replace(options, shapes={}, batch=None))
        self._stand_ins: dict[tuple[torch.device, torch.dtype | None, bool], nn.Module] = {}

    def reset(self) -> None:
        self._stand_ins = {}

    def descents(self) -> list[nn.Module]:
        return [module for (_, _, descend), module in list(self._stand_ins.items()) if descend]

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any], descend: bool) -> Any:
        tensors = tensors_in(args, kwargs)
        device = next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu"))

        def run(dtype: torch.dtype | None) -> Any:
            stand_ins, key = self._stand_ins, (device, dtype, descend)
            if key not in stand_ins:
                stand_ins[key] = self._stand_in(*key)
            return stand_ins[key](*args, **kwargs)

        return run_matching(self._module, tensors, run)

    def _stand_in(self, device: torch.device, dtype: torch.dtype | None, descend: bool) -> nn.Module:
        module = self._module
        weights = [*module.parameters(), *module.buffers()]
        if dtype is not None or (device.type == "cuda" and weights and all(t.device.type == "cpu" for t in weights)):
            module = place(module, device, dtype)
        return self._with_wrapped_children(module) if descend else module

    def _with_wrapped_children(self, module: nn.Module) -> nn.Module:
        """A shallow copy that shares the module's attributes and weights."""
        shell = copy.copy(module)
        shell._modules = dict(module._modules)
        for name, child in module._modules.items():
            if child is None or hasattr(child, "_trt_dispatcher"):
                continue
            if type(child).forward is nn.Module.forward:  # a container, such as ModuleList
                shell._modules[name] = self._with_wrapped_children(child)
            elif child._modules or child._parameters or child._buffers:  # a lone ReLU gains nothing from an engine
                shell._modules[name] = self.wrap(child, **self._child_options)
        return shell
