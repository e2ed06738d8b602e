"""The outputs that can be asked for beside the label map."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..common import values
from ..common.atomic import write_json
from ..config.settings import OutputSettings
from ..volumes.formats import LABEL_SUFFIXES
from ..volumes.volume import Volume
from ..volumes.write import write_labels
from .dicom_source import check_source
from .itksnap import write_itksnap
from .slicer import write_slicer
from .statistics import measure, write_table
from .structures import Labelled


@dataclass(frozen=True)
class Writer:
    files: Callable[[Labelled], list[str]]
    """The names of its files, from the result's folder. With none, `write` is not called."""
    write: Callable[..., None]
    """Takes the labelled scan, and then the path of each file."""
    check: Callable[[Volume], list[str]] = lambda _: []
    """Runs before the network. Raises if this output cannot be had for that scan, or else returns warnings."""


def check_settings(output: OutputSettings) -> None:
    values.choice("output_ext", output.ext, LABEL_SUFFIXES)
    for kind in output.outputs:
        values.choice("outputs", kind, [*WRITERS, "report"])


def check_outputs(kinds: Collection[str], volume: Volume) -> list[str]:
    """Raise if one of these cannot be had for this scan, or else return the warnings about them."""
    writers = [WRITERS[values.choice("outputs", kind, WRITERS)] for kind in per_scan(kinds)]
    return list(dict.fromkeys(warning for writer in writers for warning in writer.check(volume)))


def per_scan(kinds: Collection[str]) -> list[str]:
    """What each scan gets. A cohort's `report` is made of their statistics and previews."""
    if "report" in kinds:
        return sorted({*kinds, "statistics", "preview"} - {"report"})
    return sorted(set(kinds))


def write_outputs(kinds: Collection[str], scan: Labelled, folder: Path) -> list[Path]:
    """Write the `kinds` of output into `folder`, which is empty, and return their files."""
    written: list[Path] = []
    for kind, writer in WRITERS.items():
        if kind in per_scan(kinds) and (paths := [folder / name for name in writer.files(scan)]):
            writer.write(scan, *paths)
            written += paths
    return written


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
    mask = np.zeros(scan.layers.shape, np.uint8, order="F")
    for structure, path in zip(scan.structures, paths, strict=True):
        mask[structure.box] = structure.mask
        write_labels(mask, scan.volume, path)
        mask[structure.box] = 0


def _write_statistics(scan: Labelled, document: Path, table: Path) -> None:
    measured = measure(scan)
    write_json(measured, document)
    write_table([measured], table)


def _write_preview(scan: Labelled, path: Path) -> None:
    from .preview import write_preview

    write_preview(scan, path)


def _dicom_named(ending: str) -> Callable[[Labelled], list[str]]:
    """Neither format can be empty."""
    return lambda scan: [scan.volume.name + ending] if scan.structures else []


def _write_dicom_seg(scan: Labelled, path: Path) -> None:
    from .dicom_seg import write_dicom_seg

    write_dicom_seg(scan.volume, scan.structures, path)


def _write_rtstruct(scan: Labelled, path: Path) -> None:
    from .rtstruct import write_rtstruct

    write_rtstruct(scan.volume, scan.structures, path)


WRITERS = {
    "masks": Writer(_mask_names, _write_masks),
    "slicer": Writer(_named(".seg.nrrd"), lambda scan, path: write_slicer(scan.volume, scan.structures, path)),
    "itksnap": Writer(_named("_itksnap.txt"), lambda scan, path: write_itksnap(scan.structures, path)),
    "statistics": Writer(_named("_statistics.json", "_statistics.csv"), _write_statistics),
    "preview": Writer(_named("_preview.png"), _write_preview),
    "dicom_seg": Writer(_dicom_named("_seg.dcm"), _write_dicom_seg, check_source),
    "rtstruct": Writer(_dicom_named("_rtstruct.dcm"), _write_rtstruct, check_source),
}
