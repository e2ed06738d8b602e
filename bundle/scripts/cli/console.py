"""What a subcommand prints where: results on standard output, and all else on standard error."""

import functools
import json
import logging
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from typing import Any

import typer

from ..common import logs
from ..common.errors import Vista3dError
from ..common.logs import log
from .options import UsageError


@dataclass(frozen=True)
class Answer:
    lines: Iterable[object]
    summary: Mapping[str, Any] | None = None
    """What `--json` prints in their place."""
    error: str | None = None
    """Of a command that has results all the same."""


def reporting(command: Callable[..., Answer | None]) -> Callable[..., None]:
    """Print a subcommand's answer as its `as_json` and `quiet` say, and turn its errors into exit statuses."""

    @functools.wraps(command)
    def reported(**arguments: Any) -> None:
        stdout, quiet = sys.stdout, arguments.get("quiet")
        with ExitStack() as stack:
            stack.enter_context(logs.to_console())
            if quiet:
                errors = logging.StreamHandler(sys.stderr)
                errors.setLevel(logging.ERROR)
                errors.setFormatter(logging.Formatter("error: %(message)s"))
                log.addHandler(errors)
                stack.callback(log.removeHandler, errors)
                stack.enter_context(redirect_stderr(stack.enter_context(open(os.devnull, "w"))))  # noqa: PTH123
            stack.enter_context(redirect_stdout(sys.stderr))
            try:
                answer = command(**arguments) or Answer(())
                lines = (
                    [json.dumps(answer.summary, indent=2)]
                    if arguments.get("as_json")
                    else ()
                    if quiet
                    else answer.lines
                )
                with suppress(BrokenPipeError):
                    for line in lines:
                        typer.echo(os.fsencode(str(line)), stdout)  # As bytes, so that any path comes out as it is.
                if answer.error:
                    raise Vista3dError(answer.error)
            except (Vista3dError, OSError) as error:
                log.error("%s", error)
                raise typer.Exit(2 if isinstance(error, UsageError) else 1) from error
            except KeyboardInterrupt as error:
                log.error("Interrupted. Finished results are kept.")
                raise typer.Exit(130) from error

    return reported
