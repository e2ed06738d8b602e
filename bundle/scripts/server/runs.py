"""The difference between two label maps, in a size that follows what changed."""

import itertools
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

LONGEST = 1 << 15
"""A run starts at each multiple of this, so that its length fits in 16 bits."""
AT_ONCE = 32
"""How many times that is painted at a time."""


@dataclass(frozen=True, eq=False)
class Runs:
    """Stretches of voxels in Fortran order, each with the XOR of its two labels. Doing them twice undoes them."""

    packed: bytes | memoryview = bytes(4)
    """As `schemas.Change` describes. A click's runs mostly alternate between two values, and then take a byte each."""

    @classmethod
    def of(cls, labels: Tensor) -> Self:
        """From zeros to these labels. Only the runs leave their device."""
        flat = labels.permute(2, 1, 0).reshape(-1)
        starts = flat.new_ones(len(flat) + 1, dtype=torch.bool)
        torch.ne(flat[1:], flat[:-1], out=starts[1:-1])
        starts[::LONGEST] = True
        bounds = starts.nonzero()[:, 0]
        lengths, values = bounds.diff(), flat[bounds[:-1]]
        full = (lengths > 255) | (values != values.roll(2))
        full[:2] = True
        count, short = lengths.new_full([1], len(lengths), dtype=torch.int32), lengths.masked_fill(full, 0).byte()
        rows = count, short, lengths[full].short(), values[full]
        return cls(torch.cat([row.view(torch.uint8) for row in rows]).cpu().numpy().data)

    def unpack(self, size: int) -> tuple[NDArray[np.uint16], NDArray[Any]]:
        """Each run's length and value, for labels of `size` bytes."""
        count = int.from_bytes(self.packed[:4], "little")
        short, rest = np.frombuffer(self.packed, np.uint8, count, 4), memoryview(self.packed)[4 + count :]
        full, lengths = np.flatnonzero(short == 0), short.astype(np.uint16)
        lengths[full] = np.frombuffer(rest, np.uint16, len(full))
        given = np.frombuffer(rest, np.uint8 if size == 1 else np.int16, offset=2 * len(full))
        values = np.empty(count, given.dtype)
        for parity in (0, 1):
            own, places = full & 1 == parity, values[parity::2]
            places[:] = given[own].repeat(np.diff(full[own] >> 1, append=len(places)))
        return lengths, values

    def toggle(self, labels: Tensor) -> Tensor:
        """In place. `labels` is in Fortran order."""
        flat, step = labels.permute(2, 1, 0).view(-1), AT_ONCE * LONGEST
        lengths, values = self.unpack(labels.element_size())
        cuts = np.searchsorted(lengths.cumsum(dtype=np.int64), np.arange(0, len(flat) + step, step), side="right")
        for part, (first, stop) in zip(torch.split(flat, step), itertools.pairwise(cuts), strict=True):
            if values[first:stop].any():
                part ^= torch.from_numpy(np.repeat(values[first:stop], lengths[first:stop])).to(part.device)
        return labels
