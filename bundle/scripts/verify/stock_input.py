"""The scan as stock MONAI gets it: from the file, unless its reader or its working grid would spoil the comparison."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data.meta_tensor import MetaTensor

from ..common.logs import log
from ..config.settings import ModelSettings, Settings
from ..segment.geometry import Reorient, monai_shares_our_grid, without_rotation
from ..segment.resample import Matrix
from ..volumes.formats import NIFTI
from ..volumes.values import AIR
from ..volumes.volume import Volume
from .stock import load_image


class StockInput(NamedTuple):
    """A scan for the stock pipeline, and how it was made."""

    image: Any
    """A (1, X, Y, Z) MetaTensor."""
    read_by_monai: bool
    set_upright: bool


def stock_input(path: Path, volume: Volume, settings: Settings) -> StockInput:
    """MONAI reads a NIfTI file that needs no mending. Other formats, and what we correct, would test its readers."""
    image = None
    if path.name.endswith(NIFTI) and not volume.warnings and not settings.scan.hu_offset:
        image = _read_by_monai(path, volume)
    read_by_monai = image is not None
    if image is None:
        image = MetaTensor(torch.tensor(volume.voxels, dtype=torch.float32)[None], affine=torch.tensor(volume.affine))
    upright = _upright_affine(volume, settings.model)
    if upright is not None:
        image.affine = torch.tensor(upright)
    return StockInput(image, read_by_monai, upright is not None)


def _read_by_monai(path: Path, volume: Volume) -> Any:
    """The file as MONAI reads it. None, with a warning, if that is not the volume that we read."""
    image = load_image(path)
    if image.shape[1:] != volume.voxels.shape or not np.allclose(image.affine, volume.affine, atol=1e-3):
        log.warning("MONAI places this file differently in the patient, so stock gets the scan from our reader.")
        return None
    # We turn the padding around the field of view into air.
    planes = zip(image.numpy()[0].T, volume.voxels.T, strict=True)
    if not all(np.allclose(theirs.clip(min=AIR), ours.clip(min=AIR), atol=0.01) for theirs, ours in planes):
        log.warning("MONAI reads other values from this file, so stock gets the scan from our reader.")
        return None
    return image


def _upright_affine(volume: Volume, settings: ModelSettings) -> Matrix | None:
    """The affine with which MONAI makes our working grid. None if it does so with the scan's own."""
    if settings.transforms is not None:  # Both sides run those through MONAI.
        return None
    shape = volume.voxels.shape
    reorient = Reorient.to_ras(volume.affine, shape)
    in_ras = volume.affine @ reorient.backward
    if settings.crops:  # These pipelines resample before they reorient.
        shared = monai_shares_our_grid(settings.spacing, volume.affine, shape)
    else:
        shared = monai_shares_our_grid(settings.spacing, in_ras, tuple(shape[axis] for axis in reorient.order))
    if shared:
        return None
    upright: Matrix = without_rotation(in_ras) @ reorient.forward
    if settings.crops:
        upright[:3, 3] = 0
    return upright
