import inspect

import pytest
import torch
from onnxscript import opset20 as op
from torch import nn

from trt_wrapper import EngineError, dispatch
from trt_wrapper.calls.arguments import Call
from trt_wrapper.engines import padding

from .conftest import close, record
from .networks import Apply, small_net


def test_shapes_beyond_the_limit_go_to_pytorch_with_one_warning(warm, caplog):
    module = small_net()
    fast = warm.wrap(module, max_engines=1, fallback=True)
    for rows, backend in (2, warm.backend), (3, "pytorch"), (4, "pytorch"), (2, warm.backend):
        close(fast(x := warm.randn(rows, 4)), module(x))
        assert record(fast).backend == backend
    assert caplog.text.count("limit of 1 engines") == 1


def test_one_engine_serves_a_range_and_a_shape_outside_it_is_never_ignored(rig, caplog):
    module, shapes = small_net(), {"x": [(1, 4), (4, 4), (8, 4)]}
    fast = rig.wrap(module, shapes=shapes, fallback=True)
    for rows in 1, 8, 9, 3, 100:
        close(fast(x := rig.randn(rows, 4)), module(x))
        assert record(fast).backend == (rig.backend if rows <= 8 else "pytorch")
    assert len(record(fast).engines) == 1
    assert caplog.text.count("outside its range") == 1
    with pytest.raises(EngineError, match=r"shape \(9, 4\), outside"):
        rig.wrap(module, shapes=shapes)(rig.randn(9, 4))


@pytest.mark.parametrize(
    ("function", "odd_one"),
    [(lambda x: x + 1 if x.shape[0] > 3 else -x, 2), (lambda x: x + 1 if x.shape[0] != 1 else -x, 1)],
)
def test_code_that_branches_on_a_size_is_not_frozen(rig, function, odd_one):
    fast = rig.wrap(Apply(function), shapes={"x": [(1, 4), (4, 4), (8, 4)]}, fallback=True)
    for rows in 6, odd_one, 5:
        close(fast(x := rig.randn(rows, 4)), function(x))
        assert record(fast).backend == ("pytorch" if rows == odd_one else rig.backend)


def test_an_engine_that_is_right_only_for_the_first_shape_serves_no_other(rig):
    wrong = {torch.ops.aten.cos.default: lambda x: op.Cos(op.CumSum(x, op.Constant(value_int=0)))}
    fast = rig.wrap(Apply(torch.cos), shapes={"x": [(1, 4), (4, 4), (8, 4)]}, translations=wrong, fallback=True)
    for rows, backend in (1, rig.backend), (5, "pytorch"), (1, rig.backend):
        close(fast(x := rig.randn(rows, 4)), x.cos())
        assert record(fast).backend == backend


class Sum(nn.Module):
    def forward(self, pair):
        return pair["a"] + pair["b"]


def test_nested_inputs_can_share_a_free_axis(rig):
    fast = rig.wrap(Sum(), shapes={name: [(1, 4), (4, 4), (8, 4)] for name in ("pair.a", "pair.b")})
    for rows in 3, 7:
        a, b = rig.randn(2, rows, 4)
        close(fast({"a": a, "b": b}), a + b)
    assert len(record(fast).engines) == 1


def test_a_size_that_is_returned_as_a_number_is_not_frozen(rig):
    fast = rig.wrap(Apply(lambda x: (torch.neg(x), x.shape[0])), shapes={"x": [(1,), (4,), (8,)]}, fallback=True)
    assert [fast(rig.randn(size))[1] for size in (3, 5)] == [3, 5]
    assert "depends on the input" in record(fast).reason


def test_a_misspelt_nested_name_is_reported_and_an_absent_one_is_not(rig):
    span, pair = [(1, 4), (4, 4), (8, 4)], {"a": rig.randn(3, 4), "b": rig.randn(3, 4)}
    with pytest.raises(EngineError, match=r"names 'pair.bb'.*Did you mean 'pair.b'"):
        rig.wrap(Sum(), shapes={"pair.a": span, "pair.bb": span})(pair)
    close(rig.wrap(Sum(), shapes=dict.fromkeys(["pair.a", "pair.b", "pair.mask"], span))(pair), sum(pair.values()))


def test_refused_shapes_do_not_count_as_engines_and_are_not_tried_for_ever(rig):
    def function(x):
        return x.cos() if len(x) < 3 else None  # no engine can give that

    fast, never = (rig.wrap(Apply(function), fallback=True, max_engines=count) for count in (8, 2))
    for rows in range(3, 11):
        assert fast(rig.randn(rows)) is never(rig.randn(rows)) is None
    close(fast(x := rig.randn(2)), x.cos())
    assert record(fast).backend == rig.backend
    assert "after 6 failures. The module does not return plain tensors" in record(never).reason


def test_a_short_batch_uses_the_full_engine_until_it_becomes_the_rule(warm, children):
    module = small_net()
    fast = warm.wrap(module)
    for rows in [2, 1] * dispatch.PADDED_CALLS:
        close(fast(x := warm.randn(rows, 4)), module(x))
    assert not children
    for _ in range(dispatch.PADDED_CALLS):
        close(fast(x := warm.randn(1, 4)), module(x))
    assert len(record(fast).engines) == 2


@pytest.mark.parametrize(
    "function", [lambda x: x + 0.01 * x.mean(0), lambda x: x * (1 + 0.002 * len(x)), lambda x: x.amax(0), lambda x: x.T]
)
def test_rows_that_depend_on_their_batch_however_slightly_are_never_padded(function):
    call = Call(inspect.signature(function), (torch.rand(3, 4),), {})
    assert padding.prove(Apply(function), call, [1]) is None


@pytest.mark.parametrize(
    ("short", "full", "missing"),
    [
        ([(1, 4), (7,), ()], [(3, 4), (7,), ()], [2, 0, 0]),
        ([(1, 4), (1,)], [(3, 4), (3,)], [2, 2]),
        ([(1, 4), (2,)], [(3, 4), (3,)], None),
        ([(1, 3)], [(3, 4)], None),
        ([(4, 4)], [(3, 4)], None),
        ([()], [(3,)], None),
    ],
)
def test_only_one_smaller_batch_size_makes_a_short_batch(short, full, missing):
    assert padding.missing_rows(short, full) == missing
