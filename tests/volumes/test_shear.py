"""Label maps of tilted and rounded scans, as SimpleITK and nibabel see them."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from vista3d_trt import Vista3d
from vista3d_trt.scripts.common.paths import DEMO_CHECKPOINT
from vista3d_trt.scripts.outputs.label_files.grid import Grid
from vista3d_trt.scripts.outputs.label_files.read import read_label_file
from vista3d_trt.scripts.volumes.read import read_volume
from vista3d_trt.scripts.volumes.write import write_labels

from .scans import AFFINE, TRUTH, decimals, dicom_slices, itk_read, save_dicom, save_nifti, turned


def read_labels(path, volume):
    return read_label_file(path, Grid.of(volume), {1: "liver"}).layers.flat


def tilted(degrees):
    affine = turned(AFFINE, 0, 0, np.radians(degrees))
    affine[:, 2] = AFFINE[:, 2]
    return affine


def assert_lies_on(labels, scan):
    assert labels.GetSize() == scan.GetSize()
    for get in (sitk.Image.GetOrigin, sitk.Image.GetSpacing, sitk.Image.GetDirection):
        assert np.allclose(get(labels), get(scan), atol=1e-3)


@pytest.mark.parametrize("name", ["labels.nii.gz", "labels.nrrd", "labels.mha"])
@pytest.mark.parametrize("degrees", [18, -0.5])
def test_the_labels_of_a_tilted_series_lie_on_it_in_simpleitk(tmp_path, name, degrees):
    volume = read_volume(folder := save_dicom(tmp_path / "ct", dicom_slices(affine=tilted(degrees))))
    (warning,) = volume.warnings
    assert f"gantry tilt of {abs(degrees):.1f} degrees" in warning and np.allclose(volume.affine, tilted(degrees))
    write_labels(TRUTH, volume, tmp_path / name)
    assert_lies_on(itk_read(tmp_path / name), itk_read(folder))
    assert np.array_equal(read_labels(tmp_path / name, volume), TRUTH)


def test_a_nifti_label_map_keeps_the_true_tilt_and_may_be_edited_in_itk(tmp_path):
    volume = read_volume(save_dicom(tmp_path / "ct", dicom_slices(affine=tilted(18))))
    write_labels(TRUTH, volume, path := tmp_path / "labels.nii")
    assert np.allclose(nib.load(path).affine, tilted(18), atol=1e-4)
    assert read_volume(path, expect_hu=False).warnings == ()
    sitk.WriteImage(itk_read(path), path)
    assert np.array_equal(read_labels(path, volume), TRUTH)


@pytest.mark.parametrize("degrees", [18, 0.02])
def test_the_labels_of_a_sheared_sform_open_in_simpleitk(tmp_path, degrees):
    volume = read_volume(save_nifti(tmp_path / "ct.nii", affine=tilted(degrees), qform_code=0))
    for name in ("labels.nii", "labels.nrrd"):
        write_labels(TRUTH, volume, tmp_path / name)
    assert_lies_on(itk_read(tmp_path / "labels.nii"), itk_read(tmp_path / "labels.nrrd"))
    assert np.allclose(nib.load(tmp_path / "labels.nii").affine, tilted(degrees), atol=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_rounded_positions_and_directions_are_no_tilt(tmp_path, seed):
    rng = np.random.default_rng(seed)
    scale = rng.choice([1, 0.25])
    images = dicom_slices(affine=turned(AFFINE, *rng.uniform(-0.4, 0.4, 3)) @ np.diag([scale, scale, scale, 1]))
    for image in images:
        image.ImagePositionPatient = decimals(np.round(image.ImagePositionPatient, 1))
        image.ImageOrientationPatient = decimals(np.round(image.ImageOrientationPatient, 4))
    volume = read_volume(folder := save_dicom(tmp_path / "ct", images))
    assert volume.warnings == ()
    write_labels(TRUTH, volume, tmp_path / "labels.nii")
    assert_lies_on(itk_read(tmp_path / "labels.nii"), itk_read(folder))


def test_an_sform_alone_is_used_whatever_pixdim_and_the_unset_qform_say(tmp_path):
    affine = np.diag([-1.5, -1.5, 2, 1])
    scan = save_nifti(tmp_path / "ct.nii", affine=affine, qform_code=0, quatern_d=0, pixdim=np.ones(8))
    volume = read_volume(scan)
    assert np.array_equal(volume.affine, affine) and "the sform is used" in volume.warnings[0]
    write_labels(TRUTH, volume, tmp_path / "labels.nii")
    assert np.array_equal(nib.load(tmp_path / "labels.nii").affine, affine)
    assert_lies_on(itk_read(tmp_path / "labels.nii"), itk_read(scan))


def test_a_result_for_a_tilted_series_lies_on_it_in_simpleitk_and_opens_again(tmp_path):
    folder = save_dicom(tmp_path / "ct", dicom_slices(affine=tilted(18)))
    model = Vista3d(
        "configs/demo.yaml", trt=False, device="cpu", output_ext=".mha", infer={"ckpt_name": DEMO_CHECKPOINT}
    )
    result = model.load_result(folder, TRUTH)
    label_map = result.save(tmp_path / "out", "masks,slicer")
    for image in (result.to_sitk(), itk_read(label_map), itk_read(label_map.parent / "ct_masks/liver.nii.gz")):
        assert_lies_on(image, itk_read(folder))
    for path in (label_map, label_map.parent / "ct.seg.nrrd"):
        assert itk_read(path).GetDimension() == 3
        assert np.array_equal(model.load_result(folder, path).labels, TRUTH)
