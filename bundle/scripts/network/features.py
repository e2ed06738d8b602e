"""VISTA3D as a function from a window to features, apart from any prompt.

A class's logit is the dot product of the features with a vector that does not depend on the image. So one static
network serves every prompt, and windows can be blended before any class is chosen.
"""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..common.errors import ResourceError

Branch = Literal["classes", "clicks"]


class Level(nn.Module):
    """One resolution of the U, with all the coarser ones inside it. (1, C, X, Y, Z) in and out."""

    def __init__(self, encoder: Sequence[Any], decoder: Sequence[Any]) -> None:
        """Both lists run from this resolution to the coarsest, which has no decoder stage."""
        super().__init__()
        self.encode: nn.Sequential = encoder[0]["blocks"]
        self.bottom = not decoder
        if not self.bottom:
            self.down: nn.Conv3d = encoder[0]["downsample"]
            self.inner = Level(encoder[1:], decoder[1:])
            self.up: nn.ConvTranspose3d = decoder[0]["upsample"].deconv
            self.decode: nn.Sequential = decoder[0]["blocks"]

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.encode(x)
        if not self.bottom:
            y = self.decode(self.up(self.inner(self.down(y))) + y)
        return y


class FeatureNet(nn.Module):
    """(1, 1, X, Y, Z) to (1, C, X, Y, Z), out of the modules of a MONAI `VISTA3D`, which it shares."""

    def __init__(self, network: Any, branch: Branch) -> None:
        super().__init__()
        unet, classes = network.image_encoder, branch == "classes"
        decoder = list(unet.up_layers_auto if classes else unet.up_layers)[::-1]
        self.stem: nn.Conv3d = unet.encoder.conv_init
        self.top = Level(list(unet.encoder.layers), decoder)
        self.head: nn.Conv3d = decoder[0]["head"]
        self.refine = nn.Sequential(*(block.layer for block in network.class_head.image_post_mapping if classes))
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        features: Tensor = self.refine(self.head(self.top(self.stem(x))))
        return features


class ChannelsLast(nn.Module):
    """Runs a module on (X, Y, Z, C), the layout of the kernels and the blend. The result has the input's type."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        # Left channels last, PyTorch's instance norm would change the layout around every convolution.
        dtype, layout = next(self.parameters()).dtype, torch.contiguous_format
        y: Tensor = self.module(x[None].permute(0, 4, 1, 2, 3).to(dtype, memory_format=layout))
        return y.permute(0, 2, 3, 4, 1).squeeze(0).to(x.dtype)


def class_vectors(network: Any, class_ids: Sequence[int]) -> Tensor:
    """(classes, C) float32, whose products with the features are the logits."""
    head = network.class_head
    ids = torch.tensor(class_ids, device=head.class_embeddings.weight.device)
    vectors: Tensor = head.mlp(head.class_embeddings(ids[:, None]))[:, 0]
    if not vectors.isfinite().all():
        raise ResourceError("The checkpoint's class head holds NaN or infinity. Use another checkpoint.")
    return vectors
