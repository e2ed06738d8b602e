"""New weights go into an earlier engine, with no new trace."""

import pytest
import torch
from torch import nn

from trt_wrapper.engines import build

from .conftest import close, record, with_tvm
from .networks import small_net


def fold(seed):
    """A fresh one has equal weights in two norms, and a bias of zeros, which an optimiser of graphs would exploit."""
    torch.manual_seed(seed)
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.PReLU(), nn.GroupNorm(2, 4), nn.GroupNorm(2, 4), nn.Linear(6, 3)
    module = nn.Sequential(*layers).eval()
    module[0].bias.zero_()
    for tensor in module.state_dict().values() if seed else ():
        tensor.add_(torch.rand(tensor.shape) if tensor.is_floating_point() else seed)
    return module


def forbid_tracing(monkeypatch):
    monkeypatch.setattr(build, "to_onnx", lambda *_: pytest.fail("it traced again"))


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
@with_tvm
def test_each_fold_is_refitted_where_the_library_can_and_checked_again(rig, monkeypatch, children, precision):
    module, x = fold(0), rig.randn(2, 2, 8, 8)
    fast = rig.wrap(module, precision=precision)
    fast(x)
    assert not record(fast).refitted
    forbid_tracing(monkeypatch)
    for seed in 1, 2:
        fast.load_state_dict(fold(seed).state_dict())
        close(fast(x), module(x), tolerance=3e-2)
        assert (record(fast).refitted, record(fast).from_cache) == (rig.backend != "tvm", False)
    assert sum(task.refit for task in children) == 2


def test_new_weights_are_traced_again_only_if_the_cached_graph_cannot_be_read(warm, monkeypatch):
    forbid_tracing(monkeypatch)
    warm.wrap(small_net(1))(warm.randn(2, 4))
    (graph,) = warm.cache.glob("*.graph")
    graph.write_bytes(graph.read_bytes()[:-1])
    with pytest.raises(pytest.fail.Exception, match="it traced again"):
        warm.wrap(small_net(2))(warm.randn(2, 4))


def test_another_wrapper_refits_from_the_cache_unless_it_is_told_not_to(warm, children):
    x = warm.randn(2, 4)
    for seed, refit in (1, True), (2, False), (3, False):
        fast = warm.wrap(module := small_net(seed), refit=refit)
        close(fast(x), module(x))
    assert sum(task.refit for task in children) == 1
    assert not record(fast).refitted and not children[-1].job.refittable


KEEPS_THE_OLD_WEIGHTS = """
import sys
from trt_wrapper.backends import BACKENDS
from trt_wrapper.engines import child
BACKENDS[sys.argv[1]].refit = lambda job, plan: plan
child.main()
"""


def test_a_refit_that_keeps_the_old_weights_is_caught_within_the_tolerance_and_a_build_follows(warm, sabotage):
    sabotage(KEEPS_THE_OLD_WEIGHTS)
    module, x = small_net(), warm.randn(2, 4)
    module.offset.add_(5e-4)
    fast = warm.wrap(module)
    close(fast(x), module(x), tolerance=1e-4)
    assert not record(fast).refitted


LOADS_ONLY_PLAIN_ENGINES = """
import sys
from trt_wrapper import EngineError
from trt_wrapper.backends import BACKENDS
from trt_wrapper.engines import child
backend = BACKENDS[sys.argv[1]]
def load(plan, *rest, load=backend.load):
    if plan == b"special":
        raise EngineError("no kernel")
    return load(plan, *rest)
backend.build = lambda job, build=backend.build: b"special" if job.refittable or job.specialised else build(job)
backend.load = load
child.main()
"""


def test_an_engine_that_does_not_load_is_built_again_plain(rig, sabotage):
    sabotage(LOADS_ONLY_PLAIN_ENGINES)
    module, x = small_net(), rig.randn(2, 4)
    close(rig.wrap(module)(x), module(x))


class ThroughClosure(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = nn.Parameter(torch.full((4,), scale))
        self.lookup = lambda: self.scale  # in a copy of the module, this still finds the original's

    def forward(self, x):
        return x * self.lookup()


class Raised(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.register_buffer("power", torch.tensor(scale))

    def forward(self, x):
        return x.exp().pow(self.power)


@pytest.mark.parametrize("kind", [ThroughClosure, Raised])
def test_a_weight_that_a_trace_or_a_library_may_compile_in_is_never_left_stale(rig, kind):
    x = rig.randn(2, 4)
    if kind is ThroughClosure and rig.device == "cuda":
        pytest.skip("the closure would bring a GPU tensor into a trace on the CPU")
    for scale in 1.0, 1.0001:
        fast = rig.wrap(module := kind(scale))
        close(fast(x), module(x), tolerance=1e-5)
