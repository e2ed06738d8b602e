"""A bar for the windows of a scan, shown only on a terminal."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tqdm import tqdm

from .worker import Progress


@contextmanager
def console_bar() -> Iterator[Progress]:
    """Yield a progress callback that draws a bar from the first window to the last. Jobs that wait show none."""
    bar: Any = None

    def advance(done: int, total: int) -> None:
        nonlocal bar
        if bar is None:
            bar = stack.enter_context(tqdm(total=total, unit="window", leave=False, disable=None, delay=0.1))
        bar.update(done - bar.n)
        if done == total:
            bar.close()

    with ExitStack() as stack:
        yield advance
