"""Make typed values from what users give: Python objects, config values, or the bare text of a flag.

Each function takes the name of the setting or argument, so that its refusal can say which one is wrong.
"""

import difflib
import math
import os
import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, TypeVar

import yaml

from .errors import InputError
from .urls import is_url, parse_url, without_secrets

_Choice = TypeVar("_Choice", bound=str)
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def refusal(name: str, wanted: str, value: object) -> InputError:
    """The error for a value that is not what the setting `name` wants."""
    return InputError(f"{name} must be {wanted}, not {value!r}.")


def nearest(word: str, valid: Iterable[str]) -> str | None:
    """The valid word that is spelt most like `word`, if any is near. A key in a section also goes by its last part."""
    names = list(valid)
    spellings = {name.split("#")[-1]: name for name in names} | {name: name for name in names}
    return next((spellings[close] for close in difflib.get_close_matches(word, spellings, n=1)), None)


def suggestion(word: str, valid: Iterable[str], form: str = "{!r}") -> str:
    """The sentence " Did you mean ...?" for a misspelt word, or an empty string if no valid word is near."""
    near = nearest(word, valid)
    return f" Did you mean {form.format(near)}?" if near else ""


def setting_key(name: str) -> str:
    """The key of a setting, from any of its spellings: `infer.output-path` gives `infer#output_path`."""
    return name.replace("-", "_").replace("::", "#").replace(".", "#")


def is_unset(value: object) -> bool:
    """Whether a value is None, or text that stands for it."""
    return value is None or (isinstance(value, str) and value.strip() in ("None", "null"))


def boolean(name: str, value: object) -> bool:
    """True or false, from any usual spelling."""
    truth = _TRUTH.get(str(value).strip().lower())
    if truth is None:
        raise refusal(name, "true or false", value)
    return truth


def number(name: str, value: Any) -> float:
    """A finite number."""
    try:
        result = float(value)
    except (TypeError, ValueError):
        result = math.nan
    if isinstance(value, bool) or not math.isfinite(result):
        raise refusal(name, "a number such as 2 or 0.5", value)
    return result


def integer(name: str, value: object) -> int:
    """A whole number, which may be written as 2.0."""
    result = number(name, value)
    if not result.is_integer():
        raise refusal(name, "a whole number", value)
    return int(result)


def index(name: str, value: object) -> int:
    """A whole number from 0 on."""
    result = integer(name, value)
    if result < 0:
        raise refusal(name, "0 or more", value)
    return result


def text(name: str, value: object) -> str:
    """Text that is not empty, from a string, a path or a whole number."""
    if isinstance(value, bool) or not isinstance(value, str | int | os.PathLike) or value == "":
        raise refusal(name, "a name or a path", value)
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def file_name(name: str, value: object) -> str:
    """Text that the file system can take as a path, or as part of one."""
    result = text(name, value)
    if "\0" in result:
        raise refusal(name, "a path without a null character", value)
    try:
        os.fsencode(result)
    except UnicodeEncodeError:
        raise InputError(
            f"{name} is {result!r}, which file names cannot hold in this locale's encoding, "
            f"{sys.getfilesystemencoding()}. Set the environment variable PYTHONUTF8=1, or use a UTF-8 locale."
        ) from None
    return result


def path(name: str, value: object) -> Path:
    """An absolute local path. A relative one starts from the current folder."""
    if is_url(value) and not str(value).lower().startswith("file:"):
        raise refusal(name, "a local path, since only `segment` and cohorts take URLs", without_secrets(value))
    return location(name, value)


def location(name: str, value: object) -> Path:
    """An absolute local path, or the `Url` of something in object storage."""
    if is_url(value):
        return parse_url(str(value))
    expanded = os.path.expanduser(file_name(name, value))  # noqa: PTH111 - Path's raises on a file named ~x
    return Path(expanded).absolute()


def choice(name: str, value: object, valid: Collection[_Choice]) -> _Choice:
    """The one of the `valid` words that the value spells, in any letter case."""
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
    is_wrapped = len(found) == 1 and isinstance(found[0], list | tuple)
    return items(found[0]) if is_wrapped else found


def words(name: str, value: object) -> tuple[str, ...]:
    """A list of keywords, in lower case, sorted and without repeats."""
    return tuple(sorted({text(name, item).strip().lower() for item in items(value)}))


def triple(name: str, value: object) -> tuple[float, float, float]:
    """One number per axis. A single number stands for all three."""
    found = items(value)
    if len(found) not in (1, 3):
        raise refusal(name, "three numbers separated by commas, or one for all axes", value)
    if len(found) == 1:
        found *= 3
    x, y, z = (number(name, item) for item in found)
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
