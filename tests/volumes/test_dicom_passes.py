"""Several passes in one series, acquisitions that continue one another, and slices that belong to neither."""

import numpy as np
import pytest
from pydicom import Dataset, uid
from vista3d_trt.scripts.volumes.read import read_volume, survey

from .scans import AFFINE, HU, dicom_slices, itk_read, refusal, save_dicom
from .studies import assert_clean, enhanced, new_series, retagged, slices_at

STEP = 2.5


def save_in_order(folder, images):
    """As one series, numbered in the order of the list."""
    folder.mkdir(exist_ok=True)
    for number, image in enumerate(new_series(images), start=1):
        image.InstanceNumber = number
        image.save_as(folder / f"{number}.dcm", enforce_file_format=True)
    return folder


def private(images, value):
    for image in images:
        image.private_block(0x0019, "SCANNER", create=True).add_new(0x10, "LO", value)
    return images


def volumes_in(folder):
    """The voxels' offset from HU, for each volume. All must have HU's shape and spacing."""
    offsets = []
    for series in survey(folder).volumes:
        volume = read_volume(folder, series=series, expect_hu=False)
        assert np.allclose(volume.affine[:3, :3], AFFINE[:3, :3])
        (offset,) = np.unique(volume.voxels - HU)
        offsets.append(offset)
    return offsets


def two_passes(shift, **tags):
    """Each tag has a value for the first pass and one for the second."""
    return [
        slices_at(STEP * np.arange(18) + shift * number, HU + 5 * number, **{k: v[number] for k, v in tags.items()})
        for number in range(2)
    ]


@pytest.mark.parametrize("shift", [0, 0.3, STEP / 2, 3 * STEP])
@pytest.mark.parametrize(
    "tags",
    [
        {"AcquisitionNumber": (1, 2)},
        {"KVP": (80, 140)},
        {"ImageType": (["ORIGINAL", "PRIMARY", "M"], ["ORIGINAL", "PRIMARY", "P"])},
        {"ContrastBolusAgent": (None, "iodine")},
    ],
    ids=lambda tags: next(iter(tags)),
)
def test_passes_are_told_apart_by_any_tag(tmp_path, shift, tags):
    first, second = two_passes(shift, **tags)
    assert sorted(volumes_in(save_dicom(tmp_path, new_series(first + second)))) == [0, 5]


@pytest.mark.parametrize("shift", [0, STEP / 2])
@pytest.mark.parametrize("back", [1, -1], ids=["same way", "back"])
def test_passes_are_told_apart_by_their_order_alone(tmp_path, shift, back):
    first, second = two_passes(shift)
    assert volumes_in(save_in_order(tmp_path, first + second[::back])) == [0, 5]


@pytest.mark.parametrize("shift", [0.3, STEP / 2])
@pytest.mark.parametrize("evidence", ["numbers restart", "numbers restart, back", "times", "comments"])
def test_interleaved_passes_are_told_apart_without_running_numbers(tmp_path, shift, evidence):
    first, second = two_passes(shift)
    new_series(first + second)
    for number, images in enumerate([first, second[::-1] if "back" in evidence else second]):
        for z, image in enumerate(images):
            image.InstanceNumber = z + 1 if "restart" in evidence else 2 * z + number
            if evidence == "times":
                image.AcquisitionTime = f"120{number}{z:02}"
            if evidence == "comments":
                image.ImageComments = ["arterial", "venous"][number]
            image.save_as(tmp_path / f"{number}_{z}.dcm", enforce_file_format=True)
    assert sorted(volumes_in(tmp_path)) == [0, 5]


def in_turn(*passes):
    """The slices in the order of their positions, with nothing but a private tag to mark their pass."""
    marked = [private(images, str(number)) for number, images in enumerate(passes)]
    return [image for neighbours in zip(*marked, strict=True) for image in neighbours]


@pytest.mark.parametrize("slices_a_second", [1, 2, 2.5, 6])
@pytest.mark.parametrize("tag", ["AcquisitionTime", "AcquisitionDateTime", "ContentTime"])
def test_interleaved_passes_are_told_apart_by_the_pause_between_them(tmp_path, tag, slices_a_second):
    passes = two_passes(STEP / 2)
    date = "20200131" if "Date" in tag else ""
    for start, images in zip((55, 85), passes, strict=True):
        for z, image in enumerate(reversed(images)):
            minutes, seconds = divmod(start + int(z / slices_a_second), 60)
            image.update({tag: f"{date}12{minutes:02}{seconds:02}"})
    assert volumes_in(save_in_order(tmp_path, in_turn(*passes))) == [0, 5]


@pytest.mark.parametrize("count", [2, 3])
def test_interleaved_passes_that_only_their_pixels_show_are_refused(tmp_path, count):
    breaths = [np.roll(HU, 2 * number, axis=0) for number in range(count)]
    passes = [slices_at(STEP * (np.arange(18) + number / count), hu) for number, hu in enumerate(breaths)]
    assert f"{count} passes whose slices take turns" in refusal(save_in_order(tmp_path, in_turn(*passes)))


def test_passes_close_beside_each_other_are_told_apart_by_a_private_tag(tmp_path):
    first, second = two_passes(0.3)
    assert sorted(volumes_in(save_dicom(tmp_path, new_series(private(first, "A") + private(second, "B"))))) == [0, 5]


def test_phases_that_are_numbered_position_by_position_are_told_apart(tmp_path):
    images = [image for pair in zip(*two_passes(0), strict=True) for image in pair]
    assert volumes_in(save_in_order(tmp_path, images)) == [0, 5]


def test_phases_are_told_apart_by_their_times(tmp_path):
    first, second = two_passes(0)
    for z, pair in enumerate(zip(first, second, strict=True)):
        for delay, image in enumerate(pair):
            image.AcquisitionTime = f"1200{2 * z + delay:02}"
    assert volumes_in(save_dicom(tmp_path, new_series(first + second))) == [0, 5]


def test_four_stacks_are_told_apart_by_a_private_and_a_standard_tag(tmp_path):
    images = []
    for number in range(4):
        images += private(dicom_slices(HU + number, KVP=80 + number // 2), "AB"[number % 2])
    assert sorted(volumes_in(save_dicom(tmp_path, new_series(images)))) == [0, 1, 2, 3]


def test_the_frames_of_one_file_are_told_apart_by_their_own_groups(tmp_path):
    first, second = two_passes(STEP / 2)
    image = enhanced([image for pair in zip(first, second, strict=True) for image in pair])
    for index, groups in enumerate(image.PerFrameFunctionalGroupsSequence):
        groups.CTXRayDetailsSequence = retagged([Dataset()], KVP=80 + index % 2)
    assert volumes_in(save_dicom(tmp_path, [image])) == [0, 5]


SLICE_BY_SLICE = {
    "tube current": lambda image, z: image.update({"XRayTubeCurrent": 100 + z % 2}),
    "a comment": lambda image, z: image.update({"ImageComments": f"slice {z}"}),
    "detector row": lambda image, z: private([image], str(z % 3)),
    "a region's filter": lambda image, z: image.update({"FilterType": "AB"[6 <= z < 10]}),
    "a ragged border": lambda image, z: image.update({"FilterType": "AB"[z == 7 or z > 8]}),
    "pauses between table steps": lambda image, z: image.update({"AcquisitionTime": f"12{z // 6:02}{z % 6 // 2:02}"}),
    "interleaved MR": lambda image, z: image.update(
        {"Modality": "MR", "AcquisitionNumber": z % 2, "SliceThickness": 2}
    ),
}


@pytest.mark.parametrize("vary", SLICE_BY_SLICE.values(), ids=SLICE_BY_SLICE)
def test_tags_that_vary_within_one_pass_split_nothing(tmp_path, vary):
    images = dicom_slices()
    for z, image in enumerate(images):
        vary(image, z)
    assert volumes_in(save_in_order(tmp_path, images)) == [0]


def test_a_series_exported_twice_with_other_tags_is_one_volume(tmp_path):
    save_dicom(tmp_path, images := dicom_slices())
    assert_clean(read_volume(save_dicom(tmp_path, retagged(images, InstitutionName="PACS"), "AGAIN")))


@pytest.mark.parametrize("shared", [1, 2])
@pytest.mark.parametrize("tags", [{"AcquisitionNumber": 2}, {"KVP": 80}, {}], ids=str)
def test_acquisitions_that_share_their_last_slices_are_one_volume(tmp_path, shared, tags):
    upper = HU.copy()
    upper[..., :9] += 5
    images = dicom_slices()[:9] + dicom_slices(upper, **tags)[9 - shared :]
    assert_clean(read_volume(save_in_order(tmp_path, images)))


def test_series_of_one_description_that_share_a_slice_are_one_volume(tmp_path):
    images = dicom_slices(SeriesDescription="Body")[:9] + dicom_slices(SeriesNumber=3, SeriesDescription="Body")[8:]
    assert_clean(read_volume(save_dicom(tmp_path, images)), notes=1)


def test_acquisitions_that_overlap_by_part_of_a_step_keep_their_heights(tmp_path):
    heights = np.concatenate([STEP * np.arange(9), STEP * np.arange(7.5, 17)])
    images = slices_at(heights, np.broadcast_to(heights * 4 - 100, (*HU.shape[:2], len(heights))))
    retagged(images[9:], AcquisitionNumber=2)
    volume = read_volume(save_in_order(tmp_path, images))
    assert np.allclose(volume.voxels[0, 0], np.arange(volume.voxels.shape[2]) * volume.affine[2, 2] * 4 - 100, atol=1)


@pytest.mark.parametrize("height", [-40, 0, 7 * STEP, 7.4 * STEP, 17.5 * STEP, 60], ids=str)
@pytest.mark.parametrize("passes", [1, 2])
def test_one_odd_slice_is_left_out_with_a_warning(tmp_path, height, passes):
    stacks = two_passes(0, AcquisitionNumber=(1, 2))[:passes]
    odd = slices_at([height], HU[..., :1] + 9, AcquisitionNumber=0)
    save_dicom(tmp_path, new_series([*odd, *(image for stack in stacks for image in stack)]))
    assert volumes_in(tmp_path) == [0, 5][:passes]
    assert "left out" in read_volume(tmp_path, series=survey(tmp_path).volumes[0]).warnings[0]


@pytest.mark.parametrize(("height", "aside", "tags"), [(300, 0, {}), (18 * STEP, 50, {}), (17 * STEP, 0, {"KVP": 80})])
def test_a_slice_that_is_far_off_aside_or_has_a_further_tag_is_left_out(tmp_path, height, aside, tags):
    (odd,) = slices_at([height], HU[..., :1] + 9, **tags)
    odd.ImagePositionPatient[0] = round(odd.ImagePositionPatient[0] + aside, 6)
    assert_clean(read_volume(save_in_order(tmp_path, [*dicom_slices(), odd])), notes=1)


def test_a_slice_with_an_odd_tag_stays_in_its_pass(tmp_path):
    first, second = two_passes(0, KVP=(80, 140))
    first[4].KVP = 100
    assert sorted(volumes_in(save_dicom(tmp_path, new_series(first + second)))) == [0, 5]


def test_a_hole_in_one_pass_costs_only_that_pass(tmp_path):
    first, second = two_passes(0, KVP=(80, 140))
    save_in_order(tmp_path, first + second[:5] + second[8:])
    assert_clean(read_volume(tmp_path, series="2a"))
    assert "missing slices" in refusal(tmp_path, series="2b")


@pytest.mark.parametrize("seed", range(6))
def test_shuffled_patients_series_and_passes_each_give_their_own_voxels(tmp_path, seed):
    rng, images, expected = np.random.default_rng(seed), [], []
    for patient, number in [("A", 2), ("A", 3), ("B", 2)]:
        tag, shift = rng.choice(["AcquisitionNumber", "KVP", "EchoNumbers"]), rng.choice([0, 0.6])
        shared = {"PatientID": patient, "SeriesNumber": number, "SeriesInstanceUID": uid.generate_uid()}
        for phase in range(rng.integers(1, 4)):
            expected.append(len(expected))
            images += slices_at(STEP * np.arange(18) + shift * phase, HU + expected[-1], **shared, **{tag: phase})
    assert sorted(volumes_in(save_dicom(tmp_path, images))) == expected


def classic_multi_frame(**tags):
    image = dicom_slices(**tags)[0]
    image.set_pixel_data((HU.T + 2000).astype(np.uint16), "MONOCHROME2", 16)
    return image


@pytest.mark.parametrize(
    "tags",
    [{"SpacingBetweenSlices": STEP}, {"SliceThickness": STEP}, {"SliceLocationVector": list(STEP * np.arange(4, 22))}],
    ids=lambda tags: next(iter(tags)),
)
def test_a_multi_frame_file_without_functional_groups_is_read(tmp_path, tags):
    assert_clean(volume := read_volume(save_dicom(tmp_path, [classic_multi_frame(**tags)])))
    if "SpacingBetweenSlices" in tags:
        image = itk_read(tmp_path / "IM0")
        assert np.allclose(image.GetSpacing(), np.diag(volume.affine)[:3])
        assert np.allclose(image.GetOrigin(), volume.affine[:3, 3] * [-1, -1, 1])


@pytest.mark.parametrize("tags", [{"ImagePositionPatient": None}, {"FrameIncrementPointer": 0x00181063}], ids=str)
def test_a_cone_beam_ct_needs_no_position_and_may_point_at_its_frame_time(tmp_path, tags):
    volume = read_volume(save_dicom(tmp_path, [classic_multi_frame(SpacingBetweenSlices=STEP, **tags)]))
    assert np.array_equal(volume.voxels, HU)
    assert np.allclose(volume.affine[:3, :3], AFFINE[:3, :3])


@pytest.mark.parametrize("lacks", ["SliceThickness", "ImageOrientationPatient"])
def test_a_multi_frame_scan_without_its_geometry_is_a_failure_and_not_passed_over(tmp_path, lacks):
    save_dicom(tmp_path, [classic_multi_frame(**{lacks: None})])
    assert survey(tmp_path).damaged and "directions and spacing" in refusal(tmp_path)


def test_a_cohort_segments_a_multi_frame_scan_and_fails_one_without_geometry(study):
    save_dicom(study.folder / "in/whole", [classic_multi_frame(SpacingBetweenSlices=STEP)])
    save_dicom(study.folder / "in/lost", [classic_multi_frame(PixelSpacing=None)])
    assert sorted(study.outcomes("in", status=1).values()) == ["done", "failed"]
