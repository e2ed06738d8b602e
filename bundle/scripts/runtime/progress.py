"""A bar for the windows of a scan, shown only on a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm


@contextmanager
def console_bar() -> Iterator[Callable[[int, int], None]]:
    with tqdm(unit="window", leave=False, disable=None, delay=0.1) as bar:

        def advance(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield advance
