"""`transforms_infer`: recognise the stock list, or build an edited one with MONAI."""

import re
from typing import Any

from ..common import values
from ..common.errors import InputError

_DONE_BY_READER = ("LoadImaged", "EnsureChannelFirstd")


def build_transforms(config: Any) -> Any:
    """MONAI's dictionary `Compose` for a resolved list, without the steps that our reader has done."""
    from monai.bundle.config_parser import ConfigParser
    from monai.transforms.compose import Compose

    try:
        built = ConfigParser({"transforms_infer": config}).get_parsed_content("transforms_infer")
        whole: Any = Compose(built if isinstance(built, list) else [built])
        steps = whole.flatten().transforms
    except Exception as error:
        raise InputError(f"Cannot build transforms_infer: {_root_cause(error)}. Correct the list.") from error
    if not all(map(callable, steps)):
        raise values.refusal("transforms_infer", "a MONAI Compose, in which each step has a _target_", config)
    return Compose([step for step in steps if type(step).__name__ not in _DONE_BY_READER])


def is_same_list(first: Any, second: Any) -> bool:
    """Whether two descriptions of transforms differ in spelling alone."""
    return bool(_canonical(first) == _canonical(second))


def _canonical(node: Any, key: str = "") -> Any:
    if key == "_target_" and isinstance(node, str):
        return re.sub(r"(Dict|D)$", "d", node.removeprefix("monai.transforms."))
    if key == "pixdim" and not str(node).startswith("$"):
        return values.triple("pixdim", node)
    if isinstance(node, dict):
        return {name: _canonical(item, name) for name, item in node.items() if name != "_desc_"}
    if isinstance(node, list | tuple):
        return _canonical(node[0]) if len(node) == 1 else [_canonical(item) for item in node]
    return node


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}"
