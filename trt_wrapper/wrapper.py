"""The public surface: a module that stands in for another, and wrapping submodules in place."""

import copy
import difflib
import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import MethodType
from typing import Any, Self

from torch import nn

from .copying import Attributes
from .dispatch import Dispatcher
from .options import Options
from .status import Status

#: Tables that the wrapper shares with its module, so that both list the same names and the same tensors.
_SHARED = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "_load_state_dict_post_hooks")


class _WrapperAttributes(Attributes):
    """A wrapper's `__dict__`. A copy that is made from it by hand is one of the module itself."""

    __slots__ = ()

    def for_copy(self) -> dict[str, Any]:
        return dict(vars(self["_trt_module"]))


class TRTWrapper(nn.Module):
    """Stands in for `module`, and answers its inference calls from engines that it builds on first use.

    It has the module's attributes, methods and signature, and passes `isinstance` for its class. The module is never
    modified. It may stay on the CPU while the inputs are on a GPU.

    Keyword Args:
        cache_dir: Where engines are kept; by default, in the user's cache. An engine is code: use only folders
            that you trust.
        precision: "fp16" (the default), "bf16", "tf32" or "fp32". Results keep the module's own dtypes.
        backend: "auto" (the default) for the fastest of our kernels, TensorRT and the module itself. Or one of
            "kernels", "tensorrt", "onnxruntime" and "tvm".
        fallback: Whether a call that no engine can serve goes to PyTorch (the default) or raises `EngineError`.
        shapes: `{argument: (min, opt, max)}`, for one engine over a range of shapes. Name a nested tensor by its
            path, such as "batch.image". Other tensors get one engine per shape.
        batch: `(min, opt, max)` for the first axis of every tensor that `shapes` does not name.
        max_engines: How many shapes and sets of Python arguments get an engine; 8 by default.
        partition: Run operators that do not convert, such as your own kernels, in PyTorch between engines.
        descend: When the module does not convert, wrap those of its children that do.
        translations: `{torch.ops overload: ONNX Script function}`, for operators that do not convert.
        keep: "always" (the default), or "faster" to leave in PyTorch the calls whose engine is slower than the module.
        refit: Whether new weights go into an earlier engine, in place of a new build. By default they do where the
            library is quicker at that, which TensorRT-RTX is not.
        frozen: A promise that the module will not change, which spares each call its checks and its wait for the GPU.
        cuda_graph: Replay each TensorRT engine from a CUDA graph.
        workspace: The most scratch memory that TensorRT may plan for a layer, in bytes.
        optimization_level: From 0 to 5; how long TensorRT searches for fast kernels.
        tolerance: The largest relative L2 error that an engine may show; by default, set by the precision.
        timeout: Seconds allowed for building and checking one engine; 3600 by default.
    """

    _trt_module: Any
    _trt_dispatcher: Dispatcher

    def __init__(self, module: nn.Module, **options: Any) -> None:
        if not isinstance(module, nn.Module) or dispatcher_of(module):
            raise TypeError(f"Cannot wrap a {type(module).__name__}. Pass an nn.Module that is not wrapped yet.")
        dispatcher = Dispatcher(module, checked_options(module, options), in_place=False)
        super().__init__()
        del vars(self)["training"]  # the module's flag is the only one
        self.__setstate__(vars(self))
        self._attach(module, dispatcher)

    def _attach(self, module: nn.Module, dispatcher: Dispatcher) -> None:
        vars(self).update({name: getattr(module, name) for name in _SHARED})
        vars(self).update(_trt_module=module, _trt_dispatcher=dispatcher, forward=dispatcher)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in dict.items(vars(self)) if name != "_compiled_call_impl"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        object.__setattr__(self, "__dict__", _WrapperAttributes(state))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._trt_module.__class__ if "_trt_module" in vars(self) else type(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (type(self),), self.__getstate__()

    def __copy__(self) -> Self:
        module = copy.copy(self._trt_module)
        return self._copy_around(module, Dispatcher(module, self._trt_dispatcher.options, in_place=False))

    def _replicate_for_data_parallel(self) -> Self:
        """Make a replica for `nn.DataParallel`. It lives for one call, so it runs in PyTorch."""
        module = self._trt_module._replicate_for_data_parallel()
        replica = self._copy_around(module, self._trt_dispatcher)
        vars(replica)["forward"] = partial(nn.Module.__call__, module)
        return replica

    def _copy_around(self, module: nn.Module, dispatcher: Dispatcher) -> Self:
        """A wrapper with this one's hooks, for a shallow copy of its module."""
        wrapper: Self = _blank(type(self))
        wrapper.__setstate__(self.__getstate__())
        wrapper._attach(module, dispatcher)
        return wrapper

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._trt_module.__class__.__call__(self, *args, **kwargs)  # the module's class may have its own

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """For those who look on the class, as torch.compile does. Each instance has one with the module's signature."""
        return self._trt_dispatcher(*args, **kwargs)

    def refresh(self) -> None:
        """Look at the module afresh on the next call. Only a frozen wrapper needs it."""
        self._trt_dispatcher.refresh()

    def train(self, mode: bool = True) -> Self:
        self._trt_module.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._trt_module.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._thaw()
        self._trt_module._load_from_state_dict(*args, **kwargs)

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Self:
        self._thaw()
        self._trt_module._apply(fn, recurse)
        return self

    def _thaw(self) -> None:
        """A change that is made through the wrapper reaches even a frozen one."""
        if self._trt_dispatcher.options.frozen:
            self.refresh()

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_trt_")):
            raise AttributeError(name)
        value = getattr(self._trt_module, name)
        if isinstance(value, MethodType) and value.__self__ is self._trt_module:
            return MethodType(value.__func__, self)  # so that a method such as `predict` calls the engine
        return value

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


def _blank(kind: type) -> Any:
    return object.__new__(kind)


def dispatcher_of(module: nn.Module) -> Dispatcher | None:
    """The dispatcher of a wrapper, or of a module that was wrapped in place."""
    found = vars(module).get("_trt_dispatcher") or vars(module).get("forward")
    return found if isinstance(found, Dispatcher) else None


def checked_options(module: nn.Module, keywords: dict[str, Any]) -> Options:
    """The options for this module. Raises ValueError for any that is wrong."""
    options = Options(**keywords)
    for name in options.shapes:
        parameters = inspect.signature(module.forward).parameters
        if name.partition(".")[0] not in parameters:
            names = ", ".join(parameters)
            raise ValueError(f"`shapes` names {name!r}, but the arguments of {type(module).__name__} are: {names}.")
    return options


def wrap_in_place(module: nn.Module, options: Options) -> None:
    """Make this very module run in engines. If it does already, it gets the new options."""
    if isinstance(module, TRTWrapper):
        dispatcher = Dispatcher(module._trt_module, options, in_place=False)
        vars(module).update(_trt_dispatcher=dispatcher, forward=dispatcher)
    else:
        Dispatcher.install(module, options)


def trt_wrap(model: nn.Module, submodules: Iterable[str], **options: Any) -> nn.Module:
    """Make the submodules at these dotted paths run in engines, and return the model.

    Each stays the same object, of the same class, with only its `forward` replaced. The keywords are those of
    `TRTWrapper`. If any path or keyword is wrong, nothing changes.
    """
    paths = [submodules] if isinstance(submodules, str) else submodules
    modules = [find_submodule(model, path) for path in paths]
    settings = [checked_options(module, options) for module in modules]
    for module, checked in zip(modules, settings, strict=True):
        wrap_in_place(module, checked)
    return model


def find_submodule(model: nn.Module, path: str) -> nn.Module:
    """The submodule at a dotted path. Raises ValueError, with the nearest path, if there is none."""
    found: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
    if not path or path not in found:
        nearest = difflib.get_close_matches(path, list(found)[1:], n=1, cutoff=0)
        remedy = f"Did you mean {nearest[0]!r}?" if path and nearest else "To wrap all of it, use TRTWrapper(model)."
        raise ValueError(f"{type(model).__name__} has no submodule {path!r}. {remedy}")
    return found[path]


def status(model: nn.Module) -> list[Status]:
    """One record for each wrapper in the model, including those that descending has made."""
    return list(_statuses(model, ""))


def _statuses(model: nn.Module, prefix: str, skip_root: bool = False) -> Iterator[Status]:
    for name, module in model.named_modules(prefix=prefix):
        dispatcher = dispatcher_of(module)
        if dispatcher and not (skip_root and module is model):
            yield dispatcher.status(name)
            for descent in dispatcher.descents():
                yield from _statuses(descent, name, skip_root=True)


def refresh(model: nn.Module) -> None:
    """Make each wrapper in the model look at its module afresh on its next call. Only frozen ones need it."""
    for module in model.modules():
        if dispatcher := dispatcher_of(module):
            dispatcher.refresh()
