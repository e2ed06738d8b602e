import json
import struct
import time

import numpy as np
import pytest
from vista3d_trt.scripts.remote import wire
from vista3d_trt.scripts.remote.wire import Decoder, Message, WireError, encode


def decoded(content, step=None, **limits):
    decoder, step = Decoder(**limits), step or len(content)
    for start in range(0, len(content), step):
        decoder.feed(content[start : start + step])
    return decoder.finish()


def framed(header):
    text = json.dumps(header).encode()
    return struct.pack("<I", len(text)) + text


@pytest.mark.parametrize("seed", range(20))
def test_any_arrays_come_back_however_the_bytes_are_cut(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(wire, "SLAB_BYTES", int(rng.choice([37, 256, 1 << 21])))
    arrays = [
        rng.integers(0, rng.choice([2, 250]), rng.integers(0, 12, 3)).astype(dtype, order=rng.choice(["C", "F"]))[
            ::step
        ]
        for dtype, step in zip(rng.choice(["u1", "u2", ">i2", "f4"], 3), (1, 1, -2), strict=True)
    ]
    content = b"".join(encode(Message({"name": "Läsion"}, arrays), wait=bool(seed % 2)))
    message = decoded(content, int(rng.choice([1, 7, 4096])))
    assert message.fields == {"name": "Läsion"}
    for found, sent in zip(message.arrays, arrays, strict=True):
        assert np.array_equal(found, sent) and found.dtype.name == sent.dtype.name and found.flags.f_contiguous


def test_a_slow_link_gets_compressed_slabs(monkeypatch):
    monkeypatch.setattr(wire, "SLAB_BYTES", 10_000)
    pieces = encode(Message({}, [np.zeros((100, 100, 100), np.uint8)]), wait=False)
    sent = [next(pieces) for _ in range(3)]  # The header, and the first slab with its size.
    time.sleep(2 * wire._PAUSE_SECONDS)
    sent.append(next(pieces))
    list(wire._threads.map(int, range(64)))  # Meanwhile the threads catch up.
    assert sum(map(len, [*sent, *pieces])) < 50_000


def test_a_fast_link_waits_for_no_compressing(monkeypatch):
    monkeypatch.setattr(wire, "_PAUSE_SECONDS", 60)
    monkeypatch.setattr(wire, "_threads", None)
    assert sum(map(len, encode(Message({}, [np.zeros((100, 100, 500), np.uint8)]), wait=False))) > 5_000_000


LABELS = b"".join(encode(Message({}, [np.zeros((9, 9, 9), np.uint8)])))
SLAB = LABELS[LABELS.rindex(b"}") + 1 :]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LABELS[:-1], "cut short"),
        (LABELS + b"\0", "after the end"),
        (LABELS[: -len(SLAB) + 4] + b"\xff" * (len(SLAB) - 4), "damaged"),
        (framed({"arrays": [{"shape": [9, 9, 8], "dtype": "uint8"}]}) + SLAB, "wrong size"),
        (framed({"arrays": [{"shape": [9, 9, 10], "dtype": "uint8"}]}) + SLAB, "wrong size"),
        (framed({"arrays": [{"shape": [9000, 9000, 9000], "dtype": "uint8"}]}), "above the server's limit"),
        (framed({"arrays": [{"shape": [9, 9, -9], "dtype": "uint8"}]}), "no valid header"),
        (framed({"arrays": [{"shape": [9, 9, 9], "dtype": "object"}]}), "no valid header"),
        (framed([]), "no valid header"),
        (bytes(4), "no valid header"),
        (b"<html>", "claims"),
    ],
)
def test_what_is_no_message_is_refused(content, message):
    with pytest.raises(WireError, match=message):
        decoded(content, max_bytes=1e9)
