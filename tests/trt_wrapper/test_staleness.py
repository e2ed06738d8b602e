"""An engine never answers for another module, call or library."""

import contextvars
import copy
import dataclasses
import functools
import inspect
import os
import random
import threading
from collections import OrderedDict, deque

import numpy as np
import pytest
import torch
from torch import nn

from trt_wrapper import EngineError, TRTWrapper, refresh, trt_wrap
from trt_wrapper.backends import onnxruntime, tensorrt
from trt_wrapper.calls.arguments import Call
from trt_wrapper.engines import key as naming
from trt_wrapper.engines import process
from trt_wrapper.modules import reference
from trt_wrapper.modules.fingerprint import fingerprint, weights_digest
from trt_wrapper.modules.monitor import Monitor
from trt_wrapper.modules.watch import Finding
from trt_wrapper.options import Options

from .conftest import close, record, with_tvm
from .networks import Apply, SmallNet, small_net


def step(kind, module, **options):
    for weight in module.parameters():
        weight.grad = torch.ones_like(weight)
    kind(module.parameters(), lr=0.5, **options).step()


def call_of(module, x):
    return Call(inspect.signature(module.forward), (x,), {})


def watch_after_a_call(module, x):
    monitor, call = Monitor(module, frozen=False), call_of(module, x)
    assert monitor.observe(module, call, call.cloned()).effect is None
    assert monitor.watch.check() is Finding.NOTHING
    return monitor.watch


def structure(module, x=None):
    return reference.compute(module, call_of(module, torch.ones(2, 4) if x is None else x), Options()).structure


NEW_VALUES = {
    "fused Adam": lambda m: step(torch.optim.Adam, m, fused=True),
    "fused SGD": lambda m: step(torch.optim.SGD, m, fused=True),
    "one element through .data": lambda m: m.linear.weight.data[1, 2].mul_(1.001),
    "two rows swapped": lambda m: m.linear.weight.data.copy_(m.linear.weight[[1, 0, 2]]),
    "negated": lambda m: m.linear.weight.data.neg_(),
    "running statistics": lambda m: torch.batch_norm(
        torch.randn(4, 3).to(m.offset), None, None, m.offset, m.offset.clone(), True, 0.1, 1e-5, False
    ),
    "loaded": lambda m: m.load_state_dict(small_net(1).state_dict()),
    "buffer": lambda m: m.offset.add_(1),
}
NEW_MEMORY = {
    "assigned": lambda m: m.load_state_dict(small_net(1).to(m.offset.device).state_dict(), assign=True),
    "new data": lambda m: setattr(m.linear.bias, "data", m.linear.bias + 1),
}
NEW_STRUCTURE = {
    "submodule": lambda m: setattr(m, "norm", nn.Identity().eval()),
    "attribute": lambda m: setattr(m.norm, "eps", 0.5),
    "list item": lambda m: m.gains.__setitem__(0, 3.0),
    "equal number of another type": lambda m: m.gains.__setitem__(0, 2),
    "forward": lambda m: setattr(m, "forward", lambda x: x),
    "dtype": lambda m: m.half(),
}
EDITS = NEW_VALUES | NEW_MEMORY | NEW_STRUCTURE


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("edit", EDITS)
def test_every_kind_of_edit_is_noticed_and_changes_its_own_part_of_the_key(edit, device):
    module, x = small_net().to(device), torch.ones(2, 4, device=device)
    watch, before = watch_after_a_call(module, x), (structure(module, x), weights_digest(module))
    EDITS[edit](module)
    assert watch.check() is (Finding.WEIGHTS if edit in NEW_VALUES else Finding.STRUCTURE)
    if edit in NEW_STRUCTURE:
        assert structure(module, x.to(module.offset)) != before[0]
    else:
        assert structure(module, x) == before[0]
        assert weights_digest(module) != before[1]


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0


SETTINGS = {"scale": 1.0}
VARIABLE = contextvars.ContextVar("scale", default=1.0)


def helper(x):
    return x


def reaching_far():
    """A module whose answer depends on state in every corner, and an edit of each corner."""
    enclosed, other = 1.0, nn.Linear(4, 4).eval()

    class Far(nn.Module):
        power = 1.0

        def __init__(self):
            super().__init__()
            self.array, self.slotted, self.encode = np.ones(4, "f"), Slotted(), other.forward
            self.table, self.ordered, self.queue = {"a": 1.0}, OrderedDict(a=1.0, b=2.0), deque([1.0])
            self.local = threading.local()
            self.local.scale = 1.0
            self.partial = functools.partial(torch.mul, other=1.0)
            self.first, self.second, self.activation = [1.0, 2.0], [3.0], nn.ReLU()

        def shift(self, x, by=1.0):
            return x + by

        def forward(self, x):
            x = self.partial(helper(self.shift(self.activation(self.encode(x))))) * torch.from_numpy(self.array)
            numbers = [self.slotted.scale, self.table.get("a", 5.0), next(iter(self.ordered.values())), self.queue[0]]
            numbers += [len(self.first), self.power, enclosed, SETTINGS["scale"], float(os.environ.get("SCALE", 1))]
            return x * sum(numbers) * VARIABLE.get() * self.local.scale * getattr(self, "optional", 1.0)

    def rebind(*_):
        nonlocal enclosed
        enclosed = 2.0

    return Far().eval(), {
        "NumPy": lambda m, _: m.array.__setitem__(2, 3),
        "slots": lambda m, _: setattr(m.slotted, "scale", 2.0),
        "weights behind a bound method": lambda m, _: other.bias.data.add_(1),
        "renamed key": lambda m, _: m.table.update(b=m.table.pop("a")),
        "reordered keys": lambda m, _: m.ordered.move_to_end("a"),
        "deque": lambda m, _: m.queue.appendleft(2.0),
        "partial": lambda m, _: m.partial.keywords.update(other=2.0),
        "item moved between lists": lambda m, _: m.second.insert(0, m.first.pop()),
        "class attribute": lambda m, _: setattr(Far, "power", 2.0),
        "new class attribute": lambda m, _: setattr(Far, "optional", 2.0),
        "new override": lambda m, patch: patch.setattr(nn.ReLU, "_call_impl", lambda self, x: x, raising=False),
        "method": lambda m, _: setattr(Far, "shift", lambda self, x: x),
        "default": lambda m, _: setattr(Far.shift, "__defaults__", (2.0,)),
        "reloaded code": lambda m, _: setattr(Far.shift, "__code__", (lambda self, x, by: x - by).__code__),
        "class": lambda m, _: setattr(m.activation, "__class__", nn.SiLU),
        "closure": rebind,
        "context variable": lambda m, _: VARIABLE.set(VARIABLE.get() + 1),
        "thread's own attribute": lambda m, _: setattr(m.local, "scale", 2.0),
        "global dict": lambda m, patch: patch.setitem(SETTINGS, "scale", 2.0),
        "global function": lambda m, patch: patch.setitem(globals(), "helper", torch.neg),
        "PyTorch's function": lambda m, patch: patch.setattr(nn.functional, "relu", lambda x, inplace: x.tanh()),
        "PyTorch's class": lambda m, patch: patch.setattr(nn.ReLU, "forward", lambda self, x: x.tanh()),
        "environment": lambda m, patch: patch.setenv("SCALE", "2"),
    }


@pytest.mark.parametrize("edit", reaching_far()[1])
def test_whatever_changes_the_answer_is_noticed_and_changes_the_key(edit, monkeypatch):
    (module, edits), x = reaching_far(), torch.randn(2, 4)
    watch, before, answer = watch_after_a_call(module, x), structure(module), module(x)
    edits[edit](module, monkeypatch)
    assert not torch.equal(module(x), answer)
    assert watch.check() is not Finding.NOTHING
    assert structure(module) != before


def test_edits_far_from_the_weights_are_served_from_the_next_call_on(rig, monkeypatch):
    if rig.device == "cuda":
        pytest.skip("the module holds a NumPy array, which is on the CPU")
    (module, edits), x = reaching_far(), rig.randn(2, 4)
    fast = rig.wrap(module)
    for _ in range(7):  # past the early rechecks
        fast(x)
    for edit in "NumPy", "slots", "weights behind a bound method":
        edits[edit](module, monkeypatch)
        close(fast(x), module(x))


def test_an_edit_that_does_not_change_the_answer_costs_no_build(warm, children):
    module, x = small_net(), warm.randn(2, 4)
    fast = warm.wrap(module)
    fast(x)
    (before,) = record(fast).engines
    module.note = "seen"
    module.load_state_dict(small_net().state_dict())
    module.norm.register_forward_hook(print).remove()
    fast(x)
    assert (record(fast).engines[0] is before, children) == (True, [])


def test_weights_whose_memory_was_freed_are_not_read():
    module = small_net()
    watch = watch_after_a_call(module, torch.ones(2, 4))
    module.linear.weight.untyped_storage().resize_(0)
    assert watch.check() is Finding.STRUCTURE


@with_tvm
def test_changed_weights_are_served_from_the_next_call_on(warm):
    module, x = small_net(), warm.randn(2, 4)
    fast = warm.wrap(module)
    old = fast(x)
    EDITS["loaded"](module)
    close(fast(x), module(x))
    assert not record(fast).from_cache
    fast.load_state_dict(small_net().state_dict())
    close(fast(x), old)
    assert record(fast).from_cache


def large_net():
    return nn.Embedding(100, 16).eval()


def test_an_edit_in_inference_mode_is_noticed():
    with torch.inference_mode():
        watch = watch_after_a_call(module := large_net(), torch.tensor([1]))
        module.weight[20, 3] += 1
    assert watch.check() is Finding.WEIGHTS


def test_a_fused_step_and_an_average_kept_through_data_are_served_from_the_next_call_on(warm):
    module, average, x = small_net(), small_net(), warm.randn(2, 4)
    fast, fast_average = warm.wrap(module), warm.wrap(average)
    close(fast(x), fast_average(x))
    step(torch.optim.Adam, module, fused=True)
    for kept, new in zip(average.parameters(), module.parameters(), strict=True):
        kept.data.copy_(new)
    close([fast(x), fast_average(x)], [module(x)] * 2)


def test_a_write_to_one_row_is_served_at_once_and_never_cached_under_the_old_key(rig):
    module, rows = large_net(), torch.tensor([20, 21], device=rig.device)
    fast, old = rig.wrap(module), copy.deepcopy(module)
    for _ in range(3):
        fast(rows)
    module.weight.data[20] = 7
    close(fast(rows), module(rows))
    close(rig.wrap(old)(rows), old(rows))


def test_a_frozen_wrapper_keeps_its_weights_until_it_is_refreshed(warm):
    model, x = nn.Sequential(small_net().to(warm.device)), warm.randn(2, 4)
    old = trt_wrap(model, ["0"], **warm.options(frozen=True))(x)
    model[0].offset.add_(1)
    close([model(x), model(x)], [old, old])
    refresh(model)
    close(model(x), old + 1)


TABLES = {}


def with_table(x):
    return x * TABLES.setdefault(len(x), 2.0)


def test_a_global_cache_that_the_module_fills_costs_it_no_engine_and_no_warning(rig, caplog):
    TABLES.clear()
    fast = rig.wrap(Apply(with_table))
    for _ in range(2):
        close(fast(x := rig.randn(2)), 2 * x)
    assert record(fast).backend == rig.backend
    assert "runs on PyTorch" not in caplog.text


def test_weights_that_change_during_a_build_are_not_cached(rig, monkeypatch):
    module, run = small_net(), process.Child.run
    monkeypatch.setattr(process.Child, "run", lambda *args: (module.offset.add_(1), run(*args))[1])
    with pytest.raises(EngineError, match="changed while"):
        rig.wrap(module)(rig.randn(2, 4))
    assert not list(rig.cache.glob("*.engine"))


def test_a_module_made_in_inference_mode_is_served(warm):
    with torch.inference_mode():
        module, x = small_net(), warm.randn(3, 4)
        close(warm.wrap(module)(x), module(x))


SOURCE = """
from torch import nn
SCALE = 2
REGISTERED = set()
def helper(x):
    return x + 1
class Base(nn.Module):
    def shift(self, x, by=3):
        return helper(x) - by
class Net(Base):
    power = 4
    def forward(self, x):
        return [self.shift(v) for v in x][0].relu() * SCALE ** self.power if type(self) in REGISTERED else x
REGISTERED.add(Net)
"""


def define(source, name="notebook"):
    exec(source, scope := {"__name__": name})
    return scope["Net"]()


@pytest.mark.parametrize("edit", [("relu", "tanh"), ("+ 1", "+ 5"), ("= 2", "= 5"), ("=3", "=5"), ("= 4", "= 5")])
def test_code_that_the_module_reaches_is_in_the_key_without_any_file(edit):
    assert structure(define(SOURCE.replace(*edit))) != structure(define(SOURCE))


def test_comments_unread_globals_and_the_import_name_are_not_in_the_key():
    assert structure(define("shift = 1  # a comment\n" + SOURCE, "other.name")) == structure(define(SOURCE))


def key(*args, options=None, **kwargs):
    call = Call(inspect.signature(lambda x, extra=None: x), args, kwargs)
    return naming.Request(nn.Identity(), "structure", call, {}, Options(backend="onnxruntime", **options or {})).key


def test_the_key_covers_the_call_the_precision_and_the_libraries(monkeypatch):
    x = torch.ones(2, 3)
    keys = [key(x), key(x.T), key(x.half()), key([x]), key((x,)), key(x, x), key(x, x.clone())]
    keys += [key(x, extra) for extra in (1, 1.0, True, "1", 0.0, -0.0, [], (), {}, {"a": 1}, {"b": 1})]
    keys += [key(x, options={"precision": name}) for name in ("fp32", "tf32", "bf16")]
    keys += [key(x, options={"translations": {torch.ops.aten.cos.default: f}}) for f in (lambda x: x, lambda x: -x)]
    with torch.autocast("cpu"):
        keys.append(key(x))
    assert key(x) == key(x=torch.zeros(2, 3), extra=None)
    monkeypatch.setattr(onnxruntime, "library", lambda: "a later version")
    keys.append(key(x))
    monkeypatch.setattr(torch, "__version__", "9.9")
    monkeypatch.setattr(naming, "toolchain", naming.toolchain.__wrapped__)
    keys.append(key(x))
    assert len(set(keys)) == len(keys)


def test_a_comment_in_the_package_changes_no_key_and_its_code_does(tmp_path):
    source, found = (naming.PACKAGE / "export" / "precision.py").read_text(), []
    for index, text in enumerate(
        [source, "# More\n" + source.replace("# FP32 ends", "# It ends"), source.replace("65504", "9")]
    ):
        (tmp_path / str(index)).mkdir()
        (tmp_path / str(index) / "precision.py").write_text(text)
        found.append(naming.code_digest(tmp_path / str(index)))
    assert found[0] == found[1] != found[2]


def test_tied_weights_are_another_structure_and_the_input_s_values_strides_and_mode_are_not():
    tied = small_net()
    tied.norm.bias = tied.linear.bias
    assert structure(tied) != structure(small_net())
    with torch.inference_mode():
        other = structure(small_net(1), torch.randn(4, 2).T)
    assert other == structure(small_net())


def test_the_key_covers_the_gpu(monkeypatch):
    platforms = set()
    for name, capability in ("A", (8, 0)), ("B", (8, 0)), ("B", (9, 0)):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _, name=name: name)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, capability=capability: capability)
        platforms.add(tensorrt.hardware(torch.device("cuda:0")))
    assert len(platforms) == 3


def random_value(rng, depth=3):
    """A value, and a text that is equal exactly for equal values."""
    if depth == 0 or rng.random() < 0.3:
        number = rng.randrange(3)
        kind = rng.choice([int, float, str, np.float32, np.atleast_1d, torch.tensor, frozenset, bytes])
        return kind(range(number) if kind is frozenset else number), f"{kind.__name__}:{number}"
    pairs = [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    items, kind = [value for value, _ in pairs], rng.choice([list, tuple, dict])
    value = kind(items) if kind in (list, tuple) else kind(**{f"k{i}": item for i, item in enumerate(items)})
    return value, f"{kind.__name__}({','.join(text for _, text in pairs)})"


def test_random_attributes_share_a_fingerprint_exactly_when_they_are_equal():
    rng = random.Random(0)
    pairs = {(fingerprint(value), text) for value, text in (random_value(rng) for _ in range(2000))}
    assert len(pairs) == len({digest for digest, _ in pairs}) == len({text for _, text in pairs}) > 500


def test_any_flipped_bit_of_any_weight_changes_the_fingerprint():
    rng, module = random.Random(0), small_net()
    before, watch = weights_digest(module), watch_after_a_call(module, torch.ones(2, 4))
    for _ in range(50):
        data = rng.choice(list(module.state_dict().values())).view(torch.uint8).view(-1)
        index, bit = rng.randrange(len(data)), 1 << rng.randrange(8)
        data[index] ^= bit
        assert (weights_digest(module) != before, watch.check()) == (True, Finding.WEIGHTS)
        data[index] ^= bit
    assert (weights_digest(module), watch.check()) == (before, Finding.NOTHING)


def test_a_module_with_no_data_raises_its_own_error(rig):
    with torch.device("meta"):
        module = SmallNet().eval()
    with pytest.raises(RuntimeError, match="meta") as caught:
        TRTWrapper(module, **rig.options())(rig.randn(2, 4))
    assert not isinstance(caught.value, EngineError)
