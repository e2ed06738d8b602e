"""The subcommand that renames, deletes and cleans the structures of a label map."""

import time
from pathlib import Path
from typing import Annotated

import typer

from ..common.logs import log
from . import options
from .console import Answer
from .one_scan import answer_for, destination_for
from .options import Config, Json, Output, Outputs, Quiet, Scan, Series, Set, UsageError

_Repeated = list[str] | None


def edit(
    scan: Scan,
    labels: Annotated[Path, typer.Argument(metavar="LABELS", help="Its label map.", show_default=False)],
    delete: Annotated[_Repeated, typer.Option(metavar="NAME", help="Remove a structure.")] = None,
    keep_largest: Annotated[_Repeated, typer.Option(metavar="NAME", help="Keep only its largest piece.")] = None,
    rename: Annotated[_Repeated, typer.Option(metavar="OLD=NEW", help="Applied after the two above.")] = None,
    outputs: Outputs = None,
    names: options.Names = None,
    output: Output = None,
    series: Series = None,
    config: Config = None,
    assignments: Set = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> Answer:
    """Delete, clean or rename structures, as the page does. Writes NAME_edit.nii.gz, and runs no network."""
    settings = options.load(config, assignments, output=output, outputs=outputs, series=series)
    if not (delete or keep_largest or rename):
        raise UsageError("Say what to change: --delete, --keep-largest or --rename. Each can be repeated.")
    for pair in rename or ():
        if "=" not in pair:
            raise UsageError(f'--rename needs the old name and the new one, such as "lesion=cyst", not {pair!r}.')

    from ..editing import edits
    from ..editing.structures import Structures, result_of, structures_of
    from ..outputs.given import given_result
    from ..runtime.job import save_timed
    from ..runtime.reading import ScanInput, read_scan

    path, label_map, written = destination_for(scan, settings.output, "edit")
    began = time.perf_counter()
    volume, origin, _ = read_scan(ScanInput(path), settings)
    given = given_result(volume, origin, labels, names)
    for warning in given.warnings:
        log.warning("%s: %s", volume, warning)

    structures: Structures = structures_of(given)
    for name in delete or ():
        structures = edits.delete(structures, edits.require(structures, name), settings.classes)
    for name in keep_largest or ():
        structures = edits.keep_largest_piece(structures, edits.require(structures, name), volume.voxels.shape)
    for pair in rename or ():
        old, _, new = pair.partition("=")
        structures = edits.rename(structures, edits.require(structures, old), new, settings.classes)
    return answer_for(save_timed(result_of(structures, volume, origin), label_map, written, began), label_map)
