"""Turn labels that a person or another tool has made into a `Result`, without running the network."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..anatomy.names import names_from
from ..anatomy.prompts import Prompt
from ..common import values
from ..common.errors import InputError
from ..volumes.label_map import check_same_grid
from ..volumes.volume import DicomSource, Volume
from .edited import edited_in_file
from .label_files.grid import Grid, as_ids
from .label_files.read import NamedLabels, name_array, read_label_file
from .record import Origin
from .recorded_file import find_recorded
from .result import Result
from .same_scan import check_file_is_of


def given_result(volume: Volume, origin: Origin, labels: Any, names: Any = None) -> Result:
    """A result from a file of labels or an (X, Y, Z) array of ids, on the scan's grid.

    `origin` has the settings and the scan's identity, for the result's record. `names` says what the ids mean:
    "vista3d", "totalsegmentator", a file of names or a dictionary. Without it, a file must name its labels in its
    record or its header, and an array has the ids of the model's class table.
    """
    grid = Grid.of(volume)
    given_names = None if names is None else names_from(names)
    edited: set[int] = set()
    if isinstance(labels, str | os.PathLike):
        source = volume.source if isinstance(volume.source, DicomSource) else None
        path = values.path("labels", labels)
        named = read_label_file(path, grid, given_names, source)
        recorded = find_recorded(path)
        check_file_is_of(path, recorded, volume, origin)
        if recorded is not None:
            edited = edited_in_file(recorded, named.names)
    elif isinstance(labels, np.ndarray) and labels.dtype.kind in "buif":
        check_same_grid(labels.shape, volume.affine, volume, "The array of labels")
        ids = as_ids(labels, "The array of labels")
        named = name_array(ids, grid, given_names or origin.settings.classes.names).with_table(given_names or {})
    else:
        raise InputError(
            f"Cannot read labels from a {type(labels).__name__}. Give a label map file or an array of ids."
        )
    return named_result(volume, origin, named, edited)


def named_result(volume: Volume, origin: Origin, labels: NamedLabels, edited: Iterable[int]) -> Result:
    """The result for named labels, as if a prompt had asked for just those. `edited` are the ids a person changed."""
    prompt = Prompt(tuple(labels.names), names=tuple(labels.names.values()), levels=labels.levels)
    warnings = (*volume.warnings, *labels.warnings)
    return Result(
        volume,
        labels.layers,
        prompt,
        origin,
        warnings=warnings,
        colours=labels.colours,
        edited_before=frozenset(edited),
        unused_names=labels.unused_names,
    )
