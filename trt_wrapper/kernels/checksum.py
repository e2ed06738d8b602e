"""The kernels of checksum.cu, on sm_75 and later. Their reference implementations are in modules/checksum.py."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from . import launch
from .nvrtc import SOURCES, Program

THREADS = 256
SPAN_BYTES = 2**16
EXPONENT_MASKS = {
    torch.float16: (0x7C00, 0x7C00 << 16),
    torch.bfloat16: (0x7F80, 0x7F80 << 16),
    torch.float32: (0x7F80 << 16, 0x7F80 << 16),
}
"""The bits of a 32-bit word that are all set where its lower or its upper value is infinite or NaN."""


@dataclass
class ChecksumArguments:
    """A kernel's arguments. They mirror the structure of this name in checksum.cu."""

    spans: Tensor
    checksum: Tensor


@dataclass
class FiniteArguments:
    """A kernel's arguments. They mirror the structure of this name in checksum.cu."""

    values: Tensor
    finite: Tensor
    cells: int
    low_exponent: int
    high_exponent: int


PROGRAM = Program(SOURCES / "checksum.cu", (ChecksumArguments, FiniteArguments))


class ChecksumKernel:
    """A checksum of some uint8 vectors on one device, in one launch. The caller keeps their memory alive."""

    def __init__(self, vectors: Sequence[Tensor]) -> None:
        device = vectors[0].device
        self._kernel = launch.load(PROGRAM, "checksum", device)
        spans = [np.zeros((1, 2), np.int64)]  # Each is an address and a length. A grid needs at least one block.
        for vector in vectors:
            starts = np.arange(0, len(vector), SPAN_BYTES, dtype=np.int64)
            spans.append(np.stack([vector.data_ptr() + starts, np.minimum(SPAN_BYTES, len(vector) - starts)], axis=1))
        self._spans = torch.from_numpy(np.concatenate(spans)).to(device)

    def __call__(self) -> Tensor:
        checksum = self._spans.new_zeros(1)
        self._kernel([len(self._spans)], THREADS, 0, ChecksumArguments(self._spans, checksum))
        return checksum


def can_check(x: Tensor) -> bool:
    """Whether `check_finite` takes this tensor: whole, aligned cells of 16 bytes with no gaps, in any order."""
    whole_cells = x.data_ptr() % 16 == 0 and x.nbytes % 16 == 0 and 0 < x.nbytes // 16 < launch.MAX_VALUES
    dense = x.is_contiguous() or x.permute(x.dim_order()).is_contiguous()
    return x.dtype in EXPONENT_MASKS and whole_cells and dense


def check_finite(x: Tensor, finite: Tensor) -> None:
    """Set the boolean `finite` to False if `x` holds a NaN or an infinity."""
    cells = x.nbytes // 16
    blocks = min(math.ceil(cells / THREADS), 8 * launch.multiprocessors(x.device))
    arguments = FiniteArguments(x, finite, cells, *EXPONENT_MASKS[x.dtype])
    launch.load(PROGRAM, "check_finite", x.device)([blocks], THREADS, 0, arguments)
