"""Where messages go while a verb runs."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

log = logging.getLogger("vista3d")


class _Console(logging.Handler):
    """Progress goes to standard output, and warnings to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            stream, text = sys.stdout, record.getMessage()
        else:
            stream, text = sys.stderr, f"{record.levelname.lower()}: {record.getMessage()}"
        encoding = stream.encoding or "utf-8"
        try:
            print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
        except BrokenPipeError:  # Nobody is reading any more, which is no reason to lose the result.
            return


@contextmanager
def to_console() -> Iterator[None]:
    """Show messages on the console, and keep them from handlers that a library may put on the root logger."""
    with _attached(_Console(), propagate=False):
        yield


@contextmanager
def to_file(path: Path | None) -> Iterator[None]:
    """Append messages to `path`. They go to the console too, unless the caller has set up logging."""
    with ExitStack() as stack:
        if not log.hasHandlers():
            stack.enter_context(to_console())
        if path is not None:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
            except OSError as error:
                log.warning("Cannot keep a log in %s: %s. Set infer#log_output_file.", path, error.strerror)
            else:
                handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
                stack.enter_context(_attached(handler, propagate=True))
        yield


@contextmanager
def _attached(handler: logging.Handler, propagate: bool) -> Iterator[None]:
    loggers: Sequence[logging.Logger] = (log, logging.getLogger("trt_wrapper"))
    before = [(logger.level, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(logger.level or logging.INFO)
        logger.propagate &= propagate
    try:
        yield
    finally:
        for logger, (level, propagated) in zip(loggers, before, strict=True):
            logger.removeHandler(handler)
            logger.setLevel(level)
            logger.propagate = propagated
        handler.close()
