import functools
import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from trt_wrapper import TRTWrapper, status
from trt_wrapper.engines import process
from trt_wrapper.engines.cache import Cache, Entry

from .networks import small_net


@dataclass
class Rig:
    """A backend, its device and a cache folder."""

    backend: str
    device: str
    cache: Path

    def options(self, **options):
        usual = {"precision": "fp32", "fallback": False, "refit": True}
        return {"backend": self.backend, "cache_dir": self.cache} | usual | options

    def wrap(self, module, **options):
        return TRTWrapper(module.eval().to(self.device), **self.options(**options))

    def randn(self, *shape):
        return torch.randn(*shape).to(self.device)


TARGETS = [
    pytest.param(("onnxruntime", "cpu"), id="onnxruntime"),
    pytest.param(("tensorrt", "cuda"), id="tensorrt", marks=pytest.mark.gpu),
]
TVM = pytest.param(
    ("tvm", "cpu"), id="tvm", marks=pytest.mark.skipif(not importlib.util.find_spec("tvm"), reason="needs apache-tvm")
)


def with_tvm(test):
    """Run the test on TVM too. Its builds are slow, so this is for the tests in which the library plays a part."""
    test.with_tvm = True
    return test


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", [*TARGETS, TVM] if hasattr(metafunc.function, "with_tvm") else TARGETS)


@pytest.fixture(scope="session", autouse=True)
def _one_operator_table():
    """The exporter parses all of ONNX Script's operators again for each export, which is half of a small one's time."""
    from torch.onnx._internal.exporter import _registration

    with pytest.MonkeyPatch.context() as patch:
        apis = _registration.onnxscript_apis
        patch.setattr(apis, "get_torchlib_ops", functools.cache(apis.get_torchlib_ops))
        yield


_traces = {}
_small_net_entries = {}
_read_from_disk = Cache.read


@pytest.fixture
def shared_traces(monkeypatch):
    """A test finds the graphs that earlier ones have traced. It saves time, and hides whether the cache holds them."""
    read, write = Cache.read, Cache.write

    def remember(self, name, header, payload=b""):
        if name.endswith(".graph"):
            _traces[name] = Entry(header, memoryview(payload))
        write(self, name, header, payload)

    monkeypatch.setattr(Cache, "write", remember)
    monkeypatch.setattr(Cache, "read", lambda self, name: read(self, name) or _traces.get(name))


@pytest.fixture(autouse=True)
def _inference(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.no_grad():
        yield


@pytest.fixture
def rig(target, tmp_path):
    return Rig(*target, tmp_path / "engines")


@pytest.fixture
def warm(rig):
    """A rig whose cache holds the engine of `small_net()` for the shape (2, 4)."""
    if rig.backend not in _small_net_entries:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Cache, "read", _read_from_disk)  # so that the graph is traced, and written too
            rig.wrap(small_net())(rig.randn(2, 4))
        _small_net_entries[rig.backend] = {path.name: path.read_bytes() for path in rig.cache.iterdir()}
    rig.cache.mkdir(exist_ok=True)
    for name, data in _small_net_entries[rig.backend].items():
        (rig.cache / name).write_bytes(data)
    return rig


@pytest.fixture
def traced(warm):
    """A rig whose cache holds no engine, but spares another process the tracing of `small_net()`."""
    for path in warm.cache.iterdir():
        if path.suffix != ".graph":
            path.unlink()
    return warm


@pytest.fixture
def children(monkeypatch):
    """The tasks given to child processes so far."""
    tasks, run = [], process.Child.run
    monkeypatch.setattr(process.Child, "run", lambda self, task, *rest: tasks.append(task) or run(self, task, *rest))
    return tasks


@pytest.fixture
def sabotage(monkeypatch):
    """Make the child process run this code instead of its own."""
    return lambda code: monkeypatch.setattr(process, "CHILD", [sys.executable, "-c", code])


def record(model):
    (only,) = status(model)
    return only


def close(actual, expected, tolerance=2e-3):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
