"""Copying large tensors from the host to a GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

STAGE_BYTES = 1 << 24
"""The size of the pinned buffer. Pinning more would take longer than the fewer copies save."""
SMALL_BYTES = 1 << 22
"""A tensor of up to this size is copied plainly, without the threads."""
THREADS = 6

# PyTorch's own threads would take every core, and then all wait for one that has to share its core.
_threads = ThreadPoolExecutor(THREADS, "trt_wrapper-copy")


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy of `tensor` on `device`. If `tensor` is contiguous and on the host, the copy is complete on return.

    CUDA stages host memory on one core, at about 5 GB/s. Here several threads do it, through a pinned buffer.
    """
    if not (tensor.is_cpu and device.type == "cuda" and tensor.is_contiguous() and tensor.nbytes > SMALL_BYTES):
        return tensor.to(device, copy=True)
    copy = torch.empty_like(tensor, device=device)
    stage = torch.empty(STAGE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
    for source, target in zip(_parts(tensor), _parts(copy), strict=True):
        staged = stage[: len(source)]
        list(_threads.map(np.copyto, np.array_split(staged.numpy(), THREADS), np.array_split(source.numpy(), THREADS)))
        target.copy_(staged)  # It must block, since the next part takes the same buffer.
    return copy


def _parts(tensor: Tensor) -> tuple[Tensor, ...]:
    """A contiguous tensor's bytes, in parts that fit the pinned buffer."""
    return torch.split(tensor.view(-1).view(torch.uint8), STAGE_BYTES)
