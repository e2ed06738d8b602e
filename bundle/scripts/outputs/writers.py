"""The outputs that can be asked for beside the label map."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..common import values
from ..common.atomic import write_json
from ..common.errors import ResourceError
from ..config.settings import OutputSettings
from ..volumes.formats import NIFTI
from ..volumes.volume import Volume
from ..volumes.write import write_labels
from .statistics import measure, write_table
from .structures import Labelled
from .viewers import write_itksnap, write_slicer


@dataclass(frozen=True)
class Writer:
    files: Callable[[Labelled], list[str]]
    """The names of its files, from the result's folder. With none, `write` is not called."""
    write: Callable[..., None]
    """Takes the labelled scan, and then the path of each file."""
    check: Callable[[Volume], object] = lambda _: None
    """Runs before the network, and raises if this output cannot be had for that scan."""


def check_settings(output: OutputSettings) -> None:
    values.choice("output_ext", output.ext, NIFTI)
    for kind in output.outputs:
        values.choice("outputs", kind, WRITERS)


def check_outputs(kinds: Collection[str], volume: Volume) -> None:
    for kind in kinds:
        WRITERS[values.choice("outputs", kind, WRITERS)].check(volume)


def write_outputs(kinds: Collection[str], scan: Labelled, folder: Path) -> list[Path]:
    """Write the `kinds` of output into `folder`, and return their files.

    Whatever an earlier run wrote for this scan and this one does not replace gets the suffix `.outdated`, so call this
    even with no `kinds`.
    """
    files = {kind: [folder / name for name in WRITERS[kind].files(scan)] for kind in WRITERS if kind in kinds}
    written = [path for paths in files.values() for path in paths]
    others = [folder / name for kind, writer in WRITERS.items() if kind != "masks" for name in writer.files(scan)]
    _retire([*(folder / f"{scan.volume.name}_masks").glob("*.nii.gz"), *others], written)
    for kind, paths in files.items():
        if paths:
            WRITERS[kind].write(scan, *paths)
    return written


def statistics_path(folder: Path, stem: str) -> Path:
    """A scan's statistics JSON, from which `statistics.write_cohort_table` makes a cohort's table."""
    return folder / f"{stem}_statistics.json"


def _retire(earlier: Sequence[Path], replaced: Collection[Path]) -> None:
    """Before anything is written, so that a run that fails midway leaves no mix of two results."""
    for path in filter(Path.is_file, earlier):
        try:
            if path in replaced:
                path.unlink()
            else:
                path.replace(path.with_name(f"{path.name}.outdated"))
        except OSError as error:
            raise ResourceError(
                f"Cannot set aside {path}, an earlier result: {error.strerror}. Remove it, or choose another folder."
            ) from error


def _named(*endings: str) -> Callable[[Labelled], list[str]]:
    return lambda scan: [scan.volume.name + ending for ending in endings]


def _mask_names(scan: Labelled) -> list[str]:
    """File names that are safe everywhere, with the id added where two classes would share one."""
    words = ["_".join(re.findall(r"[^\W_]+", structure.name)) or "class" for structure in scan.structures]
    uses = Counter(word.lower() for word in words)
    return [
        f"{scan.volume.name}_masks/{word if uses[word.lower()] == 1 else f'{word}-{structure.class_id}'}.nii.gz"
        for word, structure in zip(words, scan.structures, strict=True)
    ]


def _write_masks(scan: Labelled, *paths: Path) -> None:
    mask = np.zeros(scan.labels.shape, np.uint8, order="F")
    for structure, path in zip(scan.structures, paths, strict=True):
        mask[structure.box] = scan.labels[structure.box] == structure.class_id
        write_labels(mask, scan.volume, path)
        mask[structure.box] = 0


def _write_statistics(scan: Labelled, document: Path, table: Path) -> None:
    measured = measure(scan)
    write_json(measured, document)
    write_table([measured], table)


def _write_preview(scan: Labelled, path: Path) -> None:
    from .preview import write_preview

    write_preview(scan.labels, scan.volume, scan.structures, path, scan.hu)


WRITERS = {
    "masks": Writer(_mask_names, _write_masks),
    "slicer": Writer(
        _named(".seg.nrrd"), lambda scan, path: write_slicer(scan.labels, scan.volume, scan.structures, path)
    ),
    "itksnap": Writer(_named("_itksnap.txt"), lambda scan, path: write_itksnap(scan.structures, path)),
    "statistics": Writer(_named("_statistics.json", "_statistics.csv"), _write_statistics),
    "preview": Writer(_named("_preview.png"), _write_preview),
}
