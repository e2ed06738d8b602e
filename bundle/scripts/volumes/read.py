"""Read a scan in any supported format. Imports neither torch nor MONAI, so it can run while they load."""

import importlib.util
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..common.errors import InputError, ResourceError
from . import metaimage, nrrd
from .dicom.grid import find_grid
from .dicom.series import Contents, NoVolumeError, Series, Survey
from .dicom.survey import choose_series, make_survey
from .filesystem import FileSystem, ZipFileSystem, open_filesystem
from .formats import DICOM_START_BYTES, METAIMAGE, NIFTI, NRRD, SCAN_SUFFIXES, ZIP, named_like_slices, starts_like_dicom
from .geometry import RawVolume, checked_shape, size_in_mm
from .nifti import OnPlanes, check_nifti_header, read_nifti
from .raw import explained
from .values import AIR, to_voxels
from .volume import DicomSource, Source, Volume

__all__ = ["NoVolumeError", "data_files", "read_volume", "stem_of", "survey"]

_THINNEST_SCAN_MM = 1.0
_ONE_FILE = (*NIFTI, *NRRD, *METAIMAGE)


def read_volume(
    path: Path,
    *,
    series: str | Series | None = None,
    expect_hu: bool = True,
    hu_offset: float = 0,
    check_hu: bool = True,
    on_planes: OnPlanes | None = None,
) -> Volume:
    """Read a NIfTI, NRRD or MetaImage file, a DICOM folder or multi-frame file, or a zip of any of these.

    `series` picks one of several DICOM volumes: by number, UID or part of its description, or as `survey` found it.
    `expect_hu` is false for MR and label maps, whose values are left as they are. A CT gets `hu_offset` added to its
    values, and is refused if they then do not look like HU, unless `check_hu` is false.
    `on_planes` follows the reading of a NIfTI file.
    """
    with _reading(path) as fs:
        file = None if isinstance(series, Series) else _one_file(path, fs)
        if file is None:
            raw, source = _read_series(path, fs, series, "CT" if expect_hu else "MR", air=AIR - hu_offset)
        else:
            raw = _read_file(file, fs, on_planes)
            source = Source(path, raw.header)
        return to_volume(raw, stem_of(path), source, expect_hu=expect_hu, hu_offset=hu_offset, check_hu=check_hu)


def to_volume(
    raw: RawVolume, name: str, source: Source, *, expect_hu: bool, hu_offset: float, check_hu: bool
) -> Volume:
    """Rescale and check what a reader has returned. The keywords are those of `read_volume`."""
    called = str(source.path or "the image")
    voxels, warnings = to_voxels(raw, called, expect_hu=expect_hu, hu_offset=hu_offset, check_hu=check_hu)
    thinnest_side = float(size_in_mm(voxels.shape, raw.affine).min())
    if thinnest_side < _THINNEST_SCAN_MM:
        warnings.append(
            f"One side of the scan is only {thinnest_side:.3g} mm. Its spacing or units are probably wrong."
        )
    return Volume(voxels, raw.affine, name, source, (*raw.warnings, *warnings))


def survey(path: Path, modality: str = "CT", files: Sequence[Path] | None = None) -> Survey | None:
    """List the DICOM volumes in a folder at any depth, a zip or a file, from headers alone. None for another format.

    `files` limits a folder to some of those under it.
    """
    with _reading(path) as fs:
        if _one_file(path, fs):
            return None
        found = find_contents(path, fs.files(path) if files is None else list(files), fs)
    return make_survey(path, found, modality, by_folder=path.is_dir())


def check_headers(path: Path, series: str | Series | None = None, modality: str = "CT") -> NDArray[np.float64] | None:
    """Refuse a scan that is absent or empty, or whose headers show that it cannot be read. No voxel is read.

    Returns the size of a DICOM or NIfTI scan along each axis, in millimetres, and None for other formats.
    """
    with _reading(path) as fs:
        file = None if isinstance(series, Series) else _one_file(path, fs)
        if file is None:
            chosen = _find_series(path, fs, series, modality)
            grid = find_grid(path, chosen.stack)
            return size_in_mm(checked_shape(path, (*chosen.tags.size, round(grid.indices[-1]) + 1)), grid.affine)
        if file.name.lower().endswith(NIFTI):
            raw = check_nifti_header(file, fs)
            return size_in_mm(raw.values.shape, raw.affine)
        is_nrrd = file.name.lower().endswith(NRRD)
        with fs.open(file) as stream, explained(file, "NRRD" if is_nrrd else "MetaImage"):
            _, parts = (nrrd.read_header if is_nrrd else metaimage.read_header)(file, stream)
        for part in parts:
            fs.size(part)  # Raises if a data file is missing.
        return None


def stem_of(path: Path) -> str:
    """The stem of a scan's results: the name of its folder, or of its file without the format's suffix."""
    name = Path(os.path.normpath(str(path.absolute()))).name
    for suffix in (*SCAN_SUFFIXES, ".dcm"):
        # What is left names a folder of results, which dots alone cannot do.
        if name.lower().endswith(suffix) and name[: -len(suffix)].strip("."):
            return name[: -len(suffix)]
    return name


def data_files(path: Path) -> list[Path]:
    """The files in which a NRRD or MetaImage header says that its voxels lie. Empty if it cannot be read."""
    name = path.name.lower()
    if name.endswith(NRRD + METAIMAGE):
        with suppress(InputError, OSError, EOFError, ValueError), FileSystem().open(path) as stream:
            return (nrrd.read_header if name.endswith(NRRD) else metaimage.read_header)(path, stream)[1]
    return []


@contextmanager
def _reading(path: Path) -> Iterator[FileSystem]:
    """Open the file system that holds a scan, and turn the system's errors into messages."""
    try:
        if not path.is_dir() and path.stat().st_size == 0:
            raise InputError(f"{path} is empty (0 bytes). Copy or export it again.")
        with open_filesystem(path) as fs:
            yield fs
    except FileNotFoundError as error:
        raise InputError(f"{error.filename or path} does not exist. Check the path of the scan.") from error
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from error
    except MemoryError as error:
        raise ResourceError(f"{path} does not fit in memory. Crop it, or use a machine with more.") from error


def _one_file(path: Path, fs: FileSystem) -> Path | None:
    """The NIfTI, NRRD or MetaImage file that `path` is or holds. None for DICOM."""
    if isinstance(fs, ZipFileSystem):
        files = fs.files(path)
        scans = [file for file in files if file.name.lower().endswith(SCAN_SUFFIXES)]
        if not scans or any(_is_dicom(file, fs) for file in files):
            return None
        if len(scans) > 1 or scans[0].name.lower().endswith(ZIP):
            held = f"{len(scans)} scans or zips" if len(scans) > 1 else "another zip"
            raise InputError(f"{path} holds {held}, not one scan. Unpack it, and give the folder.")
        return scans[0]
    if path.is_dir():
        return None
    if path.name.lower().endswith(_ONE_FILE):
        return path
    if not _is_dicom(path, fs):
        raise InputError(
            f"{path} is not in a supported format. Give a DICOM folder, or a file that ends in one of "
            f"{', '.join(SCAN_SUFFIXES)}."
        )
    return None


def _is_dicom(file: Path, fs: FileSystem) -> bool:
    with fs.open(file) as stream:
        return starts_like_dicom(stream.read(DICOM_START_BYTES))


def _read_file(file: Path, fs: FileSystem, on_planes: OnPlanes | None) -> RawVolume:
    name = file.name.lower()
    if name.endswith(NIFTI):
        return read_nifti(file, fs, on_planes)
    if name.endswith(NRRD):
        return nrrd.read_nrrd(file, fs)
    return metaimage.read_metaimage(file, fs)


def find_contents(path: Path, files: list[Path], fs: FileSystem) -> Contents:
    """Find out what each of the `files` under `path` is. pydicom is needed only if some begin like DICOM."""
    dicom: list[Path] = []
    foreign: list[Path] = []
    unreadable = []
    for file in files:
        try:
            if _is_dicom(file, fs):
                dicom.append(file)
            else:
                foreign.append(file)
        except OSError:
            unreadable.append(file)
    found = Contents()
    if dicom:
        if importlib.util.find_spec("pydicom") is None:
            raise ResourceError(f"Reading {path} as DICOM needs two packages. Run: pip install pydicom imagecodecs")
        from .dicom.headers import find_frames

        found = find_frames(dicom, fs)
    found.damaged += unreadable + named_like_slices(foreign, [frame.path for frame in found.frames])
    if isinstance(fs, ZipFileSystem):
        found.nested += _other_scans(foreign)
    return found


def _other_scans(files: Sequence[Path]) -> list[Path]:
    """The zips and the scans of other formats than DICOM."""
    return [file for file in files if file.name.lower().endswith(SCAN_SUFFIXES)]


def _find_series(path: Path, fs: FileSystem, series: str | Series | None, modality: str) -> Series:
    """The DICOM volume that is meant. Unless `series` comes from a survey, all the headers are read to find it."""
    if isinstance(series, Series):
        return series
    files = fs.files(path)
    contents = find_contents(path, files, fs)
    if path.is_dir():  # Only a cohort's search would take these as scans of their own.
        contents.nested += _other_scans(files)
    whole = make_survey(path, contents, modality, by_folder=False)
    return choose_series(path, whole, series, modality)


def _read_series(
    path: Path, fs: FileSystem, series: str | Series | None, modality: str, air: float
) -> tuple[RawVolume, Source]:
    """Read a DICOM volume. Padding pixels get the value `air`."""
    series = _find_series(path, fs, series, modality)
    from .dicom.volume import read_dicom

    scan = read_dicom(path, series, fs, modality, air)
    return scan.raw, DicomSource(path, series=series, planes=scan.planes, tags=scan.tags)
