"""The subcommand that checks our labels against stock MONAI's."""

from typing import Annotated

import typer

from ..anatomy.prompts import class_prompt
from ..common import values
from . import options
from .console import Answer
from .options import Config, Device, Fast, Json, Quiet, Scan, Series, Set, UsageError, Weights


def verify(
    scan: Scan,
    classes: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME,...", help="Names, ids and groups; by default all.", autocompletion=options.complete_class
        ),
    ] = None,
    tolerance: Annotated[
        float, typer.Option(metavar="PERCENT", help="How many of the labelled voxels may differ.")
    ] = 0.5,
    min_dice: Annotated[float, typer.Option(metavar="DICE", help="The least Dice for a class, but for specks.")] = 0.95,
    series: Series = None,
    weights: Weights = None,
    fast: Fast = False,
    device: Device = None,
    config: Config = None,
    assignments: Set = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> Answer:
    """Compare our labels and time with stock MONAI's, on your scan and weights."""
    if not (0 <= tolerance <= 100 and 0 <= min_dice <= 1):
        raise UsageError("--tolerance is a percentage from 0 to 100, and --min-dice a number from 0 to 1.")
    files = options.config_files(config, fast)
    settings = options.load(files, assignments, series=series, weights=weights, device=device)
    with options.usage():
        prompt = class_prompt(None if classes is None else options.joined(classes), settings.classes)

    from ..runtime.job import Job, check_job
    from ..runtime.model import Model

    path = values.path("SCAN", scan)
    model = Model(settings)
    check_job(Job(path, prompt))
    model.check()

    from ..verify import report, run
    from ..verify.agreement import Tolerance

    limits = Tolerance(tolerance, min_dice)
    summary = report.summarise(run.verify(model, path, prompt), limits)
    error = None if summary["passed"] else f"The labels are not verified: {'; '.join(summary['failures'])}."
    return Answer(report.markdown(summary, limits), summary, error)
