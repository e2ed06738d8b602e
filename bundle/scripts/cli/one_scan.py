"""Where the subcommands that rework a scan's labels put their result, and what they print."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..common import values
from ..config.settings import OutputSettings
from .console import Answer

if TYPE_CHECKING:
    from ..outputs.result import Result


def destination_for(scan: Path, output: OutputSettings, postfix: str) -> tuple[Path, Path, OutputSettings]:
    """The scan's path, its label map's, and the output settings. `postfix` leaves the result of `segment` in place."""
    from ..outputs.destination import check_destination, label_map_path
    from ..volumes.read import stem_of

    path = values.path("SCAN", scan)
    if output.postfix == OutputSettings.postfix:
        output = replace(output, postfix=postfix)
    label_map = label_map_path(output, stem_of(path))
    check_destination(label_map, path)
    return path, label_map, output


def answer_for(result: "Result", label_map: Path) -> Answer:
    """The paths and the summary to print for a scan on its own."""
    from ..cohort.summary import summarise_one

    summary = summarise_one(result, label_map)
    return Answer(summary.paths, summary.document)
