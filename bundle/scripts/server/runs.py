"""The difference between two label maps, in a size that follows what changed."""

import itertools
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

LONGEST = 1 << 15
"""A run starts at each multiple of this, so that its length fits in 16 bits."""
AT_ONCE = 32
"""How many times that is painted at a time."""


@dataclass(frozen=True, eq=False)
class Runs:
    """Stretches of voxels in Fortran order, each with the XOR of its two labels. Doing them twice undoes them."""

    packed: bytes | memoryview = b""
    """All their lengths as uint16, and then all their values, in the labels' type."""

    @classmethod
    def of(cls, labels: Tensor) -> Self:
        """From zeros to these labels. Only the runs leave their device."""
        flat = labels.permute(2, 1, 0).reshape(-1)
        starts = flat.new_ones(len(flat) + 1, dtype=torch.bool)
        torch.ne(flat[1:], flat[:-1], out=starts[1:-1])
        starts[::LONGEST] = True
        bounds = starts.nonzero()[:, 0]
        rows = bounds.diff().to(torch.int16), flat[bounds[:-1]]
        return cls(torch.cat([row.view(torch.uint8) for row in rows]).cpu().numpy().data)

    def toggle(self, labels: Tensor) -> Tensor:
        """In place. `labels` is in Fortran order."""
        flat, size, step = labels.permute(2, 1, 0).view(-1), labels.element_size(), AT_ONCE * LONGEST
        lengths = np.frombuffer(self.packed, np.uint16, len(self.packed) // (2 + size))
        values = np.frombuffer(self.packed, np.uint8 if size == 1 else np.int16, offset=lengths.nbytes)
        cuts = np.searchsorted(lengths.cumsum(dtype=np.int64), np.arange(0, len(flat) + step, step), side="right")
        for part, (first, stop) in zip(torch.split(flat, step), itertools.pairwise(cuts), strict=True):
            if values[first:stop].any():
                part ^= torch.from_numpy(np.repeat(values[first:stop], lengths[first:stop])).to(part.device)
        return labels
