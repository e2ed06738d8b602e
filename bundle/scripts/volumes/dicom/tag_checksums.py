"""Compare the tags of frames through checksums, which are small and give away no tag's text.

A frame's checksums are packed into bytes as 64-bit numbers: the tag in the high half, a CRC of its value in the low.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

_PACKED = np.dtype("<u8")


def pack(checksums: Mapping[int, int]) -> bytes:
    """Pack {tag: CRC of its value}."""
    return np.array([tag << 32 | crc for tag, crc in checksums.items()], _PACKED).tobytes()


def unpack(packed: bytes) -> set[int]:
    """One number for each tag with its value."""
    return set(np.frombuffer(packed, _PACKED).tolist())


def tag_of(checksum: int) -> int:
    """The tag that one of `unpack`'s numbers is for."""
    return checksum >> 32


def varying_tags(frames: Sequence[bytes]) -> Iterator[list[int]]:
    """For each tag that is not the same in all frames, yield its checksum in every frame, or 0 where it is absent."""
    if len(set(frames)) < 2:
        return
    entries = np.frombuffer(b"".join(frames), _PACKED)
    owners = np.repeat(np.arange(len(frames)), [len(packed) // _PACKED.itemsize for packed in frames])
    distinct, counts = np.unique(entries, return_counts=True)
    tags = entries >> 32
    for tag in np.unique(distinct[counts < len(frames)] >> 32):
        column = np.zeros(len(frames), _PACKED)
        column[owners[tags == tag]] = entries[tags == tag]
        yield column.tolist()
