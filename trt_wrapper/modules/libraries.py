"""Telling a library's code from the user's own, whose globals and caches are watched more closely."""

import importlib.metadata
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

_CORE_LIBRARIES = frozenset({*sys.stdlib_module_names, "torch", "numpy", "onnx", "onnxscript", "triton", "trt_wrapper"})


def is_core_library(module_name: object) -> bool:
    """Whether a Python module is of the standard library or PyTorch, whose private state is not followed."""
    return str(module_name).partition(".")[0] in _CORE_LIBRARIES


def is_installed_package(scope: Mapping[str, Any]) -> bool:
    """Whether these are the globals of an installed package, and not of the user's own code."""
    name = str(scope.get("__name__"))
    file = str(scope.get("__file__"))
    return is_core_library(name) or "-packages" in file or _is_in_a_record(name.partition(".")[0], file)


@cache
def _is_in_a_record(package: str, file: str) -> bool:
    """Whether an installer has put this file of a top-level package in place, as `pip install --target` does."""
    path = Path(file)
    roots = [folder.parent for folder in path.parents if folder.name == package]
    return any(path.relative_to(root).as_posix() in _installed_files(root) for root in roots)


@cache
def _installed_files(folder: Path) -> frozenset[str]:
    """The relative paths that the distributions in a folder list as theirs."""
    records = (each.read_text("RECORD") or "" for each in importlib.metadata.distributions(path=[str(folder)]))
    return frozenset(line.partition(",")[0] for record in records for line in record.splitlines())
