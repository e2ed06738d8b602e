"""What the server keeps: for how long, for whose eyes, and what happens when it is damaged."""

import json
import logging
import os
import stat
import time
from pathlib import Path

import numpy as np
import pytest

from tests.release.data_folder import STORED, copy_data_folder
from tests.server.running import files, labels_at, nifti_in, segment, serving, upload
from tests.volumes.scans import HU, save_nifti


def age(folder, days):
    then = time.time() - days * 86400
    for facts in folder.glob("*/*/scan.json"):
        os.utime(facts, (then, then))


def test_every_use_keeps_a_scan_and_every_deletion_is_logged(model, scan, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    with serving(model, tmp_path) as http:
        for name in ("! next", "uploaded", "downloaded", "queried", "segmented", "unused"):
            http.put("/datastore/", params={"image": name}, files=files(scan)).raise_for_status()
        session = f"/session/{http.put('/session/', files=files(scan)).json()['session_id']}"
        page = upload(http, scan)
        age(tmp_path, days=8)
        before = {folder.name for folder in (tmp_path / "scans").iterdir()}
        http.post("/activelearning/first")
        http.put("/datastore/?image=uploaded", files=files(scan))
        http.get("/datastore/image?image=downloaded")
        http.get("/datastore/label?label=queried")
        http.post("/infer/vista3d?image=segmented", files={"params": (None, '{"classes": "1"}')})
        http.get(session), http.get(page), http.get("/datastore/?output=all")
    caplog.clear()
    with serving(model, tmp_path) as http:
        kept = http.get("/datastore/?output=all").json()["objects"]
        assert sorted(kept) == ["! next", "downloaded", "queried", "segmented", "uploaded"]
        assert http.get(session).is_success and http.get(page).is_success
    (erased,) = before - {folder.name for folder in (tmp_path / "scans").iterdir()}
    assert f"Scan {erased[:8]}... was erased after 7 days without use" in caplog.text and erased not in caplog.text


def test_a_deleted_scan_can_be_restored_until_it_is_erased_from_the_trash(model, scan, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    with serving(model, tmp_path) as http:
        service, address = http.server.service, upload(http, scan)
        labels = segment(http, address, [1])
        age(tmp_path, days=6)
        http.delete(address).raise_for_status()
        assert http.get(address).status_code == 404 and "moved to the trash" in caplog.text
        service.expire()
        service.restore(address.rpartition("/")[2])
        assert np.array_equal(labels_at(http, address), labels)
        http.delete(address)
        age(tmp_path, days=8)
        service.expire()
        assert not list(tmp_path.rglob("upload*")) and "erased after 7 days in the trash" in caplog.text


def test_a_folder_that_existed_is_closed_to_other_accounts(model, scan, tmp_path):
    root = copy_data_folder(tmp_path / "data")
    for folder in (root, root / "scans"):
        folder.chmod(0o777)
    with serving(model, root) as http:
        added = root / upload(http, scan).removeprefix("/api/")
    private = [root, *filter(Path.is_dir, root.iterdir()), added, added / "upload.nii.gz"]
    assert [path for path in private if stat.S_IMODE(path.stat().st_mode) & 0o077] == []


def test_the_names_in_an_older_folder_stay_bound_after_their_scans_expire(model, tmp_path):
    root = copy_data_folder(tmp_path / "data")
    other = save_nifti(tmp_path / "other.nii.gz", affine=np.diag([2, 2, 2, 1]))
    with serving(model, root, keep_days=0) as http:
        assert http.get("/datastore/image?image=waiting").status_code == 404
        for name in ("waiting", "2: Abdomen"):
            assert http.put("/datastore/", params={"image": name}, files=files(other)).status_code == 409


def test_a_scan_that_was_stored_for_another_model_can_be_uploaded_again(model, tmp_path):
    root = copy_data_folder(tmp_path / "data")
    (facts,) = root.glob("scans/7a2e*/scan.json")
    facts.write_text(facts.read_text().replace('"ctmr": false', '"ctmr": true'))
    infer = {"url": "/infer/vista3d?image=2: Abdomen", "files": {"params": (None, '{"classes": "1"}')}}
    with serving(model, root) as http:
        assert "Upload it again" in http.post(**infer).text
        http.put("/datastore/?image=2: Abdomen", files=files(facts.with_name("upload.nii.gz"))).raise_for_status()
        assert http.post(**infer).is_success
        assert http.get("/datastore/label?label=2: Abdomen (earlier, 7a2e8711)").is_success


def test_an_older_folders_labels_stay_on_their_scan_though_this_release_reads_otherwise(model, tmp_path):
    root = copy_data_folder(tmp_path / "data")
    dicom, corrected, session = (next(root.glob(f"scans/{start}*")) for start in ("1417", "2bca", "18c3"))

    def change_facts(folder, change):
        facts = json.loads((folder / "scan.json").read_text())
        (folder / "scan.json").write_text(json.dumps(facts | change(facts)))

    change_facts(session, lambda _: {"shape": [28, 24, 9]})
    save_nifti(corrected / "upload.nii.gz", HU + 1024)  # 87bddeb took such a scan.
    expected = np.load(STORED / "labels.npz")
    with serving(model, root) as http:
        assert http.post("/api/scans", files=files(corrected / "upload.nii.gz")).status_code == 400
        replies = [http.get(f"/api/scans/{folder.name}/download") for folder in (dicom, corrected, session)]
    assert np.array_equal(nifti_in(replies[0].content), expected["dicom"])
    assert np.array_equal(nifti_in(replies[1].content), expected["corrected"][3])
    assert "intercept" in replies[1].headers["x-warnings"]
    assert "Upload it again" in replies[2].json()["detail"]


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("2bca*/history/index.json", b""),
        ("2bca*/history/index.json", b'{"steps": [], "done": 4, "revision": 6, "clicked": true}'),
        ("2bca*/scan.json", b"{}"),
        ("2bca*/scan.json", b"\xff"),
        ("7a2e*/labels/000001.json", b""),
    ],
)
def test_a_damaged_scan_is_set_aside_and_the_others_are_served(model, tmp_path, caplog, file, content):
    root = copy_data_folder(tmp_path / "data")
    (damaged,) = root.glob(f"scans/{file}")
    damaged.write_bytes(content)
    scan_id = damaged.relative_to(root).parts[1]
    with serving(model, root) as http:
        assert http.get("/info/").is_success and http.post("/activelearning/first").is_success
        replies = {folder.name: http.get(f"/api/scans/{folder.name}") for folder in (root / "scans").iterdir()}
        assert [name for name, reply in replies.items() if not reply.is_success] == [scan_id]
        assert "damaged" in replies[scan_id].json()["detail"]
        age(root, days=8)
        http.server.service.expire()
    assert damaged.read_bytes() == content
    assert f"{scan_id[:8]}... is set aside" in caplog.text
