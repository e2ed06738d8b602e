import shutil
import subprocess
import sys

import dcm2niix
import nibabel as nib
import numpy as np
import pytest
from pydicom import uid
from vista3d_trt.scripts.volumes.read import read_volume

from .scans import HU, decimals, dicom_slices, labels_of, refusal, save_dicom
from .studies import assert_clean, enhanced


def moved(images, index, offset):
    images[index].ImagePositionPatient = decimals(np.add(images[index].ImagePositionPatient, offset))
    return images


def test_shuffled_slices_among_stray_files_are_ordered_and_spaced_by_position(tmp_path):
    folder = save_dicom(tmp_path / "case 1.2" / "DICOM")
    save_dicom(folder, dicom_slices(HU[:9, :9, :2], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]), "SCOUT")
    (folder / "README.txt").write_text("not an image " * 20)
    (folder / ".DS_Store").touch()
    shutil.copy(folder / "IM3", folder / "IM3 (copy)")
    volume = read_volume(folder.parent)
    assert_clean(volume)
    assert (volume.name, volume.voxels.dtype) == ("case 1.2", np.int16)


def test_an_enhanced_multi_frame_file_reads_alike(tmp_path):
    assert_clean(read_volume(save_dicom(tmp_path, [enhanced(dicom_slices()[::-1])]) / "IM0"))


def test_the_one_ct_volume_is_taken_and_named(tmp_path):
    save_dicom(tmp_path, dicom_slices(HU + 5, Modality="PT", SeriesNumber=7), "PET")
    save_dicom(tmp_path, dicom_slices(HU[..., :1], SeriesNumber=99), "DOSE")
    volume = read_volume(save_dicom(tmp_path))
    assert_clean(volume, notes=1)
    assert "series 2 (CT, 28 x 24 x 18)" in volume.warnings[0]


def test_several_ct_volumes_are_listed_and_one_can_be_chosen(tmp_path):
    other = dicom_slices(HU[..., :5] + 5, SeriesNumber=10, SeriesDescription="Arterial")
    save_dicom(save_dicom(tmp_path), other, "B")
    listing = "\n  --series 2: CT, 28 x 24 x 18\n  --series 10: CT, 28 x 24 x 5 Arterial"
    assert refusal(tmp_path) == f" holds 2 CT volumes. Choose one of these:{listing}"
    assert refusal(tmp_path, series="3") == f" holds no series '3'. Choose one of these:{listing}"
    assert_clean(read_volume(tmp_path, series="2"))
    assert np.array_equal(read_volume(tmp_path, series=other[0].SeriesInstanceUID).voxels, HU[..., :5] + 5)


@pytest.mark.parametrize(("number", "names"), [(2, ("2a", "2b")), (None, ("a", "b"))])
def test_phases_within_one_series_can_be_chosen(tmp_path, number, names):
    shared = {"SeriesInstanceUID": uid.generate_uid(), "SeriesNumber": number}
    save_dicom(tmp_path, dicom_slices(AcquisitionNumber=9, **shared), "B")
    save_dicom(tmp_path, dicom_slices(HU + 5, AcquisitionNumber=10, **shared), "A")
    assert all(f"--series {name}:" in refusal(tmp_path) for name in names)
    assert_clean(read_volume(tmp_path, series=names[0]))
    assert np.array_equal(read_volume(tmp_path, series=names[1]).voxels, HU + 5)


def test_one_volume_may_span_acquisitions(tmp_path):
    images = dicom_slices()
    for index, image in enumerate(images):
        image.AcquisitionNumber = index // 6
    assert_clean(read_volume(save_dicom(tmp_path, images)))


def test_phases_that_cannot_be_told_apart_are_refused(tmp_path):
    series = uid.generate_uid()
    images = dicom_slices(SeriesInstanceUID=series) + dicom_slices(HU + 5, SeriesInstanceUID=series)
    assert "several slices at one position" in refusal(save_dicom(tmp_path, images))


def test_mr_is_taken_only_when_expected_or_chosen(tmp_path):
    save_dicom(tmp_path, dicom_slices(Modality="MR"))
    assert "no CT volumes" in refusal(tmp_path)
    assert_clean(read_volume(tmp_path, expect_hu=False))
    assert read_volume(tmp_path, series="2").warnings == ("Series 2 is MR, but the model expects CT.",)


@pytest.mark.parametrize("missing", [1, 8, 16])
def test_a_missing_slice_is_refused(tmp_path, missing):
    images = dicom_slices()
    del images[missing]
    message = refusal(save_dicom(tmp_path, images))
    assert "missing slices" in message and "2.5 to 5 mm apart" in message and f"after slice {missing} " in message


@pytest.mark.parametrize(("offset", "cause"), [((0, 0, 1), "uneven spacing"), ((2, 0, 0), "shifted sideways")])
def test_a_slice_off_the_grid_is_refused(tmp_path, offset, cause):
    assert cause in refusal(save_dicom(tmp_path, moved(dicom_slices(), 5, offset)))


def test_slightly_uneven_spacing_is_noted(tmp_path):
    volume = read_volume(save_dicom(tmp_path, moved(dicom_slices(), 5, (0, 0, 0.1))))
    assert_clean(volume, notes=1)
    assert "2.4 to 2.6 mm apart" in volume.warnings[0]


def test_a_slice_with_truncated_pixels_is_named(tmp_path):
    file = save_dicom(tmp_path) / "IM5"
    file.write_bytes(file.read_bytes()[:-100])
    assert "IM5 is truncated" in refusal(tmp_path)


@pytest.mark.parametrize("length", [140, 200, 500])
def test_a_last_slice_with_a_truncated_header_is_not_dropped_silently(tmp_path, length):
    images = dicom_slices()
    file = save_dicom(tmp_path, images) / f"IM{images[-1].InstanceNumber}"
    file.write_bytes(file.read_bytes()[:length])
    assert "may be cut short" in read_volume(tmp_path).warnings[0]


def test_an_empty_folder_and_a_single_slice_are_refused(tmp_path):
    assert "no DICOM volume" in refusal(tmp_path)
    assert "folder with all the slices" in refusal(save_dicom(tmp_path) / "IM0")


def test_a_huge_header_is_refused_with_the_limit(tmp_path):
    assert "limit of 4,000 million" in refusal(save_dicom(tmp_path, dicom_slices(Rows=60000, Columns=60000)))


def test_a_missing_extra_prints_its_install_command(tmp_path, monkeypatch):
    save_dicom(tmp_path)
    monkeypatch.setitem(sys.modules, "pydicom", None)
    assert "pip install pydicom imagecodecs" in refusal(tmp_path)


@pytest.mark.data
def test_a_real_series_gives_the_same_labels_as_its_conversion_by_dcm2niix(tmp_path, data):
    folder = data / "abdomen_dicom"
    subprocess.run([dcm2niix.bin, "-f", "ct", "-b", "n", "-o", tmp_path, folder], check=True, capture_output=True)
    ours, theirs = read_volume(folder), read_volume(tmp_path / "ct.nii")
    assert ours.warnings == theirs.warnings == ()

    turn = nib.orientations.ornt_transform(nib.io_orientation(theirs.affine), nib.io_orientation(ours.affine))
    assert np.array_equal(nib.apply_orientation(theirs.voxels, turn), ours.voxels)
    assert np.allclose(theirs.affine @ nib.orientations.inv_ornt_aff(turn, theirs.voxels.shape), ours.affine, atol=1e-3)
    labels = labels_of(ours, spacing=(6, 6, 1.5))
    assert len(np.unique(labels)) > 2
    assert np.array_equal(nib.apply_orientation(labels_of(theirs, spacing=(6, 6, 1.5)), turn), labels)
