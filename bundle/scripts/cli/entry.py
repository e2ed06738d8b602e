"""Where a command line goes: to the subcommands, or to the verbs of the research scripts.

What is slow to import waits until `run`, so that an early Ctrl-C is handled too.
"""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from ..common.errors import INTERRUPTED
from ..common.paths import INSTALLED

PROGRAM = "vista3d" if INSTALLED else "python -m scripts.infer"
_OWN_FLAGS = ("-h", "--help", "--install-completion", "--show-completion")


def main() -> None:
    """The program `vista3d`. Its process ends without the interpreter's slow unloading of PyTorch."""
    status: int | None = None

    @atexit.register  # It runs once the threads have ended, and after each handler that the command registers.
    def end_process() -> None:
        if status is not None:
            logging.shutdown()
            for stream in filter(None, (sys.stdout, sys.stderr)):
                with suppress(BrokenPipeError):
                    stream.flush()
            os._exit(status)

    # Let NumPy's idle threads sleep after 2^4 cycles. By default they spin on the cores that inflate the scan.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    status = run_command_line()
    sys.exit(status)


def run_command_line() -> int:
    """Carry out the command that this process was started with, and return its exit status."""
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: PTH123, SIM115 - it is None after `2>&-`
    gc.set_threshold(10_000)  # With the default, imports set off a full collection before any scan is read.
    try:
        status = run(sys.argv[1:])
    except KeyboardInterrupt:  # It came before the command had its own handler.
        print(f"error: {INTERRUPTED}", file=sys.stderr)
        status = 130
    gc.freeze()  # Spares the interpreter a last walk over everything that torch imported.
    return status


def run(argv: Sequence[str]) -> int:
    """Carry out a command and return its exit status."""
    if "_VISTA3D_COMPLETE" not in os.environ and _is_for_verbs(argv):
        from ..upstream.command import run_verb

        return run_verb(argv, PROGRAM)
    from .app import run_subcommand

    if argv and argv[0] == "help":
        argv = [*argv[1:], "--help"]
    return run_subcommand(argv, PROGRAM)


def _is_for_verbs(argv: Sequence[str]) -> bool:
    """Whether a command line is in the form of the research scripts, even with its verb misspelt."""
    from ..common import values
    from ..upstream.arguments import VERBS, is_known_flag

    if not argv or "--version" in argv:
        return True
    if argv[0] == "classes":  # Both have it.
        return any(word in ("-", "--") or is_known_flag(word) for word in argv)
    if argv[0].startswith("-"):
        return argv[0] not in _OWN_FLAGS
    return argv[0] != "build" and values.nearest(argv[0], [*VERBS, "build"]) not in (None, "classes", "build")
