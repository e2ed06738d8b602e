"""A structure's voxels as sparse blocks of bits, so that an edit costs what it touches and not the whole scan."""

import base64
import itertools
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..volumes.slabs import Box

SIDE = 32
"""A block is a cube of this many voxels a side. Its bits run along the first index fastest, lowest bit first."""
_BLOCK_BYTES = SIDE**3 // 8

BlockIndex = tuple[int, ...]
"""The indices of a block's first voxel, divided by `SIDE`."""


@dataclass(frozen=True)
class Mask:
    """A set of voxels, with the operators `|`, `&`, `^` and `-`. It never changes, so masks share their blocks."""

    blocks: Mapping[BlockIndex, int] = field(default_factory=dict)
    """The bits of each block that has any."""

    @staticmethod
    def of(inside: NDArray[np.bool_], corner: Sequence[int] = (0, 0, 0)) -> "Mask":
        """The true voxels of an (X, Y, Z) array, whose first voxel has the indices `corner` in the scan."""
        return Mask({index: _pack(block) for index, block in _filled_blocks(inside, corner)})

    @staticmethod
    def by_label(labels: NDArray[Any]) -> dict[int, "Mask"]:
        """The mask of each id above 0 in an (X, Y, Z) label map."""
        found: dict[int, dict[BlockIndex, int]] = defaultdict(dict)
        for index, block in _filled_blocks(labels, (0, 0, 0)):
            for class_id in np.flatnonzero(np.bincount(block.ravel("F"))).tolist():
                if class_id:
                    found[class_id][index] = _pack(block == class_id)
        return {class_id: Mask(blocks) for class_id, blocks in found.items()}

    @staticmethod
    def decode(encoded: Mapping[str, Any]) -> "Mask":
        """The reverse of `encode`."""
        bits = zlib.decompress(base64.b64decode(encoded["bits"]))
        blocks = (bits[start : start + _BLOCK_BYTES] for start in range(0, len(bits), _BLOCK_BYTES))
        pairs = zip(encoded["blocks"], blocks, strict=True)
        return Mask({tuple(index): int.from_bytes(block, "little") for index, block in pairs})

    def encode(self) -> dict[str, Any]:
        """For JSON: `blocks` lists the blocks' indices, and `bits` has their bytes in turn, as zlib in base64."""
        bits = b"".join(block.to_bytes(_BLOCK_BYTES, "little") for block in self.blocks.values())
        return {"blocks": list(self.blocks), "bits": base64.b64encode(zlib.compress(bits, 1)).decode()}

    def __bool__(self) -> bool:
        return bool(self.blocks)

    def __or__(self, other: "Mask") -> "Mask":
        return self._updated({index: self.blocks.get(index, 0) | bits for index, bits in other.blocks.items()})

    def __xor__(self, other: "Mask") -> "Mask":
        return self._updated({index: self.blocks.get(index, 0) ^ bits for index, bits in other.blocks.items()})

    def __and__(self, other: "Mask") -> "Mask":
        shared = self.blocks.keys() & other.blocks.keys()
        return Mask()._updated({index: self.blocks[index] & other.blocks[index] for index in shared})

    def __sub__(self, other: "Mask") -> "Mask":
        return self ^ (self & other)

    @property
    def count(self) -> int:
        """The number of voxels."""
        return sum(bits.bit_count() for bits in self.blocks.values())

    @property
    def nbytes(self) -> int:
        return len(self.blocks) * _BLOCK_BYTES

    def box(self, shape: Sequence[int]) -> Box:
        """The smallest box of whole blocks that holds a mask which is not empty, cut to a scan of this shape."""
        by_axis = zip(*self.blocks, strict=True)
        return tuple(
            slice(min(indices) * SIDE, min((max(indices) + 1) * SIDE, size))
            for indices, size in zip(by_axis, shape, strict=True)
        )

    def paint(self, labels: NDArray[Any], value: int, corner: Sequence[int] = (0, 0, 0)) -> None:
        """Set the mask's voxels to `value` in an array that holds them all, and whose `corner` is a block's."""
        for index, bits in self.blocks.items():
            starts = (i * SIDE - offset for i, offset in zip(index, corner, strict=True))
            target = labels[tuple(slice(start, start + SIDE) for start in starts)]
            inside = _unpack(bits)[tuple(map(slice, target.shape))]
            np.copyto(target, labels.dtype.type(value), where=inside)

    def _updated(self, blocks: Mapping[BlockIndex, int]) -> "Mask":
        if not blocks:
            return self
        return Mask({index: bits for index, bits in {**self.blocks, **blocks}.items() if bits})


def _filled_blocks(values: NDArray[Any], corner: Sequence[int]) -> Iterator[tuple[BlockIndex, NDArray[Any]]]:
    """Each block in which an array that begins at `corner` is not all zero, padded with zeros to a whole cube."""
    spans = []
    for start, size in zip(corner, values.shape, strict=True):
        spans.append(range(start // SIDE, (start + size + SIDE - 1) // SIDE))
    for index in itertools.product(*spans):
        firsts = [i * SIDE - start for i, start in zip(index, corner, strict=True)]
        part = values[tuple(slice(max(first, 0), first + SIDE) for first in firsts)]
        if part.any():
            block = np.zeros((SIDE,) * 3, values.dtype, order="F")
            pads = [max(-first, 0) for first in firsts]
            block[tuple(slice(pad, pad + size) for pad, size in zip(pads, part.shape, strict=True))] = part
            yield index, block


def _pack(block: NDArray[np.bool_]) -> int:
    return int.from_bytes(np.packbits(block.ravel("F"), bitorder="little").tobytes(), "little")


def _unpack(bits: int) -> NDArray[np.bool_]:
    packed = np.frombuffer(bits.to_bytes(_BLOCK_BYTES, "little"), np.uint8)
    return np.unpackbits(packed, bitorder="little").view(np.bool_).reshape((SIDE,) * 3, order="F")
