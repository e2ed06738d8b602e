import gzip
import zlib

import numpy as np
import pytest
from vista3d_trt.scripts.volumes.deflate import deflate, gzip_member, zlib_stream


@pytest.mark.parametrize("seed", range(4))
def test_pieces_of_any_length_and_type_join_into_streams_that_zlib_reads(seed):
    random = np.random.default_rng(seed)
    chunks = []
    for length in random.permutation([*range(20), 300, 32_768, 65_536, 200_001]):
        runs = np.repeat(random.integers(0, 3, length), random.integers(1, 2 + 10 * seed, length))
        chunks.append(runs[:length].astype(random.choice(["u1", "u2", "f4"])).data)
    content = b"".join(chunks)
    assert gzip.decompress(b"".join(gzip_member(map(deflate, chunks)))) == content
    assert zlib.decompress(b"".join(zlib_stream(chunks))) == content


def test_the_bytes_do_not_depend_on_where_the_compressor_lies_in_memory():
    data = b"abcdefgh" + b"xyz" * 5 + b"cdefgh12" * 3 + b"abcdef" + bytes(400)
    pieces, taken = set(), []
    for _ in range(10_000):
        pieces.add(deflate(data))
        taken.append(np.empty(2**16, np.uint8))  # The next compressor must lie elsewhere.
    assert len(pieces) == 1
