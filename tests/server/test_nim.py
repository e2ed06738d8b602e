"""Every URL here leads to a file server that the test has started, and every path to a file that it has made."""

import io
import json
import shutil
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from vista3d_trt import Vista3d
from vista3d_trt.scripts.server import limits

from tests.server.running import nifti_in, serving
from tests.verbs import small_settings
from tests.volumes.scans import HU, dicom_slices, save_dicom

INFERENCE = "/v1/vista3d/inference"


@contextmanager
def file_server(content):
    class Files(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            path, _, target = self.path.partition("?to=")
            self.send_response(302 if target else 200 if path.endswith("ct") or ".nii" in path else 404)
            self.send_header("Location", target)
            self.end_headers()
            self.wfile.write(content * (9 if "large" in path else 1))
            if "stalls" in path:
                self.rfile.read(1)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Files) as server:
        server.asked, server.host = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def nim(model, scan, tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("allowed"), tmp_path_factory.mktemp("data")
    shutil.copy(scan, folder)
    with file_server(scan.read_bytes()) as allowed, file_server(scan.read_bytes()) as other:
        options = {"allowed_hosts": (allowed.host,), "allowed_folders": (folder,), "upload_bytes": 50_000}
        with serving(model, data, **options) as client:
            client.allowed, client.other, client.folder = allowed, other, folder
            yield client


def labels_for(nim, image, **prompts):
    archive = zipfile.ZipFile(
        io.BytesIO(nim.post(INFERENCE, json={"image": str(image), "prompts": prompts}).raise_for_status().content)
    )
    assert archive.namelist()[0] == "ct_seg.nii.gz" and "ct_seg.json" in archive.namelist()
    assert json.loads(archive.read("labels.json"))["labels"]
    return nifti_in(archive.read("ct_seg.nii.gz"))


def test_health_and_info(http):
    assert [http.get(f"/v1/health/{kind}").json() for kind in ("live", "ready")] == [
        {"status": "live"},
        {"status": "ready"},
    ]
    assert http.get("/v1/vista3d/info").json()["labels"]["3"] == "spleen"


def test_classes_and_points_give_the_apis_labels(nim, model, scan):
    opened, path, point = model.open(scan), nim.folder / scan.name, [[9, 12, 12]]
    url = f"http://{nim.allowed.host}/get?to=/ct.nii.gz"
    assert np.array_equal(labels_for(nim, url), opened.segment().labels)
    assert np.array_equal(labels_for(nim, path, classes=["LIVER", 3]), opened.segment([1, 3]).labels)
    assert np.array_equal(labels_for(nim, path, points={"Spleen": point}), opened.click(point, [], 3).labels)
    both = opened.click(point, [], 3, opened.segment([1, 3]))
    assert np.array_equal(labels_for(nim, path, classes=[1], points={"3": point}), both.labels)


def test_a_dicom_folder_and_a_url_without_a_suffix_are_read(nim, model, scan):
    folder = save_dicom(nim.folder / "ct", dicom_slices(HU[::2, ::2, ::2]))
    assert np.array_equal(labels_for(nim, folder, classes=[1]), model.segment(folder, [1]).labels)
    assert np.array_equal(
        labels_for(nim, f"http://{nim.allowed.host}/ct", classes=[1]), model.segment(scan, [1]).labels
    )
    (folder / "link").symlink_to(scan)
    assert nim.post(INFERENCE, json={"image": str(folder)}).status_code == 403


def test_every_class_that_info_lists_is_taken_by_id_and_by_name(nim, scan):
    listed = nim.get("/v1/vista3d/info").json()["labels"]
    by_id = labels_for(nim, nim.folder / scan.name, classes=[*map(int, listed)])
    assert np.array_equal(labels_for(nim, nim.folder / scan.name, classes=[*listed.values()]), by_id)


def test_the_ct_and_mr_model_lists_and_takes_the_rectum(nim, scan, tmp_path):
    model = Vista3d(**small_settings(tmp_path), pipeline="ctmr", modality="CT_BODY")
    with serving(model, tmp_path / "data", allowed_folders=(nim.folder,)) as http:
        listed = http.get("/v1/vista3d/info").json()["labels"]
        assert listed["18"] == "rectum"
        assert np.array_equal(
            labels_for(http, nim.folder / scan.name, classes=["rectum"]), model.segment(scan, 18).labels
        )
        assert labels_for(http, nim.folder / scan.name, classes=[*map(int, listed)]).any()


@pytest.mark.parametrize("field", ["local_working_dir", "prompt"])
def test_no_field_is_ignored(nim, scan, tmp_path, field):
    reply = nim.post(INFERENCE, json={"image": str(nim.folder / scan.name), field: str(tmp_path)})
    assert reply.is_client_error and field in reply.json()["detail"]


def test_a_download_that_stalls_is_given_up(nim, monkeypatch):
    monkeypatch.setattr(limits, "SLACK_SECONDS", 0.2)
    reply = nim.post(INFERENCE, json={"image": f"http://{nim.allowed.host}/stalls.nii.gz"})
    assert reply.status_code == 400 and "kB a second" in reply.json()["detail"]


def test_urls_and_paths_are_off_until_they_are_allowed(http, nim, scan):
    for image in (f"http://{nim.other.host}/ct.nii.gz", str(scan)):
        assert http.post(INFERENCE, json={"image": image}).status_code == 403
    assert nim.other.asked == []


def test_redirects_and_links_cannot_leave_what_is_allowed(nim, scan):
    (nim.folder / "link.nii.gz").symlink_to(scan)
    (nim.folder / "header.nrrd").write_text(
        f"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2 2 2\nencoding: raw\ndata file: {scan}\n\n"
    )
    allowed, other = f"http://{nim.allowed.host}", f"http://{nim.other.host}/ct.nii.gz"
    for image, status in {
        other: 403,
        f"{allowed}/get?to={other}": 403,
        f"{allowed}@{nim.other.host}/ct.nii.gz": 403,
        f"file://{scan}": 403,
        nim.folder / "link.nii.gz": 403,
        nim.folder / ".." / scan.parent.name / scan.name: 403,
        nim.folder / "header.nrrd": 400,
        nim.folder / "absent.nii": 400,
        f"{allowed}/absent": 400,
        f"{allowed}/{'a?to=/' * 7}ct.nii.gz": 400,
        f"{allowed}/large.nii.gz": 413,
    }.items():
        assert nim.post(INFERENCE, json={"image": str(image)}).status_code == status, image
    assert nim.other.asked == []


@pytest.mark.parametrize(
    ("prompts", "cause"),
    [
        ({"clases": [1]}, "clases"),
        ({"points": {"livr": [[1, 2, 3]]}}, "liver"),
        ({"points": {"1": [[99, 2, 3]]}}, "outside"),
    ],
)
def test_a_bad_prompt_gets_its_cause(nim, scan, prompts, cause):
    reply = nim.post(INFERENCE, json={"image": str(nim.folder / scan.name), "prompts": prompts})
    assert reply.is_client_error and cause in reply.json()["detail"]
