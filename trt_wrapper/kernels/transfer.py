"""Copying large tensors from the host to a GPU."""

import torch
from torch import Tensor

STAGE_BYTES = 1 << 24
"""The size of the pinned buffer. Pinning more would take longer than the fewer copies save."""
SMALL_BYTES = 1 << 20


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy of `tensor` on `device`, made on the current stream.

    CUDA stages host memory on one core, at about 5 GB/s. Here PyTorch's threads do it, through a pinned buffer.
    """
    if not (tensor.is_cpu and device.type == "cuda" and tensor.is_contiguous() and tensor.nbytes > SMALL_BYTES):
        return tensor.to(device, copy=True)
    copy = torch.empty_like(tensor, device=device)
    stage = torch.empty(STAGE_BYTES // tensor.itemsize, dtype=tensor.dtype, pin_memory=True)
    sources, targets = (torch.split(whole.view(-1), len(stage)) for whole in (tensor, copy))
    for source, target in zip(sources, targets, strict=True):
        target.copy_(stage[: len(source)].copy_(source))
    return copy
