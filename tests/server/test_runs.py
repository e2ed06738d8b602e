import numpy as np
import pytest
from vista3d_trt.scripts.server import runs
from vista3d_trt.scripts.server.runs import decode_runs, encode_runs

from tests.server.running import expanded


def test_runs_hold_exactly_the_values_at_their_offset(monkeypatch):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        monkeypatch.setattr(runs, "LONGEST", int(rng.choice([1, 7, 1 << 15])))
        ids = np.array([0, 3, 500, 65535], np.uint16) if seed % 2 else np.array([0, 3, 128, 255], np.uint8)
        values = rng.choice(ids, rng.integers(0, 900), p=[0.85, 0.05, 0.05, 0.05])
        before, after = rng.choice([0, 1, 300], 2)
        whole = np.pad(values, (before, after))
        packed = encode_runs(values, before, len(whole))
        assert np.array_equal(expanded(packed, ids.dtype), whole)
        lengths, decoded = decode_runs(packed, ids.dtype)
        assert np.array_equal(decoded.repeat(lengths), whole)


@pytest.mark.parametrize("gap", [1, 255, 256])
def test_runs_of_two_values_take_a_byte_each_if_they_are_short(gap):
    row = np.tile(np.repeat(np.array([0, 7], np.uint8), [gap, 3]), 100)
    assert len(encode_runs(row, 0, len(row))) == 4 + 200 + 3 * (2 if gap < 256 else 101)
