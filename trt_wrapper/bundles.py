"""`trt_compile` and `TrtHandler`, for bundles that were written for MONAI's of those names."""

import dataclasses
import inspect
import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from .calls.arguments import tensors_in
from .copying import ReplacedForward
from .options import Options
from .wrapper import TRTWrapper, checked_options, find_submodule, wrap_in_place

_OURS = {field.name for field in dataclasses.fields(Options)}
_TRANSLATED = {
    "build_args",
    "dynamic_batchsize",
    "input_names",
    "input_profiles",
    "output_lists",
    "output_names",
    "use_cuda_graph",
}
#: MONAI's other arguments, and why they have no meaning here.
_IGNORED = {
    "method": "engines always come from ONNX",
    "export_args": "the export has no settings",
    "timestamp": "changed weights and code are noticed",
    "forward_override": "the module's own forward is used",
}
_REST = -1  # in `output_lists`, the size of the list that takes all other outputs


def trt_compile(
    model: nn.Module,
    base_path: str | os.PathLike[str],
    args: Mapping[str, Any] | None = None,
    submodule: str | Sequence[str] | None = None,
    logger: Any = None,
) -> nn.Module:
    """Make the model, or its submodules at these dotted paths, run in engines. Returns the same model.

    Args:
        base_path: Such as a checkpoint's path. Engines are kept in the folder `{base_path}.engines`.
        args: Those of MONAI's `TrtCompiler`, and any keyword of `TRTWrapper`. `fallback` is on by default.
        logger: Gets the warnings about arguments that have no meaning here.
    """
    args = dict(args or {})
    warn = (logger or logging.getLogger("trt_wrapper")).warning
    if unknown := sorted(args.keys() - _OURS - _TRANSLATED - _IGNORED.keys()):
        known = ", ".join(sorted(_OURS | _TRANSLATED))
        raise ValueError(f"trt_compile has no argument {unknown[0]!r}. Choose from: {known}.")
    for name, reason in _IGNORED.items():
        if args.get(name) and args[name] != "onnx":
            warn(f"trt_compile ignores {name!r}: {reason}.")
    options = {
        "cache_dir": f"{os.fspath(base_path)}.engines",
        "batch": args.get("dynamic_batchsize") or None,
        "cuda_graph": bool(args.get("use_cuda_graph")),
    }
    options |= _builder_options(args.get("build_args") or {}, warn)
    options |= {name: value for name, value in args.items() if name in _OURS}
    sizes = _list_sizes(args.get("output_lists") or ())

    paths = [submodule] if isinstance(submodule, str) else submodule
    modules = [model] if paths is None else [find_submodule(model, path) for path in paths]
    settings = [checked_options(module, {"shapes": _shapes(module, args)} | options) for module in modules]
    for module, checked in zip(modules, settings, strict=True):
        _arrange_outputs(module, args.get("output_names"), sizes)
        wrap_in_place(module, checked)
    return model


class TrtHandler:
    """An Ignite handler that calls `trt_compile` with these arguments when its engine starts."""

    def __init__(
        self,
        model: nn.Module,
        base_path: str | os.PathLike[str],
        args: Mapping[str, Any] | None = None,
        submodule: str | Sequence[str] | None = None,
    ) -> None:
        self.model = model
        self.base_path = base_path
        self.args = args
        self.submodule = submodule
        self._compiled = False

    def attach(self, engine: Any) -> None:
        from ignite.engine import Events

        engine.add_event_handler(Events.STARTED, self)

    def __call__(self, engine: Any) -> None:
        if not self._compiled:  # an evaluator starts again after each epoch, and keeps its loaded engines
            trt_compile(self.model, self.base_path, self.args, self.submodule, engine.logger)
            self._compiled = True


def _builder_options(build_args: Mapping[str, Any], warn: Callable[[str], None]) -> dict[str, Any]:
    """Our options for the keywords of Polygraphy's `CreateConfig`."""
    options = {}
    for name, value in build_args.items():
        if name == "builder_optimization_level":
            options["optimization_level"] = value
        elif name == "max_workspace_size":
            options["workspace"] = value
        elif name == "memory_pool_limits":
            for pool, size in value.items():
                if str(pool).upper().rpartition(".")[2] == "WORKSPACE":
                    options["workspace"] = size
                else:
                    warn(f"trt_compile ignores the memory pool {pool}: only the workspace can be limited.")
        elif (name, value) != ("precision_constraints", "obey"):  # a strongly typed network always obeys
            warn(f"trt_compile ignores {name!r} in build_args: it takes the optimisation level and the workspace.")
    return options


def _shapes(module: nn.Module, args: Mapping[str, Any]) -> dict[str, list[list[int]]]:
    """One range for each input, which spans all of its profiles."""
    if not args.get("input_profiles"):
        return {}
    parameters = list(inspect.signature(module.forward).parameters)
    renamed = dict(zip(args.get("input_names") or parameters, parameters, strict=False))
    shapes: dict[str, list[list[int]]] = {}
    for profile in args["input_profiles"]:
        for name, given in profile.items():
            path = _argument_path(name, renamed)
            least, typical, most = shapes.setdefault(path, given)
            shapes[path] = [list(map(min, least, given[0])), typical, list(map(max, most, given[2]))]
    return shapes


def _argument_path(name: str, renamed: Mapping[str, str]) -> str:
    """Our name for an input of MONAI's, which calls the second item of the list `x` "x_1"."""
    if name in renamed:
        return renamed[name]
    item = re.fullmatch(r"(.+)_(\d+)", name)
    return f"{renamed[item[1]]}.{item[2]}" if item and item[1] in renamed else name


def _list_sizes(output_lists: Sequence[Sequence[int]]) -> list[int]:
    """The size of each group of outputs, with 0 for a lone tensor."""
    well_formed = all(isinstance(group, list | tuple) and len(group) <= 1 for group in output_lists)
    sizes = [group[0] if group else 0 for group in output_lists] if well_formed else []
    if not well_formed or not all(isinstance(size, int) and size >= _REST for size in sizes) or sizes.count(_REST) > 1:
        raise ValueError(
            f"output_lists is {output_lists!r}. Give [] for a tensor, [n] for a list, and [-1] at most once."
        )
    return sizes


def _arrange_outputs(module: nn.Module, names: Sequence[str] | None, sizes: list[int]) -> None:
    """Give the module a `forward` that arranges its outputs, in place of any from an earlier `trt_compile`."""
    if isinstance(module, TRTWrapper):
        module = module._trt_module
    own_forward = vars(module).pop("forward", None)
    while isinstance(own_forward, ReplacedForward):
        own_forward = own_forward.own_forward
    if names or sizes:
        own_forward = _Arranged(module, own_forward, list(names or ()), sizes)
    if own_forward is not None:
        vars(module)["forward"] = own_forward


class _Arranged(ReplacedForward):
    """A module's `forward`, with its tensors in a dict by `names`, or else in a tuple of groups of these `sizes`."""

    def __init__(self, module: nn.Module, own_forward: Any, names: list[str], sizes: list[int]) -> None:
        self._module = module
        self.own_forward = own_forward  # None if it is the class's
        self._names = names
        self._sizes = sizes

    def for_copy(self, copy: nn.Module, with_engines: bool) -> "_Arranged":
        return _Arranged(copy, self.own_forward, self._names, self._sizes)

    @property
    def __wrapped__(self) -> Any:
        return self.own_forward or type(self._module).forward.__get__(self._module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors = tensors_in(self.__wrapped__(*args, **kwargs))
        if self._names:
            if len(self._names) != len(tensors):
                raise ValueError(f"output_names has {len(self._names)} names, for {len(tensors)} tensors.")
            return dict(zip(self._names, tensors, strict=True))

        rest = len(tensors) - sum(max(size, 1) for size in self._sizes if size != _REST)
        if rest < 0 or (rest > 0 and _REST not in self._sizes):
            raise ValueError(f"output_lists does not fit the {len(tensors)} tensors that the module returns.")
        remaining = iter(tensors)
        groups: list[Any] = []
        for size in self._sizes:
            count = rest if size == _REST else size
            groups.append(next(remaining) if size == 0 else [next(remaining) for _ in range(count)])
        return tuple(groups)
