from functools import cache

import numpy as np
import pytest
from vista3d_trt import InputError
from vista3d_trt.scripts.volumes.memory import volume_from
from vista3d_trt.scripts.volumes.read import read_volume

from ..study import record
from .scans import AFFINE, HU, clean_labels, dicom_slices, labels_of, refusal, save_dicom, save_nifti

OUTSIDE = HU < -970
REAL_SCANS = ("abdomen_ct.nii.gz", "chest_ct.nii.gz", "abdomen_dicom")


def read(tmp_path, values, **options):
    return read_volume(save_nifti(tmp_path / "ct.nii", values), **options)


def test_nan_and_infinity_become_air_with_a_warning(tmp_path):
    values = HU.astype(np.float64)
    values[0, 0, :4] = np.nan, np.inf, -np.inf, 1e300
    volume = read(tmp_path, values)
    assert (volume.voxels[0, 0, :4] == -1024).all()
    assert np.array_equal(labels_of(volume), clean_labels())
    assert volume.warnings == ("4 of 12,096 voxels are NaN or infinite. They are treated as air.",)


@pytest.mark.parametrize("padding", [-2000, -3024, -32768])
def test_padding_becomes_air_without_a_warning(tmp_path, padding):
    volume = read(tmp_path, np.where(OUTSIDE, padding, HU))
    assert np.array_equal(volume.voxels, np.where(OUTSIDE, -1024, HU))
    assert np.array_equal(labels_of(volume), clean_labels())
    assert volume.warnings == ()


def test_noise_below_air_is_kept(tmp_path):
    assert np.array_equal(read(tmp_path, HU - 150).voxels, HU - 150)


@pytest.mark.parametrize(
    ("low", "high", "cause"),
    [
        (0, 1, "normalised to 0...1"),
        (0, 255, "8 bits"),
        (0, 600, "MR scan"),
        (-2, 6, "unit variance"),
        (-2048, -400, "applied twice"),
    ],
)
def test_values_that_cannot_be_hu_are_refused_with_their_range_and_a_cause(tmp_path, low, high, cause):
    path = save_nifti(tmp_path / "ct.nii", np.interp(HU, (HU.min(), HU.max()), (low, high)))
    message = refusal(path)
    assert f"from {low} to {high}" in message and cause in message and "check_hu=false" in message
    assert cause in read_volume(path, check_hu=False).warnings[0]


@pytest.fixture(params=["phantom", *(pytest.param(name, marks=pytest.mark.data) for name in REAL_SCANS)])
def ct(request, data):
    return HU if request.param == "phantom" else real_scan(data / request.param)


@cache
def real_scan(path):
    return read_volume(path).voxels


@pytest.mark.parametrize("shift", [1000, 1024, -1000, -1024, -2048])
@pytest.mark.parametrize("padded", [False, True])
def test_a_shifted_ct_is_refused_and_hu_offset_corrects_it(ct, shift, padded):
    # Only a real scan has the blurred edges that tell air from shifted padding.
    original = np.pad(ct[::2, ::2], 2 if padded and ct is not HU else 0, constant_values=-2048)
    with pytest.raises(InputError, match=f"hu_offset to .*usually {-1024 if shift > 0 else 1024}"):
        volume_from(original + shift, AFFINE)
    corrected = volume_from(original + shift, AFFINE, hu_offset=-shift)
    assert np.array_equal(corrected.voxels, volume_from(original, AFFINE).voxels) and corrected.warnings == ()


def with_extent(voxels, millimetres):
    return np.diag([*millimetres / np.array(voxels.shape), 1])


@pytest.mark.parametrize("shift", [300, 400, 512, 650, 750, 850, -300, -400, -512])
def test_a_shift_of_some_hundred_hu_is_refused_and_hu_offset_corrects_it(ct, shift):
    affine = with_extent(ct, 180)
    with pytest.raises(InputError, match="hu_offset to what must be added"):
        volume_from(ct + shift, affine)
    assert volume_from(ct + shift, affine, hu_offset=-shift).warnings == ()


def test_wide_slabs_run_with_heavy_noise_or_padding(ct):
    rng = np.random.default_rng(0)
    slabs = [np.take(ct, range(size // 2, size // 2 + 4), axis) for axis, size in enumerate(ct.shape)]
    for slab in slabs:
        padded = np.pad(slab.astype(float), [(0, 8)] * 3, constant_values=-3024)
        blurred_border = (padded[1:, 1:, 1:] + padded[:-1, :-1, :-1]) / 2
        noisy = slab + rng.normal(0, 150, slab.shape)
        for voxels in (slab, noisy, blurred_border, np.pad(slab, 4, constant_values=-1500)):
            assert volume_from(voxels, with_extent(voxels, 180)).warnings == ()


@pytest.mark.parametrize(
    ("window", "piles"), [((-160, 240), "-160 and 240"), ((-1350, 150), "150"), ((-1000, 250), "250")]
)
def test_a_windowed_ct_is_refused(ct, window, piles):
    with pytest.raises(InputError, match=f"pile up at {piles}, .* windowed"):
        volume_from(ct.clip(*window), AFFINE)


def test_a_ct_clipped_where_the_network_clips_it_runs(ct):
    assert volume_from(ct.clip(-1000, 1000), AFFINE).warnings == ()


def test_crops_inside_the_body_run(ct):
    rng = np.random.default_rng(0)
    for centre in rng.choice(np.argwhere(ct[::4, ::4, ::4] > -150), 60) * 4:
        reach = rng.integers(3, 25, 3)
        box = tuple(map(slice, np.maximum(centre - reach, 0), centre + reach))
        assert volume_from(ct[box], AFFINE).warnings == ()


def test_dicom_padding_stays_air_under_an_offset(tmp_path):
    images = dicom_slices(np.where(OUTSIDE, 60000, HU.astype(int) - 500))
    for image in images:
        image.add_new("PixelPaddingValue", "US", 62000)
    volume = read_volume(save_dicom(tmp_path, images), hu_offset=500)
    assert np.array_equal(volume.voxels, np.where(OUTSIDE, -1024, HU))


def test_the_command_refuses_a_shifted_ct_and_redoes_it_for_another_offset(study):
    save_nifti("ct.nii", HU + 1024)
    study.run("segment ct.nii", status=1)
    assert "hu_offset" in study.err
    for offset in (-1024, -1000):
        assert study.outcomes(f"ct.nii --set hu_offset={offset}") == {"ct.nii": "done"}
        assert record("prediction/ct/ct_seg.json")["settings"]["hu_offset"] == offset


def test_a_nan_does_not_hide_that_values_are_not_hu(tmp_path):
    values = (HU > 0).astype(np.float32)
    values[0, 0, 0] = np.nan
    assert "from 0 to 1" in refusal(save_nifti(tmp_path / "ct.nii", values))


@pytest.mark.parametrize("value", [0, np.nan])
def test_a_blank_scan_is_called_blank(tmp_path, value):
    path = save_nifti(tmp_path / "ct.nii", np.full(HU.shape, value, np.float32))
    assert "blank" in refusal(path)
    volume = read_volume(path, expect_hu=False)
    assert "blank" in volume.warnings[0] and np.isfinite(volume.voxels).all()


def test_mr_values_are_left_alone(tmp_path):
    for values in (np.abs(HU), HU * 5):
        volume = read(tmp_path, values, expect_hu=False)
        assert np.array_equal(volume.voxels, values)
        assert volume.warnings == ()
