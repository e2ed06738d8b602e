"""Our blend as a sweep and the plan use it."""

from types import SimpleNamespace

import pytest
import torch
from vista3d_trt.scripts.config.settings import ModelSettings
from vista3d_trt.scripts.kernels import launch, nvrtc, passes
from vista3d_trt.scripts.kernels.values import Features
from vista3d_trt.scripts.network import planned
from vista3d_trt.scripts.network.backend import Backend
from vista3d_trt.scripts.network.operations import Operations
from vista3d_trt.scripts.network.plan import Plan
from vista3d_trt.scripts.segment.windows import Sweep

from tests.networks import SMALL, agreement, relative_error, smooth_noise


@pytest.mark.parametrize("shape", [(19, 8, 10), (8, 21, 11), (9, 10, 22)])
def test_a_sweep_gives_what_its_twin_gives_also_where_windows_overflow(device, shape):
    def exact(window):
        return (window[..., None] * torch.arange(1, 17, device=device)).sin() * window.max()

    image, vectors, ids = smooth_noise(shape).to(device), torch.randn(5, 16), torch.arange(1, 6).byte()
    image[0, 0, 0] = 1e6
    runner = SimpleNamespace(prime=lambda: None, features=lambda window: Features.of(exact(window).half()), exact=exact)
    settings, operations = ModelSettings(architecture=SMALL, patch_size=(8, 8, 8)), Operations(device, torch.float16)
    operations.blending = passes.Blending(16, device)
    ours, twin = (
        Sweep(image, runner, Backend(each), settings) for each in (operations, Operations(device, torch.float16))
    )
    assert agreement(ours.labels([(vectors, ids)])[0].cpu(), twin.labels([(vectors, ids)])[0].cpu()) > 0.998
    assert ours.overflowed == twin.overflowed == 1
    found, expected = ours.logits(vectors[0]), twin.logits(vectors[0])
    assert relative_error(found, expected) < 5e-4
    assert relative_error(found[-5:, -5:, -5:], expected[-5:, -5:, -5:]) < 1e-4


def test_the_plan_finds_that_our_blend_agrees(device, tmp_path, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(launch, "capability", lambda device: (8, 0))
        monkeypatch.setattr(nvrtc, "compile_ahead", lambda *_: None)
        monkeypatch.setattr(planned, "milliseconds", lambda run: 1)
    plan = Plan(tmp_path / "plan.json")
    assert planned.Planned(device, plan, ["kernels"], 48, (16, 16, 16)).blending
    (decision,) = plan.decisions.values()
    assert (list(decision.milliseconds), decision.failures) == (["PyTorch", "our kernels"], {})
