"""The subcommand that segments or corrects one structure by points."""

from collections.abc import Sequence
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Annotated

import typer

from ..common import logs, values
from . import options
from .console import Answer
from .one_scan import answer_for, destination_for
from .options import Config, Device, Json, Output, Outputs, Quiet, Scan, Series, Set, UsageError, Weights

if TYPE_CHECKING:
    from ..outputs.result import Result
    from ..runtime.scan import OpenScan
    from ..runtime.worker import Progress


def click(
    context: typer.Context,
    scan: Scan,
    inside: Annotated[
        list[str] | None,
        typer.Option(metavar="I,J,K", help="A point in the structure: indices of the scan's own array, from 0."),
    ] = None,
    outside: Annotated[list[str] | None, typer.Option(metavar="I,J,K", help="A point that is not in it.")] = None,
    mm: Annotated[bool, typer.Option("--mm", help="The points are RAS millimetres, as 3D Slicer shows them.")] = False,
    structure: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="A class, or a new name such as lesion.", autocompletion=options.complete_class
        ),
    ] = None,
    base: Annotated[
        Path | None, typer.Option(metavar="LABELS", help="A label map in which to correct or add that structure.")
    ] = None,
    names: options.Names = None,
    output: Output = None,
    outputs: Outputs = None,
    series: Series = None,
    weights: Weights = None,
    device: Device = None,
    server: options.Server = None,
    config: Config = None,
    assignments: Set = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> Answer:
    """Segment or correct one structure by points. Writes NAME_click.nii.gz."""
    options.start_inflating(context, scan)
    given = {"output": output, "outputs": outputs, "series": series, "weights": weights, "device": device}
    model = options.model(options.load(config, assignments, **given), server)
    settings = model.settings

    import numpy as np

    from ..anatomy.clicking import structure_prompt
    from ..outputs.given import given_result
    from ..runtime.job import Job, check_job, run_reported

    with options.usage():
        positive = _points("--inside", inside)
        negative = _points("--outside", outside)
        if not inside and not (outside and (base or structure)):
            raise UsageError("Give a point in the structure, such as --inside 128,128,16.")
        structure_prompt(positive, negative, structure, None, table=settings.classes)
    if base is not None and not values.path("--base", base).is_file():
        raise UsageError(f"--base {base} is not a file. Give a label map of this scan.")

    def answer(opened: "OpenScan", progress: "Progress | None", cancel: Event | None) -> "Result":
        to_voxels = np.linalg.inv(opened.affine) if mm else np.eye(4)
        points = [[(to_voxels @ (*point, 1))[:3] for point in side] for side in (positive, negative)]
        labels = None if base is None else given_result(opened.volume, opened.origin, base, names)
        return opened.click(points[0], points[1], structure, labels, progress=progress, cancel=cancel)

    path, label_map, written = destination_for(scan, settings.output, "click")
    job = check_job(Job(path, answer, label_map, output=written))
    model.check()
    with logs.to_file(settings.output.log_file):
        return answer_for(run_reported(model, job), label_map)


def _points(name: str, texts: Sequence[str] | None) -> list[tuple[float, float, float]]:
    """The points of a repeated option such as `--inside`."""
    for text in texts or ():
        if len(values.items(text)) != 3:
            raise values.refusal(name, "three numbers, such as 128,128,16", text)
    return [values.triple(name, text) for text in texts or ()]
