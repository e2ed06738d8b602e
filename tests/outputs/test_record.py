import hashlib

import pytest
import torch
from vista3d_trt import __version__
from vista3d_trt.scripts.volumes.identity import identify_scan

from tests.networks import save_scan
from tests.verbs import SHAPE, json_in, small_model


@pytest.fixture
def scan(tmp_path):
    return save_scan(tmp_path / "ct.nii.gz", SHAPE)


def test_the_record_says_how_the_result_was_made(tmp_path, scan):
    label_map = small_model(tmp_path, outputs="itksnap").infer_everything(scan, "[liver,hepatic tumor]")
    record = json_in(label_map.with_name("ct_seg.json"))
    assert record["format_version"] == 1
    assert record["input"]["path"] == str(scan)
    assert record["input"]["sha256"] == hashlib.sha256(scan.read_bytes()).hexdigest()
    assert record["weights"]["sha256"] == hashlib.sha256((tmp_path / "small.pt").read_bytes()).hexdigest()
    assert (record["settings"]["classes"], record["settings"]["patch_size"]) == ([1, 26], [16, 16, 16])
    assert record["backend"] == "PyTorch on cpu, FP32"
    assert (record["versions"]["vista3d-trt"], record["versions"]["torch"]) == (__version__, torch.__version__)
    assert record["seconds"].keys() == {"read", "prepare", "windows", "restore", "write"}
    assert record["files"].keys() == {"ct_seg.nii.gz", "ct_seg.overlap.seg.nrrd", "ct_itksnap.txt"}


def test_a_scan_that_changed_after_it_was_read_gets_no_hash(scan):
    identity = identify_scan(scan)
    scan.write_bytes(b"another patient")
    assert identity.describe()["sha256"] is None


@pytest.mark.parametrize("name", ["folder", "folder/ct.nhdr"])
def test_a_scan_in_several_files_changes_with_any_of_them(tmp_path, name):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/ct.nhdr").write_text("NRRD0004\r\ndata file: voxels.raw\r\n")
    (tmp_path / "folder/voxels.raw").write_bytes(b"one")
    before = identify_scan(tmp_path / name).describe()
    (tmp_path / "folder/voxels.raw").write_bytes(b"other")
    after = identify_scan(tmp_path / name)
    assert after.stamp != before["stamp"] and after.sha256() != before["sha256"]
    assert not after.matches(before)
