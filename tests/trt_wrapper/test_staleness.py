"""An engine never answers for another module, call or library."""

import copy
import inspect
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from trt_wrapper import EngineError, TRTWrapper
from trt_wrapper.backends import onnxruntime, tensorrt
from trt_wrapper.calls.arguments import Call
from trt_wrapper.engines import key as naming
from trt_wrapper.engines import process
from trt_wrapper.modules.fingerprint import Digests, digests, fingerprint
from trt_wrapper.modules.watch import Watch
from trt_wrapper.options import Options

from .conftest import close, record
from .networks import Apply, SmallNet, small_net

WITH_TVM = True


def step(kind, module, **options):
    for weight in module.parameters():
        weight.grad = torch.ones_like(weight)
    kind(module.parameters(), lr=0.5, **options).step()


EDITS = {
    "fused Adam": lambda m: step(torch.optim.Adam, m, fused=True),
    "fused AdamW": lambda m: step(torch.optim.AdamW, m, fused=True),
    "fused SGD": lambda m: step(torch.optim.SGD, m, fused=True),
    "fused Adagrad": lambda m: step(torch.optim.Adagrad, m, fused=True),
    "through .data": lambda m: m.linear.weight.data.lerp_(torch.ones(3, 4), 0.001),
    "through NumPy": lambda m: m.offset.numpy().fill(2),
    "running statistics": lambda m: torch.batch_norm(
        torch.randn(4, 3), None, None, m.offset, m.offset.clone(), True, 0.1, 1e-5, False
    ),
    "in place": lambda m: m.linear.weight.mul_(2),
    "loaded": lambda m: m.load_state_dict(small_net(1).state_dict()),
    "assigned": lambda m: m.load_state_dict(small_net(1).to(m.offset.device).state_dict(), assign=True),
    "new data": lambda m: setattr(m.linear.bias, "data", m.linear.bias + 1),
    "buffer": lambda m: m.offset.add_(1),
    "submodule": lambda m: setattr(m, "norm", nn.Identity().eval()),
    "attribute": lambda m: setattr(m.norm, "eps", 0.5),
    "list item": lambda m: m.gains.__setitem__(0, 3.0),
    "equal number of another type": lambda m: m.gains.__setitem__(0, 2),
    "list length": lambda m: m.gains.append(1.0),
    "forward": lambda m: setattr(m, "forward", lambda x: x),
    "dtype": lambda m: m.half(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_every_kind_of_edit_is_noticed_and_changes_the_key(edit):
    module = small_net()
    watch, before = Watch(module), fingerprint(module)
    module(torch.ones(2, 4))
    assert not watch.changed()
    EDITS[edit](module)
    assert watch.changed()
    assert fingerprint(module) != before


def test_a_renamed_key_and_a_removed_hook_are_noticed():
    module = small_net()
    module.table, hook = {"a": 1}, module.register_forward_hook(print)
    for edit in hook.remove, lambda: module.table.update(b=module.table.pop("a")):
        watch = Watch(module)
        edit()
        assert watch.changed()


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


def test_a_fused_step_is_noticed_however_little_it_changes_and_leaves_other_modules_alone():
    module, frozen = large_net(), large_net().requires_grad_(False)
    watches = Watch(module), Watch(frozen)
    module.weight.grad = torch.zeros(100, 16)
    module.weight.grad[20] = 1
    torch.optim.SGD([module.weight, frozen.weight], fused=True).step()
    assert [watch.changed() for watch in watches] == [True, False]


def test_an_edit_in_inference_mode_is_noticed():
    with torch.inference_mode():
        watch = Watch(module := large_net())
        module.weight.mul_(2)
    assert watch.changed()


def test_a_fused_step_and_an_average_kept_through_data_are_served_from_the_next_call_on(warm):
    module, average, x = small_net(), small_net(), warm.randn(2, 4)
    fast, fast_average = warm.wrap(module), warm.wrap(average)
    close(fast(x), fast_average(x))
    step(torch.optim.Adam, module, fused=True)
    for kept, new in zip(average.parameters(), module.parameters(), strict=True):
        kept.data.copy_(new)
    close([fast(x), fast_average(x)], [module(x)] * 2)


def test_an_edit_that_goes_unnoticed_never_enters_the_cache_under_the_old_key_and_refresh_covers_it(rig):
    module, rows = large_net(), torch.tensor([20, 20], device=rig.device)
    fast, old = rig.wrap(module), copy.deepcopy(module)
    fast(rows[:1])
    module.weight.data[20] = 7
    close(fast(rows), module(rows))
    close(rig.wrap(old)(rows), old(rows))
    module.weight.data[20] = old.weight[20]
    fast.refresh()
    close(fast(rows), old(rows))


TABLES = {}


def with_table(x):
    return x * TABLES.setdefault(len(x), 2.0)


def test_a_global_cache_that_the_module_fills_costs_it_no_engine(rig):
    fast = rig.wrap(Apply(with_table))
    for rows in 2, 3, 2:
        close(fast(x := rig.randn(rows)), 2 * x)
    assert len(record(fast).engines) == 2


def test_weights_that_change_during_a_build_are_not_cached(rig, monkeypatch):
    module, run = small_net(), process.Child.run
    monkeypatch.setattr(process.Child, "run", lambda *args: (module.offset.add_(1), run(*args))[1])
    with pytest.raises(EngineError, match="changed while"):
        rig.wrap(module)(rig.randn(2, 4))
    assert not list(rig.cache.glob("*.engine"))


def test_reloading_equal_weights_keeps_the_loaded_engine(warm):
    fast, x = warm.wrap(small_net()), warm.randn(2, 4)
    fast(x)
    (before,) = record(fast).engines
    fast.load_state_dict(small_net().state_dict())
    fast(x)
    assert record(fast).engines[0] is before


def test_a_module_made_in_inference_mode_is_served(warm):
    with torch.inference_mode():
        module, x = small_net(), warm.randn(3, 4)
        close(warm.wrap(module)(x), module(x))


class Counter(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def forward(self, x):
        self.count += 1
        return x * self.count


@pytest.mark.parametrize("in_tensor", [False, True])
def test_a_module_that_changes_itself_stays_on_pytorch(rig, in_tensor):
    module, x = Counter(torch.zeros((), device=rig.device) if in_tensor else 0), rig.randn(2)
    fast = rig.wrap(module, fallback=True)
    close([fast(x) for _ in range(3)], [x, 2 * x, 3 * x])
    assert "changes its own" in record(fast).reason


SOURCE = """
from torch import nn
SCALE = 2
def helper(x):
    return x + 1
class Base(nn.Module):
    def shift(self, x, by=3):
        return helper(x) - by
class Net(Base):
    power = 4
    def forward(self, x):
        return [self.shift(v) for v in x][0].relu() * SCALE ** self.power
"""


def define(source, name="notebook"):
    exec(source, scope := {"__name__": name})
    return scope["Net"]()


@pytest.mark.parametrize("edit", [("relu", "tanh"), ("+ 1", "+ 5"), ("= 2", "= 5"), ("=3", "=5"), ("= 4", "= 5")])
def test_code_that_the_module_reaches_is_in_the_key_without_any_file(edit):
    assert fingerprint(define(SOURCE.replace(*edit))) != fingerprint(define(SOURCE))


def test_comments_unread_globals_and_the_import_name_are_not_in_the_key():
    assert fingerprint(define("shift = 1  # a comment\n" + SOURCE, "other.name")) == fingerprint(define(SOURCE))


def key(*args, options=None, **kwargs):
    call = Call(inspect.signature(lambda x, extra=None: x), args, kwargs)
    return naming.Request(None, Digests("a", "b"), call, {}, Options(backend="onnxruntime", **options or {})).key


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


def test_weights_and_structure_have_digests_of_their_own():
    first, second, tied = small_net(0), small_net(1), small_net(0)
    tied.norm.bias = tied.linear.bias
    assert digests(first).structure == digests(second).structure != digests(tied).structure
    assert digests(first).weights != digests(second).weights
    for module in first, second:
        module.alias = [module.linear.weight]  # a trace would take this for a constant
    assert digests(first).structure != digests(second).structure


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
    items, kind = [value for value, _ in pairs], rng.choice([list, tuple, dict, SimpleNamespace])
    value = kind(items) if kind in (list, tuple) else kind(**{f"k{i}": item for i, item in enumerate(items)})
    return value, f"{kind.__name__}({','.join(text for _, text in pairs)})"


def test_random_attributes_share_a_fingerprint_exactly_when_they_are_equal():
    rng = random.Random(0)
    pairs = {(fingerprint(value), text) for value, text in (random_value(rng) for _ in range(2000))}
    assert len(pairs) == len({digest for digest, _ in pairs}) == len({text for _, text in pairs}) > 500


def test_any_flipped_bit_of_any_weight_changes_the_fingerprint():
    rng, module = random.Random(0), small_net()
    before = fingerprint(module)
    for _ in range(50):
        data = rng.choice(list(module.state_dict().values())).view(torch.uint8).view(-1)
        index, bit = rng.randrange(len(data)), 1 << rng.randrange(8)
        data[index] ^= bit
        assert fingerprint(module) != before
        data[index] ^= bit
    assert fingerprint(module) == before


def test_weights_with_no_data_are_refused_with_the_remedy(rig):
    with torch.device("meta"):
        module = SmallNet().eval()
    with pytest.raises(EngineError, match="weights cannot be read"):
        TRTWrapper(module, **rig.options())(rig.randn(2, 4))
