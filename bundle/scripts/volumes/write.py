"""Write a label map as NIfTI, on the grid of its scan."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip
from numpy.typing import DTypeLike, NDArray

from ..common.atomic import replacing
from ..common.errors import InputError
from .formats import NIFTI
from .volume import Volume

_CHUNK_VOXELS = 1 << 20


def write_labels(labels: NDArray[Any], volume: Volume, path: Path, dtype: DTypeLike | None = None) -> None:
    """Write (X, Y, Z) labels atomically with the scan's qform, sform and units, as `dtype` or their own type.

    Labels in Fortran order are not copied.
    """
    name = path.name.lower()
    if not name.endswith(NIFTI):
        raise InputError(f"Cannot write {path}: label maps are NIfTI. End the name in .nii.gz or .nii.")
    if labels.shape != volume.voxels.shape:
        raise ValueError(f"Labels of shape {labels.shape} do not lie on the scan's grid, {volume.voxels.shape}.")
    stored = np.dtype(labels.dtype if dtype is None else dtype)
    if not np.can_cast(labels.dtype, stored) and np.array(top := labels.max()).astype(stored) != top:
        raise InputError(f"Cannot write {path}: label {top} does not fit in {stored}. Choose a wider type.")

    header = volume.header.as_byteswapped("=")
    header.set_data_shape(labels.shape)
    header.set_data_dtype(stored)
    header.set_slope_inter(1, 0)
    header.set_data_offset(header.single_vox_offset)
    flat = labels.ravel(order="F")
    with (
        replacing(path) as temporary,
        temporary.open("wb") as file,
        igzip.IGzipFile("", "wb", 1, file, mtime=0) if name.endswith(".gz") else nullcontext(file) as stream,
    ):
        header.write_to(stream)
        for start in range(0, flat.size, _CHUNK_VOXELS):
            stream.write(flat[start : start + _CHUNK_VOXELS].astype(stored, copy=False).data)
