"""Runs a user's edited `transforms_infer` through MONAI, and undoes it. Only this module here imports MONAI."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from monai.data.meta_tensor import MetaTensor
from monai.transforms.post.dictionary import Invertd
from torch import Tensor

from ..common.errors import InputError
from ..config.settings import EditedTransforms
from ..volumes.volume import Volume
from .resample import Matrix, Patch


@dataclass(frozen=True, eq=False)
class _Inverse:
    """Undoes a user's transforms through MONAI."""

    volume: Volume
    invert: Invertd
    prepared: MetaTensor

    @property
    def forward(self) -> Matrix:
        return np.linalg.solve(self.prepared.affine.cpu().numpy(), self.volume.affine).astype(np.float64)

    def restore(self, labels: Patch) -> Patch:
        image_key = self.invert.orig_keys[0]
        labels_key = self.invert.keys[0]
        data: dict[Any, Any] = {image_key: self.prepared, labels_key: MetaTensor(labels.whole().cpu().float()[None])}
        restored: MetaTensor = self.invert(data)[labels_key]
        in_place = np.allclose(restored.affine.numpy(), self.volume.affine, atol=0.01)
        if restored.shape[1:] != self.volume.voxels.shape or not in_place:
            raise InputError(
                f"MONAI cannot undo transforms_infer: the labels do not return to the grid of {self.volume}. "
                "Use only invertible spatial transforms there."
            )
        return Patch.of(restored.as_tensor()[0].to(labels.values.dtype))


def through_monai(volume: Volume, edited: EditedTransforms) -> tuple[Tensor, _Inverse]:
    """The (X, Y, Z) image that the transforms make of a volume, and the step that maps labels back."""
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
    return prepared.as_tensor()[0], _Inverse(volume, invert, prepared)
