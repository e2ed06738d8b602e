"""Stack config files under flags, and resolve MONAI's `@reference` and `$expression` notation in them.

MONAI's own ConfigParser cannot serve: it runs any code in a file, takes seconds to import, and turns every `#` of a
path into `::`.
"""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ..common import values
from ..common.errors import InputError
from .expressions import REFERENCE, evaluate
from .files import MAX_VALUES


@dataclass(frozen=True)
class Given:
    """A flag's or keyword's value, which is never read as a reference or an expression."""

    value: Any


class ConfigLayers:
    """Settings by flat key, where each layer overrides those before it. Only if `trusted` do they run Python."""

    def __init__(self, defaults: Mapping[str, Any], *, trusted: bool = False) -> None:
        self.raw = dict(defaults)
        """The values as they were given, with their references and expressions."""
        self.trusted = trusted
        self._resolved = 0

    def add(self, layer: Mapping[str, Any], source: str, allowed: Collection[str] = ()) -> None:
        """Override settings. A key that is neither known nor in `allowed` is refused as a fault of `source`."""
        for key, value in layer.items():
            if key in self.raw or key in allowed:
                self.raw[key] = value
            elif "#" in key and isinstance(self.raw.get(key.split("#")[0]), dict | list):
                self._set_inside(key, value)
            else:
                raise InputError(f"Unknown setting {key!r} {source}.{values.suggestion(key, self.raw)}")

    def get(self, key: str, *, compute: bool = True) -> Any:
        """Return a value with its references followed and, unless `compute` is false, its expressions computed."""
        self._resolved = 0
        try:
            return self._follow(key, compute, ())
        except RecursionError:
            raise InputError(f"The config's references under {key} are nested too deeply.") from None

    def read(self, convert: Callable[..., Any], key: str, *options: Any) -> Any:
        """Return a value as `convert(key, value, *options)` makes it. Those functions are in `common.values`."""
        return convert(key, self.get(key), *options)

    def read_optional(self, convert: Callable[..., Any], key: str, *options: Any) -> Any:
        """Read and convert a setting, or return None if it is not set."""
        value = self.get(key)
        return None if values.is_unset(value) else convert(key, value, *options)

    def is_given(self, key: str) -> bool:
        """Whether a key's value comes from a flag or keyword, and not from a file."""
        return isinstance(self.raw[key], Given)

    def imports(self) -> list[Any]:
        """The statements under the key `imports`."""
        statements = self._resolve(self.raw.get("imports"), False, ("imports",)) or []
        return statements if isinstance(statements, list) else [statements]

    def _set_inside(self, key: str, value: Any) -> None:
        """Set one item of a nested value, such as `transforms_infer#transforms#2#a_max`."""
        parent, last = key.rsplit("#", 1)
        container = self._find(parent)
        if isinstance(value, Given):
            value = Given(values.nested(key, value.value))
        try:
            container[int(last) if isinstance(container, list) else last] = value
        except (IndexError, TypeError, ValueError):
            raise InputError(f"Cannot set {key}: {parent} has no item {last}.") from None

    def _find(self, key: str) -> Any:
        """The unresolved value of a key, or of an item inside one."""
        if key in self.raw:
            return self.raw[key]
        first, *steps = key.split("#")
        try:
            node = self.raw[first]
            for step in steps:
                node = node[int(step) if isinstance(node, list) else step]
        except (LookupError, TypeError, ValueError):
            raise InputError(
                f"The config refers to @{key}, which it does not define.{values.suggestion(key, self.raw, '@{}')} "
                "Write a path that starts with @ as ./@..."
            ) from None
        return node

    def _follow(self, key: str, compute: bool, trail: tuple[str, ...]) -> Any:
        """Resolve a key that was reached through the keys in `trail`."""
        key = key.replace("::", "#")
        if key in trail:
            raise InputError(f"The config's references go in a circle: {' -> '.join((*trail, key))}.")
        return self._resolve(self._find(key), compute, (*trail, key))

    def _resolve(self, node: Any, compute: bool, trail: tuple[str, ...]) -> Any:
        """Replace the references and expressions in a value, at any depth."""
        self._resolved += 1
        if self._resolved > MAX_VALUES:
            raise InputError(f"The config's references under {trail[0]} expand to more than {MAX_VALUES:,} values.")
        if isinstance(node, Given):
            return node.value
        if isinstance(node, dict):
            return {key: self._resolve(item, compute, trail) for key, item in node.items()}
        if isinstance(node, list):
            return [self._resolve(item, compute, trail) for item in node]
        if isinstance(node, str) and REFERENCE.fullmatch(node):
            return self._follow(node[1:], compute, trail)
        if isinstance(node, str) and node.startswith("$") and compute:
            references = {key: self._follow(key, compute, trail) for key in REFERENCE.findall(node)}
            return evaluate(trail[-1], node, references, self.imports() if self.trusted else (), trusted=self.trusted)
        return node


def referenced_keys(layer: Mapping[str, Any]) -> set[str]:
    """The top-level keys that a layer's values refer to."""
    return {re.split("#|::", key)[0] for key in REFERENCE.findall(repr(list(layer.values())))}
