"""The data folder that 87bddeb wrote."""

import shutil
from pathlib import Path

STORED = Path(__file__).with_name("server")


def copy_data_folder(target):
    """Copy it, with new times. Four of its scans have the same upload, which is stored only once."""
    shutil.copytree(STORED / "data", target, copy_function=shutil.copy)
    for scan in (target / "scans").iterdir():
        if not any(scan.glob("upload.*")):
            shutil.copy(STORED / "upload.nii.gz", scan)
    return target
