"""A scan on the working grid, as each pipeline prepares it, and the way back."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from monai.data.meta_tensor import MetaTensor
from monai.transforms.post.dictionary import Invertd
from torch import Tensor

from ..common.errors import InputError
from ..config.settings import EditedTransforms, ModelSettings
from ..volumes.stored import size_text
from ..volumes.volume import Volume
from .geometry import Crop, Reorient, Respace, Step
from .resample import Matrix, Shape, trilinear

HU_RANGE = (-963.8247715525971, 1053.678477684517)
MAX_WORKING_VOXELS = 1_500_000_000


@dataclass(frozen=True, eq=False)
class WorkingGrid:
    image: Tensor
    """(X, Y, Z) float32, as the network takes it."""
    steps: tuple[Step, ...]

    def locate(self, points: Matrix) -> Matrix:
        """(N, 3) voxel indices of the file, as fractional indices of `image`."""
        for step in self.steps:
            points = points @ step.forward[:3, :3].T + step.forward[:3, 3]
        return points

    def restore(self, labels: Tensor) -> Tensor:
        """Labels of `image` on the file's own grid: on the CPU, in Fortran order."""
        for step in reversed(self.steps):
            labels = step.restore(labels)
        stored = labels.permute(2, 1, 0).contiguous()
        if stored.is_cuda:
            stored = torch.empty_like(stored, device="cpu", pin_memory=True).copy_(stored)
        return stored.permute(2, 1, 0)


def prepare(volume: Volume, settings: ModelSettings, device: torch.device) -> WorkingGrid:
    if settings.transforms is not None:
        _respace(volume, settings, volume.affine, volume.voxels.shape)
        return _through_monai(volume, settings.transforms, device)
    return (_zoo if settings.recipe.crops else _research)(volume, settings, device)


def _research(volume: Volume, settings: ModelSettings, device: torch.device) -> WorkingGrid:
    voxels = torch.from_numpy(volume.voxels)
    reorient = Reorient.to_ras(volume.affine, volume.voxels.shape)
    shape = tuple(voxels.shape[axis] for axis in reorient.order)
    respace = _respace(volume, settings, volume.affine @ reorient.backward, shape)
    source = reorient.apply(voxels.to(device))
    image = trilinear(source, respace.backward, respace.shape, lambda hu: _to_unit(hu, *HU_RANGE))
    return WorkingGrid(image, (reorient, respace))


def _zoo(volume: Volume, settings: ModelSettings, device: torch.device) -> WorkingGrid:
    respace = _respace(volume, settings, volume.affine, volume.voxels.shape)
    image = trilinear(torch.from_numpy(volume.voxels).to(device), respace.backward, respace.shape, lambda raw: raw)
    if not (body := image > 0).any():
        raise InputError(f"{volume} has no voxel above 0, so cropping leaves nothing. Check its intensities.")
    crop = Crop.around(body, margin=10)
    image = image[crop.box]
    low, high = np.percentile(image.cpu().numpy(), (1, 99)).tolist() if settings.recipe.ctmr else HU_RANGE
    if low == high:
        raise InputError(f"{volume} holds the value {low:g} almost everywhere. Check that it is a scan.")
    reorient = Reorient.to_ras(respace.affine, tuple(image.shape))
    return WorkingGrid(reorient.apply(_to_unit(image, low, high)).contiguous(), (respace, crop, reorient))


def _to_unit(values: Tensor, low: float, high: float) -> Tensor:
    return (values - low).div_(high - low).clamp_(0, 1)


def _respace(volume: Volume, settings: ModelSettings, affine: Matrix, shape: Shape) -> Respace:
    respace = Respace.to(settings.spacing, affine, shape)
    # A short axis is padded to one window.
    if math.prod(map(max, respace.shape, settings.patch_size)) > MAX_WORKING_VOXELS:
        raise InputError(
            f"{volume} would need a working grid of {size_text(respace.shape)} voxels; the limit is "
            f"{MAX_WORKING_VOXELS:,}. Check the file's voxel size and units, and resample_to_spacing."
        )
    return respace


@dataclass(frozen=True, eq=False)
class _Inverse:
    """Undoes a user's transforms through MONAI."""

    volume: Volume
    invert: Invertd
    prepared: MetaTensor

    @property
    def forward(self) -> Matrix:
        return np.linalg.solve(self.prepared.affine.cpu().numpy(), self.volume.affine).astype(np.float64)

    def restore(self, labels: Tensor) -> Tensor:
        pair: dict[Any, Any] = {self.invert.orig_keys[0]: self.prepared}
        pair[self.invert.keys[0]] = MetaTensor(labels.cpu().float()[None])
        restored: MetaTensor = self.invert(pair)[self.invert.keys[0]]
        in_place = np.allclose(restored.affine.numpy(), self.volume.affine, atol=0.01)
        if restored.shape[1:] != self.volume.voxels.shape or not in_place:
            raise InputError(
                f"MONAI cannot undo transforms_infer: the labels do not return to the grid of {self.volume}. "
                "Use only invertible spatial transforms there."
            )
        return restored.as_tensor()[0].to(labels.dtype)


def _through_monai(volume: Volume, edited: EditedTransforms, device: torch.device) -> WorkingGrid:
    transforms: Any = edited.compose
    key = edited.key
    voxels = torch.tensor(volume.voxels, dtype=torch.float32)[None]
    try:
        prepared = transforms({key: MetaTensor(voxels, affine=torch.tensor(volume.affine))})[key]
    except RuntimeError as error:
        cause = error.__cause__ or error
        raise InputError(f"transforms_infer failed on {volume}: {cause}. Correct the list.") from error
    if not isinstance(prepared, MetaTensor) or prepared.ndim != 4 or len(prepared) != 1:
        raise InputError("transforms_infer must give a (1, X, Y, Z) MetaTensor. Remove the step that changes that.")
    invert = Invertd(f"{key}_labels", transforms, orig_keys=key, nearest_interp=True)
    image = prepared.as_tensor()[0].to(device, torch.float32).contiguous()
    return WorkingGrid(image, (_Inverse(volume, invert, prepared),))
