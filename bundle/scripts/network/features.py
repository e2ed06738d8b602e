"""VISTA3D as a function from a window to features, apart from any prompt, in plain PyTorch modules.

A class's logit is the dot product of the features with a vector that does not depend on the image. So one static
network serves every prompt, and windows can be blended before any class is chosen.
"""

import copy
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..common.errors import ResourceError
from .tensors import Network, Weights

Branch = Literal["classes", "clicks"]
Kind = Literal["same", "down", "up"]
"""A 3x3x3 convolution with padding 1: of stride 1, of stride 2, or transposed and of stride 2."""
LEAK = 0.01


def shared(tensor: Tensor) -> nn.Parameter:
    """The tensor as a parameter, in the same memory."""
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, requires_grad=False)


class Conv(nn.Module):
    """A 3x3x3 convolution with no bias."""

    def __init__(self, weight: Tensor, kind: Kind = "same") -> None:
        super().__init__()
        self.weight = shared(weight)
        self.kind = kind

    def forward(self, x: Tensor) -> Tensor:
        if self.kind == "up":
            return functional.conv_transpose3d(x, self.weight, stride=2, padding=1, output_padding=1)
        return functional.conv3d(x, self.weight, stride=2 if self.kind == "down" else 1, padding=1)


class InstanceNorm(nn.Module):
    def __init__(self, affine: Weights | None = None) -> None:
        super().__init__()
        self.weight = shared(affine["weight"]) if affine else None
        self.bias = shared(affine["bias"]) if affine else None

    def forward(self, x: Tensor) -> Tensor:
        return functional.instance_norm(x, weight=self.weight, bias=self.bias)


class Block(nn.Module):
    """The U's residual block, whose norms come before their convolutions."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.norm1, self.norm2 = InstanceNorm(weights / "norm1"), InstanceNorm(weights / "norm2")
        self.conv1, self.conv2 = Conv(weights["conv1.weight"]), Conv(weights["conv2.weight"])
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.conv2(self.relu(self.norm2(self.conv1(self.relu(self.norm1(x))))))
        return y + x


class Refinement(nn.Module):
    """The class head's residual block, whose norms follow their convolutions."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.conv1, self.conv2 = Conv(weights["conv1.conv.weight"]), Conv(weights["conv2.conv.weight"])
        self.norm1, self.norm2 = InstanceNorm(), InstanceNorm()

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv2(functional.leaky_relu(self.norm1(self.conv1(x)), LEAK, inplace=True))
        return functional.leaky_relu(self.norm2(y) + x, LEAK, inplace=True)


class Level(nn.Module):
    """One resolution of the U, with all the coarser ones inside it. (1, C, X, Y, Z) in and out."""

    def __init__(self, encoder: Sequence[Weights], decoder: Sequence[Weights]) -> None:
        """Take the weights of each stage. Both lists run from this resolution to the coarsest, which has no decoder."""
        super().__init__()
        self.encode = nn.Sequential(*map(Block, encoder[0].numbered("blocks")))
        self.bottom = not decoder
        if not self.bottom:
            self.down = Conv(encoder[0]["downsample.weight"], "down")
            self.inner = Level(encoder[1:], decoder[1:])
            self.up = Conv(decoder[0]["upsample.deconv.weight"], "up")
            self.decode = nn.Sequential(*map(Block, decoder[0].numbered("blocks")))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.encode(x)
        if not self.bottom:
            y = self.decode(self.up(self.inner(self.down(y))) + y)
        return y


class FeatureNet(nn.Module):
    """One branch of VISTA3D, from (1, 1, X, Y, Z) to (1, C, X, Y, Z) features. It shares the network's tensors."""

    def __init__(self, network: Network, branch: Branch) -> None:
        super().__init__()
        weights = Weights.of(network)
        classes = branch == "classes"
        unet = weights / "image_encoder"
        decoder = unet.numbered("up_layers_auto" if classes else "up_layers")[::-1]
        self.stem = Conv(unet["encoder.conv_init.weight"])
        self.top = Level(unet.numbered("encoder.layers"), decoder)
        self.head_weight = shared(decoder[0]["head.weight"])
        self.head_bias = shared(decoder[0]["head.bias"])
        blocks = weights.numbered("class_head.image_post_mapping") if classes else []
        self.refine = nn.Sequential(*(Refinement(block / "layer") for block in blocks))
        self.eval()

    @property
    def channels(self) -> int:
        return len(self.head_bias)

    def forward(self, x: Tensor) -> Tensor:
        features: Tensor = self.refine(functional.conv3d(self.top(self.stem(x)), self.head_weight, self.head_bias))
        return features


class ChannelsLast(nn.Module):
    """Runs a module on (X, Y, Z, C), the layout of the kernels and the blend. The result has the input's type."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        # Left channels last, PyTorch's instance norm would change the layout around every convolution.
        dtype = next(self.parameters()).dtype
        y: Tensor = self.module(x[None].permute(0, 4, 1, 2, 3).to(dtype, memory_format=torch.contiguous_format))
        return y.permute(0, 2, 3, 4, 1).squeeze(0).to(x.dtype)


def placed(module: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """A copy of `module` on `device`. Weights that need no conversion are shared, and `module` stays as it is."""
    return copy.deepcopy(module, {id(p): shared(p.detach().to(device).to(dtype)) for p in module.parameters()})


def class_vectors(network: Network, class_ids: Sequence[int]) -> Tensor:
    """The classes' vectors, (classes, C) float32, whose products with the features are the logits."""
    head = Weights.of(network) / "class_head"
    hidden = head.linear("mlp.0", head["class_embeddings.weight"][list(class_ids)])
    vectors = head.linear("mlp.3", functional.gelu(functional.layer_norm(hidden, hidden.shape[1:])))
    if not vectors.isfinite().all():
        raise ResourceError("The checkpoint's class head holds NaN or infinity. Use another checkpoint.")
    return vectors
