"""The scans that are timed."""

from functools import cached_property
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch
from isal import igzip
from torch.nn import functional
from vista3d_trt.scripts.demo.phantom import make_phantom
from vista3d_trt.scripts.segment.geometry import Respace

SHAPE = (512, 512, 300)
SPACING = (0.8, 0.8, 1.5)
NOISE_HU = 10


def load(path: Path) -> tuple[Any, Any]:
    """A NIfTI file's voxels and affine."""
    image: Any = nib.load(path)
    return np.asarray(image.dataobj), image.affine


def save(voxels: Any, affine: Any, path: Path) -> Path:
    nib.save(nib.Nifti1Image(voxels, affine), path)
    return path


class StandardScan:
    """The standard scan, from the example abdomen in `data` or else from a phantom. Its files are made on demand."""

    def __init__(self, data: Path, folder: Path) -> None:
        self._data = data
        self._folder = folder
        self.name = "standard" if (data / "abdomen_ct.nii.gz").exists() else "phantom"

    def compressed(self) -> Path:
        """The `.nii.gz` that is timed."""
        path = self._folder / f"{self.name}.nii.gz"
        if not path.exists():
            hu, _, affine = self._arrays
            save(hu, affine, self._folder / "unfinished.nii.gz").rename(path)
        return path

    def for_fitting(self) -> tuple[Path, Path]:
        """The scan and its labels, uncompressed, so that a fit can start while `compressed` is written."""
        hu, labels, affine = self._arrays
        return save(hu, affine, self._folder / "fit_ct.nii"), save(labels, affine, self._folder / "fit_labels.nii")

    @cached_property
    def _arrays(self) -> tuple[Any, Any, Any]:
        """HU, labels and the affine."""
        if self.name == "phantom":
            return make_phantom(0, shape=SHAPE, spacing=SPACING)
        ct, truth = (torch.tensor(load(self._data / f"abdomen_{kind}.nii.gz")[0]).float() for kind in ("ct", "labels"))
        smooth = functional.interpolate(ct[None, None], SHAPE, mode="trilinear")[0, 0]
        noise = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
        hu = (smooth + NOISE_HU * noise).round().short().numpy()
        labels = functional.interpolate(truth[None, None], SHAPE, mode="nearest-exact")[0, 0].byte().numpy()
        return hu, labels, np.diag([*SPACING, 1])


def lengthened(scan: Path, times: int, path: Path) -> Path:
    """The scan, repeated along its last axis."""
    voxels, affine = load(scan)
    with igzip.open(path, "wb", compresslevel=1) as stream:
        nib.Nifti1Image(np.concatenate([voxels.T] * times).T, affine).to_stream(stream)
    return path


def central_cube(scan: Path, millimetres: float, path: Path) -> Path:
    """A cube from the scan's middle, to warm up with."""
    voxels, affine = load(scan)
    reach = (millimetres / 2 / nib.affines.voxel_sizes(affine)).astype(int)
    box = tuple(slice(max(size // 2 - n, 0), size // 2 + n) for size, n in zip(voxels.shape, reach, strict=True))
    return save(voxels[box], affine, path)


def shape(scan: Path) -> tuple[int, ...]:
    image: Any = nib.load(scan)
    return tuple(image.shape)


def working_shape(scan: Path) -> tuple[int, ...]:
    """The scan's shape once it is resampled to 1.5 mm."""
    image: Any = nib.load(scan)
    return Respace.to((1.5, 1.5, 1.5), image.affine, image.shape).shape
