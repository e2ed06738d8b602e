"""Exposing an FP16 overflow that an argmax, a comparison or a sort would turn into a finite, wrong result.

The engine for such a module gets one more output, the overflow flag. It is 0 if the operands of those operations were
finite, and infinite if not. So the check of each call's outputs finds the overflow, and the module computes that call.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..calls.arguments import tensors_in

#: These return floats, but finite ones for an infinity or a NaN. Other such operations return integers or booleans.
_FINITE_FOR_ANY_VALUE = ("sign", "sgn", "heaviside", "nan_to_num", "lt", "le", "gt", "ge", "eq", "ne")


class OverflowDetector(TorchFunctionMode):
    """While entered, finds the operations that could hide an overflow in a tensor that depends on the inputs."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._from_inputs = WeakIdKeyDictionary(dict.fromkeys(inputs))
        self._means: list[torch.Tensor] = []  # of those operations' operands; one is finite only if all its terms are

    @property
    def is_needed(self) -> bool:
        """Whether any such operation has run."""
        return bool(self._means)

    def flag(self, device: torch.device) -> torch.Tensor:
        """Return one FP32 element: 0, or minus infinity if an overflow was hidden."""
        total = sum(self._means, torch.zeros(1, dtype=torch.float32, device=device))
        return (total.abs() < math.inf).float().log()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        operands = [tensor for tensor in tensors_in(args, kwargs) if self._depends_on_inputs(tensor)]
        name = getattr(func, "__name__", "").partition(".")[0].strip("_")  # an ATen operator ends in its overload
        if not operands or _ignores_values(name):
            return func(*args, **kwargs)
        if name in _FINITE_FOR_ANY_VALUE:
            self._note(operands)  # first, since the operation may work in place
        result = func(*args, **kwargs)
        outputs = tensors_in(args[0] if name == "setitem" else result)
        is_discrete = any(not (tensor.is_floating_point() or tensor.is_complex()) for tensor in outputs)
        is_custom = isinstance(func, torch._ops.OpOverload) and func.namespace != "aten"  # its meaning is unknown
        if is_discrete and not is_custom and name not in _FINITE_FOR_ANY_VALUE:
            self._note(operands)
        for tensor in outputs:
            self._from_inputs[tensor] = None
            if tensor._base is not None:  # a write through a view reaches the whole tensor
                self._from_inputs[tensor._base] = None
        return result

    def _depends_on_inputs(self, tensor: torch.Tensor) -> bool:
        return tensor in self._from_inputs or (tensor._base is not None and tensor._base in self._from_inputs)

    def _note(self, operands: list[torch.Tensor]) -> None:
        self._means += [tensor.float().mean() for tensor in operands if tensor.is_floating_point() and tensor.numel()]


def _ignores_values(name: str) -> bool:
    """Whether a function takes only a shape or a device from its operand, as `zeros_like` and `new_ones` do."""
    return name.endswith("_like") or name.startswith("new_")
