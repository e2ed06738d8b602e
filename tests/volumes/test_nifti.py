import gzip
import subprocess
import sys
import tracemalloc
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from monai.transforms import LoadImage
from vista3d_trt.scripts.volumes import nifti, parallel_gzip
from vista3d_trt.scripts.volumes.inflating_ahead import _waiting, inflating_ahead
from vista3d_trt.scripts.volumes.read import read_volume, stem_of

from .scans import AFFINE, HU, clean_labels, labels_of, refusal, save_nifti

MIRRORED = np.diag([-1, 1, 1, 1]) @ AFFINE


def sform(affine):
    return dict(zip(("srow_x", "srow_y", "srow_z"), affine[:3], strict=True))


def assert_clean(volume):
    assert np.array_equal(volume.voxels, HU)
    assert np.allclose(volume.affine, AFFINE, atol=1e-4)
    assert volume.warnings == ()
    assert volume.voxels.dtype in (np.dtype(np.int16), np.dtype(np.float32))
    assert volume.voxels.flags.f_contiguous and volume.voxels.flags.writeable


@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image])
@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("dtype", ["i2", "i4", "i8", "f4", "f8", "u2", "u4", "u8"])
def test_any_type_and_byte_order_reads_alike(tmp_path, dtype, byte_order, kind):
    shift = 33000 if dtype.startswith("u") else 0
    values = (HU.astype(int) + shift).astype(dtype)
    path = save_nifti(tmp_path / "ct.nii.gz", values, kind=kind, byte_order=byte_order, scl_inter=-shift, scl_slope=1)
    assert_clean(read_volume(path))


@pytest.mark.parametrize(
    ("dtype", "slope", "intercept", "kept"),
    [("i2", 1, -1024, "i2"), ("u2", 1, -2048, "i2"), ("i2", 0.25, 7, "f4"), ("i2", -1, 0, "f4"), ("f4", 2, 0.5, "f4")],
)
def test_slope_and_intercept_give_the_same_labels(tmp_path, dtype, slope, intercept, kept):
    values = ((HU - intercept) / slope).astype(dtype)
    volume = read_volume(save_nifti(tmp_path / "ct.nii", values, scl_slope=slope, scl_inter=intercept))
    assert_clean(volume)
    assert volume.voxels.dtype == kept
    assert np.array_equal(labels_of(volume), clean_labels())


@pytest.mark.parametrize("dtype", ["i1", "u1"])
def test_bytes_with_a_slope_are_rescaled(tmp_path, dtype):
    hu = HU.clip(max=900)  # The phantom's lesion is too dense for a signed byte.
    values = (hu // 16 + 70).astype(dtype)
    volume = read_volume(save_nifti(tmp_path / "ct.nii", values, scl_slope=16, scl_inter=-1120))
    assert np.array_equal(volume.voxels, hu // 16 * 16)


@pytest.mark.parametrize("slope", [0, np.nan])
def test_an_unset_slope_means_no_scaling(tmp_path, slope):
    assert_clean(read_volume(save_nifti(tmp_path / "ct.nii", scl_slope=slope, scl_inter=50)))


def test_values_beyond_int16_do_not_wrap_around(tmp_path):
    values = (HU + 1100).astype(np.uint16)
    values[3, 4, 5] = 65000
    volume = read_volume(save_nifti(tmp_path / "ct.nii", values, scl_slope=1, scl_inter=-1100))
    assert np.array_equal(volume.voxels, values - 1100.0)


@pytest.mark.parametrize("further", [(1,), (1, 1)])
def test_further_axes_of_length_one_are_dropped(tmp_path, further):
    assert_clean(read_volume(save_nifti(tmp_path / "ct.nii", HU.reshape(HU.shape + further))))


@pytest.mark.parametrize(("code", "millimetres"), [(1, 1000), (3, 0.001), (2 | 8, 1), (0, 1), (7, 1)])
def test_units_are_converted_and_unknown_ones_are_millimetres(tmp_path, code, millimetres):
    affine = np.diag([1 / millimetres] * 3 + [1]) @ AFFINE
    volume = read_volume(save_nifti(tmp_path / "ct.nii", affine=affine, xyzt_units=code))
    assert_clean(volume)
    assert np.array_equal(labels_of(volume), clean_labels())


def test_millimetres_marked_as_microns_are_pointed_out(tmp_path):
    (warning,) = read_volume(save_nifti(tmp_path / "ct.nii", xyzt_units=3)).warnings
    assert "only 0.0435 mm" in warning


def test_a_lone_qform_is_used(tmp_path):
    assert_clean(read_volume(save_nifti(tmp_path / "ct.nii", sform_code=0, **sform(MIRRORED))))


def test_a_lone_sform_is_used(tmp_path):
    assert_clean(read_volume(save_nifti(tmp_path / "ct.nii", affine=MIRRORED, qform_code=0, **sform(AFFINE))))


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        (sform(MIRRORED), "qform and sform disagree"),
        ({"qoffset_z": 0}, "qform and sform disagree"),
        ({"quatern_b": 2}, "qform and sform disagree"),
        ({"qform_code": 0, "sform_code": 0}, "neither a qform nor an sform"),
    ],
)
def test_ambiguous_forms_follow_nibabel_with_a_warning(tmp_path, fields, said):
    path = save_nifti(tmp_path / "ct.nii", **fields)
    volume = read_volume(path)
    assert np.array_equal(volume.affine, nib.load(path).affine)
    assert len(volume.warnings) == 1 and said in volume.warnings[0]


def test_extensions_and_several_gzip_members_are_read_through(tmp_path):
    image = nib.Nifti1Image(HU, AFFINE)
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"x" * 999))
    content, path = image.to_bytes(), tmp_path / "ct.nii.gz"
    path.write_bytes(gzip.compress(content[:5000]) + gzip.compress(content[5000:]))
    assert_clean(read_volume(path))


@pytest.mark.parametrize(
    ("name", "stem"),
    [("CT.NII.GZ", "CT"), ("1.2.840.nii.gz", "1.2.840"), ("Müller 肝 v1.2.Nii", "Müller 肝 v1.2"), ("..nii", "..nii")],
)
def test_any_name_works_and_gives_its_stem(tmp_path, name, stem):
    clean = save_nifti(tmp_path / ("clean.nii.gz" if name.lower().endswith(".gz") else "clean.nii"))
    volume = read_volume(clean.rename(tmp_path / name))
    assert_clean(volume)
    assert volume.name == stem


def test_a_folder_keeps_its_whole_name_as_its_stem(tmp_path, monkeypatch):
    (tmp_path / "case 1.2").mkdir()
    monkeypatch.chdir(tmp_path / "case 1.2")
    assert stem_of(Path()) == stem_of(Path("series/..")) == "case 1.2"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"values": np.stack([HU] * 3, axis=-1)}, "3 time points"),
        ({"values": np.zeros(HU.shape, [("R", "u1"), ("G", "u1"), ("B", "u1")])}, "RGB"),
        ({"values": HU.astype(np.complex64)}, "complex"),
        ({"values": HU[..., 0]}, "2D"),
        ({"values": HU[..., :1]}, "2D"),
        ({"values": HU[..., :0]}, "empty"),
        ({"srow_y": 0}, "singular"),
        ({"srow_x": [1, 1, 0, 0], "srow_y": [1, 1.00001, 0, 0]}, "singular"),
        ({"srow_y": np.nan}, "non-finite"),
        ({"sform_code": 0, "pixdim": [1, 1, 1, 0, 0, 0, 0, 0]}, "singular"),
        ({"sform_code": 0, "quatern_b": 2}, "invalid NIfTI header"),
        ({"scl_slope": 1, "scl_inter": np.inf}, "invalid NIfTI header"),
    ],
)
def test_what_is_not_one_3d_scan_is_refused(tmp_path, change, cause):
    assert cause in refusal(save_nifti(tmp_path / "ct.nii.gz", **change))


@pytest.mark.parametrize("name", ["ct.nii", "ct.nii.gz"])
@pytest.mark.parametrize("length", [0, 100, 5000, -1])
def test_a_truncated_or_empty_file_is_refused(tmp_path, name, length):
    path = save_nifti(tmp_path / name)
    path.write_bytes(path.read_bytes()[:length])
    assert ("truncated" if length else "empty") in refusal(path)


@pytest.mark.parametrize("position", [3000, -6])
def test_a_flipped_bit_in_compressed_data_is_noticed(tmp_path, position):
    path = save_nifti(tmp_path / "ct.nii.gz")
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)
    assert "damaged" in refusal(path)


@pytest.mark.parametrize(
    ("saved", "named", "remedy"),
    [
        ("a.nii", "b.nii.gz", "name it .nii if"),
        ("a.nii.gz", "b.nii", "name it .nii.gz if"),
        ("a.nii", "b.mha", ".nrrd"),
    ],
)
def test_a_misleading_name_gets_a_remedy(tmp_path, saved, named, remedy):
    assert remedy in refusal(save_nifti(tmp_path / saved).rename(tmp_path / named))


def test_a_missing_file_is_named(tmp_path):
    assert "does not exist" in refusal(tmp_path / "ct.nii.gz")


@pytest.mark.parametrize("name", ["ct.nii", "ct.nii.gz"])
@pytest.mark.parametrize(("side", "cause"), [(30000, "limit of 4,000 million"), (1500, "truncated")])
def test_a_huge_header_on_a_tiny_file_is_refused_before_allocating(tmp_path, name, side, cause):
    path = save_nifti(tmp_path / name, dim=[3, side, side, side, 1, 1, 1, 1])
    tracemalloc.start()
    try:
        assert cause in refusal(path)
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


def test_an_int16_scan_is_read_with_no_second_copy(tmp_path):
    path = save_nifti(tmp_path / "ct.nii.gz", np.tile(HU + 1024, (10, 10, 6)), scl_slope=1, scl_inter=-1024)
    tracemalloc.start()
    try:
        size = read_volume(path).voxels.nbytes
        assert tracemalloc.get_traced_memory()[1] < 1.5 * size
    finally:
        tracemalloc.stop()


def test_reading_nifti_loads_no_heavy_library(tmp_path):
    code = (
        "import sys, pathlib; from vista3d_trt.scripts.volumes.read import read_volume;"
        "read_volume(pathlib.Path(sys.argv[1]));"
        "print({'torch', 'monai', 'SimpleITK', 'imagecodecs', 'PIL.ImageDraw'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", code, save_nifti(tmp_path / "ct.nii.gz")]
    assert subprocess.check_output(command, text=True).strip() == "set()"


def test_an_sform_at_odds_with_pixdim_gives_monais_geometry_with_a_warning(tmp_path):
    path = save_nifti(tmp_path / "ct.nii", **sform(AFFINE @ np.diag([1, 1, 0.4, 1])))
    volume = read_volume(path)
    assert np.allclose(volume.affine, LoadImage()(path).affine) and np.allclose(volume.affine, AFFINE)
    (warning,) = volume.warnings
    assert "x 1, but its pixdim says 1.609 x 1.812 x 2.5" in warning


def test_an_unset_pixdim_leaves_the_sform_alone(tmp_path):
    assert_clean(read_volume(save_nifti(tmp_path / "ct.nii", qform_code=0, pixdim=0)))


@pytest.mark.parametrize("name", ["ct.nii", "ct.nii.gz"])
@pytest.mark.parametrize(("sizes", "share"), [((28, 20, 18), 83), ((27, 24, 18), 96)])
def test_dims_that_cover_only_part_of_the_data_are_refused(tmp_path, name, sizes, share):
    assert f"cover only {share}%" in refusal(save_nifti(tmp_path / name, dim=[3, *sizes, 1, 1, 1, 1]))


def test_an_absurd_spacing_is_refused(tmp_path):
    assert "spacing of 1e+30" in refusal(save_nifti(tmp_path / "ct.nii", affine=np.diag([1e30, 1, 1, 1])))


@pytest.fixture
def parallel(monkeypatch):
    """Whether each read was finished in parallel."""
    monkeypatch.setattr(parallel_gzip, "MIN_FILE_BYTES", 0)
    monkeypatch.setattr(parallel_gzip, "MIN_CORES", 1)
    outcomes = []

    def watched(*arguments):
        outcomes.append(parallel_gzip.fill_in_parallel(*arguments))
        return outcomes[-1]

    monkeypatch.setattr(nifti, "fill_in_parallel", watched)
    return outcomes


def test_parallel_inflating_reads_alike(tmp_path, parallel):
    assert_clean(read_volume(save_nifti(tmp_path / "Müller 肝.nii.gz")))
    assert parallel == [True]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda content: content[:-500], "truncated"),
        (lambda content: content[:-6] + bytes([content[-6] ^ 1]) + content[-5:], "damaged"),
        (lambda content: content[:3000] + bytes([content[3000] ^ 1]) + content[3001:], "damaged"),
        (lambda content: content + content, "more data"),
    ],
)
def test_parallel_inflating_leaves_faults_to_the_plain_reader(tmp_path, parallel, capfd, spoil, cause):
    path = save_nifti(tmp_path / "ct.nii.gz")
    path.write_bytes(spoil(path.read_bytes()))
    with inflating_ahead(path):
        assert cause in refusal(path)
    assert parallel == [False] and capfd.readouterr().err == ""


def test_a_scan_that_was_inflated_ahead_is_read_alike_and_handed_over_once(tmp_path, parallel):
    path = save_nifti(tmp_path / "ct.nii.gz", values=HU + 1024, scl_slope=1, scl_inter=-1024)  # Rescaled in place.
    with inflating_ahead(path):
        assert_clean(read_volume(path))
        assert parallel == []
        assert_clean(read_volume(path))
        assert parallel == [True]


def test_a_scan_that_changes_once_it_is_inflated_ahead_is_read_again(tmp_path, parallel):
    path = save_nifti(tmp_path / "ct.nii.gz", values=HU[::-1])
    with inflating_ahead(path):
        assert _waiting.get()[path].content.result()
        save_nifti(tmp_path / "next.nii.gz").replace(path)
        assert_clean(read_volume(path))


def test_another_scan_never_gets_what_was_inflated_ahead(tmp_path, parallel):
    with inflating_ahead(save_nifti(tmp_path / "other.nii.gz", values=HU[::-1])):
        assert_clean(read_volume(save_nifti(tmp_path / "ct.nii.gz")))


@pytest.mark.parametrize(
    "script", ["import os; os.write(1, bytes(int(os.sys.argv[-1]))); os.kill(os.getpid(), 9)", "raise ImportError"]
)
def test_nothing_is_taken_from_an_inflater_that_fails(tmp_path, parallel, monkeypatch, capfd, script):
    (tmp_path / "inflater.py").write_text(script)
    monkeypatch.setattr("vista3d_trt.scripts.volumes.inflating_ahead._INFLATER", tmp_path / "inflater.py")
    with inflating_ahead(path := save_nifti(tmp_path / "ct.nii.gz")):
        assert_clean(read_volume(path))
    assert parallel == [True] and capfd.readouterr().err == ""


EXIT_WHILE_INFLATING = """
import sys, threading, time
from pathlib import Path
from vista3d_trt.scripts.common.background import in_background
from vista3d_trt.scripts.volumes import parallel_gzip
parallel_gzip.MIN_FILE_BYTES = parallel_gzip.MIN_CORES = 1
began = threading.Event()
def fill(stream):
    began.set()
    time.sleep(0.3)
    print(len(stream.read()))
in_background(lambda: parallel_gzip.fill_in_parallel(Path(sys.argv[1]), 352, int(sys.argv[2]), fill))
began.wait()
"""


def test_the_interpreter_does_not_exit_under_the_parallel_inflater(tmp_path):
    command = [sys.executable, "-c", EXIT_WHILE_INFLATING, save_nifti(tmp_path / "ct.nii.gz"), str(HU.nbytes)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{HU.nbytes}\n", "")
