import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from vista3d_trt.scripts.common.atomic import replacing
from vista3d_trt.scripts.common.errors import Vista3dError
from vista3d_trt.scripts.volumes.read import read_volume
from vista3d_trt.scripts.volumes.write import write_labels

from .scans import AFFINE, HU, LPS, TRUTH, itk_points, itk_read, save_nifti, turned, volume_of


@pytest.mark.parametrize(
    "stored",
    [
        {"qform_code": 0, "sform_code": 2},
        {"sform_code": 0, "affine": turned(AFFINE, 1, 2, 3) @ np.diag([1, -1, 1, 1])},
        {"qform_code": 0, "sform_code": 0},
        {"qoffset_x": 99, "xyzt_units": 1 | 8},
        {"byte_order": ">", "values": HU[..., None]},
        {"kind": nib.Nifti2Image},
    ],
)
def test_labels_keep_the_scans_forms_and_units_and_nothing_else(tmp_path, stored):
    scan = save_nifti(tmp_path / "ct.nii", scl_slope=2, scl_inter=5, cal_max=400, descrip="Alonso", **stored)
    write_labels(TRUTH, read_volume(scan), tmp_path / "labels.nii.gz")
    source, result = nib.load(scan), nib.load(tmp_path / "labels.nii.gz")
    assert np.array_equal(result.dataobj, TRUTH) and result.get_data_dtype() == np.uint8
    assert np.array_equal(result.affine, source.affine)
    assert np.array_equal(result.get_qform(), source.get_qform())
    assert np.array_equal(result.get_sform(), source.get_sform())
    assert all(result.header[field] == source.header[field] for field in ("qform_code", "sform_code", "xyzt_units"))
    assert (result.header["cal_max"], result.header["descrip"]) == (0, b"")


@pytest.mark.parametrize(("dtype", "stored"), [(None, np.uint16), ("float32", np.float32), ("int16", np.int16)])
@pytest.mark.parametrize("order", "CF")
def test_wide_labels_of_any_layout_are_stored_in_the_type_asked_for(tmp_path, dtype, stored, order):
    labels = np.array(np.tile(TRUTH, (5, 5, 4)) * np.uint16(9), order=order)
    write_labels(labels, volume_of(None, labels), tmp_path / "labels.nii", dtype)
    result = nib.load(tmp_path / "labels.nii")
    assert result.get_data_dtype() == stored and np.array_equal(result.dataobj, labels)


def test_an_axis_too_long_for_nifti_1_is_written_as_nifti_2(tmp_path):
    labels = np.ones((2, 2, 40000), np.uint8)
    write_labels(labels, volume_of(None, labels), tmp_path / "labels.nii.gz")
    assert np.array_equal(nib.load(tmp_path / "labels.nii.gz").dataobj, labels)


@pytest.mark.parametrize(
    ("name", "dtype", "cause"), [("a.nii", "uint8", "333 does not fit"), ("a.png", None, ".nii, .nrrd, .mha")]
)
def test_a_type_or_name_that_would_misstate_the_labels_is_refused(tmp_path, name, dtype, cause):
    with pytest.raises(Vista3dError, match=cause):
        write_labels(TRUTH * np.uint16(9), volume_of(None), tmp_path / name, dtype)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("failure", "raised"), [(OSError(28, "No space left"), Vista3dError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(tmp_path, failure, raised):
    path = tmp_path / "labels.nii.gz"
    path.write_text("earlier")
    with pytest.raises(raised), replacing(path) as temporary:
        temporary.write_text("half")
        assert list(tmp_path.glob("*.nii*")) == [path]
        raise failure
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "earlier"


def test_a_folder_that_cannot_be_made_is_reported_with_the_path(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Vista3dError, match=r"Cannot write .*file/deeper/labels\.nii"):
        write_labels(TRUTH, volume_of(None), tmp_path / "file" / "deeper" / "labels.nii")


@pytest.mark.parametrize("dtype", [None, "uint16", "float32"])
@pytest.mark.parametrize("name", ["labels.nrrd", "labels.mha"])
def test_nrrd_and_metaimage_labels_lie_where_the_scan_does(tmp_path, name, dtype):
    affine = turned(AFFINE, 1, 2, 3) @ np.diag([1, -1, 1, 1])
    write_labels(TRUTH, volume_of(None, affine=affine), tmp_path / name, dtype)
    image = itk_read(tmp_path / name)
    values = sitk.GetArrayFromImage(image).T
    assert np.array_equal(values, TRUTH) and values.dtype == (dtype or TRUTH.dtype)
    expected = nib.affines.apply_affine(LPS @ affine, np.argwhere(TRUTH == 14))
    assert np.allclose(itk_points(image, lambda values: values == 14), expected)
    assert np.allclose(read_volume(tmp_path / name, expect_hu=False).affine, affine)
