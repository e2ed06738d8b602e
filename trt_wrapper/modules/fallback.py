"""Inference in PyTorch: on the inputs' device, and with engines for the children when descending."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..calls.arguments import tensors_in
from ..options import Options
from .contents import Contents
from .reference import run_matching, runnable
from .watch import Finding, Watch


class Fallback:
    """Runs a module's calls in PyTorch, on the module itself where it can, and otherwise on a stand-in.

    A stand-in is a copy on the inputs' device or in their dtype, or one whose children are wrapped. It is kept until
    the module changes.
    """

    def __init__(self, module: nn.Module, options: Options, wrap: Callable[[nn.Module, Options], None]) -> None:
        """`wrap` makes a module run in engines, in place."""
        self._module = module
        self._wrap = wrap
        self._frozen = options.frozen
        self._child_options = dataclasses.replace(options, shapes={}, batch=None)
        self._stand_ins: dict[tuple[torch.device, torch.dtype | None, bool], nn.Module] = {}
        self._watch: Watch | None = None

    def reset(self) -> None:
        self._stand_ins = {}
        self._watch = None

    def descents(self) -> list[nn.Module]:
        """The stand-ins whose children are wrapped."""
        return [module for (_, _, descend), module in list(self._stand_ins.items()) if descend]

    def run(self, function: Callable[[nn.Module], Any], arguments: Any, descend: bool = False) -> Any:
        """Return `function(the module or a stand-in)`, whichever suits the tensors among the arguments."""
        tensors = tensors_in(arguments)
        device = next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu"))
        self._drop_stale_stand_ins(device)
        return run_matching(self._module, tensors, lambda dtype: function(self._stand_in(device, dtype, descend)))

    def _drop_stale_stand_ins(self, device: torch.device) -> None:
        watch = self._watch
        if watch is None:
            return
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            stale = watch.changed_without_waiting()
        else:
            stale = watch.check() is not Finding.NOTHING
        if stale:
            self.reset()

    def _stand_in(self, device: torch.device, dtype: torch.dtype | None, descend: bool) -> nn.Module:
        stand_ins = self._stand_ins
        if (device, dtype, descend) in stand_ins:
            return stand_ins[device, dtype, descend]
        module = runnable(self._module, device, dtype)
        if descend:
            module = self._with_wrapped_children(module)
        if module is not self._module:
            if self._watch is None and not self._frozen:
                self._watch = Watch(Contents([self._module]))
            stand_ins[device, dtype, descend] = module
        return module

    def _with_wrapped_children(self, module: nn.Module) -> nn.Module:
        """A shallow copy that shares the module's attributes and weights. Its children keep their classes."""
        shell = copy.copy(module)
        shell._modules = dict(module._modules)
        for name, child in module._modules.items():
            if child is None or "forward" in vars(child) or hasattr(child, "_trt_dispatcher"):
                continue
            if type(child).forward is nn.Module.forward:  # a container, such as ModuleList
                shell._modules[name] = self._with_wrapped_children(child)
            elif child._modules or child._parameters or child._buffers:  # a lone ReLU gains nothing from an engine
                shell._modules[name] = wrapped = copy.copy(child)
                self._wrap(wrapped, self._child_options)
        return shell
