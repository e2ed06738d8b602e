import nrrd
import numpy as np
import pytest
from vista3d_trt.scripts.common.errors import Vista3dError
from vista3d_trt.scripts.volumes.read import read_volume

from .scans import AFFINE, HU, LPS, save_nrrd

NONE = [[np.nan] * 3]


def save(path, values=HU, affine=AFFINE, **fields):
    header = {"space": "RAS", "space directions": affine[:3, :3].T, "space origin": affine[:3, 3]}
    header |= {field.replace("_", " "): value for field, value in fields.items()}
    nrrd.write(str(path), values, {field: value for field, value in header.items() if value is not None})
    return path


def assert_clean(path):
    volume = read_volume(path)
    assert np.array_equal(volume.voxels, HU) and volume.voxels.flags.f_contiguous
    assert np.allclose(volume.affine, AFFINE)
    assert (volume.name, volume.warnings) == ("ct 1.5", ())


@pytest.mark.parametrize("compress", [True, False])
@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr"])
def test_files_from_itk_read_alike(tmp_path, suffix, compress):
    assert_clean(save_nrrd(tmp_path / f"ct 1.5{suffix}", compress=compress))


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"space": "left-anterior-superior", "affine": np.diag([-1, 1, 1, 1]) @ AFFINE},
        {"space_units": ["m"] * 3, "affine": AFFINE / 1000},
        {"space_units": ["um"] * 3, "affine": AFFINE * 1000},
        {"values": HU.astype(">f8")},
        {"values": HU[None], "space_directions": np.vstack([NONE, AFFINE[:3, :3].T])},
        {"values": HU[..., None], "space_directions": np.vstack([AFFINE[:3, :3].T, NONE])},
    ],
)
def test_spaces_units_types_and_axes_of_length_one_read_alike(tmp_path, change):
    assert_clean(save(tmp_path / "ct 1.5.nrrd", **change))


def test_a_file_with_only_spacings_is_lps_with_a_warning(tmp_path):
    path = save(tmp_path / "ct.nrrd", space=None, space_directions=None, space_origin=None, spacings=[1, 2, 3])
    volume = read_volume(path)
    assert np.array_equal(volume.affine, LPS @ np.diag([1, 2, 3, 1]))
    assert len(volume.warnings) == 1 and "LPS" in volume.warnings[0]


def test_a_file_with_no_voxel_size_says_so(tmp_path):
    assert "no voxel size" in read_volume(save(tmp_path / "ct.nrrd", space_directions=None)).warnings[0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"values": np.stack([HU] * 3), "space_directions": np.vstack([NONE, np.eye(3)])}, "3 time points or channels"),
        ({"values": HU[:3], "kinds": ["RGB-color", "domain", "domain"]}, "2D"),
        ({"values": HU[0], "space_directions": np.eye(3)[:2]}, "2D"),
        ({"space_directions": np.ones((3, 3))}, "singular"),
    ],
)
def test_what_is_not_one_3d_scan_is_refused(tmp_path, change, cause):
    with pytest.raises(Vista3dError, match=rf"ct\.nrrd.*{cause}"):
        read_volume(save(tmp_path / "ct.nrrd", **change))


@pytest.mark.parametrize("compress", [True, False])
@pytest.mark.parametrize("length", [3, 200, 5001])
def test_a_truncated_file_is_refused(tmp_path, compress, length):
    path = save_nrrd(tmp_path / "ct.nrrd", compress=compress)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(Vista3dError, match=r"ct\.nrrd is truncated"):
        read_volume(path)


def test_a_huge_header_is_refused_with_the_limit(tmp_path):
    path = save(tmp_path / "ct.nrrd")
    path.write_bytes(path.read_bytes().replace(b"sizes: 28 24 18", b"sizes: 4194304 4194304 4194304"))
    with pytest.raises(Vista3dError, match=r"ct\.nrrd.*limit of 4,000 million"):
        read_volume(path)


def test_the_missing_data_of_a_detached_header_is_named(tmp_path):
    path = save_nrrd(tmp_path / "ct.nhdr", compress=False)
    (tmp_path / "ct.raw").unlink()
    with pytest.raises(Vista3dError, match=r"ct\.raw does not exist"):
        read_volume(path)
