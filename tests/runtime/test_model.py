"""The loaded model: its weights stay the ones that records name, and nothing makes it hang."""

import hashlib
import os
import sys

import numpy as np
import pytest
from safetensors.torch import save_file
from vista3d_trt import InputError, ResourceError, Vista3d
from vista3d_trt.scripts.network import checkpoint

from tests.networks import fresh_network, save_scan
from tests.verbs import SHAPE, json_in, save_weights, small_settings


def saved(path, seed):
    if path.suffix == ".pt":
        return save_weights(path, seed)
    save_file({key: value.clone() for key, value in fresh_network(seed=seed).state_dict().items()}, path)
    return path


@pytest.mark.parametrize(("suffix", "platform"), [(".pt", "linux"), (".safetensors", "linux"), (".pt", "darwin")])
def test_labels_come_from_the_weights_that_the_record_names(tmp_path, monkeypatch, suffix, platform):
    if platform != sys.platform:
        monkeypatch.setattr(checkpoint, "sys", type("sys", (), {"platform": platform}))
    weights, other = saved(tmp_path / f"a{suffix}", 0), saved(tmp_path / f"b{suffix}", 1)
    digest, scan = hashlib.sha256(weights.read_bytes()).hexdigest(), save_scan(tmp_path / "ct.nii", SHAPE)
    settings = small_settings(tmp_path) | {"infer#ckpt_name": weights}
    expected = Vista3d(**settings).open(scan)
    labels, clicked = expected.segment().labels, expected.click([(9, 9, 9)]).labels
    model = Vista3d(**settings)
    assert model.backend  # Loaded, but no tensor has been used.

    with weights.open("r+b") as file:  # In place, as `cp` does it.
        file.write(other.read_bytes())
    result = model.segment(scan)
    assert np.array_equal(result.labels, labels)
    assert json_in(result.save().with_name("ct_seg.json"))["weights"]["sha256"] == digest
    assert not np.array_equal(Vista3d(**settings).segment(scan).labels, labels)
    os.truncate(weights, 0)
    assert np.array_equal(model.open(scan).click([(9, 9, 9)]).labels, clicked)
    weights.unlink()
    assert np.array_equal(model.segment(scan).labels, labels)


@pytest.mark.skipif(sys.platform != "linux", reason="interrupts the copy that Linux makes")
def test_a_checkpoint_that_changes_while_it_is_read_is_refused_and_then_read_again(tmp_path, monkeypatch):
    model, sendfile = Vista3d(**small_settings(tmp_path)), os.sendfile

    def overwritten_meanwhile(*arguments):
        monkeypatch.undo()
        save_weights(tmp_path / "small.pt", seed=1)
        os.utime(tmp_path / "small.pt", (0, 0))
        return sendfile(*arguments)

    monkeypatch.setattr(os, "sendfile", overwritten_meanwhile)
    with pytest.raises(ResourceError, match="changed while it was loading"):
        assert model.backend
    assert model.backend == "PyTorch on cpu, FP32"


@pytest.mark.parametrize("call", ["segment", "click", "probability"])
def test_a_progress_callback_that_calls_the_model_gets_a_message(model, tmp_path, call):
    scan = model.open(save_scan(tmp_path / "ct.nii", SHAPE))
    calls = {
        "segment": lambda: model.segment(tmp_path / "ct.nii"),
        "click": lambda: scan.click([(9, 9, 9)]),
        "probability": lambda: scan.probability("spleen"),
    }
    with pytest.raises(InputError, match="progress callback called the model"):
        scan.segment(progress=lambda *_: calls[call]())
    backends = []
    assert scan.segment(progress=lambda *_: backends.append(model.backend)).backend == backends[0]
