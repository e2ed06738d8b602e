"""Several users of 3D Slicer: MONAI Label's own client, with the plugin's default id, behind nginx and a token."""

import hashlib
import json
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote_plus

import httpx
import numpy as np
import pytest
import SimpleITK as sitk
from vista3d_trt.scripts.server import replies, tickets

from tests.networks import save_scan
from tests.server.nginx import proxy
from tests.server.running import files, nifti_in, serving
from tests.server.test_monai_label import AS_SLICER, assert_same_by_name, real
from tests.verbs import SHAPE

TOKEN = "a-long-secret"


@contextmanager
def behind_nginx(model, folder, **options):
    with serving(model, folder / "data", token=TOKEN, **options) as http, proxy(http.server.url, folder) as url:
        http.base_url = url
        http.headers["Authorization"] = f"Bearer {TOKEN}"

        def user():
            client = real.MONAILabelClient(url, str(folder), "user-xyz")
            client.update_auth(client.auth_token("user-xyz", TOKEN))
            return client

        http.user = user
        yield http


@pytest.fixture(scope="module")
def site(model, tmp_path_factory):
    with behind_nginx(model, tmp_path_factory.mktemp("site")) as http:
        yield http


@pytest.fixture(scope="module")
def other(scan):
    """Another patient, on the same grid."""
    return save_scan(scan.with_name("other.nii.gz"), SHAPE, np.diag([-1.5, 1.4, 1.2, 1]), seed=5)


def refused(cause):
    return pytest.raises(real.MONAILabelClientException, match=cause)


def download_as_slicer(http, image_id):
    """The plugin hands this URL to Slicer's own downloader, which knows no token."""
    return httpx.get(f"{http.base_url}/datastore/image?image={quote_plus(image_id)}", trust_env=False, verify=False)


def test_a_second_patient_under_one_name_is_refused_and_the_first_keeps_its_labels(site, model, scan, other):
    first, second = site.user(), site.user()
    first.upload_image(str(scan), "2: Abdomen")
    for user in (second, first):
        with refused("409.*Rename"):
            user.upload_image(str(other), "2: Abdomen")
    reply = first.infer("vista3d", "2: Abdomen", AS_SLICER | {"classes": "1,3"})
    assert_same_by_name(reply, model.segment(scan, [1, 3]))
    first.save_label("2: Abdomen", reply[0])
    assert download_as_slicer(site, "2: Abdomen").status_code == 401
    assert site.get("/datastore/image", params={"image": "2: Abdomen"}).content == scan.read_bytes()


def test_the_same_voxels_in_another_file_keep_their_name_and_labels(site, scan, tmp_path):
    user, image = site.user(), sitk.ReadImage(scan)
    user.upload_image(str(scan), "saved again")
    user.save_label("saved again", user.infer("vista3d", "saved again", {"classes": "1"})[0])
    sitk.WriteImage(image, tmp_path / "ct.nrrd")
    user.upload_image(str(tmp_path / "ct.nrrd"), "saved again")
    assert list(user.datastore()["objects"]["saved again"]["labels"]) == ["final"]
    image.SetOrigin((9, 9, 9))
    sitk.WriteImage(image, tmp_path / "moved.nrrd")
    with refused("409"):
        user.upload_image(str(tmp_path / "moved.nrrd"), "saved again")


def test_a_name_passes_to_no_other_scan_after_deletion_expiry_or_a_restart(model, scan, other, tmp_path):
    with behind_nginx(model, tmp_path) as http:
        for name in ("Doe, deleted", "Doe, expired"):
            http.user().upload_image(str(scan), name)
        http.delete("/datastore/", params={"id": "Doe, deleted"}).raise_for_status()
    with behind_nginx(model, tmp_path, keep_days=0) as http:
        assert not any(b"Doe" in file.read_bytes() for file in (tmp_path / "data").rglob("*") if file.is_file())
        for name in ("Doe, deleted", "Doe, expired"):
            with refused("409"):
                http.user().upload_image(str(other), name)
            with refused("404"):
                http.user().infer("vista3d", name, {})
            http.user().upload_image(str(scan), name)
        assert len(list((tmp_path / "data/scans").iterdir())) == 2


def test_next_sample_has_a_checksum_and_a_key_to_that_one_image(site, scan, other, monkeypatch):
    user = site.user()
    user.upload_image(str(scan), "! first")
    user.upload_image(str(other), "! second")
    label = user.infer("vista3d", "! first", {"classes": "1"})[0]
    user.save_label("! first", label, "original")

    sample = user.next_sample("first", {})
    content = download_as_slicer(site, sample["id"]).raise_for_status().content
    assert content == scan.read_bytes() and sample["name"] == "! first.nii.gz"
    assert sample["checksum"] == f"SHA256:{hashlib.sha256(content).hexdigest()}"
    assert "original" in user.datastore()["objects"][sample["id"]]["labels"]
    assert Path(user.download_label(sample["id"], "original")).read_bytes() == Path(label).read_bytes()
    for image_id in ("! first", sample["id"].replace("first", "second"), f"! first~{'0' * 32}"):
        assert download_as_slicer(site, image_id).status_code == 401
    without_token = {"params": {"image": sample["id"], "label": sample["id"]}, "headers": {"Authorization": ""}}
    assert site.get("/datastore/label", **without_token).status_code == 401

    monkeypatch.setattr(tickets, "LIFETIME_SECONDS", 0)
    assert download_as_slicer(site, sample["id"]).status_code == 401
    user.save_label(sample["id"], user.infer("vista3d", sample["id"], {"classes": "3"})[0])
    assert user.next_sample("first", {})["name"] == "! second.nii.gz"


def test_an_image_alone_has_the_values_of_info(site, model, scan):
    def image(name, **params):
        data = {"params": json.dumps(params)}
        return nifti_in(site.post(f"/infer/{name}?output=image", files=files(scan), data=data).content)

    info = site.user().info()
    value_of = info["models"]["vista3d"]["labels"]
    assert info["labels"] == list(value_of) and list(value_of.values()) == list(range(1, len(value_of) + 1))
    for classes in ("spleen,aorta", "hepatic tumor"):
        labels, expected = image("vista3d", classes=classes), model.segment(scan, classes)
        assert labels.any() and np.array_equal(labels > 0, expected.labels > 0)
        assert all(np.array_equal(labels == value_of[name], expected.mask(name)) for name in classes.split(","))
    for name, value in (("spleen", value_of["spleen"]), ("Segment_1", len(value_of) + 1)):
        assert (
            image("vista3d_clicks", label=name, foreground=[[4, 9, 4], [9, 12, 12]], background=[[15, 6, 19]]).max()
            == value
        )


def test_only_a_label_map_of_that_scan_is_saved(site, scan, tmp_path):
    user = site.user()
    user.upload_image(str(scan), "checked")
    label = Path(user.infer("vista3d", "checked", {"classes": "1"})[0])
    (tmp_path / "garbage.nii.gz").write_bytes(b"garbage")
    (tmp_path / "garbage.seg.nrrd").write_bytes(b"garbage")
    (tmp_path / "half.nii.gz").write_bytes(label.read_bytes()[:-40])
    sitk.WriteImage(sitk.ReadImage(label)[2:], tmp_path / "smaller.nrrd")
    for file in (*tmp_path.iterdir(), scan):
        with refused("400.*The label"):
            user.save_label("checked", str(file))
    assert user.datastore()["objects"]["checked"]["labels"] == {}
    segmentation = site.post("/api/segment", files=files(scan), data={"classes": "1,26", "outputs": "slicer"})
    (tmp_path / "layers.seg.nrrd").write_bytes(segmentation.content)
    user.save_label("checked", str(tmp_path / "layers.seg.nrrd"))


def test_any_number_of_warnings_passes_nginx(site, scan, monkeypatch):
    monkeypatch.setattr(replies, "check_outputs", lambda *_: [f"Slice {index} is ödd. " * 9 for index in range(99)])
    reply = site.post("/api/segment", files=files(scan), data={"classes": "1"}).raise_for_status()
    first, *_, last = json.loads(reply.headers["x-warnings"])
    assert first.startswith("Slice 0") and "of 99 warnings" in last
