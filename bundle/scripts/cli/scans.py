"""The subcommands that write results."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Annotated

import typer

from ..anatomy.prompts import class_prompt
from ..common import logs, values
from ..config.settings import OutputSettings
from . import options
from .console import Answer
from .options import Config, Device, Fast, Json, Output, Outputs, Quiet, Scan, Series, Set, UsageError, Weights

if TYPE_CHECKING:
    from ..cohort.scans import PassedOver
    from ..outputs.result import Result
    from ..runtime.scan import OpenScan
    from ..runtime.worker import Progress


def segment(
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
    given = {"output": output, "outputs": outputs, "series": series, "weights": weights, "device": device}
    settings = options.load(options.config_files(config, fast), assignments, clean=clean or None, **given)

    from ..cohort.dry_run import foresee_cohort
    from ..cohort.listing import list_paths
    from ..cohort.run import segment_alone, segment_cohort
    from ..runtime.model import Model

    with options.usage():
        asked = None if classes is None else options.joined(classes)
        prompt = class_prompt(asked, settings.classes)
    paths = [values.location("SCAN", scan) for scan in scans]
    listing = list_paths(paths, settings, basedir, glob)
    model = Model(settings)
    alone = listing.is_one_scan and "report" not in settings.output.outputs and ray is None

    if dry_run:
        summary = foresee_cohort(listing, prompt, model, resume=not alone)
        rows = [*summary.document["scans"], *summary.document["passed_over"]]
        lines = (f"{row['outcome']}\t{row['image']}\t{row['reason']}" for row in rows)
        return Answer(lines, summary.document, summary.error)
    if alone:
        summary = segment_alone(listing, prompt, model)
    else:
        model.check()
        with logs.to_file(settings.output.log_file):
            summary = segment_cohort(listing, prompt, model, ray)
    return Answer(summary.paths, summary.document, summary.error)


def click(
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
    config: Config = None,
    assignments: Set = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> Answer:
    """Segment or correct one structure by points. Writes NAME_click.nii.gz."""
    given = {"output": output, "outputs": outputs, "series": series, "weights": weights, "device": device}
    settings = options.load(config, assignments, **given)

    import numpy as np

    from ..anatomy.clicking import structure_prompt
    from ..outputs.given import given_result
    from ..runtime.job import Job, check_job, run_reported
    from ..runtime.model import Model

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
    model = Model(settings)
    model.check()
    with logs.to_file(settings.output.log_file):
        return answer_for(run_reported(model, job), label_map)


def _points(name: str, texts: Sequence[str] | None) -> list[tuple[float, float, float]]:
    """The points of a repeated option such as `--inside`."""
    for text in texts or ():
        if len(values.items(text)) != 3:
            raise values.refusal(name, "three numbers, such as 128,128,16", text)
    return [values.triple(name, text) for text in texts or ()]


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


def answer_for(result: "Result", label_map: Path, passed_over: Sequence["PassedOver"] = ()) -> Answer:
    """The paths and the summary to print for a scan on its own."""
    from ..cohort.summary import summarise_one

    summary = summarise_one(result, label_map, passed_over)
    return Answer(summary.paths, summary.document)
