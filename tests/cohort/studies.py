"""Tiny DICOM volumes of which no two are alike, so that each number in a table shows whose it is."""

from pathlib import Path

import numpy as np

from tests.volumes.scans import HU, dicom_slices, save_dicom

SMALL = HU[::3, ::3, ::4]


def voxels(mark):
    return SMALL + np.int16(mark)


def save_series(folder, patient, number=2, mark=0, prefix=None, **tags):
    images = dicom_slices(voxels(mark), PatientID=patient, SeriesNumber=number, **tags)
    return save_dicom(Path(folder), images, prefix or f"{patient}{number}_")
