"""Prepares a scan as each pipeline does, on the working grid that the network sees, and maps results back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ..common.errors import InputError
from ..common.memory_limit import check_memory
from ..config.settings import ModelSettings
from ..volumes.geometry import MAX_WORKING_VOXELS, size_text
from ..volumes.slabs import Box
from ..volumes.volume import Volume
from .device import attempt, upload
from .geometry import Crop, GridChange, Reorient, Respace
from .resample import Matrix, Patch, Shape, footprint, nearest, trilinear

HU_RANGE = (-963.8247715525971, 1053.678477684517)
_BYTES_PER_WORKING_VOXEL = 10
"""The image and one class's logits as float32, a label and a mask."""


@dataclass(frozen=True, eq=False)
class WorkingGrid:
    """A resampled scan, and the steps that led there from the file's grid."""

    image: Tensor
    """(X, Y, Z) float32, as the network takes it."""
    steps: tuple[GridChange, ...]

    def locate(self, points: Matrix) -> Matrix:
        """(N, 3) voxel indices of the file, as fractional indices of `image`."""
        for step in self.steps:
            points = points @ step.forward[:3, :3].T + step.forward[:3, 3]
        return points

    def restore(self, values: Tensor) -> Tensor:
        """Map values from the working grid to the file's, by nearest neighbour: on the host, in Fortran order."""
        return on_host(self.undo(Patch.of(values)).whole(), pin=False)

    def undo(self, labels: Patch) -> Patch:
        """Map one box of values from the working grid to the file's, on their own device."""
        for step in reversed(self.steps):
            labels = step.restore(labels)
        return labels

    def sample(self, labels: Tensor, value: int, box: Box) -> Tensor:
        """The mask of `labels == value`, from the file's grid, in the part of `box` that is on the working grid."""
        backward = np.linalg.inv(reduce(np.matmul, [step.forward for step in reversed(self.steps)])).astype(np.float64)
        source = footprint(box, backward, labels.shape)
        patch = Patch(labels[source] == value, tuple(span.start for span in source), labels.shape)
        return nearest(patch, backward, tuple(self.image.shape), box).values


@dataclass(frozen=True, eq=False)
class PaddedImage:
    """An image that is at least one window large."""

    image: Tensor
    inner: Box
    """Where the unpadded image lies in it."""


def inner_box(shape: Sequence[int], patch: Sequence[int]) -> Box:
    """Where an image of `shape` lies once `pad_to_window` has padded it."""
    starts = [max(side - size, 0) // 2 for side, size in zip(patch, shape, strict=True)]
    return tuple(slice(start, start + size) for start, size in zip(starts, shape, strict=True))


def pad_to_window(image: Tensor, patch: Sequence[int], replicate: bool = False) -> PaddedImage:
    """Pad both sides of each axis that is shorter than a window: with zeros, or by repeating the edge."""
    inner = inner_box(image.shape, patch)
    sides = []
    for span, side in zip(reversed(inner), reversed(patch), strict=True):
        sides += [span.start, max(side - span.stop, 0)]
    if any(sides):
        image = functional.pad(image[None], sides, "replicate" if replicate else "constant")[0]
    return PaddedImage(image, inner)


def on_host(values: Tensor, pin: bool) -> Tensor:
    """(X, Y, Z) values in host memory, in Fortran order. With `pin`, a copy from a GPU goes to pinned memory."""
    stored = values.permute(2, 1, 0).contiguous()
    if stored.is_cuda:
        stored = torch.empty_like(stored, device="cpu", pin_memory=pin).copy_(stored)
    return stored.permute(2, 1, 0)


def unsigned(labels: Tensor) -> NDArray[Any]:
    """Host labels as an array of uint8 or uint16. Wide tensors are int16, since PyTorch does little with uint16."""
    return labels.numpy().view(np.uint16) if labels.dtype == torch.int16 else labels.numpy()


def prepare(volume: Volume, settings: ModelSettings, device: torch.device) -> WorkingGrid:
    """Resample and scale a volume as the settings' pipeline does."""
    if settings.transforms is not None:
        _respace(volume, settings, volume.affine, volume.voxels.shape)  # Refuses a grid that is too large.
        from .edited import through_monai

        image, inverse = through_monai(volume, settings.transforms)
        return WorkingGrid(image.to(device, torch.float32).contiguous(), (inverse,))
    if settings.crops:
        return _zoo(volume, settings, device)
    return _research(volume, settings, device)


def rehearse(settings: ModelSettings, device: torch.device) -> None:
    """Use PyTorch's kernels as a scan will, on a tiny one. CUDA loads each at its first use, which takes time."""
    affine = np.diag([*np.divide(settings.spacing, 2), 1])
    volume = Volume(np.zeros((8, 8, 8), np.int16, order="F"), affine, "A rehearsal")

    def work(place: torch.device) -> None:
        grid = _research(volume, settings, place)
        grid.restore(grid.image.byte())
        grid.image.double().sum()  # `FusedNet` checks each window with such a sum.

    attempt(work, device)


def _research(volume: Volume, settings: ModelSettings, device: torch.device) -> WorkingGrid:
    """Scale intensities, reorient, and resample."""
    reorient, respace = research_steps(volume, settings)
    voxels = torch.from_numpy(volume.voxels)

    def read(planes: slice) -> Tensor:
        return scale_hu(reorient.apply(upload(reorient.source_of(voxels, planes), device)).float())

    image = trilinear(read, respace.source_shape, respace.backward, respace.shape, device)
    return WorkingGrid(image, (reorient, respace))


def research_steps(volume: Volume, settings: ModelSettings) -> tuple[Reorient, Respace]:
    """The geometry of the research pipeline, which needs none of the volume's values."""
    reorient = Reorient.to_ras(volume.affine, volume.voxels.shape)
    shape = tuple(volume.voxels.shape[axis] for axis in reorient.order)
    return reorient, _respace(volume, settings, volume.affine @ reorient.backward, shape)


def scale_hu(hu: Tensor) -> Tensor:
    """Hounsfield units as the CT model takes them, from 0 to 1."""
    return _to_unit(hu, *HU_RANGE)


def _zoo(volume: Volume, settings: ModelSettings, device: torch.device) -> WorkingGrid:
    """Resample, crop to the body, scale intensities, and reorient."""
    respace = _respace(volume, settings, volume.affine, volume.voxels.shape)
    voxels = torch.from_numpy(volume.voxels)

    def read(planes: slice) -> Tensor:
        return upload(voxels[..., planes], device).float()

    image = trilinear(read, respace.source_shape, respace.backward, respace.shape, device)
    body = image > 0
    if not body.any():
        raise InputError(f"{volume} has no voxel above 0, so cropping leaves nothing. Check its intensities.")
    kept = Patch.around(body, margin=10)
    crop = Crop(kept.shape, kept.start)
    image = image[kept.box]
    low, high = np.percentile(image.cpu().numpy(), (1, 99)).tolist() if settings.ctmr else HU_RANGE
    if low == high:
        raise InputError(f"{volume} holds the value {low:g} almost everywhere. Check that it is a scan.")
    reorient = Reorient.to_ras(respace.affine, tuple(image.shape))
    return WorkingGrid(reorient.apply(_to_unit(image, low, high)).contiguous(), (respace, crop, reorient))


def _to_unit(values: Tensor, low: float, high: float) -> Tensor:
    """Map `low`...`high` onto 0...1, and clip."""
    return (values - low).div_(high - low).clamp_(0, 1)


def _respace(volume: Volume, settings: ModelSettings, affine: Matrix, shape: Shape) -> Respace:
    """The step to the working grid's spacing, unless that grid would be too large."""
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
