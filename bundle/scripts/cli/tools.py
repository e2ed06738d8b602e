"""The subcommands that need no scan."""

from typing import Annotated

import typer

from ..anatomy.listing import class_line
from ..common import logs
from ..common.logs import log
from ..config.load import load_settings
from ..demo.settings import demo_settings
from . import options
from .console import Answer
from .options import Config, Device, Output, Quiet, Set, Weights


def classes(
    words: Annotated[
        list[str] | None, typer.Argument(help="Words of a name, an id or a group.", show_default=False)
    ] = None,
    config: Config = None,
    assignments: Set = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the names by id, as JSON.")] = False,
) -> Answer:
    """List the classes, or search them."""
    with options.usage():
        table = load_settings(config, options.overrides(assignments)).classes
    found = table.search(" ".join(words or ()))
    if not words and table.groups:
        log.info("Groups: %s", ", ".join(table.groups))
    lines = [class_line(class_id, table) for class_id in found]
    return Answer(lines, {str(class_id): name for class_id, name in found.items()})


def demo(
    output: Output = None, device: Device = None, config: Config = None, assignments: Set = None, quiet: Quiet = False
) -> Answer:
    """Segment a generated phantom with a small model. Downloads nothing."""
    given = options.overrides(assignments, output=output, device=device)
    with options.usage():
        settings = demo_settings(config, given)

    from ..demo.run import run_demo

    return Answer(run_demo(settings))


def build(
    weights: Weights = None, device: Device = None, config: Config = None, assignments: Set = None, quiet: Quiet = False
) -> None:
    """Fetch the weights, autotune and build the engines now, so that no scan waits."""
    from ..runtime.model import Model

    model = Model(options.load(config, assignments, weights=weights, device=device))
    model.check()
    with logs.to_file(model.settings.output.log_file):
        model.build()
        log.info("Ready. Backend: %s", model.backend)


def doctor(weights: Weights = None, device: Device = None, config: Config = None, assignments: Set = None) -> Answer:
    """Say what will run here and why, and what to install."""
    from .doctor import examine

    return examine(options.load(config, assignments, weights=weights, device=device))
