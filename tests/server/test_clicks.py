"""Clicks, undo and redo on our own routes, with the labels on each device."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from vista3d_trt import Vista3d
from vista3d_trt.scripts.server import history, workspace
from vista3d_trt.scripts.server.runs import Runs

from tests.server.running import applied, change_in, click, labels_at, segment, upload
from tests.verbs import SHAPE, small_settings

POINTS = [((4, 9, 4), True), ((15, 6, 19), False), ((9, 12, 12), True), ((3, 3, 20), False)]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def model(request, model, tmp_path_factory):
    if request.param == "cpu":
        return model
    return Vista3d(**small_settings(tmp_path_factory.mktemp("weights")) | {"device": "cuda"})


def test_clicks_give_the_apis_labels_and_send_only_what_changed(http, model, scan):
    address, opened = upload(http, scan), model.open(scan)
    labels = segment(http, address, [1, 3, 4])
    result, states = opened.segment([1, 3, 4]), [labels.copy()]
    assert np.array_equal(labels, result.labels)
    for structure in ("spleen", "a lesion"):
        base = result
        for count, (point, inside) in enumerate(POINTS, start=1):
            change = change_in(click(http, address, structure, point, inside))
            labels = applied(change, labels)
            assert (change["since"], change["scan"]["revision"]) == (len(states), len(states) + 1)
            result = opened.click(
                *([p for p, kind in POINTS[:count] if kind == side] for side in (1, 0)), structure, base
            )
            assert np.array_equal(labels, result.labels)
            assert len(change["runs"]) <= 3 * (2 * (labels != states[-1]).sum() + 1)
            states.append(labels.copy())
    assert len({state.tobytes() for state in states}) > 4
    assert {each["id"]: each["name"] for each in http.get(address).json()["structures"]} == result.names

    for verb, expected in [*(("undo", state) for state in states[-2::-1]), *(("redo", state) for state in states[1:3])]:
        labels = applied(change_in(http.post(f"{address}/{verb}")), labels)
        assert np.array_equal(labels, expected)
    after = change_in(click(http, address, "spleen", *POINTS[2]))["scan"]
    assert np.array_equal(labels_at(http, address), states[3]) and not after["can_redo"]


def test_a_click_that_cannot_be_stored_changes_nothing(http, model, scan, monkeypatch):
    before = segment(http, address := upload(http, scan), [1, 3])
    with monkeypatch.context() as full_disk:
        full_disk.setattr(history, "write_json", Mock(side_effect=OSError(28, "No space left on device")))
        assert "No space left" in click(http, address, "a lesion", (9, 12, 12)).json()["detail"]
    assert np.array_equal(labels_at(http, address), before)
    after = applied(change_in(click(http, address, "a lesion", (9, 12, 12))), before)
    expected = model.open(scan).click([(9, 12, 12)], [], "a lesion", model.segment(scan, [1, 3]))
    assert np.array_equal(after, expected.labels) and not np.array_equal(after, before)


def test_after_many_points_their_result_becomes_the_base(http, model, scan, monkeypatch):
    monkeypatch.setattr(workspace, "MOST_POINTS", 1)
    address, opened = upload(http, scan), model.open(scan)
    result = np.zeros(SHAPE, np.uint8)
    for point in ((4, 9, 4), (9, 12, 12)):
        assert change_in(click(http, address, 3, point))["scan"]["points"]["inside"] == [list(point)]
        result = opened.click([point], [], 3, result)
    assert np.array_equal(labels_at(http, address), result.labels) and result.labels.any()


def test_running_out_of_memory_between_two_steps_loses_nothing(http, model, scan, monkeypatch):
    before, failures, of = segment(http, address := upload(http, scan), [1, 3]), [torch.OutOfMemoryError()], Runs.of

    def fail_once(labels):
        if failures:
            raise failures.pop()
        return of(labels)

    monkeypatch.setattr(Runs, "of", fail_once)
    labels, points = before, [(9, 12, 12), (4, 9, 4)]
    for point in points:
        labels = applied(change_in(click(http, address, "a lesion", point)), labels)
    assert np.array_equal(labels, model.open(scan).click(points, [], "a lesion", before).labels) and not failures
