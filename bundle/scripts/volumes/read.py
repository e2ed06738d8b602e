"""Read a scan in any supported format. Imports neither torch nor MONAI, so it can run while they load."""

import importlib.util
import os
from pathlib import Path

import numpy as np

from ..common.errors import InputError, ResourceError
from .formats import NIFTI, NRRD, has_dicom_mark
from .nifti import read_nifti
from .stored import Stored
from .values import to_voxels
from .volume import Source, Volume

_THINNEST_SCAN_MM = 1.0


def read_volume(path: Path, *, series: str | None = None, expect_hu: bool = True) -> Volume:
    """Read a NIfTI or NRRD file, a DICOM folder or a multi-frame DICOM file.

    `series` picks one of several DICOM series. `expect_hu` is false for MR, whose values are left as they are.
    """
    try:
        return to_volume(_read_stored(path, series, expect_hu), stem_of(path), path, expect_hu)
    except FileNotFoundError as error:
        raise InputError(f"{error.filename or path} does not exist. Check the path of the scan.") from error
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from error
    except MemoryError as error:
        raise ResourceError(f"{path} does not fit in memory. Crop it, or use a machine with more.") from error


def to_volume(stored: Stored, name: str, path: Path | None, expect_hu: bool) -> Volume:
    voxels, warnings = to_voxels(stored, expect_hu)
    extent = float((np.linalg.norm(stored.affine[:3, :3], axis=0) * voxels.shape).min())
    if extent < _THINNEST_SCAN_MM:
        warnings.append(f"One side of the scan is only {extent:.3g} mm. Its spacing or units are probably wrong.")
    return Volume(voxels, stored.affine, name, Source(path, stored.header), (*stored.warnings, *warnings))


def stem_of(path: Path) -> str:
    """The name that a scan's results are called after: a file's without its format suffix, or a folder's."""
    name = Path(os.path.normpath(path.absolute())).name
    for suffix in (*NIFTI, *NRRD, ".dcm"):
        # What is left names a folder of results, which dots alone cannot do.
        if name.lower().endswith(suffix) and name[: -len(suffix)].strip("."):
            return name[: -len(suffix)]
    return name


def _read_stored(path: Path, series: str | None, expect_hu: bool) -> Stored:
    if not path.is_dir():
        name = path.name.lower()
        if path.stat().st_size == 0:
            raise InputError(f"{path} is empty (0 bytes). Copy or export it again.")
        if name.endswith(NIFTI):
            return read_nifti(path)
        if name.endswith(NRRD):
            from .nrrd import read_nrrd

            return read_nrrd(path)
        if not has_dicom_mark(path):
            raise InputError(
                f"{path} is not in a supported format. Give a NIfTI file (.nii, .nii.gz), "
                "a NRRD file (.nrrd, .nhdr) or a DICOM folder."
            )
    if importlib.util.find_spec("pydicom") is None:
        raise ResourceError(f"Reading {path} as DICOM needs an extra. Run: pip install 'vista3d-trt[dicom]'")
    from .dicom import read_dicom

    return read_dicom(path, series, "CT" if expect_hu else "MR")
