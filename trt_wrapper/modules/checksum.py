"""The two checks that read whole tensors on each call. On a GPU, neither waits for its result."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
import xxhash

from ..kernels import checksum as kernels
from ..kernels import launch

_ROW = 4096  # words that are summed together first
_BATCH_BYTES = 2**26  # how much is gathered at a time on a GPU


class Checksum:
    """A checksum of all the bytes of some dense tensors on one device. Calling it returns a small int64 tensor there.

    It holds the tensors' memory, and goes on reading that memory even if they are given other data.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._device = tensors[0].device
        spans = [_bytes_of(tensor) for tensor in tensors]
        self._kernel: kernels.ChecksumKernel | None = None
        if _has_kernels(self._device):
            self._spans = spans
            self._kernel = kernels.ChecksumKernel(spans)
        elif self._device.type == "cpu":
            self._arrays = list(map(np.from_dlpack, spans))  # `.numpy()` would forbid resizing the tensors
        else:
            self._batches = _batches(spans)
            rows = max(sum(map(len, batch)) for batch in self._batches) // (4 * _ROW)
            generator = torch.Generator().manual_seed(0)
            factors = torch.randint(2**62, (_ROW + rows,), generator=generator, device="cpu") | 1
            self._column_factors, self._row_factors = torch.split(factors.to(self._device), [_ROW, rows])

    def __call__(self) -> torch.Tensor:
        if self._kernel:
            return self._kernel()
        if self._device.type == "cpu":
            digest = xxhash.xxh3_64()
            for array in self._arrays:
                digest.update(array.data)
            return torch.tensor([digest.intdigest() >> 1], device="cpu")
        return torch.stack([self._weighted_sum(batch) for batch in self._batches])

    def _weighted_sum(self, batch: list[torch.Tensor]) -> torch.Tensor:
        """Each 32-bit word times a random factor for its position, modulo 2**64. So a reordering changes it too."""
        words = torch.cat(batch).view(torch.int32).view(-1, _ROW)
        row_sums = (words * self._column_factors).sum(1)
        return (row_sums * self._row_factors[: len(row_sums)]).sum()


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """A view of the memory from the tensor's first element to its last, whatever its strides."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset()) * tensor.element_size()
    view = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return view.set_(tensor.untyped_storage(), start, (extent * tensor.element_size(),), (1,))


def _batches(spans: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Group the spans by about `_BATCH_BYTES`, and fill each group up with zeros to whole rows."""
    batches: list[list[torch.Tensor]] = [[]]
    size = 0
    for piece in (piece for span in spans for piece in torch.split(span, _BATCH_BYTES)):
        if size >= _BATCH_BYTES:
            batches.append([])
            size = 0
        batches[-1].append(piece)
        size += len(piece)
    return [[*batch, batch[0].new_zeros(-sum(map(len, batch)) % (4 * _ROW))] for batch in batches]


def all_finite(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Whether tensors on one device hold no NaN and no infinity, as a tensor of one element there."""
    floats = [tensor for tensor in tensors if tensor.is_floating_point() and tensor.numel()]
    device = tensors[0].device
    if not floats or (_has_kernels(device) and all(map(kernels.can_check, floats))):
        finite = torch.ones(1, dtype=torch.bool, device=device)
        for tensor in floats:
            kernels.check_finite(tensor, finite)
        return finite
    extremes = [extreme for tensor in floats for extreme in torch.aminmax(tensor)]
    return torch.stack(extremes).isfinite().all().view(1)


@cache
def _has_kernels(device: torch.device) -> bool:
    """Whether our kernels for these checks run on the device. They read each tensor once, in one launch."""
    if device.type != "cuda" or not torch.version.cuda or not kernels.PROGRAM.runs_on(launch.capability(device)):
        return False
    try:
        for name in ("checksum", "check_finite"):
            launch.load(kernels.PROGRAM, name, device)
    except RuntimeError:
        return False
    return True
