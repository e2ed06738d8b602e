"""A cache that drops its least recently used value."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


class LRUCache(Generic[T]):
    """Holds up to `size` values. A key must contain everything that its value depends on."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: OrderedDict[Hashable, T] = OrderedDict()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._values

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        """The value of `key`, computed if it is missing. Room is made first, since values can be large."""
        if key not in self._values:
            if len(self._values) == self._size:
                self._values.popitem(last=False)
            self._values[key] = compute()
        self._values.move_to_end(key)
        return self._values[key]

    def get_all(self, keys: Sequence[K], compute: Callable[[list[K]], Sequence[T]]) -> list[T]:
        """The value of each key. One call of `compute` gets all the missing keys, and returns their values."""
        found = {key: self._values[key] for key in keys if key in self._values}
        missing = [key for key in dict.fromkeys(keys) if key not in found]
        if missing:
            found.update(zip(missing, compute(missing), strict=True))
        for key, value in found.items():
            self._values[key] = value
            self._values.move_to_end(key)
        while len(self._values) > self._size:
            self._values.popitem(last=False)
        return [found[key] for key in keys]

    def clear(self) -> None:
        self._values.clear()
