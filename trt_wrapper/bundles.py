"""`trt_compile`, for bundles that were written for MONAI's function of that name."""

import dataclasses
import inspect
import logging
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from .options import Options
from .wrapper import checked_options, find_submodule, wrap_in_place

_OURS = {field.name for field in dataclasses.fields(Options)}
_TRANSLATED = {"dynamic_batchsize", "input_names", "input_profiles"}
#: MONAI's other arguments, and why they have no meaning here.
_IGNORED = {
    "method": "engines always come from ONNX",
    "export_args": "the export has no settings",
    "build_args": "the precision decides the build",
    "output_names": "results keep the module's own structure",
    "output_lists": "results keep the module's own structure",
    "use_cuda_graph": "capture the model with torch.cuda.graph instead",
    "timestamp": "changed weights and code are noticed",
    "forward_override": "the module's own forward is used",
}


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
    args, warn = dict(args or {}), (logger or logging.getLogger("trt_wrapper")).warning
    if unknown := sorted(args.keys() - _OURS - _TRANSLATED - _IGNORED.keys()):
        known = ", ".join(sorted(_OURS | _TRANSLATED))
        raise ValueError(f"trt_compile has no argument {unknown[0]!r}. Choose from: {known}.")
    for name, reason in _IGNORED.items():
        if args.get(name) and args[name] != "onnx":
            warn(f"trt_compile ignores {name!r}: {reason}.")
    options = {"cache_dir": f"{os.fspath(base_path)}.engines", "batch": args.get("dynamic_batchsize") or None}
    options |= {name: value for name, value in args.items() if name in _OURS}
    paths = [submodule] if isinstance(submodule, str) else submodule
    modules = [model] if paths is None else [find_submodule(model, path) for path in paths]
    settings = [checked_options(module, {"shapes": _shapes(module, args)} | options) for module in modules]
    for module, checked in zip(modules, settings, strict=True):
        wrap_in_place(module, checked)
    return model


def _shapes(module: nn.Module, args: Mapping[str, Any]) -> dict[str, list[list[int]]]:
    """One range for each input, which spans all of its profiles."""
    parameters = list(inspect.signature(module.forward).parameters)
    renamed = dict(zip(args.get("input_names") or parameters, parameters, strict=False))
    shapes: dict[str, list[list[int]]] = {}
    for profile in args.get("input_profiles") or ():
        for name, given in profile.items():
            item = re.fullmatch(r"(.+)_(\d+)", name)  # MONAI's name for an item of a list
            path = renamed.get(name) or (f"{renamed[item[1]]}.{item[2]}" if item and item[1] in renamed else name)
            if (known := shapes.setdefault(path, given)) is not given:
                shapes[path] = [list(map(min, known[0], given[0])), known[1], list(map(max, known[2], given[2]))]
    return shapes
