"""The setting `transforms_infer`: recognise the stock list, or build an edited one from MONAI's transforms."""

import re
from typing import Any

from ..common import values
from ..common.errors import InputError
from .expressions import UntrustedError

_DONE_BY_READER = ("LoadImaged", "EnsureChannelFirstd")
_REACH_OUTSIDE = re.compile(r"monai\.transforms\.io\.|TorchVision|TorchIO|CuCIM")
"""MONAI's transforms that read or write files, or call another library by a name from the config."""
_DEBUGGER_KEYS = ("_mode_", "_debug_")


def build_transforms(config: Any, *, trusted: bool) -> Any:
    """Build MONAI's dictionary `Compose` from a resolved list, without the steps that our reader has done.

    Unless the config is `trusted`, each `_target_` must be one of MONAI's transforms that only change the image.
    """
    from monai.transforms.compose import Compose

    try:
        built = _build(config if isinstance(config, list) else [config], trusted)
        whole: Any = Compose(built)
        steps = whole.flatten().transforms
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot build transforms_infer: {_root_cause(error)}. Correct the list.") from error
    if not all(map(callable, steps)):
        raise values.refusal("transforms_infer", "a MONAI Compose, in which each step has a _target_", config)
    return Compose([step for step in steps if type(step).__name__ not in _DONE_BY_READER])


def is_same_list(first: Any, second: Any) -> bool:
    """Whether two descriptions of transforms differ in spelling alone."""
    return bool(_canonical(first) == _canonical(second))


def _build(node: Any, trusted: bool) -> Any:
    """Replace each mapping that has a `_target_` by the object that it describes, the innermost first."""
    from monai.bundle.config_item import ConfigComponent

    if isinstance(node, list):
        return [_build(item, trusted) for item in node if not _is_left_out(item)]
    if not isinstance(node, dict):
        return node
    if "_target_" in node and not trusted:
        for key in _DEBUGGER_KEYS:
            if key in node:
                raise UntrustedError(f"transforms_infer has the key {key}.")
        node = node | {"_target_": _monai_transform(str(node["_target_"]))}
    built = {key: _build(item, trusted) for key, item in node.items()}
    return ConfigComponent(built).instantiate() if "_target_" in built else built


def _is_left_out(step: Any) -> bool:
    """Whether a step is switched off, or is one that our reader has done."""
    if not isinstance(step, dict) or "_target_" not in step:
        return False
    is_disabled = values.boolean("_disabled_", step.get("_disabled_", False))
    return is_disabled or _short_name(str(step["_target_"])) in _DONE_BY_READER


def _monai_transform(target: str) -> type:
    """The class that `target` names, if it is one of MONAI's transforms that an untrusted config may use."""
    import monai.transforms

    name = _short_name(target)
    if "." not in name and not hasattr(monai.transforms, name):
        hint = values.suggestion(name, dir(monai.transforms))
        raise UntrustedError(f"Cannot build transforms_infer: {target} is none of MONAI's transforms.{hint}")
    found = getattr(monai.transforms, name, None)
    is_transform = isinstance(found, type) and issubclass(found, monai.transforms.Transform)
    if found is None or not is_transform or _REACH_OUTSIDE.search(f"{found.__module__}.{found.__name__}"):
        raise UntrustedError(f"transforms_infer calls {target}, which could do more than change the image.")
    return found  # type: ignore[no-any-return]


def _short_name(target: str) -> str:
    """A transform's name without MONAI's module, and with the usual one of the endings `d`, `D` and `Dict`."""
    name = re.sub(r"^monai\.transforms\.(\w+\.)*", "", target)
    return re.sub(r"(?<!\d)(Dict|D)$", "d", name)


def _canonical(node: Any, key: str = "") -> Any:
    """The description of transforms under `key`, with each value in one spelling."""
    if key == "_target_" and isinstance(node, str):
        return _short_name(node)
    if key == "pixdim" and not str(node).startswith("$"):
        return values.triple("pixdim", node)
    if isinstance(node, dict):
        return {name: _canonical(item, name) for name, item in node.items() if name != "_desc_"}
    if isinstance(node, list | tuple):
        return _canonical(node[0]) if len(node) == 1 else [_canonical(item) for item in node]
    return node


def _root_cause(error: BaseException) -> str:
    """The type and message of the first error in a chain, on one line."""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}"
