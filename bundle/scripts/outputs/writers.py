"""The table of outputs that can be asked for beside the label map.

The command's help reads this table, so each writer's module is imported only when it is used.
"""

import importlib.util
import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..common import values
from ..common.errors import ResourceError
from ..volumes.formats import LABEL_SUFFIXES

if TYPE_CHECKING:
    from ..config.settings import OutputSettings
    from ..volumes.volume import Volume
    from .structures import Labelled


@dataclass(frozen=True)
class Writer:
    """One kind of output."""

    files: Callable[["Labelled"], list[str]]
    """The names of its files, from the result's folder. With none, `write` is not called."""
    write: Callable[..., None]
    """Takes the labelled scan, and then the path of each file."""
    check: Callable[["Volume"], list[str]] = lambda _: []
    """Runs before the network. Raises if this output cannot be had for that scan, or else returns warnings."""
    title: str = ""
    """What menus call it."""


def check_settings(output: "OutputSettings") -> None:
    """Refuse an unknown output or format of the label map."""
    values.choice("output_ext", output.ext, LABEL_SUFFIXES)
    for kind in output.outputs:
        values.choice("outputs", kind, [*WRITERS, "report"])


def check_outputs(kinds: Collection[str], volume: "Volume") -> list[str]:
    """Raise if one of these outputs cannot be had for this scan, or else return the warnings about them."""
    writers = [WRITERS[values.choice("outputs", kind, WRITERS)] for kind in per_scan(kinds)]
    return list(dict.fromkeys(warning for writer in writers for warning in writer.check(volume)))


def per_scan(kinds: Collection[str]) -> list[str]:
    """The outputs that each scan gets. A cohort's `report` is made of their statistics and previews."""
    if "report" in kinds:
        return sorted({*kinds, "statistics", "preview"} - {"report"})
    return sorted(set(kinds))


def write_outputs(kinds: Collection[str], scan: "Labelled", folder: Path) -> list[Path]:
    """Write the `kinds` of output into `folder`, which is empty, and return their files."""
    written: list[Path] = []
    for kind, writer in WRITERS.items():
        if kind in per_scan(kinds) and (paths := [folder / name for name in writer.files(scan)]):
            writer.write(scan, *paths)
            written += paths
    return written


def _named(*endings: str) -> Callable[["Labelled"], list[str]]:
    """Files that are called after the scan."""
    return lambda scan: [scan.volume.name + ending for ending in endings]


def _named_unless_empty(ending: str) -> Callable[["Labelled"], list[str]]:
    """A file that is called after the scan, in a format that needs at least one structure."""
    return lambda scan: [scan.volume.name + ending] if scan.structures else []


def file_stem(name: str, class_id: int | None = None) -> str:
    """A structure's name as a file name that is safe everywhere, with no suffix. A `class_id` is added at the end."""
    stem = "_".join(re.findall(r"[^\W_]+", name))[:60] or "class"
    return stem if class_id is None else f"{stem}-{class_id}"


def _one_for_each_structure(scan: "Labelled", folder: str, suffix: str) -> list[str]:
    """The structures' file names, with the id added where two classes would share one."""
    stems = [file_stem(structure.name) for structure in scan.structures]
    uses = Counter(stem.lower() for stem in stems)
    names = []
    for stem, structure in zip(stems, scan.structures, strict=True):
        distinct = stem if uses[stem.lower()] == 1 else file_stem(structure.name, structure.class_id)
        file = values.file_name("A structure's file name", distinct + suffix)
        names.append(f"{scan.volume.name}_{folder}/{file}")
    return names


def _mask_files(scan: "Labelled") -> list[str]:
    return _one_for_each_structure(scan, "masks", ".nii.gz")


def _mesh_files(scan: "Labelled") -> list[str]:
    return _named_unless_empty("_meshes.glb")(scan) + _one_for_each_structure(scan, "meshes", ".stl")


def _write_masks(scan: "Labelled", *paths: Path) -> None:
    from .masks import write_masks

    write_masks(scan, *paths)


def _write_slicer(scan: "Labelled", path: Path) -> None:
    from .slicer import write_slicer

    write_slicer(scan.volume, scan.structures, path)


def _write_itksnap(scan: "Labelled", path: Path) -> None:
    from .itksnap import write_itksnap

    write_itksnap(scan.structures, path)


def _write_statistics(scan: "Labelled", document: Path, table: Path) -> None:
    from .statistics import write_statistics

    write_statistics(scan, document, table)


def _write_preview(scan: "Labelled", path: Path) -> None:
    from .preview import write_preview

    write_preview(scan, path)


def _write_meshes(scan: "Labelled", *paths: Path) -> None:
    from .meshes import write_meshes

    write_meshes(scan, *paths)


def _write_dicom_seg(scan: "Labelled", path: Path) -> None:
    from .dicom_seg import write_dicom_seg

    write_dicom_seg(scan.volume, scan.structures, path)


def _write_rtstruct(scan: "Labelled", path: Path) -> None:
    from .rtstruct import write_rtstruct

    write_rtstruct(scan.volume, scan.structures, path)


def _check_dicom(volume: "Volume") -> list[str]:
    from .dicom_source import check_source

    return check_source(volume)


def _check_meshes(_: "Volume") -> list[str]:
    if not all(importlib.util.find_spec(package) for package in ("skimage", "trimesh")):
        raise ResourceError("The output meshes needs two more packages. Run: pip install scikit-image trimesh")
    return []


WRITERS = {
    "masks": Writer(_mask_files, _write_masks, title="A mask for each structure"),
    "slicer": Writer(_named(".seg.nrrd"), _write_slicer, title="3D Slicer segmentation"),
    "itksnap": Writer(_named("_itksnap.txt"), _write_itksnap, title="ITK-SNAP labels"),
    "statistics": Writer(_named("_statistics.json", "_statistics.csv"), _write_statistics, title="Statistics"),
    "preview": Writer(_named("_preview.png"), _write_preview, title="Preview picture"),
    "meshes": Writer(_mesh_files, _write_meshes, _check_meshes, "Surface meshes"),
    "dicom_seg": Writer(_named_unless_empty("_seg.dcm"), _write_dicom_seg, _check_dicom, "DICOM Segmentation"),
    "rtstruct": Writer(_named_unless_empty("_rtstruct.dcm"), _write_rtstruct, _check_dicom, "DICOM RT Structure Set"),
}
DICOM_ONLY = frozenset(kind for kind, writer in WRITERS.items() if writer.check is _check_dicom)
"""The outputs that can be made only for a DICOM scan."""
