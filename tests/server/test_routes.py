import io
import json
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from vista3d_trt import DeviceError, InputError, ResourceError
from vista3d_trt.scripts.outputs.record_file import is_whole, read_record
from vista3d_trt.scripts.segment.windows import Sweep

from tests.networks import save_scan
from tests.server.running import click, files, labels_at, nifti_in, segment, serving, until, upload
from tests.verbs import SHAPE
from tests.volumes.scans import HU, dicom_slices, save_dicom, save_nrrd


@pytest.mark.parametrize("form", ["ct.nrrd", "ct.mha", "ct.mhd", "folder", "ct.zip"])
def test_one_call_turns_any_format_into_the_apis_labels_and_keeps_nothing(http, model, tmp_path, form):
    (folder := tmp_path / "sent").mkdir()
    small = HU[::2, ::2, ::2]
    path = save_dicom(folder, dicom_slices(small)) if form in ("folder", "ct.zip") else save_nrrd(folder / form, small)
    sent = sorted(folder.iterdir())
    if form == "ct.zip":
        with zipfile.ZipFile(path := tmp_path / form, "w") as archive:
            for file in sent:
                archive.write(file, f"../{file.name}")
        sent = [path]
    before = set(http.server.service.data.root.rglob("*"))
    reply = http.post("/api/segment", files=files(*sent), data={"classes": "liver,kidney_left,3"}).raise_for_status()
    assert np.array_equal(nifti_in(reply.content), model.segment(path, [1, 14, 3]).labels)
    assert json.loads(reply.headers["x-warnings"]) == []
    assert set(http.server.service.data.root.rglob("*")) == before


def test_a_clients_name_stays_text_and_never_becomes_a_path(http, scan):
    name = "../../<b>é;%0dx.nii.gz"
    reply = http.post("/api/segment", files={"file": (name, scan.read_bytes())}, data={"outputs": "nii.gz,statistics"})
    assert reply.headers["content-disposition"].endswith("filename*=UTF-8''_b_%C3%A9%3B%250dx.zip")
    archive = zipfile.ZipFile(io.BytesIO(reply.content))
    assert json.loads(archive.read("_b_é;%0dx_statistics.json"))["scan"] == "_b_é;%0dx"
    scan_id = http.post("/api/scans", files={"file": (name, scan.read_bytes())}).json()["id"]
    assert {file.name for file in http.server.service.find(scan_id).folder.iterdir()} == {"scan.json", "upload.nii.gz"}


def test_further_classes_keep_the_others_but_a_tumour_is_cut_from_its_organ(http, model, scan):
    address = upload(http, scan)
    liver, spleen, tumour = (model.segment(scan, [class_id]).labels for class_id in (1, 3, 26))
    assert (liver & spleen).any() and tumour[liver > 0].any()
    segment(http, address, ["liver"])
    assert np.array_equal(segment(http, address, ["spleen"]), both := np.where(liver, liver, spleen))
    assert np.array_equal(segment(http, address, [26]), np.where((tumour > 0) & (both != 3), tumour, both))


def test_every_output_holds_the_present_labels(http, tmp_path):
    address = upload(http, *save_dicom(tmp_path / "series", dicom_slices(HU[::2, ::2])).iterdir())
    labels = segment(http, address, [1, 3])
    for kind in http.get("/api/info").json()["outputs"]:
        reply = http.get(f"{address}/download", params={"outputs": kind})
        assert reply.status_code == 200 and len(reply.content) > 100, reply.text
        if kind in ("nii.gz", "nii", "nrrd", "mha", "slicer"):
            (path := tmp_path / reply.headers["content-disposition"].rpartition("''")[2]).write_bytes(reply.content)
            assert np.array_equal(sitk.GetArrayFromImage(sitk.ReadImage(path)).T, labels)


def test_a_zip_holds_the_record_and_every_download_the_scans_warnings(http, tmp_path):
    slices = sorted(save_dicom(tmp_path / "series").iterdir(), key=lambda file: sitk.ReadImage(file).GetOrigin()[2])
    slices[-1].write_bytes(b"")
    address, asked = upload(http, *slices), {"outputs": "nii.gz,statistics"}
    segment(http, address, [1, 26])
    once = http.post("/api/segment", files=files(*slices), data=asked | {"classes": "1,26"})
    for index, reply in enumerate((once, http.get(f"{address}/download", params=asked))):
        assert slices[-1].name in reply.headers["x-warnings"]
        assert address[-32:].encode() not in reply.content and tmp_path.parent.name.encode() not in reply.content
        zipfile.ZipFile(io.BytesIO(reply.content)).extractall(folder := tmp_path / str(index))
        record = read_record(folder / "DICOM_seg.json")
        assert is_whole(record, folder) and len(record["files"]) == len(list(folder.iterdir())) - 1
        assert record["names"] == {"1": "liver", "26": "hepatic tumor"} and len(record["input"]["sha256"]) == 64
        assert (
            "DICOM_seg.overlap.seg.nrrd" in record["files"] and "DICOM_seg.zip" in reply.headers["content-disposition"]
        )
        assert record["warnings"] == json.loads(reply.headers["x-warnings"])
    assert slices[-1].name in http.get(f"{address}/download").headers["x-warnings"]
    assert "DICOM_masks.zip" in http.get(f"{address}/download?outputs=masks").headers["content-disposition"]


@pytest.mark.parametrize("suffix", [".nii", ".nrrd", ".mha"])
def test_a_file_without_a_suffix_is_known_by_its_content(http, scan, tmp_path, suffix):
    sitk.WriteImage(sitk.ReadImage(scan), path := tmp_path / f"ct{suffix}")
    assert http.post("/api/scans", files={"file": ("ct", path.read_bytes())}).json()["shape"] == list(SHAPE)


def test_one_of_several_series_is_chosen(http, tmp_path):
    save_dicom(tmp_path, dicom_slices(SeriesDescription="arterial"))
    save_dicom(tmp_path, dicom_slices(HU[:20], SeriesNumber=5, SeriesDescription="venous"), "V")
    address = upload(http, *tmp_path.iterdir())
    assert [each["description"] for each in http.get(address).json()["choices"]] == ["arterial", "venous"]
    assert "Choose one" in click(http, address, 1, (1, 1, 1)).json()["detail"]
    assert http.put(f"{address}/series", json={"index": 2}).status_code == 400
    assert http.put(f"{address}/series", json={"index": 1}).json()["shape"] == [20, 24, 18]
    assert http.put(f"{address}/series", json={"index": 0}).status_code == 409
    named = http.post("/api/scans", files=files(*tmp_path.iterdir()), data={"series": "ARTERIAL"})
    assert named.json()["shape"] == [28, 24, 18]


def test_slices_that_share_a_name_are_all_read_beside_a_stray_scan(http, tmp_path, scan):
    sent = [("file", ("IM", file.read_bytes())) for file in save_dicom(tmp_path).iterdir()]
    assert http.post("/api/scans", files=sent + files(scan)).json()["shape"] == list(HU.shape)


def test_bad_input_gets_its_cause_and_the_server_goes_on(http, scan, tmp_path):
    address, sent, root = upload(http, scan), files(scan), http.server.service.data.root
    (tmp_path / "voxels").write_bytes(bytes(8))
    header = f"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2 2 2\nencoding: raw\ndata file: {tmp_path}/voxels\n\n"
    multipart = {"content-type": "multipart/form-data; boundary=x"}
    unfinished = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a.nii"\r\n\r\nabc'
    before = set(root.rglob("*"))
    for path, request, status, cause in [
        ("/api/scans", {"files": {"file": ("my ct.nii.gz", scan.read_bytes()[:999])}}, 400, "my ct is truncated"),
        ("/api/scans", {"files": {"file": ("notes.txt", b"hello")}}, 400, "not in a supported format"),
        ("/api/scans", {"files": {"file": ("a.nrrd", header.encode())}}, 400, "another file"),
        ("/api/scans", {"files": [("file", ("a.nhdr", header.encode())), ("file", ("b", b"1"))]}, 400, ""),
        ("/api/scans", {"files": sent * 2}, 400, "2 scans"),
        ("/api/scans", {"files": {"file": (None, "ct.nii.gz")}}, 400, "file=@"),
        ("/api/scans", {"json": {}}, 400, "multipart"),
        ("/api/scans", {"content": b"--xjunk" * 9, "headers": multipart}, 400, "damaged"),
        ("/api/scans", {"content": unfinished, "headers": multipart}, 400, "cut short"),
        ("/api/segment", {"files": sent, "data": {"clases": "1"}}, 400, "Did you mean 'classes'"),
        ("/api/segment", {"files": sent, "data": {"classes": "livr"}}, 400, "liver"),
        ("/api/segment", {"files": sent, "data": {"outputs": "jpeg"}}, 400, "one of nii.gz"),
        ("/api/segment", {"files": sent, "data": {"outputs": "rtstruct"}}, 400, "DICOM"),
        (f"{address}/clicks", {"data": {"structure": "1"}}, 422, "application/json"),
        (f"{address}/segmentation", {"json": {"classes": []}}, 400, "empty"),
        (f"{address}/clicks", {"json": {"structure": 1, "point": [99, 0, 0]}}, 400, "outside the scan"),
        (f"{address}/clicks", {"json": {"structure": 1, "point": [1, 2]}}, 422, "point"),
        (f"{address}/clicks", {"json": {"structure": 600, "point": [1, 2, 3]}}, 400, "511"),
        (f"{address}/clicks", {"json": {"structure": "x" * 2_000_000}}, 413, "limit"),
        ("/api/scans/nobody/undo", {}, 404, "no such scan"),
    ]:
        reply = http.post(path, **request)
        assert (reply.status_code, cause in reply.json()["detail"], str(root) in reply.text) == (status, True, False), (
            reply.text
        )
    assert set(root.rglob("*")) == before
    assert segment(http, address).any()


def test_a_segmentation_reports_progress_and_can_be_cancelled(http, scan, held_up):
    address = upload(http, scan)
    assert http.post(f"{address}/segmentation").status_code == 202
    until(lambda: http.get(address).json()["progress"] == {"state": "running", "done": 1, "total": 8, "error": None})
    assert click(http, address, 1, (1, 1, 1)).status_code == 409
    http.delete(f"{address}/segmentation")
    assert http.get(address).json()["progress"]["state"] == "cancelled" and held_up.left.wait(30)
    assert not labels_at(http, address).any()


def test_a_client_that_hangs_up_cancels_its_scan(http, scan, held_up):
    with pytest.raises(httpx.ReadTimeout):
        http.post("/api/segment", files=files(scan), timeout=httpx.Timeout(30, read=1))
    assert not held_up.entered.is_set() or held_up.left.wait(30)
    until(lambda: not any((http.server.service.data.root / "tmp").iterdir()))


def test_a_full_queue_says_when_to_come_back(model, scan, tmp_path, held_up):
    with serving(model, tmp_path, queue=1) as http:
        address = upload(http, scan)
        http.post(f"{address}/segmentation")
        reply = http.post("/api/segment", files=files(scan))
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "5")
        assert [http.get(f"/v1/health/{kind}").status_code for kind in ("live", "ready")] == [200, 503]
        held_up.set()
        until(lambda: http.post("/api/segment", files=files(scan)).status_code == 200)


def test_clients_at_once_get_their_own_labels_though_only_one_scan_fits_in_memory(model, tmp_path):
    scans = [save_scan(tmp_path / f"{seed}.nii", (16, 16, 20), seed=seed) for seed in range(4)]

    def session(path):
        segment(http, address := upload(http, path), [1, 3])
        click(http, address, 3, (8, 8, 8)).raise_for_status()
        return address

    with serving(model, tmp_path / "data", memory_bytes=1) as http, ThreadPoolExecutor(4) as pool:
        for path, address in zip(scans, list(pool.map(session, scans)), strict=True):
            click(http, address, 3, (3, 3, 15), False)
            expected = model.open(path).click([(8, 8, 8)], [(3, 3, 15)], 3, model.segment(path, [1, 3]))
            assert np.array_equal(labels_at(http, address), expected.labels)
            assert sum(each.nbytes > 0 for each in http.server.service.workspaces()) == 1


def test_a_restart_keeps_the_work_and_only_unworked_scans_expire(model, scan, tmp_path):
    with serving(model, tmp_path) as http:
        worked, fresh, stale, deleted = (upload(http, scan) for _ in range(4))
        before = segment(http, worked, [1, 3])
        click(http, worked, "node", (9, 12, 12))
        after, described = labels_at(http, worked), http.get(worked).json()
        assert http.delete(deleted).status_code == 204
        with pytest.raises(ResourceError, match="Another server"), serving(model, tmp_path):
            pass
    for address in (worked, stale):
        os.utime(tmp_path / address.removeprefix("/api/") / "scan.json", (0, 0))
    (tmp_path / "tmp/half an upload").touch()
    with serving(model, tmp_path) as http:
        assert [http.get(address).status_code for address in (fresh, stale, deleted)] == [200, 404, 404]
        assert http.get(worked).json() == described | {"progress": None}
        assert np.array_equal(labels_at(http, worked), after)
        http.post(f"{worked}/undo")
        assert np.array_equal(labels_at(http, worked), before) and not np.array_equal(before, after)
    assert (len(list((tmp_path / "scans").iterdir())), list((tmp_path / "tmp").iterdir())) == (2, [])


@pytest.mark.parametrize(("name", "cause"), [("tmp", "holds other files"), ("format.json", "has format 3")])
def test_a_folder_that_is_not_ours_is_left_alone(model, tmp_path, name, cause):
    (tmp_path / name).write_text('{"format_version": 3}')
    with pytest.raises(InputError, match=cause), serving(model, tmp_path):
        pass
    assert list(tmp_path.iterdir()) == [tmp_path / name]


def test_a_dead_gpu_stops_the_server(model, scan, tmp_path, monkeypatch):
    def fail(*_):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(Sweep, "labels", fail)
    with pytest.raises(DeviceError, match="illegal memory access"), serving(model, tmp_path) as http:
        assert http.post("/api/segment", files=files(scan)).status_code == 500
        until(http.running.done)


def test_the_reference_has_every_route(http):
    page = http.get("/docs").text
    assert all(f" {path}</h3>" in page for path in http.get("/openapi.json").json()["paths"])
    assert "POST /api/segment" in page and "http" not in page
