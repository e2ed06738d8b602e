"""A wrapped module has the module's effects, no more and no fewer."""

import copy
import inspect
import io
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.networks.nets import DynUNet
from torch import nn

from trt_wrapper import EngineError, TRTWrapper
from trt_wrapper.calls.arguments import Call
from trt_wrapper.modules import effects
from trt_wrapper.modules.measure import relative_error

from .conftest import close, record
from .networks import Apply


class Popping(nn.Linear):
    def forward(self, batch, skips):
        batch["features"] = super().forward(batch["x"] + skips.pop())
        return batch


def test_writes_to_a_dict_and_a_list_among_the_arguments_are_made(rig):
    fast = rig.wrap(Popping(4, 4), fallback=True)
    for _ in range(3):
        batch, skips = {"x": rig.randn(2, 4)}, list(rig.randn(2, 2, 4))
        assert fast(batch, skips) is batch
        assert (list(batch), len(skips)) == (["x", "features"], 1)
    assert "list or dict" in record(fast).reason


@pytest.mark.parametrize(
    "draw", [torch.randn_like, lambda x: 0 * torch.rand_like(x), lambda x: random.random(), lambda x: np.random.rand()]
)
def test_a_seeded_run_draws_the_same_numbers_and_leaves_the_generators_as_the_module_does(rig, draw):
    module, x = Apply(lambda x: x + draw(x)), rig.randn(2, 4)

    def seeded(run):
        for seed in torch.manual_seed, random.seed, np.random.seed:
            seed(1)
        return [run(x) for _ in range(3)], torch.rand_like(x), random.random(), np.random.rand()

    fast = rig.wrap(module, fallback=True)
    close(seeded(fast), seeded(module), tolerance=0)
    assert "random" in record(fast).reason


def test_a_build_draws_none_of_the_caller_s_numbers(rig):
    fast, x = rig.wrap(nn.Sequential(nn.Linear(4, 4), nn.Dropout())), torch.zeros(2, 4, device=rig.device)
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
    fast(x)
    assert torch.equal(torch.get_rng_state(), states[0])
    assert (random.getstate(), np.random.get_state()[1].tolist()) == states[1:]


def attend(*more, **options):
    return Apply(lambda x: nn.functional.scaled_dot_product_attention(x, x, x, *more, **options))


@pytest.mark.parametrize(
    ("module", "is_random"),
    [
        (nn.Dropout(), False),
        (nn.LSTM(4, 4, 2, dropout=0.5), False),
        (attend(), False),
        (attend(None, 0.0), False),
        (attend(dropout_p=0.0), False),
        (attend(None, 0.1), True),
        (attend(dropout_p=0.1), True),
        (Apply(lambda x: x + torch.rand_like(x)), True),
    ],
)
@pytest.mark.parametrize("kind", [torch.clone, MetaTensor])
def test_another_thread_s_random_numbers_are_not_held_against_the_module(monkeypatch, module, is_random, kind):
    def load():
        return torch.rand(1), random.random(), np.random.rand()

    def states_after_a_load(device):
        loader.submit(load).result()
        return generator_states(device)

    generator_states = effects._generator_states
    monkeypatch.setattr(effects, "_generator_states", states_after_a_load)
    call = Call(inspect.signature(module.forward), (kind(torch.randn(2, 3, 4)),), {})
    with ThreadPoolExecutor(1) as loader:
        assert (effects.observe(module.eval(), call).effect is not None) == is_random
    assert not torch.overrides.has_torch_function((torch.ones(1),))  # no mode is left behind


class Stateful(nn.Module):
    """Counts its calls in one of many ways, and multiplies by the count."""

    def __init__(self, way):
        super().__init__()
        self.way, self.number, self.array, self.counter = way, 0, np.zeros(1), itertools.count(1)
        self.generator = np.random.default_rng(0)
        self.register_buffer("tensor", torch.zeros(()))

    def forward(self, x):
        if self.way == "number":
            self.number += 1
        elif self.way == "in place":
            self.tensor += 1
        elif self.way == "replaced":
            self.tensor = self.tensor + 1
        elif self.way == "array":
            self.array += 1
        elif self.way == "counter":
            return x * next(self.counter)
        else:
            return x * self.generator.random()
        return x * (self.number + self.tensor + float(self.array[0]))


@pytest.mark.parametrize("way", ["number", "in place", "replaced", "array", "counter", "generator"])
def test_a_module_that_carries_state_stays_in_step_with_an_unwrapped_one(rig, way):
    plain, x = Stateful(way).to(rig.device), rig.randn(2)
    fast = rig.wrap(copy.deepcopy(plain), fallback=True)
    close([fast(x) for _ in range(7)], [plain(x) for _ in range(7)])
    assert record(fast).backend == "pytorch"
    with pytest.raises(EngineError, match="Wrap the submodules"):
        rig.wrap(Stateful(way))(x)


CALLS = []


def test_a_global_a_closure_and_the_terminal_get_one_entry_for_each_call(rig, capsys):
    enclosed, x = [], rig.randn(2)
    CALLS.clear()
    for note in (lambda: CALLS.append(1)), (lambda: enclosed.append(1)), (lambda: print("called")):
        fast = rig.wrap(Apply(lambda x, note=note: (note(), x + 1)[1]), fallback=True)
        close([fast(x) for _ in range(7)], [x + 1] * 7)
    assert (len(CALLS), len(enclosed), capsys.readouterr().out) == (7, 7, "called\n" * 7)


class Caching(nn.Module):
    table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(4.0, device=x.device)
            return x
        return x + self.table


def test_a_module_that_fills_a_cache_on_its_first_call_gets_an_engine_for_the_later_ones(rig):
    fast, x = rig.wrap(Caching()), rig.randn(2, 4)
    close([fast(x), fast(x), fast(x)], [x, x + fast.table, x + fast.table])
    assert record(fast).backend == rig.backend


def test_an_engine_leaves_in_the_module_the_tensors_that_the_module_would(rig, children):
    module = DynUNet(2, 1, 2, [3] * 4, [1, 2, 2, 2], [2, 2, 2], [4] * 4, deep_supervision=True)
    plain = copy.deepcopy(module).eval().to(rig.device)
    fast = rig.wrap(module, precision="tf32")
    for _ in range(4):
        x = rig.randn(1, 1, 32, 32)
        assert relative_error([fast(x), *module.heads], [plain(x), *plain.heads]) < 0.02
    assert len(children) == 1


class RunningMaximum(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("peak", torch.tensor(2.0))

    def forward(self, x):
        self.peak.copy_(torch.maximum(self.peak, x.max()))
        return x * 2


def test_a_write_that_changes_nothing_at_first_is_still_made(tmp_path):
    module = RunningMaximum().eval()
    fast = TRTWrapper(module, backend="onnxruntime", cache_dir=tmp_path)
    for peak in range(5):
        fast(torch.tensor([-1.0, peak]))
    assert (module.peak, record(fast).backend) == (4, "pytorch")


def test_an_open_file_is_written_and_a_path_is_looked_at_on_every_call(tmp_path):
    log, marker, x = io.StringIO(), tmp_path / "marker", torch.randn(2, 4)
    options = {"backend": "onnxruntime", "cache_dir": tmp_path}
    writer = TRTWrapper(Apply(lambda x: x * log.write("a")).eval(), **options)
    reader = TRTWrapper(Apply(lambda x: -x if marker.exists() else x * 2).eval(), **options)
    for _ in range(4):
        writer(x)
        reader(x)
    marker.touch()
    assert log.getvalue() == "aaaa"
    assert reader(x).equal(-x)
