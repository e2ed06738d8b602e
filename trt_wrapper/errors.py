"""Why a call cannot run in an engine."""

from collections.abc import Sequence

REMEMBERED = " This failure is remembered"  #: How the cache's addition to a stored failure's message starts.


class EngineError(RuntimeError):
    """A call cannot run in an engine. The message gives the cause and the remedy."""


class LastingError(EngineError):
    """A failure that would recur with the same module, call and libraries, so the cache remembers it."""


class UnsupportedError(LastingError):
    """A part of the module does not convert, whatever its weights."""

    def __init__(self, message: str, path: str = "") -> None:
        super().__init__(message)
        self.path = path  #: The dotted path of the submodule at fault.


class CopyError(LastingError):
    """The module cannot be copied. The cache forgets that, since its keys leave out the attribute at fault."""


class MismatchError(LastingError):
    """An engine's result differs from the module's by more than the tolerance."""

    def __init__(self, message: str, layers: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.layers = list(layers)  #: The paths of the submodules that are to blame, if they were found.


class InputOverflowError(EngineError):
    """A result for this input is not finite. That is no fault of the engine, which may serve the next input."""


class SideEffectError(EngineError):
    """The module does something besides return its result, which an engine cannot imitate."""


class OutsideError(SideEffectError, LastingError):
    """The module's call reaches outside Python, as to a clock or a file. Its children may still get engines."""


class NotInferenceError(EngineError):
    """The call has to reach the module itself and not a copy of it, as in training."""


def summarise(error: BaseException) -> str:
    """One line for the error at the root of a chain."""
    while error.__cause__ is not None:
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:400].rstrip('.')}"
