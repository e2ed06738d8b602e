"""The kernels as a sweep and the autotuner use them."""

from types import SimpleNamespace

import pytest
import torch
from vista3d_trt.scripts.config.settings import ModelSettings
from vista3d_trt.scripts.network.backend import Backend
from vista3d_trt.scripts.network.window import Features
from vista3d_trt.scripts.segment import windows
from vista3d_trt.scripts.segment.blend import BlendingKernels, fastest_blending

from tests.networks import SMALL, agreement, relative_error, smooth_noise
from trt_wrapper.fusion import operators
from trt_wrapper.fusion.autotune import Autotuner
from trt_wrapper.kernels import launch, nvrtc


@pytest.mark.parametrize("shape", [(19, 8, 10), (8, 21, 11), (9, 10, 22)])
def test_a_sweep_gives_what_the_reference_gives_also_where_windows_overflow(device, shape, monkeypatch):
    def exact(window):
        return (window[..., None] * torch.arange(1, 17, device=device)).sin() * window.max()

    def sweep():
        settings = ModelSettings(architecture=SMALL, patch_size=(8, 8, 8))
        sweep = windows.Sweep(image, runner, Backend(operators.Operators(device, torch.float16)), settings)
        labels = sweep.labels([(vectors, ids)])[0].cpu()
        assert sweep.overflowed == 1
        return labels, sweep.logits(vectors[0])

    image, vectors, ids = smooth_noise(shape).to(device), torch.randn(5, 16), torch.arange(1, 6).byte()
    image[0, 0, 0] = 1e6
    runner = SimpleNamespace(
        channels=16, prime=lambda: None, features=lambda window: Features.of(exact(window).half()), exact=exact
    )
    expected_labels, expected = sweep()
    monkeypatch.setattr(windows, "fastest_blending", lambda *_: BlendingKernels(16, device))
    labels, found = sweep()
    assert agreement(labels, expected_labels) > 0.998
    assert 0 < relative_error(found, expected) < 5e-4
    assert relative_error(found[-5:, -5:, -5:], expected[-5:, -5:, -5:]) < 1e-4


def test_the_autotuner_finds_that_our_blend_agrees(device, tmp_path, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(launch, "capability", lambda device: (8, 0))
        monkeypatch.setattr(nvrtc, "compile_ahead", lambda *_, **__: None)
        monkeypatch.setattr(operators, "milliseconds", lambda run: 1)
    autotuner = Autotuner(tmp_path / "plan.json")
    fastest_blending(operators.TunedOperators(device, autotuner), (16, 16, 16), 48)
    (decision,) = autotuner.decisions.values()
    assert (list(decision.milliseconds), decision.failures) == (["PyTorch", "our kernels"], {})
