import pytest
import torch

from trt_wrapper.fusion.autotune import Autotuner
from trt_wrapper.fusion.operators import CUDNN, CUDNN_BENCHMARK, _worth_trying


@pytest.fixture
def choose(tmp_path):
    """As a new process would. Each candidate is its time, or its error."""

    def run(**candidates):
        def measure(candidate):
            run.measured.append(candidate)
            if isinstance(candidates[candidate], Exception):
                raise candidates[candidate]
            return candidates[candidate]

        def make(candidate):
            if isinstance(candidates[candidate], Exception):
                raise candidates[candidate]
            return candidate

        run.measured = []
        return Autotuner(run.path, remedy="Try again.").choose("part", list(candidates), make, measure)

    run.path = tmp_path / "plans" / "plan.json"
    return run


def test_the_fastest_candidate_is_measured_once(choose):
    assert (choose(a=2.0, b=1.0), choose.measured) == ("b", ["a", "b"])
    assert (choose(a=1.0, b=2.0), choose.measured) == ("b", [])
    assert choose(a=1.0, b=2.0, c=3.0) == "a"
    assert choose(a=1.0, b=2.0) == "b"


def test_a_candidate_with_a_handicap_must_lead_by_that_much(tmp_path):
    def choose(part, **times):
        return Autotuner(tmp_path / "plan.json").choose(
            part, list(times), str, times.get, handicap={"a": 0.5, "b": 0}.get
        )

    assert [choose("near", a=1.0, b=1.4), choose("far", a=1.0, b=1.6)] == ["b", "a"]


def test_a_candidate_that_fails_costs_a_warning_at_each_start(choose, caplog):
    assert [choose(a=2.0, b=RuntimeError("No compiler")) for _ in range(2)] == ["a", "a"]
    assert caplog.messages == ["Running a in place of b. No compiler. Try again."] * 2


def test_a_winner_that_stops_working_is_replaced(choose):
    choose(a=2.0, b=1.0)
    assert choose(a=2.0, b=RuntimeError("No compiler")) == "a"


def test_a_full_gpu_does_not_unseat_the_winner(choose):
    choose(a=2.0, b=1.0)
    with pytest.raises(torch.OutOfMemoryError):
        choose(a=2.0, b=torch.OutOfMemoryError())
    assert (choose(a=2.0, b=1.0), choose.measured) == ("b", [])


@pytest.mark.parametrize("second", [KeyError(), torch.AcceleratorError("dead")], ids=["all fail", "the GPU dies"])
def test_where_nothing_works_nothing_is_stored(choose, second):
    with pytest.raises(torch.AcceleratorError if isinstance(second, RuntimeError) else ValueError):
        choose(a=ValueError(), b=second)
    assert not choose.path.exists()


@pytest.mark.parametrize(
    "text", ["", "[1]", '{"part: a; b": 3}', '{"part: a; b": {"winner": "c", "milliseconds": {}, "failures": {}}}']
)
def test_a_damaged_plan_is_measured_again(choose, text):
    choose(a=1.0, b=2.0)
    choose.path.write_text(text)
    assert choose(a=2.0, b=1.0) == "b"


def test_a_cache_that_cannot_be_written_costs_only_the_keeping(choose):
    choose.path.parent.write_text("a file")
    assert choose(a=2.0, b=1.0) == "b"


@pytest.mark.parametrize(
    ("times", "is_timed"),
    [
        ({CUDNN: 2.0}, True),
        ({CUDNN: 2.0, "our kernel": 1.8}, True),
        ({CUDNN: 2.0, "our kernel": 0.5}, False),
        ({CUDNN: 0.08, "our kernel": 0.07}, False),  # Close, but too quick for any lead to pay for the timing.
        ({}, True),
    ],
)
def test_cudnn_times_its_own_kernels_only_where_it_could_win(times, is_timed):
    assert _worth_trying(CUDNN_BENCHMARK, times) == is_timed
    assert _worth_trying("our other kernel", times)
