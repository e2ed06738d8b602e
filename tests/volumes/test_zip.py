import struct
import zipfile

import pytest
from vista3d_trt.scripts.common.errors import InputError
from vista3d_trt.scripts.volumes.read import NoVolumeError, read_volume, survey

from .scans import refusal, save_dicom, save_nifti, save_nrrd
from .studies import assert_clean, scouts, zipped

NAMES = {
    "plain": str,
    "from Windows": lambda name: f"Müller\\DICOM\\{name}",
    "above the zip": lambda name: f"../../{name}",
    "absolute": lambda name: f"/{name}",
    "all alike": lambda name: "image.dcm",
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("rename", NAMES.values(), ids=NAMES)
def test_dicom_is_read_in_place_whatever_its_members_are_called(tmp_path, folder, rename):
    path = zipped(save_dicom(folder), tmp_path / "Case 7.ZIP", rename)
    before = sorted(tmp_path.rglob("*"))
    volume = read_volume(path)
    assert_clean(volume)
    assert volume.name == "Case 7" and sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("name", ["ct.nii", "ct.nii.gz", "ct.nrrd", "ct.nhdr", "ct.mha", "ct.mhd"])
def test_one_scan_of_any_format_is_read(tmp_path, folder, name):
    (save_nifti if ".nii" in name else save_nrrd)(folder / name)
    (folder / f"._{name}").write_bytes(b"\0\5\26\7")
    (folder / "README.txt").write_text("From the archive")
    path = zipped(folder, tmp_path / "ct.zip", lambda name: f"scan/{name}")
    assert_clean(read_volume(path))
    assert survey(path) is None


def test_a_header_in_a_zip_reaches_no_file_outside_it(tmp_path, folder):
    header = save_nrrd(folder / "ct.nhdr", compress=False)
    outside = (folder / "ct.raw").rename(tmp_path / "ct.raw")
    header.write_text(header.read_text().replace("ct.raw", str(outside)))
    assert_clean(read_volume(header))
    with pytest.raises(InputError, match=r"ct\.raw does not exist"):
        read_volume(zipped(folder, tmp_path / "ct.zip"))


def test_other_scans_in_a_zip_or_a_dicom_folder_are_never_left_out_in_silence(tmp_path, folder):
    save_nifti(folder / "a.nii"), save_nifti(folder / "b.nii")
    assert "holds 2 scans" in refusal(zipped(folder, tmp_path / "ct.zip"))
    assert "left out: a.nii and 1 more" in read_volume(zipped(save_dicom(folder), tmp_path / "ct.zip")).warnings[0]
    assert "left out: a.nii and 1 more" in read_volume(folder).warnings[0]


def test_a_zip_of_scouts_holds_no_volume(tmp_path, folder):
    with pytest.raises(NoVolumeError, match="only 2 scouts"):
        read_volume(zipped(save_dicom(folder, scouts()), tmp_path / "ct.zip"))


def patched(content, marker, offset, kind, value):
    start = content.rindex(marker) + offset
    return content[:start] + struct.pack(kind, value) + content[start + struct.calcsize(kind) :]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda content: content[:-500], "truncated"),
        (lambda content: content[:2000] + b"?" + content[2001:], "Bad CRC"),
        (lambda content: patched(content, b"PK\5\6", 10, "<H", 19), "lists 18 of its 19 members"),
        (lambda content: patched(content, b"PK\1\2", 8, "<H", 1), "password"),
        (lambda content: patched(content, b"PK\1\2", 10, "<H", 9), "compression method is not supported"),
    ],
)
def test_a_zip_that_cannot_be_read_gets_its_cause(tmp_path, folder, spoil, cause):
    path = zipped(save_dicom(folder), tmp_path / "ct.zip", method=zipfile.ZIP_STORED)
    path.write_bytes(spoil(path.read_bytes()))
    assert cause in refusal(path)


def test_a_zip_past_a_limit_is_refused_before_any_member_is_read(tmp_path, monkeypatch):
    path = tmp_path / "ct.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("large", b"")
        archive.filelist[0].file_size = 51 * 10**9
    assert "51.0 GB when unpacked. The limits for a zip are 100,000 members and 50 GB" in refusal(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("small", b"")
        archive.filelist *= 100_001
    monkeypatch.setattr(zipfile, "ZipFile", None)  # not even its table of contents
    assert "has 100,001 members" in refusal(path)
