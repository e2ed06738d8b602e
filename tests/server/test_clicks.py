"""Clicks, undo and redo on our own routes, with the model on each device."""

from unittest.mock import Mock

import numpy as np
import pytest
from vista3d_trt import Vista3d
from vista3d_trt.scripts.editing import editor, history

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
        base, points = result, {True: [], False: []}
        for point, inside in POINTS:
            change = change_in(click(http, address, structure, point, inside))
            labels = applied(change, labels)
            result = opened.click(*(points[side] + [point] * (side == inside) for side in points), structure, base)
            assert np.array_equal(labels, result.labels)
            assert len(change["runs"]) <= 4 * (2 * (labels != states[-1]).sum() + 3)
            assert change["since"] == len(states)
            if change["scan"]["revision"] > change["since"]:  # A point that changes nothing is dropped.
                points[inside].append(point)
                states.append(labels.copy())
    assert len({state.tobytes() for state in states}) > 4
    assert {each["id"]: each["name"] for each in http.get(address).json()["structures"]} == result.names

    for verb, expected in [*(("undo", state) for state in states[-2::-1]), *(("redo", state) for state in states[1:3])]:
        labels = applied(change_in(http.post(f"{address}/{verb}")), labels)
        assert np.array_equal(labels, expected)
    after = change_in(click(http, address, "another lesion", *POINTS[2]))["scan"]
    assert not after["can_redo"]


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
    monkeypatch.setattr(editor, "MOST_POINTS", 1)
    address, opened = upload(http, scan), model.open(scan)
    result = np.zeros(SHAPE, np.uint8)
    for point in ((4, 9, 4), (9, 12, 12)):
        assert change_in(click(http, address, 3, point))["scan"]["points"]["inside"] == [list(point)]
        result = opened.click([point], [], 3, result)
    assert np.array_equal(labels_at(http, address), result.labels) and result.labels.any()


def test_an_edit_for_an_earlier_revision_is_refused(http, scan):
    address = upload(http, scan)
    stroke = {"structure": "mark", "points": [[5, 5, 5]], "radius_mm": 3}
    painted = applied(change_in(http.post(f"{address}/strokes?revision=0", json=stroke)), np.zeros(SHAPE, np.uint8))
    for route in ("undo", "structures/200/largest-piece", "segmentation"):
        assert http.post(f"{address}/{route}?revision=0").status_code == 412
    assert np.array_equal(labels_at(http, address), painted) and painted.any()


def test_a_bad_edit_gets_its_cause_and_changes_nothing(http, scan):
    address = upload(http, scan)
    stroke = {"structure": "mark", "points": [[5, 5, 5]], "radius_mm": 3}
    http.post(f"{address}/strokes", json=stroke).raise_for_status()
    form = {"files": {"file": ("ct.nii.gz", scan.read_bytes())}}
    for method, route, body, cause in [
        ("POST", "strokes", {"json": stroke | {"radius_mm": 500}}, "radius_mm"),
        ("POST", "strokes", {"json": stroke | {"hu": [5, -5]}}, "lower first"),
        ("POST", "strokes", {"json": stroke | {"axis": 3}}, "axis"),
        ("POST", "strokes", {"json": stroke | {"structure": "other", "erase": True}}, "no structure 'other'"),
        ("PATCH", "structures/200", {"json": {"name": " "}}, "printable"),
        ("PATCH", "structures/200", {"json": {"colour": [0, 0, 256]}}, "0 to 255"),
        ("DELETE", "structures/7", {}, "no structure 7"),
        ("PUT", "labels", form | {"data": {"names": "vista3d"}}, "no label map"),
        ("PUT", "labels", form | {"data": {"names": "names.json"}}, "names must be"),
    ]:
        reply = http.request(method, f"{address}/{route}", **body)
        assert reply.status_code == 400 and cause in reply.json()["detail"], reply.text
    assert http.get(address).json()["revision"] == 1
