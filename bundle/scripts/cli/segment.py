"""The subcommand that segments a scan or a cohort."""

from pathlib import Path
from typing import Annotated

import typer

from ..anatomy.prompts import class_prompt
from ..common import logs, values
from . import options
from .console import Answer
from .options import Config, Device, Fast, Json, Output, Outputs, Quiet, Series, Set, UsageError, Weights


def segment(
    context: typer.Context,
    scans: Annotated[
        list[Path],
        typer.Argument(
            metavar="SCAN",
            help="Files, zips, DICOM folders, folders of scans, or lists of them: a JSON datalist, CSV or text. "
            "Each may be a URL, such as s3://bucket/scans.",
            show_default=False,
        ),
    ],
    output: Output = None,
    classes: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME,...",
            help="Names, ids and groups, such as liver,kidney_left,ribs; by default all.",
            autocompletion=options.complete_class,
        ),
    ] = None,
    outputs: Outputs = None,
    series: Series = None,
    glob: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="Take from a folder only what matches, such as '*_ct.nii.gz'.")
    ] = None,
    basedir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where a list's paths start; by default its own folder.")
    ] = None,
    weights: Weights = None,
    fast: Fast = False,
    clean: options.Clean = False,
    device: Device = None,
    server: options.Server = None,
    config: Config = None,
    assignments: Set = None,
    ray: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS", help="Run on a Ray cluster: HOST:PORT, auto, or local for this machine's GPUs."
        ),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would be done, and write nothing.")] = False,
    as_json: Json = False,
    quiet: Quiet = False,
) -> Answer:
    """Segment one scan, or a cohort that can be resumed."""
    if len(scans) == 1 and not dry_run:
        options.start_inflating(context, scans[0])
    given = {"output": output, "outputs": outputs, "series": series, "weights": weights, "device": device}
    settings = options.load(options.config_files(config, fast), assignments, clean=clean or None, **given)
    if ray is not None and server:
        raise UsageError("--ray and --server both say where the network runs. Give only one of them.")
    model = options.model(settings, server if ray is None else "")
    settings = model.settings

    from ..cohort.listing import list_paths

    with options.usage():
        asked = None if classes is None else options.joined(classes)
        prompt = class_prompt(asked, settings.classes)
    paths = [values.location("SCAN", scan) for scan in scans]
    listing = list_paths(paths, settings, basedir, glob)
    alone = listing.is_one_scan and "report" not in settings.output.outputs and ray is None

    if dry_run:
        from ..cohort.dry_run import foresee_cohort

        summary = foresee_cohort(listing, prompt, model, resume=not alone)
        rows = [*summary.document["scans"], *summary.document["passed_over"]]
        lines = (f"{row['outcome']}\t{row['image']}\t{row['reason']}" for row in rows)
        return Answer(lines, summary.document, summary.error)
    if alone:
        from ..cohort.alone import segment_alone

        summary = segment_alone(listing, prompt, model)
    else:
        from ..cohort.run import segment_cohort

        model.check()
        with logs.to_file(settings.output.log_file):
            summary = segment_cohort(listing, prompt, model, ray)
    return Answer(summary.paths, summary.document, summary.error)
