"""How each format is recognised."""

from pathlib import Path

NIFTI = (".nii.gz", ".nii")
NRRD = (".nrrd", ".nhdr")


def has_dicom_mark(file: Path) -> bool:
    """Needs no pydicom, which is an extra."""
    with file.open("rb") as stream:
        return stream.read(132)[128:] == b"DICM"
