import logging
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from monai.inferers import sliding_window_inference
from vista3d_trt.scripts.common.errors import Vista3dError
from vista3d_trt.scripts.config.settings import ModelSettings
from vista3d_trt.scripts.network.backend import Backend
from vista3d_trt.scripts.network.runner import FeatureRunner
from vista3d_trt.scripts.network.window import Features
from vista3d_trt.scripts.segment.grid import pad_to_window
from vista3d_trt.scripts.segment.segmenter import Segmenter
from vista3d_trt.scripts.segment.windows import Sweep
from vista3d_trt.scripts.volumes.read import read_volume

from tests.networks import SMALL, agreement, fresh_network, overflowing_network, save_scan, shared_network, smooth_noise
from trt_wrapper.fusion.operators import Operators

CPU = torch.device("cpu")
SETTINGS = ModelSettings(architecture=SMALL, trt=False, device="cpu", patch_size=(16, 16, 16))
IDS = [1, 3, 4, 6]


def toy_features(window):
    """Like instance norm, they depend on exactly where the window lies."""
    return torch.stack([window - window.mean(), window.flip(0, 1, 2) - 0.5, window.cumsum(2).sin()], dim=-1)


TOY = SimpleNamespace(channels=3, prime=lambda: None, features=lambda window: Features.of(toy_features(window)))


@pytest.mark.parametrize("seed", range(24))
def test_any_grid_is_blended_as_monai_blends_it(seed):
    rng = np.random.default_rng(seed)
    shape, patch = rng.integers(1, 26, 3).tolist(), tuple(rng.choice([8, 12, 16], 3).tolist())
    overlap, pipeline = rng.choice([0, 0.25, 0.5, 0.625]).item(), ["research", "zoo"][seed % 2]
    image, vectors = smooth_noise(shape, seed), torch.from_numpy(rng.normal(size=(4, 3))).float()
    options = {"mode": "gaussian"} if pipeline == "research" else {"padding_mode": "replicate"}
    logits = sliding_window_inference(
        image[None, None],
        patch,
        1,
        lambda w: (toy_features(w[0, 0]) @ vectors.T).movedim(3, 0)[None],
        overlap,
        **options,
    )[0]

    padded = pad_to_window(image, patch, replicate=pipeline == "zoo")
    inner = padded.inner
    settings = ModelSettings(architecture=SMALL, patch_size=patch, overlap=overlap, pipeline=pipeline)
    sweep = Sweep(padded.image, TOY, Backend(Operators(CPU, torch.float32)), settings)
    expected = torch.where(logits.amax(0) > 0, torch.tensor(IDS)[logits.argmax(0)], 0)
    assert agreement(sweep.labels([(vectors, torch.tensor(IDS, dtype=torch.uint8))])[0][inner], expected) >= 0.999
    torch.testing.assert_close(sweep.logits(vectors[0])[inner], logits[0], atol=1e-5, rtol=1e-4)


def test_progress_counts_every_window_and_can_end_the_sweep():
    def progress(done, total):
        calls.append((done, total))
        if done == stop:
            raise KeyboardInterrupt

    sweep = Sweep(smooth_noise((16, 22, 22)), TOY, Backend(Operators(CPU, torch.float32)), SETTINGS, progress)
    calls, stop = [], None
    sweep.logits(torch.ones(3))
    assert calls == [(1, 4), (2, 4), (3, 4), (4, 4)]
    calls, stop = [], 2
    with pytest.raises(KeyboardInterrupt):
        sweep.logits(torch.ones(3))
    assert len(calls) == 2


def test_windows_that_overflow_fp16_are_redone_in_fp32():
    network, image = overflowing_network(), smooth_noise((16, 16, 40)) / 20
    image[..., 32:] += 0.9
    vectors, ids = torch.randn(4, 8), torch.tensor(IDS, dtype=torch.uint8)
    sweeps = []
    for dtype in (torch.float16, torch.float32):
        backend = Backend(Operators(CPU, dtype))
        sweeps.append(Sweep(image, FeatureRunner(network, "classes", SETTINGS, backend), backend, SETTINGS))
    assert agreement(*(sweep.labels([(vectors, ids)])[0] for sweep in sweeps)) > 0.99
    assert [sweep.overflowed for sweep in sweeps] == [2, 0]


@pytest.fixture
def volume(tmp_path):
    return read_volume(save_scan(tmp_path / "scan.nii", (18, 14, 22)))


def label(network, volume, settings=SETTINGS):
    segmenter = Segmenter(settings, network)
    return segmenter.label(segmenter.prepare(volume), IDS)


@pytest.mark.parametrize("name", ["image_encoder.encoder.conv_init.weight", "class_head.mlp.0.weight"])
def test_nan_never_becomes_labels(volume, name):
    network = fresh_network()
    network.get_parameter(name).view(-1)[0] = torch.nan
    with pytest.raises(Vista3dError, match="NaN or infinity"):
        label(network, volume)


def failing(monkeypatch, errors):
    original = FeatureRunner.features

    def call(self, window):
        if errors:
            raise errors.pop()
        return original(self, window)

    monkeypatch.setattr(FeatureRunner, "features", call)


def test_layers_come_from_one_pass_and_leave_each_other_alone(volume):
    segmenter, counts = Segmenter(SETTINGS, shared_network()), []
    scan, layers = segmenter.prepare(volume), (IDS, [26], [25, 132])
    together = segmenter.label(scan, *layers, progress=lambda done, total: counts.append(done))
    assert counts == [1, 2, 3, 4]
    for ids, label_map in zip(layers, together.label_maps, strict=True):
        assert np.array_equal(label_map.array(), segmenter.label(scan, ids).labels)
    organs, *others = (label_map.array() > 0 for label_map in together.label_maps)
    assert (organs & np.any(others, axis=0)).any()


def test_out_of_memory_is_retried_once_and_then_named(volume, monkeypatch):
    expected = label(shared_network(), volume).labels
    failing(monkeypatch, errors := [torch.OutOfMemoryError()])
    assert torch.equal(label(shared_network(), volume).labels, expected)
    errors += [torch.OutOfMemoryError()] * 2
    with pytest.raises(Vista3dError, match=r"out of memory.*patch_size"):
        label(shared_network(), volume)


def test_a_host_without_the_memory_says_so(volume, monkeypatch):
    monkeypatch.setattr(Sweep, "_allocate_ring", lambda self: self.image.new_zeros(10**17))
    with pytest.raises(Vista3dError, match="host is out of memory"):
        label(shared_network(), volume)


def test_other_cuda_errors_are_not_called_out_of_memory(volume, monkeypatch):
    failing(monkeypatch, [torch.AcceleratorError("CUDA error: an illegal memory access was encountered\nmore")])
    with pytest.raises(Vista3dError, match="illegal memory access") as raised:
        label(shared_network(), volume)
    assert "out of memory" not in str(raised.value)


def test_trt_on_the_cpu_warns_once_and_gives_the_same_labels(volume, caplog):
    segmenter = Segmenter(replace(SETTINGS, trt=True), shared_network())
    for _ in range(2):
        assert torch.equal(
            segmenter.label(segmenter.prepare(volume), IDS).labels, label(shared_network(), volume).labels
        )
    (warning,) = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert "needs an NVIDIA GPU" in warning.getMessage()
    assert segmenter.backend == "PyTorch on cpu, FP32"
    with pytest.raises(Vista3dError, match="No engines were built"):
        segmenter.build_engines()


@pytest.mark.parametrize("supported", [True, False])
def test_bf16_is_close_to_fp32_and_runs_only_where_it_is_fast(volume, monkeypatch, caplog, supported):
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: supported)
    segmenter = Segmenter(replace(SETTINGS, cpu_precision="bf16"), shared_network())
    same = agreement(segmenter.label(segmenter.prepare(volume), IDS).labels, label(shared_network(), volume).labels)
    assert 0.95 < same < 1 if supported else same == 1
    assert segmenter.backend.endswith("BF16" if supported else "FP32")
    assert ("no fast BF16" in caplog.text) != supported
    assert {p.dtype for p in shared_network().parameters()} == {torch.float32}


def test_a_gpu_that_is_not_there_is_refused():
    with pytest.raises(Vista3dError, match="no device cuda:99"):
        Segmenter(ModelSettings(device="cuda:99"), shared_network())
