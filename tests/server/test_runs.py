import numpy as np
import pytest
import torch
from vista3d_trt.scripts.segment.corrections import Base
from vista3d_trt.scripts.server import runs
from vista3d_trt.scripts.server.runs import Runs

from tests.server.running import expanded


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_runs_hold_exactly_the_labels_and_undo_themselves(place, monkeypatch):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        monkeypatch.setattr(runs, "LONGEST", int(rng.choice([1, 7, 1 << 15])))
        ids = np.array([0, 3, 500, 65535], np.uint16) if seed % 2 else np.array([0, 3, 128, 255], np.uint8)
        labels = np.asfortranarray(rng.choice(ids, rng.integers(1, 14, 3), p=[0.85, 0.05, 0.05, 0.05]))
        tensor = Base.of(labels, bool(seed % 2), torch.device(place)).labels
        found = Runs.of(tensor)
        assert np.array_equal(expanded(found.packed, ids.dtype), labels.ravel("F"))
        assert torch.equal(found.toggle(torch.zeros_like(tensor)), tensor)
        assert not found.toggle(tensor).any()


def test_a_large_even_stretch_takes_few_bytes_and_keeps_its_length():
    labels = torch.full((30, 200, 200), 9, dtype=torch.uint8).permute(2, 1, 0)
    found = Runs.of(labels)
    assert len(found.packed) < 200
    assert np.array_equal(expanded(found.packed, np.uint8), np.full(labels.numel(), 9))
    assert not found.toggle(labels).any()


@pytest.mark.parametrize("gap", [1, 255, 256])
def test_runs_of_two_values_take_a_byte_each_if_they_are_short(gap):
    row = np.tile(np.repeat(np.array([0, 7], np.uint8), [gap, 3]), 100)
    found = Runs.of(labels := torch.tensor(row).view(-1, 1, 1))
    assert len(found.packed) == 4 + 200 + 3 * (2 if gap < 256 else 101)
    assert np.array_equal(expanded(found.packed, np.uint8), row)
    assert not found.toggle(labels).any()
