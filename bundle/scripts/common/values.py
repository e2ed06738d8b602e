"""Typed values from what users give: Python objects, config values, or the bare text of a flag.

Each function takes the name of the setting or argument, so that its refusal can say which one is wrong.
"""

import ast
import difflib
import math
import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import yaml

from .errors import InputError
from .urls import is_url, parse_url, without_secrets

_Choice = TypeVar("_Choice", bound=str)
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def refusal(name: str, wanted: str, value: object) -> InputError:
    return InputError(f"{name} must be {wanted}, not {value!r}.")


def nearest(word: str, valid: Iterable[str]) -> str | None:
    """The valid word that is spelt most like `word`, if any is near. A key in a section also goes by its last part."""
    names = list(valid)
    spellings = {name.split("#")[-1]: name for name in names} | {name: name for name in names}
    return next((spellings[close] for close in difflib.get_close_matches(word, spellings, n=1)), None)


def suggestion(word: str, valid: Iterable[str], form: str = "{!r}") -> str:
    """A question, after a space, or nothing if no valid word is near."""
    return f" Did you mean {form.format(near)}?" if (near := nearest(word, valid)) else ""


def setting_key(name: str) -> str:
    """The key of a setting, from any of its spellings: `infer.output-path` gives `infer#output_path`."""
    return name.replace("-", "_").replace("::", "#").replace(".", "#")


def is_unset(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip() in ("None", "null"))


def boolean(name: str, value: object) -> bool:
    if (truth := _TRUTH.get(str(value).strip().lower())) is None:
        raise refusal(name, "true or false", value)
    return truth


def number(name: str, value: Any) -> float:
    try:
        result = float(value)
    except (TypeError, ValueError):
        result = math.nan
    if isinstance(value, bool) or not math.isfinite(result):
        raise refusal(name, "a number such as 2 or 0.5", value)
    return result


def integer(name: str, value: object) -> int:
    if not (result := number(name, value)).is_integer():
        raise refusal(name, "a whole number", value)
    return int(result)


def index(name: str, value: object) -> int:
    if (result := integer(name, value)) < 0:
        raise refusal(name, "0 or more", value)
    return result


def text(name: str, value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | os.PathLike) or value == "":
        raise refusal(name, "a name or a path", value)
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def path(name: str, value: object) -> Path:
    """An absolute local path. A relative one starts from the current folder."""
    if is_url(value) and not str(value).lower().startswith("file:"):
        raise refusal(name, "a local path, since only `segment` and cohorts take URLs", without_secrets(value))
    return location(name, value)


def location(name: str, value: object) -> Path:
    """An absolute local path, or the `Url` of something in object storage."""
    if is_url(value):
        return parse_url(str(value))
    return Path(os.path.expanduser(text(name, value))).absolute()  # noqa: PTH111 - Path's raises on a file named ~x


def scan_path(value: object, image_key: str) -> Path:
    """The path in `image_file`: itself, or the one entry of `{"image": path}`."""
    if isinstance(value, str) and value.startswith("{") and value.endswith("}"):
        with suppress(SyntaxError, ValueError):
            value = ast.literal_eval(value)
    if isinstance(value, Mapping):
        if set(value) not in ({"image"}, {image_key}):
            raise refusal("image_file", f"a path, or {{{image_key!r}: path}} with no other key", value)
        (value,) = value.values()
    return path("image_file", value)


def choice(name: str, value: object, valid: Collection[_Choice]) -> _Choice:
    for option in valid:
        if option.lower() == str(value).strip().lower():
            return option
    raise refusal(name, f"one of {', '.join(valid)}", value)


def items(value: Any) -> list[Any]:
    """A flat list from a sequence, an array, one value, or text such as `[a, 'b c']`, `(1,2)` or `a,b`."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str):
        inner = value.strip()
        while inner[:1] + inner[-1:] in ("[]", "()"):
            inner = inner[1:-1].strip()
        return [word.strip().strip("'\"") for word in inner.split(",") if word.strip()]
    if not isinstance(value, Iterable):
        return [value]
    found = list(value)
    return items(found[0]) if len(found) == 1 and isinstance(found[0], list | tuple) else found


def words(name: str, value: object) -> tuple[str, ...]:
    """A set of keywords, in lower case and in order."""
    return tuple(sorted({text(name, item).strip().lower() for item in items(value)}))


def triple(name: str, value: object) -> tuple[float, float, float]:
    """One number per axis. A single number stands for all three."""
    found = items(value)
    if len(found) not in (1, 3):
        raise refusal(name, "three numbers separated by commas, or one for all axes", value)
    x, y, z = (number(name, item) for item in found * (3 // len(found)))
    return x, y, z


def nested(name: str, value: Any) -> Any:
    """Lists, mappings and numbers from text in Python's or YAML's notation. Other values pass through."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if not isinstance(value, str):
        return value
    try:
        return yaml.safe_load(value.replace("(", "[").replace(")", "]"))
    except yaml.YAMLError:
        raise refusal(name, "a value whose brackets and quotes match", value) from None
