"""Every input is accounted for."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from vista3d_trt.scripts.cohort import search
from vista3d_trt.scripts.cohort.listing import list_paths
from vista3d_trt.scripts.config.settings import Settings

from tests.study import files, put, record, table
from tests.verbs import labels_in
from tests.volumes.scans import HU, dicom_slices, save_dicom, save_nifti, save_nrrd

SMALL = HU[::3, ::3, ::3]
PHASES = {"arterial": 2, "Portal Venous 3mm": 3}


def series(folder, number=2, description="", patient="A", prefix="IM", **tags):
    images = dicom_slices(
        SMALL + 40 * number, SeriesNumber=number, SeriesDescription=description, PatientID=patient, **tags
    )
    return save_dicom(Path(folder), images, prefix)


def scouts(folder):
    return save_dicom(
        Path(folder), dicom_slices(SMALL[..., :2], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]), "SCOUT"
    )


def export(root, apart):
    for patient in ("P1", "P2"):
        for description, number in PHASES.items():
            series(f"{root}/{patient}/{f'S{number}' * apart}", number, description, patient, f"IM{number}_")
        scouts(f"{root}/{patient}/{'S1' * apart}")


def test_zips_and_metaimages_run_and_all_else_is_listed_with_its_reason(study):
    series("in/P001")
    shutil.make_archive("in/P004", "zip", series("loose", patient="D"))
    shutil.make_archive("in/papers", "zip", put("papers/consent.txt", b"text").parent)
    save_nrrd(Path("in/P005.mhd"), SMALL, compress=False)
    scouts("in/P006")
    for name in ("P007.tar.gz", "notes.txt", ".P008.nii.gz"):
        put(f"in/{name}", b"something")
    assert study.outcomes("in") == {"in/P001 2": "done", "in/P004.zip 2": "done", "in/P005.mhd": "done"}
    reasons = dict(study.passed_over)
    assert set(reasons) == {f"in/{name}" for name in ("P006", "P007.tar.gz", "notes.txt", ".P008.nii.gz", "papers.zip")}
    assert "2 scouts" in reasons["in/P006"] and "format" in reasons["in/P007.tar.gz"]
    assert [name in study.err for name in ("P006", "P007.tar.gz", "P008", "papers.zip", "notes.txt")] == [True] * 4 + [
        False
    ]
    assert "3 done, 5 passed over" in study.err
    assert len(record("prediction/summary.json")["passed_over"]) == 5
    assert set(study.outcomes("in").values()) == {"skipped"}


def test_a_dry_run_shows_the_same_and_writes_nothing(study):
    study.scan("in/a.nii.gz"), put("in/notes.txt")
    study.run("segment in --dry-run")
    assert not Path("prediction").exists()
    study.run("segment in")
    study.scan("in/b.nii.gz")
    before = files(".")
    lines = [line.split("\t") for line in study.run("segment in --dry-run").splitlines()]
    assert [(outcome, study.name(path)) for outcome, path, _ in lines] == [
        ("skipped", "in/a.nii.gz"),
        ("to do", "in/b.nii.gz"),
        ("passed over", "in/notes.txt"),
    ]
    assert "its result has other classes" in study.run("segment in --dry-run --classes liver")
    assert files(".") == before


def test_a_dry_run_finds_the_listed_scans_that_are_absent_or_empty(study):
    study.scan("a.nii.gz"), put("empty.nii", b""), put("list.txt", b"a.nii.gz\ntypo.nii.gz\nempty.nii\n")
    assert study.outcomes("list.txt --dry-run", status=1) == {
        "a.nii.gz": "to do",
        "typo.nii.gz": "failed",
        "empty.nii": "failed",
    }
    assert "2 of 3 scans would fail" in study.err
    assert "typo.nii.gz does not exist" in study.run("segment list.txt --dry-run", status=1)
    assert "is not DICOM" in study.run("segment a.nii.gz --dry-run --outputs rtstruct", status=1)


def test_a_dry_run_fails_the_scans_whose_headers_are_bad_as_the_run_does(study):
    whole = study.scan("in/a.nii").read_bytes()
    put("in/short.nii", whole[:-10]), put("in/junk.nii.gz", b"no scan"), put("in/junk.mha", b"no scan")
    save_nrrd(Path("in/b.nhdr"), SMALL, compress=False), save_nrrd(Path("in/lone.nhdr"), SMALL, compress=False)
    Path("in/lone.raw").unlink(), put("notes/a.txt", b"text"), put("list.txt", b"notes\nnotes/a.txt")
    foreseen = study.outcomes("in list.txt --dry-run", status=1)
    assert [name for name, outcome in foreseen.items() if outcome == "to do"] == ["in/a.nii", "in/b.nhdr"]
    assert study.outcomes("in list.txt", status=1) == {
        name: end.replace("to do", "done") for name, end in foreseen.items()
    }


def test_a_dry_run_foresees_missing_slices_and_a_working_grid_past_the_limit(study):
    images = dicom_slices()
    save_dicom(Path("in/hole"), images[:6] + images[10:])
    save_nifti(study.scan("in/huge.nii"), affine=np.diag([900.0, 900, 900, 1]))
    failed = {"in/hole 2": "failed", "in/huge.nii": "failed"}
    assert study.outcomes("in --dry-run", status=1) == failed == study.outcomes("in", status=1)


@pytest.mark.parametrize("sidecar", [b'{"format_version": 1}', b'{"Modality": "CT",}'])
def test_a_sidecar_does_not_hide_its_scan(study, sidecar):
    study.scan("in/a.nii.gz"), put("in/a.json", sidecar)
    assert study.outcomes("in --dry-run") == {"in/a.nii.gz": "to do"}


def test_earlier_results_among_the_scans_are_not_taken_for_scans(study):
    study.scan("in/a.nii.gz")
    for classes in ("liver,spleen", "aorta,colon"):
        study.run(f"segment in/a.nii.gz -o in --classes {classes} --outputs masks,slicer")
    assert study.outcomes("in --dry-run") == {"in/a.nii.gz": "to do"}
    assert "warning" not in study.err


@pytest.mark.parametrize("stray", ["a copy of a slice", "another image"])
def test_a_stray_file_above_a_series_does_not_run_it_twice(study, stray):
    series("in/P1/ct")
    shutil.copy("in/P1/ct/IM0" if stray == "a copy of a slice" else series("other", 9) / "IM0", "in/P1/stray")
    assert study.outcomes("in --dry-run") == {"in/P1/ct 2": "to do"}
    assert [name for name, _ in study.passed_over] == ["in/P1"]


def test_a_copied_folder_is_a_scan_of_its_own(study):
    shutil.copytree(series("in/P1"), "in/P2")
    assert list(study.outcomes("in --dry-run")) == ["in/P1 2", "in/P2 2"]


def test_a_folder_of_damaged_slices_is_a_failure(study):
    study.scan("in/a.nii.gz"), put("in/P1/IM1.dcm", bytes(128) + b"DICM")
    assert study.outcomes("in", status=1) == {"in/P1": "failed", "in/a.nii.gz": "done"}


@pytest.mark.parametrize(("option", "numbers"), [("--series venous", "33"), ("--series all", "2323"), ("", "2323")])
def test_the_result_does_not_depend_on_whether_each_series_has_a_folder(study, option, numbers):
    results = []
    for apart in (False, True):
        export(f"in{apart}", apart)
        study.run(f"segment in{apart} -o out{apart} {option} --classes liver --outputs statistics")
        rows = table(f"out{apart}/statistics.csv")
        assert "".join(row["series_number"] for row in rows) == numbers
        assert rows[-1]["series_description"] == "Portal Venous 3mm"
        results.append([labels_in(row["label_map"]) for row in record(f"out{apart}/summary.json")["scans"]])
    assert np.array_equal(*results)
    assert list(rows[0])[-3:] == ["touches_edge", "series_number", "series_description"]


@pytest.mark.parametrize("apart", [False, True])
def test_a_patient_without_the_series_is_a_failure(study, apart):
    export("in", apart)
    series(f"in/P3/{'S2' * apart}", 2, "arterial", "P3")
    assert list(study.outcomes("in --series venous", status=1).values()) == ["done", "done", "failed"]
    assert "no series 'venous', only: 2 arterial" in study.err


def test_one_folder_is_one_scan_if_one_series_is_picked(study):
    export("in", apart=False)
    study.run("segment in/P1 --series delayed", status=1)
    assert "only: 2 arterial; 3 Portal Venous 3mm" in study.err and not Path("prediction").exists()
    study.run("segment in/P1 --series venous")
    assert set(files()) == {"P1/P1_seg.nii.gz", "P1/P1_seg.json"}
    assert "series 2 (CT, " in study.err


def test_a_list_names_a_series_for_each_entry_and_another_series_is_another_scan(study):
    export("in", apart=True)
    put("list.csv", b"image,series\nin/P1,arterial\nin/P2,3\n")
    assert list(study.outcomes("list.csv")) == ["in/P1 S2_2", "in/P2 S3_3"]
    put("list.json", json.dumps([{"image": "in/P1", "series": 3}, {"image": "in/P2", "series": "venous"}]).encode())
    assert study.outcomes("list.json") == {"in/P1 S3_3": "done", "in/P2 S3_3": "skipped"}
    assert Path("prediction/in/P1/P1_seg.kept-1.nii.gz").is_file()


def test_two_patients_in_one_folder_are_called_two_patients(study):
    series("in/mixed", patient="A"), series("in/mixed", patient="B", prefix="OTHER")
    assert study.outcomes("in") == {"in/mixed 2a": "done", "in/mixed 2b": "done"}
    assert "2 patients" in study.err


@pytest.mark.parametrize("ext", [".nrrd", ".mha"])
def test_label_maps_of_other_formats_have_their_records(study, ext):
    study.scan("in/a.nii.gz")
    assert [study.outcomes(f"in --set output_ext={ext}")["in/a.nii.gz"] for _ in range(2)] == ["done", "skipped"]
    assert set(files("prediction/a")) == {f"a_seg{ext}", "a_seg.json"}


def test_dicom_outputs_are_written_for_dicom_and_refused_for_the_rest(study):
    series("in/P1"), study.scan("in/a.nii.gz")
    assert list(study.outcomes("in --outputs dicom_seg,rtstruct", status=1).values()) == ["done", "failed"]
    assert {"P1_seg.dcm", "P1_rtstruct.dcm"} < set(record("prediction/P1/P1_seg.json")["files"])
    assert "is not DICOM" in study.err


def test_listing_reads_each_sidecar_and_each_folder_once(study, monkeypatch):
    for number in range(30):
        put(f"in/{number}.nii.gz"), put(f"in/{number}.json", b"{}"), put(f"in/{number}_masks/liver.nii.gz")
    seen = []
    for module, name in ((search, "read_record"), (os, "scandir")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda path, real=real: seen.append(path) or real(path))
    assert len(list_paths([Path("in").absolute()], Settings()).entries) == 60
    assert len(seen) == len(set(seen)) == 30 + 31 + 31  # Sidecars, folders, and the folders that would mirror those.
