"""The subcommand that compares results with their truth."""

import math
from pathlib import Path
from typing import Annotated

import typer

from ..anatomy.names import names_from
from ..common import values
from ..common.logs import log
from . import options
from .console import Answer
from .options import Config, Json, Names, Output, Quiet, Set


def evaluate(
    results: Annotated[
        Path, typer.Argument(metavar="RESULTS", help="A label map, or a folder of them.", show_default=False)
    ],
    truth: Annotated[
        Path, typer.Argument(metavar="TRUTH", help="The reference, in the same form.", show_default=False)
    ],
    names: Names = None,
    truth_names: Annotated[str | None, typer.Option(metavar="SOURCE", help="The same for the truth.")] = None,
    tolerance: Annotated[
        float, typer.Option(metavar="MM", help="How far apart two surfaces may lie and agree, for the surface Dice.")
    ] = 2.0,
    output: Output = None,
    config: Config = None,
    assignments: Set = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> Answer:
    """Measure results against their truth: Dice, surface Dice and HD95."""
    settings = options.load(config, assignments, output=output)
    with options.usage():
        if not 0 <= tolerance < math.inf:
            raise values.refusal("--tolerance", "0 or more millimetres", tolerance)
        result_table = None if names is None else names_from(names, "--names")
        truth_table = None if truth_names is None else names_from(truth_names, "--truth-names")

    from ..evaluation import run
    from ..evaluation.compare import Side

    evaluation, paths = run.evaluate(
        Side(values.path("RESULTS", results), result_table, "--names"),
        Side(values.path("TRUTH", truth), truth_table, "--truth-names"),
        settings.output.path,
        tolerance,
    )
    scores = [row.metrics.dice for row in evaluation.rows if row.metrics.dice is not None]
    if scores:
        log.info(
            "Mean Dice: %.3f. Structures: %d. Scans: %d.", sum(scores) / len(scores), len(scores), evaluation.scans
        )
    error = None
    if evaluation.failed:
        error = f"{len(evaluation.failed)} of the scans could not be evaluated. {paths[-1]} has the causes."
    return Answer(paths, evaluation.describe(), error)
