"""Through MONAI Label's own client."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

from tests.server.running import serving

real = pytest.importorskip(
    "monailabel.client.client", reason="needs `pip install --no-deps monailabel`, and Python 3.12 or earlier"
)
AS_SLICER = {"result_extension": ".nrrd", "result_dtype": "uint8"}


@pytest.fixture
def client(http, tmp_path):
    return real.MONAILabelClient(http.server.url, str(tmp_path), "first user")


def read(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path)).T


def assert_same_by_name(reply, result):
    path, params = reply
    labels, names = read(path), params["label_names"]
    assert list(names.values()) == list(range(1, len(names) + 1)) == np.unique(labels[labels > 0]).tolist() != []
    assert np.array_equal(labels > 0, result.labels > 0)
    assert all(np.array_equal(labels == value, result.mask(name)) for name, value in names.items())


def test_the_plugin_finds_one_model_of_each_kind(client):
    info = client.info()
    assert [model["type"] for model in info["models"].values()] == ["segmentation", "deepgrow"]
    assert "config" not in info and info["labels"][:2] == ["liver", "spleen"]
    assert not client.auth_enabled() and not client.train_status(check_if_running=True)


def test_an_upload_is_segmented_and_clicked_as_in_python(client, model, scan):
    assert client.upload_image(str(scan), "../CT #1 é") == {"image": "../CT #1 é"}
    reply = client.infer("vista3d", "../CT #1 é", AS_SLICER | {"classes": ""})
    assert reply[0].endswith(".nrrd")
    assert_same_by_name(reply, model.segment(scan))
    assert np.allclose(*(sitk.ReadImage(file).TransformIndexToPhysicalPoint((3, 4, 5)) for file in (reply[0], scan)))

    points = {"foreground": [[4, 9, 4], [9, 12, 12]], "background": [[15, 6, 19]]}
    for name in ("spleen", "Segment_1"):
        reply = client.infer("vista3d_clicks", "../CT #1 é", AS_SLICER | points | {"label": name})
        assert_same_by_name(reply, model.open(scan).click(*points.values(), name))


def test_a_session_or_a_file_stands_in_for_an_upload(client, model, scan):
    session, expected = client.create_session(str(scan))["session_id"], model.segment(scan, "kidney,liver")
    assert client.get_session(session)
    for where in ({"session_id": session}, {"file": str(scan)}):
        reply = client.infer("vista3d", "unknown", {"classes": "kidney,liver"}, **where)
        assert reply[0].endswith(".nii.gz")
        assert_same_by_name(reply, expected)
    client.remove_session(session)
    with pytest.raises(real.MONAILabelClientException, match="404"):
        client.get_session(session)


def test_saved_labels_outlive_the_server_and_never_expire_behind_a_token(model, scan, tmp_path):
    def logged_in():
        client = real.MONAILabelClient(http.server.url, str(tmp_path))
        assert client.auth_enabled() and not client.auth_valid_token()
        client.update_auth(client.auth_token("anybody", "a-long-secret"))
        return client

    with serving(model, tmp_path / "data", token="a-long-secret") as http:
        logged_in().upload_image(str(scan), "case")
        label = shutil.copy(logged_in().infer("vista3d", "case", {"classes": "1"})[0], tmp_path / "drawn.nii.gz")
        for file in (logged_in().infer("vista3d", "case", {"classes": "3"})[0], label):
            logged_in().save_label("case", str(file), params={"label_info": [{"name": "liver", "idx": 1}]})
        with pytest.raises(real.MONAILabelClientException, match="401"):
            logged_in().auth_token("anybody", "a guess")
    with serving(model, tmp_path / "data", token="a-long-secret", keep_days=0) as http:
        assert Path(logged_in().download_label("case", "final")).read_bytes() == label.read_bytes()
        assert logged_in().info()["datastore"] == {"total": 1, "completed": 1}
        assert len(list((tmp_path / "data").glob("scans/*/labels/*.nii.gz"))) == 2
        http.headers["Authorization"] = "Bearer a-long-secret"
        assert http.get("/datastore/image?image=case").content == scan.read_bytes()
        http.delete("/datastore/?id=case").raise_for_status()
        assert logged_in().datastore()["objects"] == {}


@pytest.mark.parametrize(
    ("name", "image", "params", "cause"),
    [
        ("deepedit", "bad", {}, "404.*no model"),
        ("vista3d", "absent", {}, "404.*Upload"),
        ("vista3d", "bad", {"result_extension": "/../x"}, "400.*result_extension"),
        ("vista3d", "bad", {"classes": {"a": []}}, "400"),
        ("vista3d_clicks", "bad", {"foreground": [[1, 2]]}, "400.*voxel indices"),
        ("vista3d_clicks", "bad", {"foreground": 3}, "400.*lists"),
        ("vista3d_clicks", "bad", {"label": ["liver"]}, "400.*structure"),
    ],
)
def test_a_bad_request_gets_its_cause(client, scan, name, image, params, cause):
    client.upload_image(str(scan), "bad")
    with pytest.raises(real.MONAILabelClientException, match=cause):
        client.infer(name, image, params)
