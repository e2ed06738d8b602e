import logging
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from monai.data import MetaTensor
from monai.transforms import LoadImage
from vista3d_trt import Cancelled, InferClass, InputError, Vista3d
from vista3d_trt.scripts.demo.phantom import ORGANS, make_phantom
from vista3d_trt.scripts.outputs import writers
from vista3d_trt.scripts.runtime.worker import Worker
from vista3d_trt.scripts.segment.segmenter import Segmenter

from tests.networks import save_scan
from tests.verbs import DEMO, SHAPE, demo_model, json_in, labels_in, small_model, small_settings
from tests.volumes.scans import AFFINE, HU, ORIENTATIONS, reoriented, save_nifti, turned

STORED, PLACE = reoriented(HU, ORIENTATIONS[29], turned(AFFINE, 0.1, 0, 0.05))
FORMS = {
    "nibabel from a file": lambda path: (nib.load(path), None),
    "nibabel in memory": lambda path: (nib.Nifti1Image(STORED.astype(np.float64), PLACE), None),
    "SimpleITK": lambda path: (sitk.ReadImage(path), None),
    "MetaTensor": lambda path: (LoadImage(ensure_channel_first=True)(path), None),
    "MetaTensor in LPS": lambda path: (
        MetaTensor(STORED.copy(), affine=np.diag([-1, -1, 1, 1]) @ PLACE, meta={"space": "LPS"}),
        None,
    ),
    "array": lambda path: (np.ascontiguousarray(STORED).astype(">i2"), PLACE.tolist()),
    "tensor": lambda path: (torch.tensor(STORED.copy()).float().requires_grad_()[None, None], torch.tensor(PLACE)),
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return save_nifti(tmp_path_factory.mktemp("scan") / "ct.nii.gz", STORED + 1024, PLACE, scl_slope=1, scl_inter=-1024)


@pytest.fixture(scope="module")
def result(model, path):
    return model.segment(path, list(ORGANS))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_scan_gives_the_same_labels(model, path, result, form):
    image, affine = FORMS[form](path)
    other = model.segment(image, list(ORGANS), affine=affine)
    assert len(np.unique(result.labels)) > 4
    assert np.array_equal(other.labels, result.labels)
    assert np.allclose(other.affine, PLACE, atol=1e-4) and other.warnings == ()


def test_the_callers_array_is_never_changed_and_gets_a_files_warnings(model):
    voxels = np.asfortranarray(HU, np.float32)
    voxels[0, 0, :2] = np.nan, -3000
    before = voxels.copy()
    scan = model.open(voxels, affine=AFFINE)
    assert np.array_equal(voxels, before, equal_nan=True)
    voxels[...] = 0
    result = scan.segment("liver")
    assert result.labels.any() and "NaN or infinite" in result.warnings[0]
    assert "default geometry" in model.segment(sitk.GetImageFromArray(HU.T), "liver").warnings[0]


@pytest.mark.parametrize(
    ("image", "affine", "message"),
    [
        (HU, None, "no geometry.*affine="),
        (nib.Nifti1Image(HU, None), None, "no geometry"),
        (nib.Nifti1Image(HU, AFFINE), AFFINE, "its own geometry"),
        (HU, np.eye(3), "4x4"),
        (HU, AFFINE.T, "last row"),
        (HU, np.diag([1, 1, 0, 1]), "singular"),
        (HU[..., 0], AFFINE, "2D image"),
        (sitk.Image(8, 8, sitk.sitkInt16), None, "2D image"),
        (sitk.Image([8, 8, 8], sitk.sitkVectorUInt8, 3), None, "3 time points or channels"),
        (HU > 0, AFFINE, "bool values"),
        (np.broadcast_to(np.int16(0), (2000, 2000, 2000)), AFFINE, "above the limit"),
        (HU.tolist(), AFFINE, "Cannot segment a list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_briefly(model, image, affine, message):
    with pytest.raises(InputError, match=message) as raised:
        model.segment(image, affine=affine)
    assert len(str(raised.value)) < 300


def test_a_result_gives_masks_statistics_and_images(result, path):
    assert result.names == ORGANS
    assert np.array_equal(result.mask("kidney_left"), result.labels == 14)
    assert np.array_equal(result.mask("kidney"), result.mask(5) | result.mask(14))
    with pytest.raises(InputError, match="Did you mean 'liver'"):
        result.mask("livr")
    with pytest.raises(InputError, match="not among the classes"):
        result.mask("lung")
    with pytest.raises(ValueError, match="read-only"):
        result.labels[0] = 0
    liver = result.statistics()[0]
    assert (liver["name"], liver["voxels"]) == ("liver", result.mask("liver").sum())
    assert liver["mean_hu"] == pytest.approx(STORED[result.mask(1)].mean())
    image, itk, scan = result.to_nibabel(), result.to_sitk(), sitk.ReadImage(path)
    assert np.array_equal(image.dataobj, result.labels) and np.array_equal(image.affine, nib.load(path).affine)
    assert np.array_equal(sitk.GetArrayFromImage(itk).T, result.labels)
    assert np.allclose(*(each.TransformIndexToPhysicalPoint((9, 5, 7)) for each in (itk, scan)), atol=1e-3)


def test_the_probability_is_above_a_half_in_the_mask(model, path):
    scan = model.open(path)
    probability = scan.probability("liver")
    assert probability.dtype == np.float32 and 0 <= probability.min() < 0.1 < 0.9 < probability.max() <= 1
    assert np.array_equal(probability > 0.5, scan.segment("liver").mask("liver"))
    with pytest.raises(InputError, match="is a group"):
        scan.probability("kidney")


def test_nothing_is_written_or_logged_until_the_caller_saves(tmp_path, monkeypatch, caplog, capsys):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.DEBUG, "vista3d")
    result = demo_model(bundle_root=tmp_path, check_hu=False).segment(HU + 2000, "liver", affine=AFFINE, name="case")
    assert "Hounsfield" in result.warnings[0]
    assert [record.message for record in caplog.records if "demo model" not in record.message] == []
    assert (list(tmp_path.iterdir()), capsys.readouterr().out) == ([], "")
    label_map = result.save("out", outputs=["preview"])
    assert {file.name for file in label_map.parent.iterdir()} == {
        "case_seg.nii.gz",
        "case_seg.json",
        "case_preview.png",
    }
    assert np.array_equal(labels_in(label_map), result.labels)
    assert len(json_in(label_map.with_name("case_seg.json"))["input"]["sha256"]) == 64


def test_an_edited_label_map_gives_outputs_without_the_network(path, result, tmp_path):
    edited = np.where(result.labels == 3, 0, result.labels)
    turned_labels, affine = reoriented(edited, ORIENTATIONS[11], result.affine)
    nib.save(nib.Nifti1Image(turned_labels.astype(np.float32), affine), tmp_path / "edited.nii.gz")
    model = Vista3d(**{"infer#ckpt_name": tmp_path / "absent.pt"})
    loaded = model.load_result(path, tmp_path / "edited.nii.gz", names="vista3d")
    assert np.array_equal(loaded.labels, edited)
    assert loaded.statistics() == [row for row in result.statistics() if row["class_id"] != 3 and row["voxels"]]
    assert loaded.save(tmp_path, "masks").with_name("ct_masks").joinpath("liver.nii.gz").is_file()

    shifted = result.affine + np.eye(4, k=3) * 2
    for labels, place, message in (
        (edited, shifted, "another place"),
        (edited[1:], PLACE, "cropped"),
        (edited / 2, PLACE, "whole"),
    ):
        nib.save(nib.Nifti1Image(labels, place), tmp_path / "bad.nii")
        with pytest.raises(InputError, match=message):
            model.load_result(path, tmp_path / "bad.nii")


def test_an_output_that_cannot_be_had_is_refused_before_the_network(tmp_path, path, monkeypatch):
    def refuse(volume):
        raise InputError(f"{volume} will not do")

    monkeypatch.setitem(writers.WRITERS, "preview", writers.Writer(list, print, refuse))
    monkeypatch.delattr(Segmenter, "label")
    with pytest.raises(InputError, match="will not do"):
        small_model(tmp_path, outputs="preview").infer_everything(path)


def test_progress_is_reported_and_work_can_be_cancelled(model):
    scan, steps, cancel = model.open(HU, affine=AFFINE * [2, 1, 1, 1]), [], threading.Event()
    whole = scan.segment("liver", progress=lambda *step: steps.append(step))
    assert steps == [(done, 3) for done in (1, 2, 3)]
    steps.clear()
    with pytest.raises(Cancelled):
        scan.segment("liver", progress=lambda *step: (steps.append(step), cancel.set()), cancel=cancel)
    assert len(steps) == 1
    assert np.array_equal(scan.segment("liver").labels, whole.labels)


def test_a_click_goes_ahead_of_waiting_scans_and_cancelled_work_never_runs():
    worker, order, started, free, cancel = Worker(), [], threading.Event(), threading.Event(), threading.Event()
    with ThreadPoolExecutor(4) as pool:
        pool.submit(worker.run, lambda _: (started.set(), free.wait()))
        started.wait()
        calls = []
        for name, options in {"scan": {}, "dropped": {"cancel": cancel}, "click": {"urgent": True}}.items():
            calls.append(pool.submit(worker.run, lambda _, name=name: order.append(name), **options))
            while worker._waiting.qsize() < len(calls):
                free.wait(0.001)
        cancel.set()
        error = calls[1].exception()
        free.set()
    assert (order, type(error)) == (["click", "scan"], Cancelled)


def test_four_threads_on_one_model_each_get_what_they_get_alone(tmp_path):
    scans = [save_scan(tmp_path / f"{seed}.nii", SHAPE, seed=seed) for seed in range(4)]
    with_a_warning = labels_in(scans[2]).astype(np.float32)
    with_a_warning[0, 0, 0] = np.nan
    nib.save(nib.Nifti1Image(with_a_warning, nib.load(scans[2]).affine), scans[2])

    def session(model, index):
        scan, points = model.open(scans[index]), [(3 + index, 9, 4), (15, 5 + index, 19)]
        results = [scan.segment([1, 3, 4, 6 + index])]
        for count in (1, 2):
            results += [scan.click(points[:count], structure=3), scan.click(points[:1], points[1:count], 4, results[0])]
        return [(result.labels.tobytes(), result.warnings) for result in results]

    alone = [session(Vista3d(**small_settings(tmp_path)), index) for index in range(4)]
    shared = Vista3d(**small_settings(tmp_path))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(session, [shared] * 4, range(4))) == alone
    assert len({labels for results in alone for labels, _ in results}) > 12
    assert ["NaN" in str(results[0][1]) for results in alone] == [False, False, True, False]


def test_a_log_file_hears_only_its_own_calls_and_no_logger_changes(tmp_path, monkeypatch):
    def state():
        return [(log.level, log.propagate, log.handlers[:]) for log in map(logging.getLogger, ("", "vista3d"))]

    def work(name):
        scan = save_scan(tmp_path / f"{name}.nii", SHAPE)
        InferClass(
            **DEMO, **{"infer#output_path": tmp_path, "infer#log_output_file": tmp_path / f"{name}.log"}
        ).infer_everything(scan)

    def meet(*arguments, **options):
        both.wait(30)
        assert state() == before
        return label(*arguments, **options)

    before, both, label = state(), threading.Barrier(2), Segmenter.label
    monkeypatch.setattr(Segmenter, "label", meet)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, ["first", "second"]))
    for name in ("first", "second"):
        assert re.findall(r"(\w+)_seg.nii", (tmp_path / f"{name}.log").read_text()) == [name]


def test_reading_and_saving_labels_imports_no_torch(path, result, tmp_path):
    code = "import sys, vista3d_trt as v; v.Vista3d().load_result(*sys.argv[1:3]).save(sys.argv[3], 'statistics');"
    arguments = [path, result.save(tmp_path), tmp_path / "again"]
    subprocess.run([sys.executable, "-c", code + "sys.exit('torch' in sys.modules)", *arguments], check=True)


def test_the_manuals_python_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("vista3d_trt.Vista3d", demo_model, raising=False)
    hu, _, affine = make_phantom(0, (64, 52, 36), (0.7, 0.85, 1.25))
    nib.save(nib.Nifti1Image(hu, affine), "ct.nii.gz")
    page = (Path(__file__).parents[2] / "docs/python.md").read_text("utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), scope := {})
    assert scope["result"].mask("liver").any()
    assert Path("out/ct/ct_preview.png").is_file() and Path("edited/ct/ct_statistics.csv").is_file()
