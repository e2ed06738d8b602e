"""One call, taken apart into its tensors and everything else."""

import difflib
import enum
import inspect
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import is_namedtuple_instance, tree_leaves, tree_map_only

from ..errors import EngineError
from ..options import Options, ShapeRange
from . import metadata

_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, enum.Enum, type(...))


def tensors_in(*trees: Any) -> list[torch.Tensor]:
    """The tensors in nested tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def _bind(signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterable[tuple[str, Any]]:
    """Each argument with its parameter's name. The GPU stands idle meanwhile, so the usual call takes a short cut."""
    if len(args) == 1 and not kwargs:
        first = next(iter(signature.parameters.values()), None)
        if first and first.kind is first.POSITIONAL_OR_KEYWORD:
            return [(first.name, args[0])]
    return signature.bind(*args, **kwargs).arguments.items()


class Call:
    """The arguments of one call. Calls with equal keys run the same graph on tensors of the same shapes.

    A tensor passed twice is listed once, because a module may test `query is key`. Of a `MetaTensor`, only the
    values are in `tensors`.
    """

    def __init__(self, signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._signature = signature
        self.args = args
        self.kwargs = kwargs
        self.tensors: list[torch.Tensor] = []
        self.given: list[torch.Tensor] = []  # the same, as the caller passed them
        self.names: list[str] = []  # such as "x" or "batch.image"
        self.carriers: list[Hashable] = []  # for each tensor with metadata, what decides how that is passed on
        self._aliases: list[str] = []
        self._structure = ", ".join(
            f"{name}={self._visit(value, name)}"
            for name, value in _bind(signature, args, kwargs)
            if value is not signature.parameters[name].default
        )
        devices = {tensor.device for tensor in self.tensors}
        if len(devices) != 1:
            raise EngineError(f"The call has tensors on {len(devices)} devices. Pass tensors, all on one device.")
        self.device = devices.pop()
        kind = self.device.type
        in_autocast = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
        self.autocast = torch.get_autocast_dtype(kind) if in_autocast else None
        self.shapes = [tuple(tensor.shape) for tensor in self.tensors]
        #: Equal for calls that differ at most in the shapes and the metadata of their tensors.
        self.kind: Hashable = (self._structure, self.device, self.autocast, *[t.dtype for t in self.tensors])
        self.key: Hashable = (self.kind, *self.shapes, *self.carriers)

    def _visit(self, value: Any, name: str) -> str:
        """Collect the tensors in an argument, and return a text that describes the rest of it."""
        kind = type(value)
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            return self._add(value, value, name)
        if metadata.is_carried_by(value):
            self.carriers.append((name, metadata.manner(value)))
            return self._add(value, value.as_subclass(torch.Tensor), name)
        if isinstance(value, _CONSTANTS):
            return repr(value)
        if kind in (tuple, list, torch.Size) or is_namedtuple_instance(value):
            items = [self._visit(item, f"{name}.{index}") for index, item in enumerate(value)]
        elif kind in (dict, OrderedDict):
            items = [f"{self._visit(key, name)}: {self._visit(item, f'{name}.{key}')}" for key, item in value.items()]
        else:
            raise EngineError(
                f"Argument {name} is a {kind.__name__}. Pass plain tensors (x.as_subclass(torch.Tensor)), "
                "MetaTensors, numbers, strings and None, or tuples, lists and dicts of them."
            )
        return f"{kind.__name__}({', '.join(items)})"

    def _add(self, given: torch.Tensor, plain: torch.Tensor, name: str) -> str:
        if plain.layout != torch.strided or plain.is_nested or plain.numel() == 0:
            raise EngineError(f"Argument {name} is empty, sparse or nested. Engines need dense tensors.")
        for known, tensor in zip(self.names, self.given, strict=True):
            if tensor is given:
                self._aliases.append(name)
                return f"<{known}>"
        self.tensors.append(plain)
        self.given.append(given)
        self.names.append(name)
        return f"<{name}>"

    def ranges(self, options: Options) -> dict[int, ShapeRange]:
        """The declared ranges that apply to this call, by tensor index."""
        declared = options.ranges()
        ranges = {}
        self._require_named(declared)
        for index, (name, shape) in enumerate(zip(self.names, self.shapes, strict=True)):
            option = "shapes" if name in declared else "batch"
            if name in declared:
                allowed = declared[name]
            elif options.batch and shape:
                allowed = ShapeRange(*((size, *shape[1:]) for size in options.batch))
            else:
                continue
            if not allowed.holds(shape):
                raise EngineError(
                    f"Argument {name} has shape {shape}, outside its range of {allowed.min} to {allowed.max}. "
                    f"Widen it in `{option}`."
                )
            if allowed.free_axes():
                ranges[index] = allowed
        return ranges

    def _require_named(self, declared: Collection[str]) -> None:
        """Refuse a misspelt name: one that is absent, while a tensor of its argument is left with no range."""
        for name in sorted(set(declared) - {*self.names, *self._aliases}):
            argument = name.partition(".")[0]
            spare = [other for other in self.names if other.partition(".")[0] == argument and other not in declared]
            if nearest := difflib.get_close_matches(name, spare, n=1, cutoff=0):
                raise EngineError(
                    f"`shapes` names {name!r}, which is no tensor of this call. Did you mean {nearest[0]!r}?"
                )

    def describe(self, ranges: Mapping[int, ShapeRange]) -> str:
        """All that an engine needs to know of this call, the device apart, as text."""
        parts = [self._structure]
        for index, (name, tensor) in enumerate(zip(self.names, self.tensors, strict=True)):
            parts.append(f"{name}: {tensor.dtype} {tuple(ranges.get(index, tensor.shape))}")
        if self.autocast:
            parts.append(f"autocast to {self.autocast}")
        return "; ".join(parts)

    def with_tensors(self, tensors: Sequence[torch.Tensor]) -> "Call":
        """The same call with other tensors."""
        return Call(self._signature, *self._arguments_with(tensors))

    def cloned(self) -> "Call":
        """The same call with copies of its tensors and containers."""
        return self.with_tensors([tensor.detach().clone() for tensor in self.given])

    def apply(self, module: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> Any:
        """Make the same call of a module's `forward`, with other tensors."""
        args, kwargs = self._arguments_with(tensors)
        return module.forward(*args, **kwargs)

    def _arguments_with(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        swap = {id(old): new for old, new in zip(self.given, tensors, strict=True)}
        arguments: tuple[tuple[Any, ...], dict[str, Any]] = tree_map_only(
            torch.Tensor, lambda tensor: swap.get(id(tensor), tensor), (self.args, self.kwargs)
        )
        return arguments
