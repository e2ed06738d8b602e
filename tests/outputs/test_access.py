"""What is made from a scan is no more readable than the scan."""

import os
import stat
from pathlib import Path

import pytest

from tests.volumes.scans import save_dicom


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes(folder="prediction"):
    """Those of its files, and those of its folders."""
    paths = [Path(folder), *Path(folder).rglob("*")]
    return [{stat.S_IMODE(path.stat().st_mode) for path in paths if path.is_dir() == kind} for kind in (False, True)]


@pytest.mark.parametrize(
    ("file_mode", "folder_mode", "expected"),
    [
        (0o644, 0o755, [{0o644}, {0o755}]),
        (0o666, 0o777, [{0o644}, {0o755}]),
        (0o640, 0o755, [{0o640}, {0o750}]),
        (0o400, 0o755, [{0o600}, {0o700}]),
        (0o644, 0o700, [{0o600}, {0o700}]),
        (0o644, 0o750, [{0o640}, {0o750}]),
    ],
)
@pytest.mark.parametrize("name", ["private/ct.nii.gz", "link.nii.gz"])
def test_results_get_the_readers_of_their_scan(study, name, file_mode, folder_mode, expected):
    study.scan("private/ct.nii.gz").chmod(file_mode)
    Path("private").chmod(folder_mode)
    Path("link.nii.gz").symlink_to("private/ct.nii.gz")
    study.run(f"segment {name} --classes liver,spleen --outputs masks,statistics")
    assert modes() == expected


def test_one_private_slice_makes_every_output_the_log_and_what_is_kept_private(study):
    next(save_dicom(Path("ct")).iterdir()).chmod(0o600)
    log = "--set infer#log_output_file=logs/infer.log"
    study.run(f"segment ct --outputs dicom_seg,rtstruct,preview,slicer {log}")
    study.run("segment ct --classes liver")
    study.run("click ct --inside 9,9,9")
    study.run("export ct prediction/ct/ct_seg.nii.gz --outputs statistics")
    assert {"ct_seg.kept-1.dcm", "ct_rtstruct.kept-1.dcm", "ct_seg.kept-1.json"} <= set(os.listdir("prediction/ct"))  # noqa: PTH208
    assert modes() == [{0o600}, {0o700}]
    assert modes("logs")[0] == {0o600}


def test_a_groups_scan_is_not_opened_to_another_group(study):
    scan = study.scan("ct.nii.gz")
    other = 12345 if os.geteuid() == 0 else next((gid for gid in os.getgroups() if gid != os.getegid()), None)
    if other is None:
        pytest.skip("needs a second group")
    os.chown(scan, -1, other)
    scan.chmod(0o640)
    study.run("segment ct.nii.gz")
    assert {path.stat().st_gid for path in Path("prediction").rglob("*")} == {other}
    assert modes() == [{0o640}, {0o750}]


def test_a_cohorts_tables_are_as_private_as_its_most_private_scan(study):
    study.scan("scans/open.nii.gz")
    study.scan("scans/Doe/closed.nii.gz", seed=1).chmod(0o600)
    study.run("segment scans --classes liver --outputs report")
    tables = [path for path in Path("prediction").iterdir() if path.is_file()]
    assert len(tables) >= 4 and {stat.S_IMODE(path.stat().st_mode) for path in tables} == {0o600}
    assert modes("prediction/Doe") == [{0o600}, {0o700}]
    assert modes("prediction/open")[0] == {0o644}
