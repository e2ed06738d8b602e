"""A bar for the windows of a scan, shown only on a terminal."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .worker import Progress


@contextmanager
def console_bar() -> Iterator[Progress]:
    """Yield a progress callback that draws a bar from the first window to the last. Jobs that wait show none."""
    bar: Any = None

    def advance(done: int, total: int) -> None:
        nonlocal bar
        if not sys.stderr.isatty():
            return
        if bar is None:
            from tqdm import tqdm  # Imported late, so that it loads while the GPU is busy.

            bar = stack.enter_context(tqdm(total=total, unit="window", leave=False, delay=0.1))
        bar.update(done - bar.n)
        if done == total:
            bar.close()

    with ExitStack() as stack:
        yield advance
