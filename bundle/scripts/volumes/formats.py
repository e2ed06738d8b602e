"""Recognise each format, by its suffix or its first bytes."""

import re
from pathlib import Path

NIFTI = (".nii.gz", ".nii")
NRRD = (".nrrd", ".nhdr")
METAIMAGE = (".mha", ".mhd")
ZIP = ".zip"
SCAN_SUFFIXES = (*NIFTI, *NRRD, *METAIMAGE, ZIP)
LABEL_SUFFIXES = (*NIFTI, ".nrrd", ".mha")
DICOM_START_BYTES = 132

_SLICE_SUFFIXES = (".dcm", ".dicom", ".ima")
_DICOM_START = re.compile(
    rb"(.{128})?DICM"
    # With no preamble, the first tag is of group 2 or 8. Its type follows it, or else its short length.
    rb"|[\x02\x08]\0.\0([A-Z]{2}|.\0\0\0)"
    rb"|\0\x08\0.[A-Z]{2}",
    re.DOTALL,
)


def starts_like_dicom(start: bytes) -> bool:
    """Whether a file's first `DICOM_START_BYTES` are those of DICOM, with or without its preamble."""
    return _DICOM_START.match(start) is not None


def is_dicom(file: Path) -> bool:
    """Whether a file begins like DICOM. This needs no pydicom, which is an extra."""
    with file.open("rb") as stream:
        return starts_like_dicom(stream.read(DICOM_START_BYTES))


def named_like_slices(files: list[Path], slices: list[Path]) -> list[Path]:
    """Those of the `files` that are named like the `slices`, or like any DICOM file.

    A slice that was emptied, overwritten or compressed has only its name left to show what it was.
    """
    patterns = set(map(_pattern, slices))
    visible = (file for file in files if not file.name.startswith("."))
    return [file for file in visible if _pattern(file) in patterns or _pattern(file)[1].endswith(_SLICE_SUFFIXES)]


def _pattern(file: Path) -> tuple[Path, str]:
    """A file's folder, and its name with every number as 0 and without the suffix of a compression or download."""
    name = re.sub(r"\.(gz|bz2|xz|part|crdownload)$", "", file.name.lower())
    return file.parent, re.sub(r"\d+", "0", name)
