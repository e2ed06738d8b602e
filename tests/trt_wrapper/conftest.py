import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from trt_wrapper import TRTWrapper, status
from trt_wrapper.engines import build

from .networks import small_net


@dataclass
class Rig:
    """A backend, its device and a cache folder."""

    backend: str
    device: str
    cache: Path

    def options(self, **options):
        return {"backend": self.backend, "cache_dir": self.cache, "precision": "fp32", "fallback": False} | options

    def wrap(self, module, **options):
        return TRTWrapper(module.eval().to(self.device), **self.options(**options))

    def randn(self, *shape):
        return torch.randn(*shape).to(self.device)


@pytest.fixture(
    scope="session",
    params=[
        pytest.param(("onnxruntime", "cpu"), id="onnxruntime"),
        pytest.param(("tensorrt", "cuda"), id="tensorrt", marks=pytest.mark.gpu),
    ],
)
def target(request):
    return request.param


@pytest.fixture(autouse=True)
def _inference(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.no_grad():
        yield


@pytest.fixture
def rig(target, tmp_path):
    return Rig(*target, tmp_path / "engines")


@pytest.fixture(scope="session")
def _small_net_entries(target, tmp_path_factory):
    rig = Rig(*target, tmp_path_factory.mktemp("engines"))
    with torch.no_grad():
        rig.wrap(small_net())(rig.randn(2, 4))
    return {path.name: path.read_bytes() for path in rig.cache.iterdir()}


@pytest.fixture
def warm(rig, _small_net_entries):
    """A rig whose cache holds the engine of `small_net()` for the shape (2, 4)."""
    rig.cache.mkdir()
    for name, data in _small_net_entries.items():
        (rig.cache / name).write_bytes(data)
    return rig


@pytest.fixture
def children(monkeypatch):
    """The folders of the child processes started so far."""
    started, run = [], build._run_child
    monkeypatch.setattr(build, "_run_child", lambda folder, options: started.append(folder) or run(folder, options))
    return started


@pytest.fixture
def sabotage(monkeypatch):
    """Make the child process run this code instead of its own."""
    return lambda code: monkeypatch.setattr(build, "CHILD", [sys.executable, "-c", code])


def record(model):
    (only,) = status(model)
    return only


def close(actual, expected, tolerance=2e-3):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
