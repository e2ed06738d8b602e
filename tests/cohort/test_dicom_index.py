"""A resumed cohort reads no DICOM header again, and a large one keeps few in memory."""

import errno
import shutil
from pathlib import Path

import numpy as np
import pytest
from vista3d_trt.scripts.cohort import dicom_survey
from vista3d_trt.scripts.cohort.listing import list_paths
from vista3d_trt.scripts.config.settings import Settings
from vista3d_trt.scripts.volumes.dicom import headers
from vista3d_trt.scripts.volumes.filesystem import FileSystem

from tests.cohort.studies import save_series, voxels
from tests.study import record
from tests.verbs import labels_in
from tests.volumes.scans import dicom_slices, save_dicom
from tests.volumes.studies import enhanced

INDEX = Path("prediction/.dicom-index.json.gz")


@pytest.fixture
def opened(monkeypatch):
    """The files whose headers have been read."""
    seen, find_frames = [], headers.find_frames
    monkeypatch.setattr(headers, "find_frames", lambda files, fs: seen.extend(files) or find_frames(files, fs))
    return seen


@pytest.fixture
def export(study):
    """A folder, a series that is spread over two, a zip and a multi-frame file."""
    save_series("in/P1", "A", SeriesDescription="venous")
    spread = dicom_slices(voxels(1), PatientID="B")
    save_dicom(Path("in/P2/one"), spread[:2]), save_dicom(Path("in/P2/two"), spread[2:])
    shutil.make_archive("in/P3", "zip", save_series("loose", "C", mark=2))
    save_dicom(Path("in/P4"), [enhanced(dicom_slices(voxels(3), PatientID="D"))])


def test_a_rerun_reads_only_the_headers_of_folders_that_changed(study, export, opened):
    assert study.outcomes("in") == dict.fromkeys(["in/P1 2", "in/P2 2", "in/P3.zip 2", "in/P4 2"], "done")
    assert len(opened) == len(set(opened)) == 16
    assert INDEX.stat().st_mode & 0o077 == 0
    opened.clear()
    assert set(study.outcomes("in").values()) == {"skipped"}
    assert study.outcomes("in --series venous --dry-run", status=1)["in/P1 2"] == "skipped"
    assert opened == []

    save_series("in/P1", "E", mark=4, prefix="A2_")  # Another patient under the same file names.
    assert list(study.outcomes("in").values()) == ["done", "skipped", "skipped", "skipped"]
    assert {file.parent.name for file in opened} == {"P1"}


def test_headers_that_were_not_kept_give_the_same_results(study, export, monkeypatch):
    study.run("segment in -o kept")
    monkeypatch.setattr(dicom_survey, "BATCH_SLICES", 0)
    listing = list_paths([Path("in").absolute()], Settings())
    assert [entry.scan.dicom.series for entry in listing.entries] == [None] * 4
    study.run("segment in")
    pairs = zip(record("kept/summary.json")["scans"], record("prediction/summary.json")["scans"], strict=True)
    for kept, read_again in pairs:
        assert np.array_equal(labels_in(kept["label_map"]), labels_in(read_again["label_map"]))
        assert (kept["image"], kept["warnings"]) == (read_again["image"], read_again["warnings"])


@pytest.mark.parametrize("content", [b"", b"\x1f\x8b garbage"])
def test_a_damaged_index_is_made_again(study, export, content):
    study.run("segment in")
    INDEX.write_bytes(content)
    assert set(study.outcomes("in").values()) == {"skipped"}
    assert INDEX.stat().st_size > 100


def test_a_slice_that_could_not_be_read_once_is_not_left_out_for_good(study, monkeypatch):
    save_series("in/P1", "A"), study.scan("in/a.nii.gz")
    real = FileSystem.open

    def failing(file_system, file):
        if file.name == "A2_2":
            raise OSError(errno.EIO, "Input/output error")
        return real(file_system, file)

    with monkeypatch.context() as patch:
        patch.setattr(FileSystem, "open", failing)
        study.run("segment in")
        assert "may be cut short" in study.err
    assert study.outcomes("in")["in/P1 2"] == "done"
    assert labels_in("prediction/P1/P1_seg.nii.gz").shape == voxels(0).shape


def test_series_of_two_patients_that_are_spread_under_one_folder_both_run(study):
    for mark, patient in enumerate("AB"):
        images = dicom_slices(voxels(mark), PatientID=patient)
        save_dicom(Path(f"in/{patient}1"), images[:2]), save_dicom(Path(f"in/{patient}2"), images[2:])
    assert study.outcomes("in") == {"in 2-1": "done", "in 2-2": "done"}


def test_files_that_change_between_the_listing_and_the_job_are_not_taken_for_the_listed_ones(study, monkeypatch):
    save_series("in/P1", "A"), study.scan("in/a.nii.gz")
    save = dicom_survey.DicomIndex.save
    monkeypatch.setattr(
        dicom_survey.DicomIndex, "save", lambda index: (save(index), save_series("in/P1", "B", prefix="A2_"))
    )
    assert study.outcomes("in", status=1) == {"in/P1 2": "failed", "in/a.nii.gz": "done"}
    assert "changed since they were listed" in study.err
