"""VISTA3D's point head: from a window's features and the points in it to one object's logits.

It attends between a few tokens and every voxel of a half-size grid. The tokens' side is folded into the projections, so
that each attention passes over those voxels twice. That part runs in FP32.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ..kernels.values import IDENTITY, Convolution, Norm, size_after
from .architecture import HEADS, LAST_SUPPORTED
from .operations import Operations, Size
from .tensors import Network, Weights


class ClickHead:
    def __init__(self, network: Network, size: Size, operations: Operations) -> None:
        own = Weights.of(network) / "point_head"
        head = Weights({key: tensor.detach().to(operations.device) for key, tensor in own.tensors.items()})
        self._head, self._size, self._coarse, self._sums = head, size, size_after("down", size), operations.sums
        # Each is followed by an instance norm, which takes its bias away.
        self._down = operations.convolution("down", head["feat_downsample.0.weight"], size)
        self._same = operations.convolution("same", head["feat_downsample.3.weight"], self._coarse)
        self._up = operations.convolution("up", head["output_upscaling.0.weight"], self._coarse)
        self._layers, self._last = head.numbered("transformer.layers"), head / "transformer"

        centres = ((torch.arange(n, device=operations.device) + 0.5) / n for n in self._coarse)
        self._voxel_codes = self._encode(torch.cartesian_prod(*centres))
        kinds = torch.cat([head["point_embeddings.0.weight"], head["point_embeddings.1.weight"]])
        self._kinds = torch.cat([kinds, kinds + head["special_class_embed.weight"]])

    def __call__(
        self, features: Tensor, places: Sequence[Sequence[float]], labels: Sequence[int], prompt_class: int | None
    ) -> Tensor:
        """(X, Y, Z) float32 from (X, Y, Z, C). `places` are voxel indices of the window, and `labels` 0 to 3."""
        head = self._head
        rows = [
            [*((p + 0.5) / n for p, n in zip(place, self._size, strict=True)), label]
            for place, label in zip(places, labels, strict=True)
        ]
        points = torch.tensor(rows).to(features.device, non_blocking=True)
        seen = "supported" if (prompt_class or 0) <= LAST_SUPPORTED else "zeroshot"
        clicked = self._encode(points[:, :3]) + self._kinds[points[:, 3].long()]
        tokens = torch.cat([head["mask_tokens.weight"], clicked, head[f"{seen}_embed.weight"]])

        coarse = self._normalised(self._same, functional.gelu(self._normalised(self._down, features)))
        token, voxels = self._attend(tokens, coarse.flatten(0, 2).float())
        for layer in range(3):
            token = head.linear(f"output_hypernetworks_mlps.layers.{layer}", token.relu() if layer else token)
        fine = functional.gelu(self._normalised(self._up, voxels.to(coarse.dtype).view(coarse.shape)))
        return self._last_convolution(fine, token)

    def _encode(self, shares: Tensor) -> Tensor:
        angles = 2 * math.pi * ((2 * shares - 1) @ self._head["pe_layer.positional_encoding_gaussian_matrix"])
        return torch.cat([angles.sin(), angles.cos()], dim=1)

    def _normalised(self, convolve: Convolution, x: Tensor) -> Tensor:
        y = convolve(x, IDENTITY, None, moments := x.new_zeros(2, x.shape[3], dtype=torch.float64))
        return self._sums.normalise(y, Norm(moments), None, y)

    def _attend(self, codes: Tensor, voxels: Tensor) -> tuple[Tensor, Tensor]:
        """The two-way transformer, on (tokens, C) and (voxels, C). Returns the mask's token and the voxels."""
        tokens = codes
        for index, layer in enumerate(self._layers):
            placed, coded = tokens + codes if index else tokens, voxels + self._voxel_codes
            among = _gather(layer, "self_attn", placed, placed, tokens)
            tokens = _layer_norm(layer, "norm1", tokens + among if index else among)
            found = _gather(layer, "cross_attn_token_to_image", tokens + codes, coded, voxels)
            tokens = _layer_norm(layer, "norm2", tokens + found)
            tokens = _layer_norm(
                layer, "norm3", tokens + layer.linear("mlp.linear2", layer.linear("mlp.linear1", tokens).relu())
            )
            voxels = _layer_norm(
                layer, "norm4", _spread(layer, "cross_attn_image_to_token", coded, tokens + codes, tokens, voxels)
            )
        found = _gather(
            self._last, "final_attn_token_to_image", (tokens + codes)[:1], voxels + self._voxel_codes, voxels
        )
        return _layer_norm(self._last, "norm_final_attn", tokens[:1] + found)[0], voxels

    def _last_convolution(self, x: Tensor, token: Tensor) -> Tensor:
        """The token mixes its outputs into one. So it is 27 products for each voxel, summed from the neighbours."""
        weight, bias = self._head["output_upscaling.3.weight"], self._head["output_upscaling.3.bias"]
        taps = (token @ weight.flatten(1)).view(-1, 27).T.to(x.dtype)
        terms = (taps @ x.flatten(0, 2).T).view(3, 3, 3, *self._size)
        for axis in (-3, -2, -1):
            total, inner = terms[1].float(), terms.shape[axis] - 1
            total.narrow(axis, 1, inner).add_(terms[0].narrow(axis, 0, inner))
            total.narrow(axis, 0, inner).add_(terms[2].narrow(axis, 1, inner))
            terms = total
        return terms + token @ bias


def _layer_norm(weights: Weights, name: str, x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[1:], weights[f"{name}.weight"], weights[f"{name}.bias"])


def _by_head(weights: Weights, name: str, x: Tensor) -> Tensor:
    """A projection of (tokens, C), as (heads, tokens, width)."""
    return weights.linear(name, x).view(len(x), HEADS, -1).transpose(0, 1)


def _gather(weights: Weights, name: str, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Attention of few queries to many keys. The keys' bias is the same for all, so the softmax drops it."""
    asked = _by_head(weights, f"{name}.q_proj", queries)
    width = asked.shape[2]
    probes = asked @ weights[f"{name}.k_proj.weight"].view(HEADS, width, -1) / math.sqrt(width)
    means = ((probes.flatten(0, 1) @ keys.T).softmax(1) @ values).view(probes.shape)
    found = means @ weights[f"{name}.v_proj.weight"].view(HEADS, width, -1).mT
    return weights.linear(f"{name}.out_proj", found.transpose(0, 1).flatten(1) + weights[f"{name}.v_proj.bias"])


def _spread(weights: Weights, name: str, queries: Tensor, keys: Tensor, values: Tensor, skip: Tensor) -> Tensor:
    """Attention of many queries to few keys, plus `skip`."""
    offered = _by_head(weights, f"{name}.k_proj", keys)
    width = offered.shape[2]
    offered = offered / math.sqrt(width)
    probes, biases = (offered @ weights[f"{name}.q_proj.{part}"].view(HEADS, width, -1) for part in ("weight", "bias"))
    shares = torch.addmm(biases.flatten(0, 1), probes.flatten(0, 1), queries.T).view(HEADS, len(keys), -1).softmax(1)
    # Each head's shares add up to 1, so each can carry its part of the bias.
    mixing = weights[f"{name}.out_proj.weight"].T.reshape(HEADS, width, -1)
    gifts = _by_head(weights, f"{name}.v_proj", values) @ mixing + weights[f"{name}.out_proj.bias"] / HEADS
    return torch.addmm(skip, shares.flatten(0, 1).T, gifts.flatten(0, 1))
