"""The public surface: a module that stands in for another."""

import copy
import difflib
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, Self

import torch
from torch import nn

from .dispatch import Dispatcher
from .modules.reference import is_probing
from .options import Options
from .status import Status

#: Tables that the wrapper shares with its module, so that both list the same names and the same tensors.
_SHARED = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "_load_state_dict_post_hooks")


class TRTWrapper(nn.Module):
    """Stands in for `module`, and answers its inference calls from engines that it builds on first use.

    The module is never modified. It may stay on the CPU while the inputs are on a GPU.

    Keyword Args:
        cache_dir: Where engines are kept; by default, in the user's cache. An engine is code: use only folders
            that you trust.
        precision: "fp16" (the default), "bf16", "tf32" or "fp32". Results keep the module's own dtypes.
        backend: "tensorrt" (the default), "onnxruntime" or "tvm".
        fallback: Whether a call that no engine can serve goes to PyTorch (the default) or raises `EngineError`.
        shapes: `{argument: (min, opt, max)}`, for one engine over a range of shapes. Name a nested tensor by its
            path, such as "batch.image". Other tensors get one engine per shape.
        batch: `(min, opt, max)` for the first axis of every tensor that `shapes` does not name.
        max_engines: How many shapes and sets of Python arguments get an engine; 8 by default.
        partition: Run operators that do not convert, such as your own kernels, in PyTorch between engines.
        descend: When the module does not convert, wrap those of its children that do.
        translations: `{torch.ops overload: ONNX Script function}`, for operators that do not convert.
        keep: "always" (the default), or "faster" to leave in PyTorch the calls whose engine is slower than the module.
        refit: Whether new weights go into an earlier engine (the default), in place of a new build.
        tolerance: The largest relative L2 error that an engine may show; by default, set by the precision.
        timeout: Seconds allowed for building and checking one engine; 3600 by default.
    """

    _trt_module: Any
    _trt_dispatcher: Dispatcher

    def __init__(self, module: nn.Module, **options: Any) -> None:
        if not isinstance(module, nn.Module) or isinstance(module, TRTWrapper):
            raise TypeError(f"Cannot wrap a {type(module).__name__}. Pass an nn.Module that is not wrapped yet.")
        dispatcher = Dispatcher(module, Options(**options), TRTWrapper)
        super().__init__()
        del vars(self)["training"]  # the module's flag is the only one
        vars(self).update({name: vars(module)[name] for name in _SHARED})
        vars(self).update(_trt_module=module, _trt_dispatcher=dispatcher)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # an enclosing torch.compile breaks its graph here
            return torch.compiler.disable(self._trt_dispatcher.__call__)(args, kwargs)  # type: ignore[no-untyped-call]
        if is_probing():
            return self._trt_module(*args, **kwargs)
        return self._trt_dispatcher(args, kwargs)

    def refresh(self) -> None:
        """Read the weights and the code again on the next call, after an edit that PyTorch does not record."""
        self._trt_dispatcher.refresh()

    def train(self, mode: bool = True) -> Self:
        if mode:
            self._trt_dispatcher.doubt()
        self._trt_module.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._trt_module.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.refresh()
        self._trt_module._load_from_state_dict(*args, **kwargs)

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Self:
        self.refresh()
        self._trt_module._apply(fn, recurse)
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_trt_")):
            raise AttributeError(name)
        return getattr(self._trt_module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_compiled_call_impl" or name in vars(self) or "_trt_module" not in vars(self):
            vars(self)[name] = value
        else:
            setattr(self._trt_module, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._trt_module, name)

    def __getitem__(self, index: Any) -> Any:
        return self._trt_module[index]

    def __iter__(self) -> Iterator[Any]:
        yield from self._trt_module

    def __len__(self) -> int:
        return len(self._trt_module)

    def __bool__(self) -> bool:
        return bool(self._trt_module)

    def __repr__(self) -> str:
        return f"TRTWrapper({self._trt_module!r})"


def wrap_in_place(model: nn.Module, **options: Any) -> nn.Module:
    """Turn this very object into a wrapper, and one that is still an instance of its class. Its state moves inside."""
    module: Any = model._trt_module if isinstance(model, TRTWrapper) else copy.copy(model)
    state = vars(TRTWrapper(module, **options))
    vars(model).clear()
    vars(model).update(state)
    object.__setattr__(model, "__class__", _wrapper_class(module.__class__))
    return model


@cache
def _wrapper_class(kind: type) -> Any:
    def reduce(self: TRTWrapper, protocol: int) -> tuple[Any, ...]:
        return _blank_wrapper, (kind,), self.__getstate__()  # type: ignore[no-untyped-call]

    return type(kind.__name__, (TRTWrapper, kind), {"__reduce_ex__": reduce, "__module__": __name__})


def _blank_wrapper(kind: type) -> Any:
    return object.__new__(_wrapper_class(kind))


def trt_wrap(model: nn.Module, submodules: Iterable[str], **options: Any) -> nn.Module:
    """Replace the submodules at these dotted paths with wrappers, in place, and return the model.

    The keywords are those of `TRTWrapper`. A submodule that is already wrapped gets the new ones. If any path is
    wrong, nothing is replaced.
    """
    wrappers = {}
    for path in [submodules] if isinstance(submodules, str) else submodules:
        parent, module = path.rpartition(".")[0], find_submodule(model, path)
        wrapper = TRTWrapper(module._trt_module if isinstance(module, TRTWrapper) else module, **options)
        wrappers[path] = model.get_submodule(parent), wrapper
    for path, (owner, wrapper) in wrappers.items():
        setattr(owner, path.rpartition(".")[2], wrapper)
    return model


def find_submodule(model: nn.Module, path: str) -> nn.Module:
    found: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
    if not path or path not in found:
        nearest = difflib.get_close_matches(path, list(found)[1:], n=1, cutoff=0)
        remedy = f"Did you mean {nearest[0]!r}?" if path and nearest else "To wrap all of it, use TRTWrapper(model)."
        raise ValueError(f"{type(model).__name__} has no submodule {path!r}. {remedy}")
    return found[path]


def status(model: nn.Module) -> list[Status]:
    """One record for each wrapper in the model, including those that descending has made."""
    return list(_statuses(model, ""))


def _statuses(model: nn.Module, prefix: str) -> Iterator[Status]:
    for name, module in model.named_modules(prefix=prefix):
        if isinstance(module, TRTWrapper):
            yield module._trt_dispatcher.status(name)
            for descent in module._trt_dispatcher.fallback.descents():
                yield from _statuses(descent, name)
