import logging
import os

import nibabel as nib
import numpy as np
import pytest
import torch
from vista3d_trt import Vista3dError
from vista3d_trt.scripts.runtime import reading
from vista3d_trt.scripts.runtime.device import device_for_rank
from vista3d_trt.scripts.segment.segmenter import Segmenter

from tests.networks import save_scan
from tests.verbs import SHAPE, json_in, labels_in, small_model


@pytest.fixture
def scan(tmp_path):
    return save_scan(tmp_path / "ct.nii.gz", SHAPE)


@pytest.fixture
def reads(monkeypatch):
    paths, read_volume = [], reading.read_volume
    monkeypatch.setattr(reading, "read_volume", lambda path, **more: paths.append(path) or read_volume(path, **more))
    return paths


def test_infer_everything_writes_bytes_at_upstreams_path_with_the_scans_header(tmp_path, scan):
    model = small_model(tmp_path)
    written = model.infer_everything({"image": scan})
    assert written == tmp_path / "out/ct/ct_seg.nii.gz"
    image, original = nib.load(written), nib.load(scan)
    assert (image.shape, image.get_data_dtype()) == (SHAPE, np.uint8)
    for field in ("qform_code", "sform_code", "xyzt_units", "srow_x", "srow_y", "srow_z"):
        assert np.array_equal(image.header[field], original.header[field])
    assert model.last_seconds.keys() == {"load", "read", "prepare", "windows", "restore", "write", "total"}
    assert model.backend == "PyTorch on cpu, FP32"
    assert str(written) in (tmp_path / "inference.log").read_text()


def test_infer_returns_the_labels_and_writes_only_when_asked(tmp_path, scan):
    model = small_model(tmp_path)
    labels = model.infer(scan, save_mask="false")
    assert (labels.shape, labels.dtype, labels.device.type) == ((1, *SHAPE), torch.uint8, "cpu")
    assert not (tmp_path / "out").exists()
    model.infer(scan, save_mask="true")
    assert np.array_equal(labels_in(tmp_path / "out/ct/ct_seg.nii.gz"), labels[0])


def test_the_second_patient_gets_their_own_image_and_prompt(tmp_path, scan):
    other = save_scan(tmp_path / "other.nii.gz", SHAPE, seed=1)
    model = small_model(tmp_path)
    first, second = model.infer(scan, label_prompt="bone"), model.infer(other, label_prompt="[lung,kidney]")
    assert torch.equal(second, small_model(tmp_path).infer(other, label_prompt="[lung,kidney]"))
    assert first.any()
    assert {0} < {0, *second.unique().tolist()} <= {0, 5, 14, 28, 29, 30, 31, 32}


def test_an_unchanged_file_is_read_once_until_the_cache_is_cleared(tmp_path, scan, reads):
    model = small_model(tmp_path)
    model.infer(scan, point=[[5, 5, 5]], point_label=[1])
    model.infer(str(scan), point=[[5, 5, 5], [9, 9, 9]], point_label=[1, 0], point_start=1)
    assert (reads, model.last_seconds["read"]) == ([scan], 0)
    model.clear_cache()
    model.infer(scan, point=[[5, 5, 5]], point_label=[1])
    assert reads == [scan, scan]


def test_a_file_rewritten_with_the_same_size_and_date_is_read_again(tmp_path):
    scan = save_scan(tmp_path / "ct.nii", SHAPE)
    model, before = small_model(tmp_path), scan.stat()
    first = model.infer(scan)
    save_scan(scan, SHAPE, seed=1)
    os.utime(scan, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert scan.stat().st_size == before.st_size
    second = model.infer(scan)
    assert torch.equal(second, small_model(tmp_path).infer(scan))
    assert not torch.equal(second, first)


@pytest.mark.parametrize("point", [[20, 0, 0], [0, -1, 0], [0, 0, 23.5]])
def test_a_point_outside_the_scan_is_refused(tmp_path, scan, point):
    with pytest.raises(Vista3dError, match=r"outside the scan, whose last voxel is \[19, 17, 23\]"):
        small_model(tmp_path).infer(scan, point=[[1, 1, 1], point], point_label=[1, 1])


def test_the_ctmr_model_writes_wide_labels_without_complaining_of_mr_values(tmp_path, caplog):
    values = np.random.default_rng(0).integers(0, 200, SHAPE, dtype=np.int16)
    nib.save(nib.Nifti1Image(values, np.diag([1.5, 1.5, 1.5, 1])), tmp_path / "mr.nii.gz")
    model = small_model(tmp_path, "configs/ctmr.yaml", modality="MRI_BRAIN")
    labels = labels_in(model.infer_everything(tmp_path / "mr.nii.gz"))
    assert labels.dtype == np.uint16
    assert 214 <= labels[labels > 0].min() <= labels.max() <= 345
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_an_edited_list_changes_the_result_and_the_log_says_so(tmp_path, scan, caplog):
    stock = small_model(tmp_path).infer(scan)
    assert "through MONAI" not in caplog.text
    edited = small_model(tmp_path, **{"transforms_infer#transforms#2#a_max": 0}).infer(scan)
    assert "through MONAI" in caplog.text
    assert edited.shape == stock.shape
    assert not torch.equal(edited, stock)


def test_an_empty_result_says_so(tmp_path, scan, monkeypatch, caplog):
    label = Segmenter.label

    def nothing(*arguments, **options):
        segmentation = label(*arguments, **options)
        segmentation.labels.zero_()
        return segmentation

    monkeypatch.setattr(Segmenter, "label", nothing)
    small_model(tmp_path).infer_everything(scan)
    assert "result is empty" in caplog.text
    assert "result is empty" in json_in(tmp_path / "out/ct/ct_seg.json")["warnings"][0]


def test_replacing_another_scans_result_brings_a_warning(tmp_path, scan, caplog):
    (tmp_path / "b").mkdir()
    model = small_model(tmp_path)
    model.infer_everything(scan)
    model.infer_everything(scan)
    assert "earlier result" not in caplog.text
    model.infer_everything(save_scan(tmp_path / "b/ct.nii.gz", SHAPE, seed=1))
    assert f"earlier result, of {scan}" in caplog.text


def test_a_place_that_cannot_take_the_result_is_refused_before_the_work(tmp_path, scan, reads):
    with pytest.raises(Vista3dError, match="not a writable folder"):
        small_model(tmp_path, **{"infer#output_path": scan}).infer_everything(scan)
    own_place = {"infer#output_path": tmp_path, "separate_folder": False, "output_postfix": ""}
    with pytest.raises(Vista3dError, match="replace its own scan"):
        small_model(tmp_path, **own_place).infer_everything(scan)
    assert reads == []


def test_build_engines_fails_where_they_cannot_run(tmp_path):
    with pytest.raises(Vista3dError, match="No engines were built"):
        small_model(tmp_path, trt=True).build_engines()


@pytest.mark.parametrize(
    ("device", "rank", "local_rank", "chosen"),
    [
        ("auto", None, None, "cuda:0"),
        ("auto", 2, None, "cuda:2"),
        ("cuda", None, "3", "cuda:3"),
        ("cuda:1", None, "3", "cuda:1"),
        ("cpu", 0, "3", "cpu"),
    ],
)
def test_rank_and_local_rank_choose_the_gpu(monkeypatch, device, rank, local_rank, chosen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(os, "environ", {} if local_rank is None else {"LOCAL_RANK": local_rank})
    assert device_for_rank(device, rank) == chosen


def test_a_rank_that_cannot_be_had_is_refused(tmp_path, scan):
    with pytest.raises(Vista3dError, match=r"rank 1 .* device is cpu"):
        small_model(tmp_path).infer_everything(scan, rank=1)
    with pytest.raises(Vista3dError, match="no device cuda:99"):
        small_model(tmp_path, device="auto").infer_everything(scan, rank=99)
