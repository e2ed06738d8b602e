"""Read config files as flat mappings, whose keys read like flags: `infer#output_path`."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from ..common import values
from ..common.errors import InputError
from ..common.paths import CONFIGS

MAX_VALUES = 50_000
"""How many values a config may expand to. Aliases or references could make billions of a few lines."""
SECTIONS = ("infer", "huggingface", "rewrites")
"""The keys that hold further settings."""
# YAML would read a folder called 007 as the number 7, and one called `no` as false.
_TEXT_KEYS = (
    *("bundle_root", "weights_dir", "engine_cache", "series", "output_dir", "output_postfix", "huggingface#revision"),
    *("infer#ckpt_name", "infer#output_path", "infer#log_output_file", "class_table"),
)


def find_configs(config_file: object) -> list[Path]:
    """The files that `config_file` names."""
    if values.is_unset(config_file):
        return []
    # An existing file's name may hold commas. Path.exists would raise on a long list of names.
    is_one_name = isinstance(config_file, str) and os.path.exists(config_file)  # noqa: PTH110
    names = [config_file] if is_one_name else values.items(config_file)
    return [find_file("config_file", name) for name in names]


def find_file(setting: str, name: object) -> Path:
    """The file that a setting names. `configs/NAME` is the packaged one where the current folder has none."""
    path = values.path(setting, name)
    if not path.exists() and Path(str(name)).parent == Path("configs") and (CONFIGS / path.name).is_file():
        return CONFIGS / path.name
    return path


def read_config(path: Path) -> dict[str, Any]:
    """Read a YAML or JSON config. Its references and expressions are left as they are."""
    is_json = path.suffix.lower() == ".json"
    try:
        source = path.read_bytes()
        content = parse_json(source) if is_json else yaml.load(source, _Loader)
        _check_size(content)
        flat = flatten(content) if isinstance(content, dict) else None
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}. Check config_file.") from error
    except InputError as error:
        raise InputError(f"The config {path}: {error}") from None
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        cause = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise InputError(f"The config {path} is not valid UTF-8 YAML or JSON: {cause}") from error
    if content is None and source.strip():  # Every line is a comment.
        return {}
    if flat is None:
        raise InputError(f"The config {path} must hold settings, one `key: value` on each line.")
    if not is_json:
        as_typed = flatten(yaml.load(source, yaml.BaseLoader))
        flat |= {key: as_typed[key] for key in _TEXT_KEYS if flat.get(key) is not None and key in as_typed}
    return flat


def flatten(settings: Mapping[Any, Any]) -> dict[str, Any]:
    """Open up the sections, so that a later layer can set one key of a section and leave the others."""
    pairs: list[tuple[str, Any]] = []
    for name, value in settings.items():
        key = str(name).replace("::", "#")
        if key in SECTIONS and isinstance(value, Mapping):
            pairs += [(f"{key}#{inner}", item) for inner, item in value.items()]
        elif key not in SECTIONS or value:
            pairs.append((key, value))
    return _once_each(pairs)


def parse_json(source: bytes) -> Any:
    """Parse JSON, and refuse a key that is given twice."""
    return json.loads(source, object_pairs_hook=_once_each)


def _check_size(content: Any) -> None:
    """Refuse content whose aliases expand to too many values, or contain themselves."""
    pending = [content]
    count = 0
    while pending:
        node = pending.pop()
        if isinstance(node, dict | list):
            count += len(node)
            pending += node.values() if isinstance(node, dict) else node
        if count > MAX_VALUES:
            raise InputError(f"it expands to more than {MAX_VALUES:,} values.")


def _once_each(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """Make a mapping, and refuse a key with two values. The parsers would keep the last one without a word."""
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        if key in mapping and mapping[key] != value:
            raise InputError(f"{key!r} is given twice, with different contents. Give it once.")
        mapping[key] = value
    return mapping


class _Loader(yaml.SafeLoader):
    """YAML's safe loader, which also refuses a key that is given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        # This comes before `<<` is merged in, whose keys a mapping may well override.
        counts = Counter(str(key.value) for key, _ in node.value)
        repeated = [(str(key.value), value) for key, value in node.value if counts[str(key.value)] > 1]
        _once_each((key, yaml.serialize(value)) for key, value in repeated)
        return super().construct_mapping(node, deep)
