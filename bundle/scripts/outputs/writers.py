"""The outputs that can be asked for beside the label map."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..common import values
from ..common.atomic import write_json
from ..common.errors import InputError, ResourceError
from ..config.settings import OutputSettings
from ..volumes.formats import NIFTI
from ..volumes.volume import Volume
from ..volumes.write import write_labels
from .statistics import measure, write_table
from .structures import Structure, find_structures
from .viewers import write_itksnap, write_slicer

OUTPUTS = ("masks", "slicer", "itksnap", "statistics", "preview")


def check_settings(output: OutputSettings) -> None:
    values.choice("output_ext", output.ext, NIFTI)
    for kind in output.outputs:
        values.choice("outputs", kind, OUTPUTS)


def write_outputs(
    kinds: Collection[str],
    labels: NDArray[Any],
    volume: Volume,
    names: Mapping[int, str],
    folder: Path,
    *,
    hu: bool = True,
) -> list[Path]:
    """Write the `kinds` of output for (X, Y, Z) labels on the scan's grid into `folder`, and return their files.

    `names` holds the classes that were asked for, by id. `hu` is false for MR. Whatever an earlier run wrote for
    this scan and this one does not replace gets the suffix `.outdated`, so call this even with no `kinds`.
    """
    if unknown := sorted(set(kinds) - set(OUTPUTS)):
        raise InputError(f"There is no output {unknown[0]!r}. Choose from {', '.join(OUTPUTS)}.")
    masks = folder / f"{volume.name}_masks"
    slicer = folder / f"{volume.name}.seg.nrrd"
    itksnap = folder / f"{volume.name}_itksnap.txt"
    statistics = statistics_path(folder, volume.name)
    table = statistics.with_suffix(".csv")
    preview = folder / f"{volume.name}_preview.png"

    structures = find_structures(labels, volume.voxels, names) if kinds else []
    files = {
        "masks": [masks / name for name in _mask_names(structures)],
        "slicer": [slicer],
        "itksnap": [itksnap],
        "statistics": [statistics, table],
        "preview": [preview],
    }
    written = [path for kind in OUTPUTS if kind in kinds for path in files[kind]]
    _retire([*masks.glob("*.nii.gz"), slicer, itksnap, statistics, table, preview], written)

    if "masks" in kinds:
        _write_masks(labels, volume, structures, files["masks"])
    if "slicer" in kinds:
        write_slicer(labels, volume, structures, slicer)
    if "itksnap" in kinds:
        write_itksnap(structures, itksnap)
    if "statistics" in kinds:
        document = measure(structures, volume, names, hu)
        write_json(document, statistics)
        write_table([document], table)
    if "preview" in kinds:
        from .preview import write_preview

        write_preview(labels, volume, structures, preview, hu)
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


def _mask_names(structures: Sequence[Structure]) -> list[str]:
    """File names that are safe everywhere, with the id added where two classes would share one."""
    words = ["_".join(re.findall(r"[^\W_]+", structure.name)) or "class" for structure in structures]
    uses = Counter(word.lower() for word in words)
    return [
        f"{word}.nii.gz" if uses[word.lower()] == 1 else f"{word}-{structure.class_id}.nii.gz"
        for word, structure in zip(words, structures, strict=True)
    ]


def _write_masks(labels: NDArray[Any], volume: Volume, structures: Sequence[Structure], paths: Sequence[Path]) -> None:
    mask = np.zeros(labels.shape, np.uint8, order="F")
    for structure, path in zip(structures, paths, strict=True):
        mask[structure.box] = labels[structure.box] == structure.class_id
        write_labels(mask, volume, path)
        mask[structure.box] = 0
