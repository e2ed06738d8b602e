"""The calls and modules that no engine may serve, whatever they compute. Each function raises the reason."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.nn.modules import module as torch_module
from torch.utils._device import DeviceContext

from ..errors import EngineError, NotInferenceError

_TRAINING = "The module, or a part of it, is in training mode. Call .eval() on it."


def require_inference(module: nn.Module) -> None:
    """Refuse training, tracing, function transforms and modes. This is quick enough for every call."""
    if module.training:
        raise NotInferenceError(_TRAINING)
    if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        raise NotInferenceError("torch.jit.trace cannot record an engine. Trace the module itself.")
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        raise NotInferenceError("torch.vmap and its kin cannot transform an engine. Pass it a whole batch.")
    if torch._C._len_torch_dispatch_stack() or (torch._C._len_torch_function_stack() and _has_function_mode()):
        raise NotInferenceError("A mode such as FlopCounterMode is active, and cannot see into an engine.")


def _has_function_mode() -> bool:
    """Whether a `TorchFunctionMode` is active, other than the one that sets the default device."""
    modes = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    return not all(isinstance(mode, DeviceContext) for mode in modes)


def require_no_gradients(tensors: Iterable[torch.Tensor]) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise NotInferenceError("The call needs gradients. Make it under torch.no_grad() or torch.inference_mode().")


def require_exportable(module: nn.Module, own_hooks_run: bool) -> None:
    """Refuse what an engine would skip in any submodule. If `own_hooks_run`, the caller runs the module's own hooks."""
    parts = list(module.modules())
    if any(part.training for part in parts):
        raise NotInferenceError(_TRAINING)
    if any(isinstance(part, torch.jit.ScriptModule) for part in parts):
        raise EngineError("TorchScript cannot be exported. Load the weights into the Python module, and wrap that.")
    inside = parts[1:] if own_hooks_run else parts
    has_hooks = any(part._forward_hooks or part._forward_pre_hooks for part in inside)
    if has_hooks or torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        raise EngineError("The module has forward hooks, which an engine would skip. Put them on the wrapper.")
