"""Save the demo's weights as an ordinary PyTorch checkpoint, in as few bytes as they need."""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path

import torch

from ..common.atomic import replacing

_CLICK_DECODER = "image_encoder.up_layers."
_CLASS_DECODER = "image_encoder.up_layers_auto."
_MOST_FP16_WEIGHTS = 4096
"""A tensor with more weights is saved as FP8. Those are the convolutions, whose sums average out the rounding."""


def save_checkpoint(state: Mapping[str, torch.Tensor], path: Path) -> None:
    """Save a `vista3d_demo` network's state. Its click decoder becomes the class decoder, which is stored once."""
    own = {name: tensor for name, tensor in state.items() if not name.startswith(_CLICK_DECODER)}
    large = {name: tensor for name, tensor in own.items() if tensor.numel() > _MOST_FP16_WEIGHTS}
    small = {name: tensor for name, tensor in own.items() if name not in large}
    packed = _in_one_buffer(large, torch.float8_e4m3fn) | _in_one_buffer(small, torch.float16)
    saved = io.BytesIO()
    torch.save({name: packed[name.replace(_CLICK_DECODER, _CLASS_DECODER)] for name in state}, saved)
    # torch.save writes a zip without compression, and torch.load reads one with it too.
    with zipfile.ZipFile(saved) as plain, replacing(path) as temporary, zipfile.ZipFile(temporary, "w") as compressed:
        for member in plain.infolist():
            compressed.writestr(member, plain.read(member), zipfile.ZIP_DEFLATED, compresslevel=9)


def _in_one_buffer(tensors: Mapping[str, torch.Tensor], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """The tensors as views of one buffer of `dtype`. That spares the file a header for each of them."""
    buffer = torch.cat([tensor.flatten() for tensor in tensors.values()]).to(dtype)
    parts = buffer.split_with_sizes([tensor.numel() for tensor in tensors.values()])
    return {name: part.view(tensor.shape) for (name, tensor), part in zip(tensors.items(), parts, strict=True)}
