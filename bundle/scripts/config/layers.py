"""Config files stacked under flags, with MONAI's `@reference` and `$expression` notation.

MONAI's ConfigParser takes seconds to import and turns every `#` of a path into `::`, so it is kept for what only it
can do: building an edited list of transforms.
"""

import importlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ..common import values
from ..common.errors import InputError

_REFERENCE = re.compile(r"@(\w+(?:(?:#|::)\w+)*)")
_MODULES = {"monai": "monai", "torch": "torch", "np": "numpy", "numpy": "numpy", "os": "os"}


@dataclass(frozen=True)
class Given:
    """A flag's or keyword's value, which is never read as a reference or an expression."""

    value: Any


class Layers:
    """Flat settings, where each layer overrides those before it."""

    def __init__(self, defaults: Mapping[str, Any]) -> None:
        self.raw = dict(defaults)

    def add(self, layer: Mapping[str, Any], source: str, allowed: Collection[str] = ()) -> None:
        """Override settings. A key that is neither known nor in `allowed` is refused as a fault of `source`."""
        for key, value in layer.items():
            if key in self.raw or key in allowed:
                self.raw[key] = value
            elif "#" in key and isinstance(self.raw.get(key.split("#")[0]), dict | list):
                self._set_inside(key, value)
            else:
                raise InputError(f"Unknown setting {key!r} {source}.{values.suggestion(key, self.raw)}")

    def get(self, key: str, *, evaluate: bool = True) -> Any:
        """A value with its references followed and, unless `evaluate` is false, its expressions computed."""
        return self._follow(key, evaluate, ())

    def _set_inside(self, key: str, value: Any) -> None:
        parent, last = key.rsplit("#", 1)
        container = self._find(parent)
        if isinstance(value, Given):
            value = Given(values.nested(key, value.value))
        try:
            container[int(last) if isinstance(container, list) else last] = value
        except (IndexError, TypeError, ValueError):
            raise InputError(f"Cannot set {key}: {parent} has no item {last}.") from None

    def _find(self, key: str) -> Any:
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

    def _follow(self, key: str, evaluate: bool, trail: tuple[str, ...]) -> Any:
        key = key.replace("::", "#")
        if key in trail:
            raise InputError(f"The config's references go in a circle: {' -> '.join((*trail, key))}.")
        return self._resolve(self._find(key), evaluate, (*trail, key))

    def _resolve(self, node: Any, evaluate: bool, trail: tuple[str, ...]) -> Any:
        if isinstance(node, Given):
            return node.value
        if isinstance(node, dict):
            return {key: self._resolve(item, evaluate, trail) for key, item in node.items()}
        if isinstance(node, list):
            return [self._resolve(item, evaluate, trail) for item in node]
        if isinstance(node, str) and _REFERENCE.fullmatch(node):
            return self._follow(node[1:], evaluate, trail)
        if isinstance(node, str) and node.startswith("$") and evaluate:
            return self._evaluate(node, trail)
        return node

    def _evaluate(self, expression: str, trail: tuple[str, ...]) -> Any:
        references = {key: self._follow(key, True, trail) for key in _REFERENCE.findall(expression)}
        code = _REFERENCE.sub(r"_references['\1']", expression[1:])
        scope: dict[str, Any] = {"_references": references}
        try:
            for name in _MODULES.keys() & re.findall(r"(\w+)\.", code):
                scope[name] = importlib.import_module(_MODULES[name])
            for statement in self.raw.get("imports") or ():
                exec(statement.removeprefix("$"), scope)
            return eval(code, scope)
        except Exception as error:
            raise InputError(
                f"Cannot compute {trail[-1]}: {expression} fails with {type(error).__name__}: {error}. In a config "
                "file, text that starts with $ is a Python expression; write a path that starts with $ as ./$..."
            ) from error


def referenced_keys(layer: Mapping[str, Any]) -> set[str]:
    """The top-level keys that a layer's values refer to."""
    return {re.split("#|::", key)[0] for key in _REFERENCE.findall(repr(list(layer.values())))}
