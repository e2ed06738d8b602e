"""The networks that the setting `model` can name, as MONAI's names and shapes of their tensors.

Importing MONAI takes longer than a scan, so inference is written against these tensors and not against its modules.
"""

import itertools
from collections.abc import Iterator
from typing import Any

WIDTHS_AND_BLOCKS = {"vista3d_segresnet_d": (48, (1, 2, 2, 4, 4)), "vista3d_demo": (8, (1, 2, 2))}
"""For each network, the channels of its finest level, and the residual blocks of each level."""
CLASSES = 512
"""How many class ids the network has embeddings for."""
LAST_SUPPORTED = 132
"""The point head treats a larger class id as one that it has never seen."""
HEADS = 4
"""The number of attention heads in the point head."""
_MLP_WIDTH = 512
_CUBE = (3, 3, 3)

Shapes = Iterator[tuple[str, tuple[int, ...]]]


def build_network(name: str) -> Any:
    """MONAI's `VISTA3D`, with random weights: the published one, or `vista3d_demo`, a small copy."""
    from monai.networks.nets.segresnet_ds import SegResNetDS2
    from monai.networks.nets.vista3d import VISTA3D, ClassMappingClassify, PointMappingSAM

    width, blocks = WIDTHS_AND_BLOCKS[name]
    return VISTA3D(
        image_encoder=SegResNetDS2(blocks_down=blocks, norm="instance", out_channels=width, init_filters=width),
        point_head=PointMappingSAM(width, n_classes=CLASSES, last_supported=LAST_SUPPORTED),
        class_head=ClassMappingClassify(CLASSES, width),
    )


def tensor_shapes(name: str) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor in that network's `state_dict`."""
    width, blocks = WIDTHS_AND_BLOCKS[name]
    parts = {"image_encoder": _unet(width, blocks), "class_head": _class_head(width), "point_head": _point_head(width)}
    return {f"{part}.{key}": shape for part, shapes in parts.items() for key, shape in shapes}


def _biased(name: str, *shape: int) -> Shapes:
    yield from ((f"{name}.weight", shape), (f"{name}.bias", shape[:1]))


def _block(name: str, width: int) -> Shapes:
    for n in (1, 2):
        yield from (*_biased(f"{name}.norm{n}", width), (f"{name}.conv{n}.weight", (width, width, *_CUBE)))


def _unet(width: int, blocks: tuple[int, ...]) -> Shapes:
    yield "encoder.conv_init.weight", (width, 1, *_CUBE)
    for level, count in enumerate(blocks):
        here = width * 2**level
        stage = len(blocks) - 2 - level  # The decoder counts from the coarse end.
        for block in range(count):
            yield from _block(f"encoder.layers.{level}.blocks.{block}", here)
        if stage < 0:
            return
        yield f"encoder.layers.{level}.downsample.weight", (2 * here, here, *_CUBE)
        for decoder in (f"up_layers.{stage}", f"up_layers_auto.{stage}"):
            yield f"{decoder}.upsample.deconv.weight", (2 * here, here, *_CUBE)
            yield from _block(f"{decoder}.blocks.0", here)
            if level == 0:
                yield from _biased(f"{decoder}.head", here, here, 1, 1, 1)


def _class_head(width: int) -> Shapes:
    yield from (*_biased("mlp.0", width, width), *_biased("mlp.3", width, width))
    yield "class_embeddings.weight", (CLASSES, width)
    for block, n in itertools.product((0, 1), (1, 2)):
        yield f"image_post_mapping.{block}.layer.conv{n}.conv.weight", (width, width, *_CUBE)


def _attention(name: str, width: int, inner: int) -> Shapes:
    for role in "qkv":
        yield from _biased(f"{name}.{role}_proj", inner, width)
    yield from _biased(f"{name}.out_proj", width, inner)


def _point_head(width: int) -> Shapes:
    for name in ("feat_downsample.0", "feat_downsample.3", "output_upscaling.0", "output_upscaling.3"):
        yield from _biased(name, width, width, *_CUBE)
    yield from _biased("mask_downsample", 2, 2, *_CUBE)
    for layer in ("transformer.layers.0", "transformer.layers.1"):
        yield from _attention(f"{layer}.self_attn", width, width)
        for direction in ("token_to_image", "image_to_token"):
            yield from _attention(f"{layer}.cross_attn_{direction}", width, width // 2)
        yield from _biased(f"{layer}.mlp.linear1", _MLP_WIDTH, width)
        yield from _biased(f"{layer}.mlp.linear2", width, _MLP_WIDTH)
        for n in range(1, 5):
            yield from _biased(f"{layer}.norm{n}", width)
    yield from _attention("transformer.final_attn_token_to_image", width, width // 2)
    yield from _biased("transformer.norm_final_attn", width)
    for n in range(3):
        yield from _biased(f"output_hypernetworks_mlps.layers.{n}", width, width)
    yield "pe_layer.positional_encoding_gaussian_matrix", (3, width // 2)
    yield "class_embeddings.weight", (CLASSES, width)
    tokens = ("point_embeddings.0", "point_embeddings.1", "not_a_point_embed", "special_class_embed", "mask_tokens")
    for name in (*tokens, "zeroshot_embed", "supported_embed"):
        yield f"{name}.weight", (1, width)
