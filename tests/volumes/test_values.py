import numpy as np
import pytest
from vista3d_trt.scripts.volumes.read import read_volume

from .scans import HU, clean_labels, labels_of, save_nifti

OUTSIDE = HU < -970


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
        (0, 3000, "intercept (often -1024) was probably lost"),
        (-2, 6, "unit variance"),
        (-2048, -400, "applied twice"),
    ],
)
def test_values_that_cannot_be_hu_get_their_range_and_a_cause(tmp_path, low, high, cause):
    (warning,) = read(tmp_path, np.interp(HU, (HU.min(), HU.max()), (low, high))).warnings
    assert f"from {low} to {high}" in warning and cause in warning


def test_a_nan_does_not_hide_that_values_are_not_hu(tmp_path):
    values = (HU > 0).astype(np.float32)
    values[0, 0, 0] = np.nan
    assert "from 0 to 1" in read(tmp_path, values).warnings[1]


@pytest.mark.parametrize("value", [0, np.nan])
def test_a_blank_scan_is_called_blank(tmp_path, value):
    volume = read(tmp_path, np.full(HU.shape, value, np.float32))
    assert "blank" in volume.warnings[-1]
    assert np.isfinite(volume.voxels).all()


def test_mr_values_are_left_alone(tmp_path):
    for values in (np.abs(HU), HU * 5):
        volume = read(tmp_path, values, expect_hu=False)
        assert np.array_equal(volume.voxels, values)
        assert volume.warnings == ()
