"""Results that are worth keeping for a while."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    """The `size` values that were used last. A key must hold all that its value depends on."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: dict[Hashable, T] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._values

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._values and len(self._values) == self._size:
            del self._values[next(iter(self._values))]
        self._values[key] = self._values.pop(key) if key in self._values else make()
        return self._values[key]

    def clear(self) -> None:
        self._values.clear()
