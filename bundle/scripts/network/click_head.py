"""VISTA3D's point head: from a window's features and the points in it to one object's logits.

It attends between a few tokens and every voxel of a half-size grid. The tokens' side is folded into the projections, so
that each attention passes over those voxels twice. That part runs in FP32.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from trt_wrapper.fusion.operators import Operators
from trt_wrapper.kernels.convolution import DOWN, SAME, UP, Filter, Geometry, Problem, Size
from trt_wrapper.kernels.operands import Norm, Operand

from .architecture import HEADS
from .click_prompt import MASK, PADDING
from .tensors import Network, Weights

SPLIT_PARTS = 512


class _ConvolutionAndNorm:
    """A convolution that keeps the channels, and then an instance norm, which takes the convolution's bias away."""

    def __init__(self, geometry: Geometry, weight: Tensor, size: Size, operators: Operators) -> None:
        channels = len(weight)
        self._convolve = operators.convolution(Problem(geometry, size, (channels,), channels))
        self._packed = self._convolve.pack(Filter(weight))
        self._elementwise = operators.elementwise

    def __call__(self, x: Tensor) -> Tensor:
        moments = x.new_zeros(2, x.shape[3], dtype=torch.float64)
        y = self._convolve([Operand(x)], self._packed, moments=moments)
        return self._elementwise.normalise(Operand(y, Norm(moments)), out=y)


class ClickHead:
    """The point head for windows of one size, in two parts: `embed` needs no points, and `predict` does the rest."""

    def __init__(self, network: Network, size: Size, operators: Operators) -> None:
        own = Weights.of(network) / "point_head"
        head = Weights({key: tensor.detach().to(operators.device) for key, tensor in own.tensors.items()})
        self._head = head
        self._size = size
        coarse = DOWN.size_after(size)
        self._down = _ConvolutionAndNorm(DOWN, head["feat_downsample.0.weight"], size, operators)
        self._same = _ConvolutionAndNorm(SAME, head["feat_downsample.3.weight"], coarse, operators)
        self._up = _ConvolutionAndNorm(UP, head["output_upscaling.0.weight"], coarse, operators)
        self._transformer = head / "transformer"
        self._layers = head.numbered("transformer.layers")

        centres = ((torch.arange(side, device=operators.device) + 0.5) / side for side in coarse)
        self._voxel_positions = self._positional_encoding(torch.cartesian_prod(*centres))
        ordinary = torch.cat([head["point_embeddings.0.weight"], head["point_embeddings.1.weight"]])
        special = ordinary + head["special_class_embed.weight"]
        others = [head[f"{name}.weight"] for name in ("mask_tokens", "supported_embed", "zeroshot_embed")]
        self._token_embeddings = torch.cat([ordinary, special, *others, torch.zeros_like(ordinary[:1])])
        """A row for each kind of token."""

    def embed(self, features: Tensor) -> Tensor:
        """A window's (X, Y, Z, C) features, at the half size that the transformer attends to."""
        return self._same(functional.gelu(self._down(features)))

    def predict(self, embedding: Tensor, prompt: Tensor) -> Tensor:
        """(X, Y, Z) float32 logits, for a prompt from `prompt_table`. Nothing here waits for the device."""
        prompt = prompt.to(embedding.device, non_blocking=True)
        head = self._head
        kinds = prompt[:, 0].long()
        is_point = (kinds < MASK)[:, None]
        tokens = self._token_embeddings[kinds] + is_point * self._positional_encoding(prompt[:, 1:])
        padding = prompt.new_zeros(len(prompt)).masked_fill_(kinds == PADDING, -math.inf)

        token, voxels = self._two_way_transformer(tokens, embedding.flatten(0, 2).float(), padding)
        for layer in range(3):
            token = head.linear(f"output_hypernetworks_mlps.layers.{layer}", token.relu() if layer else token)
        fine = functional.gelu(self._up(voxels.to(embedding.dtype).view(embedding.shape)))
        return self._last_convolution(fine, token)

    def _positional_encoding(self, fractions: Tensor) -> Tensor:
        """Fourier features of (N, 3) places, given as fractions of the window."""
        angles = 2 * math.pi * ((2 * fractions - 1) @ self._head["pe_layer.positional_encoding_gaussian_matrix"])
        return torch.cat([angles.sin(), angles.cos()], dim=1)

    def _two_way_transformer(self, prompt: Tensor, voxels: Tensor, padding: Tensor) -> tuple[Tensor, Tensor]:
        """Attend between (tokens, C) and (voxels, C). Returns the mask's token and the voxels.

        The prompt's tokens also serve as their own positional encoding, in all but the first attention.
        `padding` is added to each score for a token: minus infinity hides that token.
        """
        tokens = prompt
        for index, layer in enumerate(self._layers):
            if index == 0:
                tokens = _attend_from_few(layer, "self_attn", tokens, tokens, tokens, padding)
            else:
                positioned = tokens + prompt
                tokens = tokens + _attend_from_few(layer, "self_attn", positioned, positioned, tokens, padding)
            tokens = _layer_norm(layer, "norm1", tokens)

            positioned_voxels = voxels + self._voxel_positions
            update = _attend_from_few(layer, "cross_attn_token_to_image", tokens + prompt, positioned_voxels, voxels)
            tokens = _layer_norm(layer, "norm2", tokens + update)
            update = layer.linear("mlp.linear2", layer.linear("mlp.linear1", tokens).relu())
            tokens = _layer_norm(layer, "norm3", tokens + update)

            name = "cross_attn_image_to_token"
            voxels = _attend_to_few(layer, name, positioned_voxels, tokens + prompt, tokens, padding, skip=voxels)
            voxels = _layer_norm(layer, "norm4", voxels)

        query = tokens[:1] + prompt[:1]
        name = "final_attn_token_to_image"
        update = _attend_from_few(self._transformer, name, query, voxels + self._voxel_positions, voxels)
        return _layer_norm(self._transformer, "norm_final_attn", tokens[:1] + update)[0], voxels

    def _last_convolution(self, x: Tensor, token: Tensor) -> Tensor:
        """The last 3x3x3 convolution, and the product of its output channels with the mask's token.

        The token is folded into the weights, which leaves 27 products for each voxel, summed from its neighbours.
        """
        weight = self._head["output_upscaling.3.weight"]
        bias = self._head["output_upscaling.3.bias"]
        taps = (token @ weight.flatten(1)).view(-1, 27).T.contiguous().to(x.dtype)  # Rows of 27 would be unaligned.
        terms = (taps @ x.flatten(0, 2).T).view(3, 3, 3, *self._size)
        for axis in (-3, -2, -1):
            length = terms.shape[axis] - 1
            total = terms[1].float()
            total.narrow(axis, 1, length).add_(terms[0].narrow(axis, 0, length))
            total.narrow(axis, 0, length).add_(terms[2].narrow(axis, 1, length))
            terms = total
        return terms + token @ bias


def _layer_norm(weights: Weights, name: str, x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[1:], weights[f"{name}.weight"], weights[f"{name}.bias"])


def _by_head(weights: Weights, name: str, x: Tensor) -> Tensor:
    """A projection of (tokens, C), as (heads, tokens, width)."""
    return weights.linear(name, x).view(len(x), HEADS, -1).transpose(0, 1)


def _attend_from_few(
    weights: Weights, name: str, queries: Tensor, keys: Tensor, values: Tensor, padding: Tensor | None = None
) -> Tensor:
    """Attention of few queries to many keys. The keys' bias is the same for all, so the softmax drops it."""
    projected = _by_head(weights, f"{name}.q_proj", queries)
    width = projected.shape[2]
    folded = projected @ weights[f"{name}.k_proj.weight"].view(HEADS, width, -1) / math.sqrt(width)
    scores = folded.flatten(0, 1) @ keys.T
    attention = (scores if padding is None else scores + padding).softmax(1)
    averages = _split_product(attention, values).view(folded.shape)
    heads = averages @ weights[f"{name}.v_proj.weight"].view(HEADS, width, -1).mT
    return weights.linear(f"{name}.out_proj", heads.transpose(0, 1).flatten(1) + weights[f"{name}.v_proj.bias"])


def _split_product(attention: Tensor, values: Tensor) -> Tensor:
    """(few, N) @ (N, C), as a sum over parts of N. One product with so small a result leaves most of a GPU idle."""
    parts = math.gcd(len(values), SPLIT_PARTS)
    by_part = attention.view(len(attention), parts, -1).transpose(0, 1)
    return torch.bmm(by_part, values.reshape(parts, -1, values.shape[1])).sum(0)


def _attend_to_few(
    weights: Weights, name: str, queries: Tensor, keys: Tensor, values: Tensor, padding: Tensor, skip: Tensor
) -> Tensor:
    """Attention of many queries to few keys, plus `skip`."""
    projected = _by_head(weights, f"{name}.k_proj", keys)
    width = projected.shape[2]
    projected = projected / math.sqrt(width)
    folded = projected @ weights[f"{name}.q_proj.weight"].view(HEADS, width, -1)
    biases = projected @ weights[f"{name}.q_proj.bias"].view(HEADS, width, -1) + padding[:, None]
    scores = torch.addmm(biases.flatten(0, 1), folded.flatten(0, 1), queries.T)
    attention = scores.view(HEADS, len(keys), -1).softmax(1)
    # Each head's attention adds up to 1, so each head can carry its share of the output's bias.
    out_weight = weights[f"{name}.out_proj.weight"].T.reshape(HEADS, width, -1)
    outputs = _by_head(weights, f"{name}.v_proj", values) @ out_weight + weights[f"{name}.out_proj.bias"] / HEADS
    return torch.addmm(skip, attention.flatten(0, 1).T, outputs.flatten(0, 1))
