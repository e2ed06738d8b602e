"""The same anatomy gives the same labels at the same place, however it is stored."""

import json

import nibabel as nib
import numpy as np
import pytest
from vista3d_trt import InferClass
from vista3d_trt.scripts.common.errors import Vista3dError
from vista3d_trt.scripts.common.paths import DEMO_CHECKPOINT
from vista3d_trt.scripts.demo.phantom import ORGANS
from vista3d_trt.scripts.outputs.structures import Labelled
from vista3d_trt.scripts.outputs.writers import WRITERS, write_outputs
from vista3d_trt.scripts.volumes.read import read_volume
from vista3d_trt.scripts.volumes.write import write_labels

from . import scans
from .scans import AFFINE, HU, ORIENTATIONS, TRUTH, clean_labels, itk_points, itk_read, labels_of, reoriented, turned

FORMATS = {
    "nifti": lambda folder, values, affine: scans.save_nifti(folder / "ct.nii.gz", values, affine),
    "nrrd": lambda folder, values, affine: scans.save_nrrd(folder / "ct.nrrd", values, affine),
    "dicom": lambda folder, values, affine: scans.save_dicom(folder / "ct", scans.dicom_slices(values, affine)),
}


def as_ras(labels, volume):
    return nib.apply_orientation(labels, nib.io_orientation(volume.affine))


@pytest.mark.parametrize("index", range(48))
def test_every_axis_order_and_flip_gives_the_same_labels(tmp_path, index):
    volume = read_volume(FORMATS["nifti"](tmp_path, *reoriented(HU, ORIENTATIONS[index])))
    assert np.array_equal(labels_of(volume), reoriented(clean_labels(), ORIENTATIONS[index])[0])


@pytest.mark.parametrize("save", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("seed", range(2))
def test_oblique_axes_in_any_format_give_the_same_labels(tmp_path, save, seed):
    rng = np.random.default_rng(seed)
    affine = turned(AFFINE, *rng.uniform(-0.3, 0.3, 3))
    volume = read_volume(save(tmp_path, *reoriented(HU, ORIENTATIONS[rng.integers(48)], affine)))
    assert volume.warnings == ()
    assert np.array_equal(as_ras(labels_of(volume), volume), clean_labels())


def test_slightly_non_orthogonal_axes_give_the_same_labels(tmp_path):
    affine = AFFINE.copy()
    affine[0, 1], affine[1, 2] = 2e-3, -3e-3
    volume = read_volume(FORMATS["nifti"](tmp_path, HU, affine))
    assert volume.warnings == ()
    assert np.array_equal(labels_of(volume), clean_labels())


def test_a_working_grid_past_the_limit_is_refused(tmp_path):
    volume = read_volume(scans.save_nifti(tmp_path / "ct.nii", xyzt_units=1))
    with pytest.raises(Vista3dError, match=r"ct\.nii.*limit is 1,500,000,000"):
        labels_of(volume)


@pytest.mark.parametrize("save", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("seed", range(8))
def test_simpleitk_finds_every_mask_where_the_organ_lies_in_its_scan(tmp_path, save, seed):
    rng = np.random.default_rng(seed)
    placed = nib.affines.from_matvec(np.diag(rng.uniform(0.4, 5, 3)), rng.uniform(-500, 500, 3))
    placed = turned(placed, *rng.uniform(-3, 3, 3) * (seed % 2))
    # One organ, off centre on every axis, is the only thing brighter than 2000 HU.
    marked = np.where(TRUTH == 14, 3000, HU)
    scan = save(tmp_path, *reoriented(marked, ORIENTATIONS[rng.integers(48)], placed))
    expected = itk_points(itk_read(scan), lambda values: values > 2000)
    truth = nib.affines.apply_affine(scans.LPS @ placed, np.argwhere(TRUTH == 14))
    assert np.allclose(expected.mean(axis=0), truth.mean(axis=0), atol=1e-2)

    volume = read_volume(scan)
    labels = (volume.voxels > 2000) * np.uint8(14)
    results = [tmp_path / "labels.nii", tmp_path / "labels.nii.gz"]
    for path in results:
        write_labels(labels, volume, path)
    results += write_outputs(["masks", "slicer"], Labelled.of(volume, labels, ORGANS), tmp_path / "out")
    assert len(results) == 4
    for path in results:
        assert np.allclose(itk_points(itk_read(path), lambda values: values > 0), expected, atol=1e-2), path.name


@pytest.mark.parametrize("save", FORMATS.values(), ids=FORMATS)
def test_the_verbs_take_every_format_and_write_every_output(tmp_path, save):
    scan, folder = save(tmp_path, HU, AFFINE), tmp_path / "out"
    infer = InferClass(
        model="vista3d_demo",
        trt=False,
        device="cpu",
        patch_size=[32, 32, 32],
        outputs=[name for name in WRITERS if scan.is_dir() or name not in ("dicom_seg", "rtstruct")],
        bundle_root=tmp_path,
        infer={"ckpt_name": DEMO_CHECKPOINT, "output_path": folder},
    )
    assert np.array_equal(infer.infer(scan, label_prompt=list(ORGANS))[0], clean_labels())
    assert infer.infer_everything(scan, list(ORGANS)) == folder / "ct" / "ct_seg.nii.gz"
    assert np.array_equal(nib.load(folder / "ct" / "ct_seg.nii.gz").dataobj, clean_labels())
    rows = json.loads((folder / "ct" / "ct_statistics.json").read_text())["structures"]
    assert [row["voxels"] for row in rows] == [np.count_nonzero(clean_labels() == class_id) for class_id in ORGANS]
    record = (folder / "ct" / "ct_seg.json").read_text()
    assert not any(secret in record for secret in scans.PATIENT.values())
