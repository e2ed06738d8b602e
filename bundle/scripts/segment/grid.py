"""A scan on the working grid, as each pipeline prepares it, and the way back."""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..common.errors import InputError
from ..common.memory_limit import check_memory
from ..config.settings import ModelSettings
from ..volumes.geometry import size_text
from ..volumes.slabs import Box
from ..volumes.volume import Volume
from .geometry import Crop, Reorient, Respace, Step
from .resample import Matrix, Patch, Shape, footprint, nearest, trilinear

HU_RANGE = (-963.8247715525971, 1053.678477684517)
MAX_WORKING_VOXELS = 1_500_000_000
_BYTES_PER_WORKING_VOXEL = 10
"""The image and one class's logits as float32, a label and a mask."""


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

    def restore(self, labels: Tensor, pin: bool = False) -> Tensor:
        """Values of `image` on the file's own grid: on the CPU, in Fortran order."""
        return on_host(self.undo(Patch.of(labels)).whole(), pin)

    def undo(self, labels: Patch) -> Patch:
        """A box of values of `image` on the file's own grid, at the cost of that box."""
        for step in reversed(self.steps):
            labels = step.restore(labels)
        return labels

    def sample(self, labels: Tensor, value: int, box: Box) -> Tensor:
        """Where labels on the file's grid have `value`, in as much of `box` as lies in `image`."""
        backward = np.linalg.inv(reduce(np.matmul, [step.forward for step in reversed(self.steps)])).astype(np.float64)
        source = footprint(box, backward, labels.shape)
        patch = Patch(labels[source] == value, tuple(span.start for span in source), labels.shape)
        return nearest(patch, backward, tuple(self.image.shape), box).values


def on_host(values: Tensor, pin: bool) -> Tensor:
    """In Fortran order."""
    stored = values.permute(2, 1, 0).contiguous()
    if stored.is_cuda:
        stored = torch.empty_like(stored, device="cpu", pin_memory=pin).copy_(stored)
    return stored.permute(2, 1, 0)


def unsigned(labels: Tensor) -> NDArray[Any]:
    """PyTorch has few operators for uint16, so wide labels are int16 until they leave."""
    return labels.numpy().view(np.uint16) if labels.dtype == torch.int16 else labels.numpy()


def prepare(volume: Volume, settings: ModelSettings, device: torch.device) -> WorkingGrid:
    if settings.transforms is not None:
        _respace(volume, settings, volume.affine, volume.voxels.shape)
        from .edited import through_monai

        image, inverse = through_monai(volume, settings.transforms)
        return WorkingGrid(image.to(device, torch.float32).contiguous(), (inverse,))
    return (_zoo if settings.crops else _research)(volume, settings, device)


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
    kept = Patch.around(body, margin=10)
    crop, image = Crop(kept.shape, kept.start), image[kept.box]
    low, high = np.percentile(image.cpu().numpy(), (1, 99)).tolist() if settings.ctmr else HU_RANGE
    if low == high:
        raise InputError(f"{volume} holds the value {low:g} almost everywhere. Check that it is a scan.")
    reorient = Reorient.to_ras(respace.affine, tuple(image.shape))
    return WorkingGrid(reorient.apply(_to_unit(image, low, high)).contiguous(), (respace, crop, reorient))


def _to_unit(values: Tensor, low: float, high: float) -> Tensor:
    return (values - low).div_(high - low).clamp_(0, 1)


def _respace(volume: Volume, settings: ModelSettings, affine: Matrix, shape: Shape) -> Respace:
    respace = Respace.to(settings.spacing, affine, shape)
    # A short axis is padded to one window.
    voxels = math.prod(map(max, respace.shape, settings.patch_size))
    if voxels > MAX_WORKING_VOXELS:
        raise InputError(
            f"{volume} would need a working grid of {size_text(respace.shape)} voxels; the limit is "
            f"{MAX_WORKING_VOXELS:,}. Check the file's voxel size and units, and resample_to_spacing."
        )
    needed = volume.voxels.nbytes + _BYTES_PER_WORKING_VOXEL * voxels
    check_memory(volume, needed, f"a working grid of {size_text(respace.shape)} voxels")
    return respace
