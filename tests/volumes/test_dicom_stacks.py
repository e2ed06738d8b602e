"""What is one volume, what is none, and that no slice is lost on the way."""

import gzip
import pickle
import shutil

import numpy as np
import pytest
from pydicom import dcmwrite, uid
from pydicom.dataset import FileMetaDataset
from vista3d_trt.scripts.volumes.formats import is_dicom
from vista3d_trt.scripts.volumes.read import NoVolumeError, read_volume, survey

from .scans import AFFINE, HU, PATIENT, dicom_slices, refusal, save_dicom, save_nifti, turned
from .studies import assert_clean, enhanced, file_of, new_series, retagged, scouts, slices_at, zipped


def without_meta(image, file, implicit):
    image.file_meta, image.preamble = FileMetaDataset(), None
    dcmwrite(file, image, implicit_vr=implicit, little_endian=True)


BARE = {
    "no preamble": lambda image, file: file.write_bytes(file.read_bytes()[128:]),
    "nor the mark": lambda image, file: file.write_bytes(file.read_bytes()[132:]),
    "nor meta": lambda image, file: without_meta(image, file, False),
    "nor types": lambda image, file: without_meta(image, file, True),
}


@pytest.mark.parametrize("strip", BARE.values(), ids=BARE)
@pytest.mark.parametrize("first", [0, 15])
def test_slices_without_a_preamble_are_read(tmp_path, strip, first):
    save_dicom(tmp_path, images := dicom_slices())
    for image in images[first:]:
        strip(image, file_of(tmp_path, image))
    assert all(map(is_dicom, tmp_path.iterdir()))
    assert_clean(read_volume(tmp_path))


def changed(**tags):
    return lambda image, file: retagged([image], **tags)[0].save_as(file, enforce_file_format=True)


SPOILT = {
    "empty": lambda image, file: file.write_bytes(b""),
    "zeros": lambda image, file: file.write_bytes(bytes(2000)),
    "gzip": lambda image, file: file.rename(file.with_suffix(".gz")).write_bytes(gzip.compress(b"DICM")),
    "broken link": lambda image, file: (file.unlink(), file.symlink_to("nowhere")),
    "no position": changed(ImagePositionPatient=None),
    "half a position": changed(ImagePositionPatient=[1, 2]),
    "another size": changed(Rows=12),
    "another spacing": changed(PixelSpacing=[1, 1]),
    "another spacing and UID": changed(PixelSpacing=[1, 1], SeriesInstanceUID="1.2.3"),
    "another patient": changed(PatientID="other"),
    "called a scout": changed(ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]),
}


@pytest.mark.parametrize("spoil", SPOILT.values(), ids=SPOILT)
def test_an_unusable_last_slice_gets_a_warning_however_the_series_is_chosen(tmp_path, spoil):
    save_dicom(tmp_path, images := dicom_slices())
    spoil(images[-1], file_of(tmp_path, images[-1]))
    for series in (None, "2", *survey(tmp_path).volumes):
        volume = read_volume(tmp_path, series=series)
        assert np.array_equal(volume.voxels, HU[..., :-1])
        assert "may be cut short" in volume.warnings[0]


def test_a_slice_cut_at_any_length_is_never_lost_in_silence(tmp_path):
    save_dicom(tmp_path, images := dicom_slices(HU[..., :3]))
    file = file_of(tmp_path, images[-1])
    content = file.read_bytes()
    for length in range(0, len(content) - HU[..., 0].nbytes + 30, 7):
        file.write_bytes(content[:length])
        (series,) = survey(tmp_path).volumes
        assert series.notes or "truncated" in refusal(tmp_path), length


def test_slices_behind_a_link_are_found_and_a_circle_ends(tmp_path):
    images = dicom_slices()
    folder = save_dicom(tmp_path / "ct", images[:12])
    (folder / "more").symlink_to(save_dicom(tmp_path / "elsewhere", images[12:]))
    (folder / "circle").symlink_to(folder)
    assert_clean(read_volume(folder))


@pytest.mark.parametrize("copied", [slice(1), slice(7, 8), slice(9), slice(None)], ids=str)
@pytest.mark.parametrize("new_uids", [False, True])
def test_copies_of_slices_change_nothing(tmp_path, copied, new_uids):
    save_dicom(tmp_path, images := dicom_slices())
    for image in images[copied]:
        if new_uids:
            image.SOPInstanceUID = uid.generate_uid()
        image.save_as(f"{file_of(tmp_path, image)} (1).dcm", enforce_file_format=True)
    assert len(survey(tmp_path).volumes) == 1
    assert_clean(read_volume(tmp_path))


@pytest.mark.parametrize("tags", [{}, {"AcquisitionNumber": 5}])
def test_a_slice_stored_under_two_uids_counts_once(tmp_path, tags):
    save_dicom(tmp_path, images := dicom_slices())
    save_dicom(tmp_path, retagged(images[7:8], SOPInstanceUID=uid.generate_uid(), **tags), "AGAIN")
    assert_clean(read_volume(tmp_path))


@pytest.mark.parametrize("new_uid", [True, False])
def test_two_slices_at_one_place_that_differ_are_named(tmp_path, new_uid):
    save_dicom(tmp_path, images := dicom_slices())
    images[7].set_pixel_data(images[7].pixel_array + 1, "MONOCHROME2", 16, generate_instance_uid=new_uid)
    assert "their pixels differ: AGAIN0 and IM" in refusal(save_dicom(tmp_path, images[7:8], "AGAIN"))


@pytest.mark.parametrize("cuts", [[9], [1], [17], [5, 11], range(1, 18)])
def test_series_that_continue_one_another_are_one_volume(tmp_path, cuts):
    images = dicom_slices()
    for number, piece in enumerate(np.split(np.arange(18), list(cuts))):
        new_series([images[index] for index in piece], SeriesNumber=2 if len(cuts) > 2 else 9 - number)
    volume = read_volume(save_dicom(tmp_path, images))
    assert_clean(volume, notes=1)
    assert f"Joined {len(cuts) + 1} series" in volume.warnings[0]


@pytest.mark.parametrize(
    ("start", "tags"),
    [(10, {}), (8, {}), (9, {"FrameOfReferenceUID": "1.2"}), (9, {"StudyInstanceUID": "1.2"}), (9, {"PatientID": "B"})],
)
def test_series_with_a_gap_an_overlap_or_another_origin_stay_apart(tmp_path, start, tags):
    images = dicom_slices()[:9] + dicom_slices(SeriesNumber=3, **tags)[start:]
    assert "2 CT volumes" in refusal(save_dicom(tmp_path, images))


def test_halves_of_two_reconstructions_pair_up_by_description(tmp_path):
    soft, lung = dicom_slices(SeriesDescription="soft"), dicom_slices(HU + 5, SeriesDescription="lung")
    for number, half in enumerate([soft[:9], lung[:9], lung[9:], soft[9:]]):
        save_dicom(tmp_path, new_series(half, SeriesNumber=number), f"S{number}_")
    assert_clean(read_volume(tmp_path, series="soft"), notes=1)
    assert np.array_equal(read_volume(tmp_path, series="2").voxels, HU + 5)


def test_phases_that_each_span_acquisitions_are_two_volumes(tmp_path):
    images = dicom_slices() + dicom_slices(HU + 5)
    for index, image in enumerate(new_series(images)):
        image.AcquisitionNumber = index // 6
    assert_clean(read_volume(save_dicom(tmp_path, images), series="2a"))
    assert np.array_equal(read_volume(tmp_path, series="2b").voxels, HU + 5)


PICTURES = {
    "scouts": scouts,
    "unmarked scouts": lambda: new_series([dicom_slices(affine=turned(AFFINE, a, 0, 1.57))[0] for a in (0, 1.57)]),
    "dose pages at one place": lambda: slices_at([0, 0, 0]),
    "dose pages with no place": lambda: dicom_slices(HU[..., :2], ImagePositionPatient=None),
    "key images": lambda: slices_at([0, 60, 95]),
    "a segmentation": lambda: [enhanced(dicom_slices(Modality="SEG"))],
}


@pytest.mark.parametrize("make", PICTURES.values(), ids=PICTURES)
def test_pictures_that_make_no_stack_are_no_volume(tmp_path, make):
    folder = save_dicom(tmp_path / "other", retagged(make(), SeriesNumber=501))
    with pytest.raises(NoVolumeError, match=r"no DICOM volume, only \d"):
        read_volume(folder)
    assert_clean(read_volume(save_dicom(tmp_path)))
    found = survey(tmp_path)
    assert ([series.path for series in found.volumes], list(found.others), found.damaged) == ([tmp_path], [folder], [])


def test_a_folder_of_damaged_slices_is_a_failure_and_not_passed_over(tmp_path):
    (tmp_path / "1.dcm").touch()
    assert "truncated, damaged or unreadable: 1.dcm" in refusal(tmp_path)
    assert survey(tmp_path).damaged == [tmp_path / "1.dcm"]


@pytest.mark.parametrize("tilt", [0, 0.3])
@pytest.mark.parametrize(
    "gaps",
    [[2.5] * 8 + [5] * 6, [2.5] * 6 + [3.75] + [5] * 6, [5] * 4 + [0.4] + [2] * 5 + [7] * 3, [2] * 9 + [2.4] * 9],
)
def test_a_change_of_spacing_keeps_every_slice_at_its_true_height(tmp_path, gaps, tilt):
    affine = turned(AFFINE, 0, 0, tilt)
    affine[:, 2] = AFFINE[:, 2]
    heights = np.cumsum([0, *gaps])
    ramp = np.broadcast_to(np.rint(heights * 20) - 1000, (*HU.shape[:2], len(heights)))
    volume = read_volume(save_dicom(tmp_path, slices_at(heights, ramp, affine)), check_hu=False)
    assert "slice spacing changes" in volume.warnings[0]
    step = volume.affine[2, 2]
    assert np.allclose(volume.affine[:, [0, 1, 3]], affine[:, [0, 1, 3]]) and np.allclose(volume.affine[:2, 2], 0)
    assert step == pytest.approx(min(gap for gap in gaps if gap > 1), rel=0.11)
    assert step * (volume.voxels.shape[2] - 1) == pytest.approx(heights[-1])
    assert np.allclose(volume.voxels[3, 4], np.arange(volume.voxels.shape[2]) * step * 20 - 1000, atol=1)


@pytest.mark.parametrize("missing", [[1], [4], [12], [15], [3, 4, 5], [3, 5]])
def test_a_hole_in_a_series_of_two_spacings_is_refused(tmp_path, missing):
    heights = np.delete(np.cumsum([0] + [2.5] * 9 + [5] * 7), missing)
    assert "missing slices" in refusal(save_dicom(tmp_path, slices_at(heights)))


def test_instance_numbers_show_that_every_other_slice_is_missing(tmp_path):
    for number, image in enumerate(dicom_slices()):
        if number < 8 or number % 2:
            retagged([image], InstanceNumber=number)[0].save_as(tmp_path / str(number), enforce_file_format=True)
    assert "missing slices" in refusal(tmp_path)


def study(root, folders, **tags):
    for number, name in enumerate(["Native", "Portal_VENOUS 5 mm", "Late"], start=4):
        images = dicom_slices(HU + 5 * (number - 5), SeriesNumber=number, SeriesDescription=name, **tags)
        save_dicom(root / name if folders else root, images, f"S{number}_")
    return save_dicom(root / "scout" if folders else root, scouts(), "SCOUT") and root


@pytest.mark.parametrize("folders", [True, False])
@pytest.mark.parametrize("packed", [True, False])
def test_a_series_is_chosen_alike_in_any_layout(tmp_path, folders, packed):
    path = study(tmp_path / "ct", folders)
    path = zipped(path, tmp_path / "ct.zip") if packed else path
    for wanted in ("venous", " portal venous", "5"):
        volume = read_volume(path, series=wanted)
        assert_clean(volume)
        assert (volume.series.number, volume.series.description) == (5, "Portal_VENOUS 5 mm")
    assert "several volumes in series 'at'" in refusal(path, series="at")
    found = survey(path)
    assert sorted(series.key for series in found.select("ALL")) == ["4", "5", "6"]
    assert found.select("arterial") == found.select("7") == [] and list(found.others.values()) == [["2 scouts"]]
    (series,) = pickle.loads(pickle.dumps(found.select("venous")))
    assert_clean(read_volume(series.path, series=series))


def test_two_patients_in_one_folder_are_called_two_patients_but_not_named(tmp_path):
    same = {"SeriesInstanceUID": uid.generate_uid()}
    save_dicom(save_dicom(tmp_path, dicom_slices(**same)), dicom_slices(HU + 5, PatientID="B", **same), "B")
    message = refusal(tmp_path)
    assert "2 patients, with 2 CT volumes" in message and "Patient 2:" in message
    assert not any(secret in message for secret in PATIENT.values())
    assert "2 patients" in read_volume(tmp_path, series="2a").warnings[0]
    assert len({series.patient for series in survey(tmp_path).volumes}) == 2


@pytest.mark.parametrize("folder_of", [lambda z: z // 7, lambda z: z % 3, lambda z: z])
def test_a_series_spread_over_folders_is_one_volume(tmp_path, folder_of):
    for z, image in enumerate(dicom_slices()):
        save_dicom(tmp_path / "ct" / str(folder_of(z)), [image], f"Z{z}_")
    (series,) = survey(tmp_path).volumes
    assert series.path == tmp_path / "ct"
    assert_clean(read_volume(series.path, series=series))


def test_a_survey_keeps_copied_folders_apart_and_a_stray_copy_out(tmp_path):
    shutil.copytree(save_dicom(tmp_path / "a"), tmp_path / "b")
    shutil.copy(tmp_path / "a" / "IM3", tmp_path)
    found = survey(tmp_path)
    assert [(series.path.name, series.key, series.notes) for series in found.volumes] == [
        ("a", "2", ()),
        ("b", "2", ()),
    ]
    assert found.others == {tmp_path: ["1 picture in no stack"]}
    assert_clean(read_volume(tmp_path))
    assert survey(save_nifti(tmp_path / "ct.nii")) is None
