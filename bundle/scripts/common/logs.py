"""Where messages go. Only the command sets up logging; a log file hears just the call that opened it."""

import logging
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

log = logging.getLogger("vista3d")

_LOGGERS = (log, logging.getLogger("trt_wrapper"))
_UNSET = 1
"""The level of our loggers until somebody sets one. It lets each message reach `_route`."""
_listeners: ContextVar[tuple[logging.Handler, ...] | None] = ContextVar("listeners", default=None)


class _Console(logging.Handler):
    """Progress goes to standard output, and warnings to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            stream = sys.stdout
            text = record.getMessage()
        else:
            stream = sys.stderr
            text = f"{record.levelname.lower()}: {record.getMessage()}"
        encoding = stream.encoding or "utf-8"
        try:
            print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
        except OSError:  # A closed pipe or a full disk is no reason to lose the result.
            return


class _LogFile(logging.FileHandler):
    """A log that is private, since paths name patients. If it cannot be written, it warns once and the work goes on."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.touch(mode=0o600)
        elif path.is_file():
            with suppress(PermissionError):  # It is another account's.
                path.chmod(stat.S_IMODE(path.stat().st_mode) & ~stat.S_IRWXO)
        super().__init__(path, encoding="utf-8", errors="backslashreplace")
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._failed = False

    def handleError(self, record: logging.LogRecord) -> None:
        error = sys.exception()
        if not isinstance(error, OSError):
            super().handleError(record)
        elif not self._failed:
            self._failed = True
            _warn_of_log(self.baseFilename, error)

    def close(self) -> None:
        with suppress(OSError):  # What it could not write is still in its buffer, and has been warned of.
            super().close()


def _warn_of_log(path: Path | str, error: OSError) -> None:
    log.warning("Cannot keep a log in %s: %s. Set infer#log_output_file.", path, error.strerror)


def _route(record: logging.LogRecord) -> bool:
    """Hand a message to the listeners of the call that made it, and say whether it goes on to the usual handlers."""
    logger = logging.getLogger(record.name)
    listeners = _listeners.get()
    if listeners is None or record.levelno < logging.INFO:
        return logger.level != _UNSET or logging.root.isEnabledFor(record.levelno)
    for listener in listeners:
        listener.handle(record)
    return logger.hasHandlers()


for _logger in _LOGGERS:
    _logger.addFilter(_route)
    _logger.setLevel(_logger.level or _UNSET)


@contextmanager
def to_console() -> Iterator[None]:
    """For the command: show every thread's messages, and keep them from handlers that a library puts on the root."""
    handler = _Console()
    before = [(logger.level, logger.propagate) for logger in _LOGGERS]
    for logger in _LOGGERS:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO if logger.level <= _UNSET else logger.level)
        logger.propagate = False
    try:
        yield
    finally:
        for logger, (level, propagate) in zip(_LOGGERS, before, strict=True):
            logger.removeHandler(handler)
            logger.setLevel(level)
            logger.propagate = propagate


@contextmanager
def to_file(path: Path | None) -> Iterator[None]:
    """Append this context's messages to `path`. They go to the console too, unless the caller has set up logging."""
    listeners: list[logging.Handler] = [] if log.hasHandlers() else [_Console()]
    token = _listeners.set(tuple(listeners))
    try:
        if path is not None:
            try:
                listeners.append(_LogFile(path))
            except OSError as error:
                _warn_of_log(path, error)
            _listeners.set(tuple(listeners))
        yield
    finally:
        _listeners.reset(token)
        for listener in listeners:
            listener.close()
