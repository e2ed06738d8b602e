import pytest
import torch
from vista3d_trt.scripts.config.settings import ModelSettings
from vista3d_trt.scripts.network.advice import describe
from vista3d_trt.scripts.network.plan import Plan


@pytest.fixture
def settle(tmp_path):
    """As a new process would. Each way is its time, or its error."""

    def run(**ways):
        def measure(way):
            run.measured.append(way)
            if isinstance(ways[way], Exception):
                raise ways[way]
            return ways[way]

        def make(way):
            if isinstance(ways[way], Exception):
                raise ways[way]
            return way

        run.measured = []
        return Plan(run.path).settle("part", list(ways), make, measure)

    run.path = tmp_path / "plans" / "plan.json"
    return run


def test_the_fastest_way_is_measured_once(settle):
    assert (settle(a=2.0, b=1.0), settle.measured) == ("b", ["a", "b"])
    assert (settle(a=1.0, b=2.0), settle.measured) == ("b", [])
    assert settle(a=1.0, b=2.0, c=3.0) == "a"
    assert settle(a=1.0, b=2.0) == "b"


def test_a_way_with_a_handicap_must_lead_by_that_much(tmp_path):
    def settle(part, **times):
        return Plan(tmp_path / "plan.json").settle(part, list(times), str, times.get, handicap={"a": 0.5, "b": 0}.get)

    assert [settle("near", a=1.0, b=1.4), settle("far", a=1.0, b=1.6)] == ["b", "a"]


def test_a_way_that_fails_costs_a_warning_at_each_start(settle, caplog):
    assert [settle(a=2.0, b=RuntimeError("No compiler")) for _ in range(2)] == ["a", "a"]
    assert caplog.messages == ["Running a in place of b. No compiler. `vista3d build` tries again."] * 2


def test_a_winner_that_stops_working_is_replaced(settle):
    settle(a=2.0, b=1.0)
    assert settle(a=2.0, b=RuntimeError("No compiler")) == "a"


def test_a_full_gpu_does_not_unseat_the_winner(settle):
    settle(a=2.0, b=1.0)
    with pytest.raises(torch.OutOfMemoryError):
        settle(a=2.0, b=torch.OutOfMemoryError())
    assert (settle(a=2.0, b=1.0), settle.measured) == ("b", [])


@pytest.mark.parametrize("second", [KeyError(), torch.AcceleratorError("dead")], ids=["all fail", "the GPU dies"])
def test_where_nothing_works_nothing_is_stored(settle, second):
    with pytest.raises(torch.AcceleratorError if isinstance(second, RuntimeError) else ValueError):
        settle(a=ValueError(), b=second)
    assert not settle.path.exists()


@pytest.mark.parametrize(
    "text", ["", "[1]", '{"part: a; b": 3}', '{"part: a; b": {"winner": "c", "milliseconds": {}, "failures": {}}}']
)
def test_a_damaged_plan_is_measured_again(settle, text):
    settle(a=1.0, b=2.0)
    settle.path.write_text(text)
    assert settle(a=2.0, b=1.0) == "b"


def test_a_cache_that_cannot_be_written_costs_only_the_keeping(settle):
    settle.path.parent.write_text("a file")
    assert settle(a=2.0, b=1.0) == "b"


def test_the_doctor_says_why_the_cpu_runs():
    assert "the CPU, as the setting" in describe(ModelSettings(device="cpu"))[0]
