"""The scans that are timed."""

from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch
from isal import igzip
from torch.nn import functional
from vista3d_trt.scripts.demo.phantom import make_phantom
from vista3d_trt.scripts.segment.geometry import Respace

SHAPE, SPACING = (512, 512, 300), (0.8, 0.8, 1.5)


def load(path: Path) -> tuple[Any, Any]:
    """A NIfTI file's voxels and affine."""
    image: Any = nib.load(path)
    return np.asarray(image.dataobj), image.affine


def save(voxels: Any, affine: Any, path: Path) -> Path:
    nib.save(nib.Nifti1Image(voxels, affine), path)
    return path


def standard(data: Path, folder: Path) -> tuple[Path, Path]:
    """The standard scan and labels to fit to: from the example abdomen in `data`, or else a phantom."""
    if (data / "abdomen_ct.nii.gz").exists():
        ct, truth = (torch.tensor(load(data / f"abdomen_{kind}.nii.gz")[0]).float() for kind in ("ct", "labels"))
        smooth = functional.interpolate(ct[None, None], SHAPE, mode="trilinear")[0, 0]
        noise = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
        hu = (smooth + 10 * noise).round().short().numpy()
        labels = functional.interpolate(truth[None, None], SHAPE, mode="nearest-exact")[0, 0].byte().numpy()
        affine = np.diag([*SPACING, 1])
    else:
        hu, labels, affine = make_phantom(0, shape=SHAPE, spacing=SPACING)
    return save(hu, affine, folder / "standard.nii.gz"), save(labels, affine, folder / "fitting_labels.nii")


def lengthened(scan: Path, times: int, path: Path) -> Path:
    """The scan, repeated along its last axis."""
    voxels, affine = load(scan)
    with igzip.open(path, "wb", compresslevel=1) as stream:
        nib.Nifti1Image(np.concatenate([voxels.T] * times).T, affine).to_stream(stream)
    return path


def small(scan: Path, millimetres: float, path: Path) -> Path:
    """A cube from the scan's middle, to warm up with."""
    voxels, affine = load(scan)
    reach = (millimetres / 2 / nib.affines.voxel_sizes(affine)).astype(int)
    box = tuple(slice(max(size // 2 - n, 0), size // 2 + n) for size, n in zip(voxels.shape, reach, strict=True))
    return save(voxels[box], affine, path)


def shape(scan: Path) -> tuple[int, ...]:
    image: Any = nib.load(scan)
    return tuple(image.shape)


def working_shape(scan: Path) -> tuple[int, ...]:
    image: Any = nib.load(scan)
    return Respace.to((1.5, 1.5, 1.5), image.affine, image.shape).shape
