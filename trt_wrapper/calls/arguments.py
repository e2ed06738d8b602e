"""One call, taken apart into its tensors and everything else."""

import enum
import inspect
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import is_namedtuple_instance, tree_leaves, tree_map_only

from ..errors import EngineError
from ..options import ShapeRange

_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, enum.Enum, type(...))


def tensors_in(*trees: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


class Call:
    """Calls with equal keys run the same graph on tensors of the same shapes.

    A tensor passed twice is listed once, because a module may test `query is key`.
    """

    def __init__(self, signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.tensors: list[torch.Tensor] = []
        self.names: list[str] = []  # such as "x" or "batch.image"
        self._structure = ", ".join(
            f"{name}={self._visit(value, name)}"
            for name, value in signature.bind(*args, **kwargs).arguments.items()
            if value is not signature.parameters[name].default
        )
        if len(devices := {tensor.device for tensor in self.tensors}) != 1:
            raise EngineError(f"The call has tensors on {len(devices)} devices. Pass tensors, all on one device.")
        self.device = devices.pop()
        kind = self.device.type
        autocast = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
        self.autocast = torch.get_autocast_dtype(kind) if autocast else None
        self.key: Hashable = (self._structure, self.device, self.autocast, *((t.dtype, t.shape) for t in self.tensors))

    def _visit(self, value: Any, name: str) -> str:
        kind = type(value)
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            if value.layout != torch.strided or value.is_nested or value.numel() == 0:
                raise EngineError(f"Argument {name} is empty, sparse or nested. Engines need dense tensors.")
            for known, tensor in zip(self.names, self.tensors, strict=True):
                if tensor is value:
                    return f"<{known}>"
            self.tensors.append(value)
            self.names.append(name)
            return f"<{name}>"
        if isinstance(value, _CONSTANTS):
            return repr(value)
        if kind in (tuple, list, torch.Size) or is_namedtuple_instance(value):
            items = [self._visit(item, f"{name}.{index}") for index, item in enumerate(value)]
        elif kind in (dict, OrderedDict):
            items = [f"{self._visit(key, name)}: {self._visit(item, f'{name}.{key}')}" for key, item in value.items()]
        else:
            raise EngineError(
                f"Argument {name} is a {kind.__name__}. Pass plain tensors (x.as_subclass(torch.Tensor)), numbers, "
                "strings and None, or tuples, lists and dicts of them."
            )
        return f"{kind.__name__}({', '.join(items)})"

    def ranges(self, declared: Mapping[str, ShapeRange]) -> dict[int, ShapeRange]:
        """The declared ranges that apply to this call, by tensor index."""
        ranges = {index: declared[name] for index, name in enumerate(self.names) if name in declared}
        for index, allowed in ranges.items():
            if not allowed.holds(shape := tuple(self.tensors[index].shape)):
                raise EngineError(
                    f"Argument {self.names[index]} has shape {shape}, outside its range of {allowed.min} to "
                    f"{allowed.max}. Widen it in `shapes`."
                )
        return ranges

    def describe(self, ranges: Mapping[int, ShapeRange]) -> str:
        """All that an engine needs to know of this call, the device apart, as text."""
        parts = [self._structure]
        for index, (name, tensor) in enumerate(zip(self.names, self.tensors, strict=True)):
            parts.append(f"{name}: {tensor.dtype} {tuple(ranges.get(index, tensor.shape))}")
        if self.autocast:
            parts.append(f"autocast to {self.autocast}")
        return "; ".join(parts)

    def apply(self, module: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> Any:
        """Make the same call with other tensors."""
        swap = {id(old): new for old, new in zip(self.tensors, tensors, strict=True)}
        args, kwargs = tree_map_only(
            torch.Tensor, lambda tensor: swap.get(id(tensor), tensor), (self.args, self.kwargs)
        )
        return module(*args, **kwargs)
