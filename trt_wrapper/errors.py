"""Why a call cannot run in an engine."""


class EngineError(RuntimeError):
    """A call cannot run in an engine. The message gives the cause and the remedy."""


class LastingError(EngineError):
    """The same module, call and libraries would fail again, so the cache remembers it."""


class UnsupportedError(LastingError):
    """A part of the module does not convert, whatever its weights."""

    def __init__(self, message: str, path: str = "") -> None:
        super().__init__(message)
        self.path = path  #: Of the submodule at fault.


class InputOverflowError(EngineError):
    """PyTorch's own result is not finite, so this input cannot check an engine. The next input may."""


class StatefulError(EngineError):
    """The module changes itself on every call, which an engine cannot imitate."""


def summarise(error: BaseException) -> str:
    """One line for the error at the root of a chain."""
    while error.__cause__ is not None:
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:400].rstrip('.')}"
