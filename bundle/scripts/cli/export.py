"""The subcommand that writes outputs for labels from elsewhere."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ..anatomy.names import names_from
from ..anatomy.prompts import Prompt
from ..common import values
from ..config.settings import OutputSettings
from . import options
from .console import Answer
from .one_scan import answer_for, destination_for
from .options import Clean, Config, Json, Names, Output, Outputs, Quiet, Series, Set, UsageError


def export(
    scan: Annotated[
        Path, typer.Argument(metavar="SCAN", help="A scan, or a folder or list of scans.", show_default=False)
    ],
    labels: Annotated[
        Path,
        typer.Argument(
            metavar="LABELS",
            help="A label map, a Slicer file, a DICOM SEG or an RTSTRUCT; for a cohort, a folder of them.",
            show_default=False,
        ),
    ],
    outputs: Outputs = None,
    names: Names = None,
    clean: Clean = False,
    output: Output = None,
    series: Series = None,
    glob: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="Take from a folder only the scans that match.")
    ] = None,
    config: Config = None,
    assignments: Set = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> Answer:
    """Write statistics, masks and more for labels that exist. Runs no network."""
    settings = options.load(config, assignments, output=output, outputs=outputs, series=series, clean=clean or None)
    if not settings.output.outputs:
        raise UsageError("Say what to write, such as --outputs statistics,masks.")
    if settings.output.postfix == OutputSettings.postfix:  # Leaves the result of `segment` in place.
        settings = replace(settings, output=replace(settings.output, postfix="export"))
    with options.usage():
        given_names = None if names is None else names_from(names, "--names")
        scan = values.path("SCAN", scan)
        labels = values.path("LABELS", labels)

    if labels.is_dir():
        from ..cohort.export import export_cohort
        from ..cohort.listing import list_paths

        summary = export_cohort(list_paths([scan], settings, glob=glob), labels, given_names, settings)
        return Answer(summary.paths, summary.document, summary.error)

    from ..runtime.export import export_labels
    from ..runtime.job import Job

    scan, label_map, _ = destination_for(scan, settings.output, "export")
    return answer_for(export_labels(Job(scan, Prompt(()), label_map), labels, given_names, settings), label_map)
