"""State that neither the module's attributes nor its weights show is watched, or else keeps the module in PyTorch."""

import builtins
import contextlib
import copy
import ctypes
import datetime
import enum
import functools
import gc
import inspect
import json
import logging
import math
import mmap
import os
import re
import sqlite3
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from trt_wrapper import status
from trt_wrapper.calls.arguments import Call
from trt_wrapper.modules.contents import Code, Contents
from trt_wrapper.modules.effects import observe
from trt_wrapper.modules.libraries import is_installed_package
from trt_wrapper.modules.monitor import Monitor
from trt_wrapper.modules.outside import unreadable_object
from trt_wrapper.modules.watch import Finding, Watch

from .conftest import close, record
from .networks import Apply, small_net

SETTINGS = ModuleType("settings")
SETTINGS.gain_1 = GAIN = 2.0
TENSOR = torch.ones(1)
TENSOR.gain, TENSOR.grad = 2.0, torch.ones(1)
LOG = logging.getLogger("tests.hidden")


class Kind(enum.Enum):
    ONLY = 1


@functools.lru_cache
def settings():
    return SimpleNamespace(gain=2.0)


def observed(read):
    """The monitor of a module that multiplies by `read()`, and the effect of its second call."""
    module = Apply(lambda x: x * read()).eval()
    monitor, call = Monitor(module, frozen=False), Call(inspect.signature(module.forward), (torch.ones(2),), {})
    effects = [monitor.observe(module, call, call.cloned()).effect for _ in range(2)]
    return monitor, effects[1]


WATCHED = {
    "computed name": (lambda: getattr(SETTINGS, f"gain_{1}"), SETTINGS, "gain_1"),
    "sys.modules": (lambda: sys.modules[__name__].GAIN, sys.modules[__name__], "GAIN"),
    "eval": (lambda: eval("GAIN"), sys.modules[__name__], "GAIN"),
    "builtins": (lambda: ADDED_GAIN, builtins, "ADDED_GAIN"),  # noqa: F821
    "tensor's attribute": (lambda: TENSOR.gain, TENSOR, "gain"),
    "enum's attribute": (lambda: Kind.ONLY.gain, Kind.ONLY, "gain"),
    "cached result": (lambda: settings().gain, settings(), "gain"),
    "log level": (lambda: LOG.level, LOG, "level"),
}


@pytest.mark.parametrize("name", WATCHED)
def test_an_attribute_is_watched_however_it_is_reached(name, monkeypatch):
    read, owner, attribute = WATCHED[name]
    monkeypatch.setattr(owner, attribute, 2, raising=False)
    monitor, effect = observed(read)
    assert (effect, monitor.watch.check()) == (None, Finding.NOTHING)
    setattr(owner, attribute, 3)
    assert monitor.watch.check() is Finding.STRUCTURE


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("read", "change"),
    [
        (torch.is_inference_mode_enabled, torch.inference_mode),
        (lambda: torch.backends.cudnn.benchmark, lambda: torch.backends.cudnn.flags(benchmark=True)),
        (lambda: torch.ones(1), lambda: default_dtype(torch.float64)),
        (lambda: TENSOR.grad, lambda: contextlib.nullcontext(TENSOR.grad.add_(1))),
    ],
)
def test_pytorch_s_own_state_is_watched_where_the_module_reads_it(read, change):
    monitor, effect = observed(read)
    assert (effect, monitor.watch.check()) == (None, Finding.NOTHING)
    with change():
        assert monitor.watch.check() is not Finding.NOTHING


def test_a_transposed_weight_is_another_weight():
    module = nn.Linear(4, 4)
    before = Watch(Contents([module])).weights_identity
    module.weight.data = module.weight.data.t()
    assert Watch(Contents([module])).weights_identity != before


def on_another_thread():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: GAIN).result()


OUTSIDE = {
    "clock": time.monotonic,
    "clock behind a partial": functools.partial(time.time),
    "date": lambda: datetime.datetime.now().second,
    "NumPy's date": lambda: np.datetime64("now").astype(int),
    "entropy": lambda: uuid.uuid4().int % 5,
    "unseeded generator": lambda: np.random.default_rng().random(),
    "seed": torch.initial_seed,
    "process": os.getpid,
    "thread": lambda: len(threading.current_thread().name),
    "another thread": on_another_thread,
    "file": lambda: int(np.fromfile(__file__, np.uint8, 1)[0]),
    "log record": lambda: LOG.critical("called") or 1,
    "any global": lambda: globals()["gain".upper()],
    "ctypes": lambda value=ctypes.c_double(1): value.value,  # noqa: B008
    "shared memory": lambda memory=mmap.mmap(-1, 4): memory[0],  # noqa: B008
    "iterator": lambda numbers=iter(range(9)): next(numbers),  # noqa: B008
    "extension's object": lambda image=Image.new("L", (1, 1)): image.getpixel((0, 0)),  # noqa: B008
}


@pytest.mark.parametrize("name", OUTSIDE)
def test_what_cannot_be_watched_keeps_the_module_in_pytorch(name):
    _, effect = observed(OUTSIDE[name])
    assert effect is not None


def test_plain_computation_a_lock_and_native_objects_that_the_call_does_not_use_are_no_obstacle():
    held = SimpleNamespace(lock=threading.Lock(), memory=mmap.mmap(-1, 4), since=datetime.date(2020, 1, 1))

    def read():
        with held.lock:
            LOG.debug("not shown")
            texts = re.findall("a", json.dumps(copy.deepcopy({"a": held.since.year})))
        return math.sqrt(len(texts)) + np.linalg.inv(np.eye(2)).sum()

    assert observed(read)[1] is None


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = small_net()
        self.gain = ctypes.c_double(1)

    def forward(self, x):
        return self.net(x) * self.gain.value


def test_such_a_module_gets_one_warning_and_its_children_may_still_get_engines(warm, caplog):
    module, x = Scaled(), warm.randn(2, 4)
    fast = warm.wrap(module, fallback=True, descend=True)
    for gain in range(1, 6):
        module.gain.value = gain
        close(fast(x), module(x))
    assert caplog.text.count("uses a c_double") == 1
    assert [(each.name, each.backend) for each in status(fast)] == [("", "pytorch"), ("net", warm.backend)]


class Padded(nn.Module):
    """PyTorch's fast path leaves zeros at the padded positions, but is not taken while the module is traced."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)

    def forward(self, x, padding):
        return self.encoder(x, src_key_padding_mask=padding)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_that_skips_padding_stays_in_pytorch_even_if_its_first_inputs_have_none(rig):
    module, x = Padded(), rig.randn(2, 4, 8)
    fast = rig.wrap(module, fallback=True)
    for length in 4, 4, 4, 2:
        padding = torch.arange(4, device=rig.device) >= torch.tensor([[4], [length]], device=rig.device)
        close(fast(x, padding), module(x, padding))
    assert "enable_nested_tensor" in record(fast).reason


def test_a_module_that_answers_otherwise_when_it_is_traced_stays_in_pytorch(rig):
    fast, x = rig.wrap(Apply(lambda x: -x if torch.is_inference_mode_enabled() else x * 2), fallback=True), rig.randn(4)
    with torch.inference_mode():
        close([fast(x), fast(x)], [-x, -x])
    assert "when it is traced" in record(fast).reason
    close(fast(x), x * 2)
    assert record(fast).backend == rig.backend


def test_the_finaliser_of_old_garbage_is_not_taken_for_the_module_s_doing(request):
    class Garbage:
        def __del__(self):
            os.getpid()

    request.addfinalizer(functools.partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(gc.get_count()[0] + 100_000)
    garbage = Garbage()
    garbage.cycle = garbage
    del garbage
    module = Apply(lambda x: x + len([[] for _ in range(200_000)]))
    assert observe(module, Call(inspect.signature(module.forward), (torch.ones(2),), {})).effect is None


def test_a_library_s_mention_of_another_one_is_no_use_of_its_native_objects():
    other = ModuleType("other")
    other.sum = sqlite3.connect(":memory:")
    body = compile("other and x.sum()", "library.py", "eval")
    found = [
        unreadable_object(nn.Identity(), [Code(body, {"__file__": f"/{folder}/library.py", "other": other})])
        for folder in ("site-packages", "project")
    ]
    assert found == [None, other.sum]
    other.sum.close()


def test_a_log_level_that_is_inherited_is_watched(caplog):
    watch = Watch(Contents([logging.getLogger("model.block")]))
    assert watch.check() is Finding.NOTHING
    caplog.set_level(logging.DEBUG, "model")
    assert watch.check() is Finding.STRUCTURE


def test_a_library_is_known_by_its_record_wherever_it_was_installed(tmp_path):
    (tmp_path / "library-1.0.dist-info").mkdir()
    (tmp_path / "library-1.0.dist-info/RECORD").write_text("library/layers.py,sha256=0,1\n")
    for name, installed in ("library.layers", True), ("library.patch", False), ("project.layers", False):
        file = tmp_path / f"{name.replace('.', '/')}.py"
        assert is_installed_package({"__name__": name, "__file__": str(file)}) == installed
