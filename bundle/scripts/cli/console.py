"""What a subcommand prints where: results on standard output, and all else on standard error."""

import functools
import json
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from typing import Any, TextIO

import typer

from ..common import logs
from ..common.errors import INTERRUPTED, Vista3dError
from ..common.logs import log
from .options import UsageError


@dataclass(frozen=True)
class Answer:
    """What a subcommand has to print on standard output."""

    lines: Iterable[object]
    summary: Mapping[str, Any] | None = None
    """What `--json` prints in place of the lines."""
    error: str | None = None
    """Why the command fails, though it has results to print."""


def reporting(command: Callable[..., Answer | None]) -> Callable[..., None]:
    """Wrap a subcommand: print its answer as `--json` and `--quiet` say, and turn its errors into exit statuses."""

    @functools.wraps(command)
    def reported(**arguments: Any) -> None:
        stdout = sys.stdout
        with ExitStack() as stack:
            stack.enter_context(logs.to_console())
            if arguments.get("quiet"):
                stack.enter_context(_only_errors())
            stack.enter_context(redirect_stdout(sys.stderr))
            try:
                answer = command(**arguments) or Answer(())
                if arguments.get("as_json"):
                    _print([json.dumps(answer.summary, indent=2)], stdout)
                elif not arguments.get("quiet"):
                    _print(answer.lines, stdout)
                if answer.error:
                    raise Vista3dError(answer.error)
            except (Vista3dError, OSError) as error:
                log.error("%s", error)
                raise typer.Exit(2 if isinstance(error, UsageError) else 1) from error
            except KeyboardInterrupt as error:
                log.error(INTERRUPTED)
                raise typer.Exit(130) from error

    return reported


@contextmanager
def _only_errors() -> Iterator[None]:
    """Silence standard error, except for the errors that are logged."""
    errors = logging.StreamHandler(sys.stderr)
    errors.setLevel(logging.ERROR)
    errors.setFormatter(logging.Formatter("error: %(message)s"))
    log.addHandler(errors)
    try:
        with open(os.devnull, "w") as nowhere, redirect_stderr(nowhere):  # noqa: PTH123
            yield
    finally:
        log.removeHandler(errors)


def _print(lines: Iterable[object], stdout: TextIO) -> None:
    with suppress(BrokenPipeError):
        for line in lines:
            typer.echo(os.fsencode(str(line)), stdout)  # As bytes, so that any path comes out as it is.
