"""A scan's result keeps its place, whatever comes to lie beside it."""

import json
import shutil
from pathlib import Path

import pytest

from tests.cohort.studies import save_series
from tests.study import files


def places(study, line):
    """The outcome for each label map, by its name without the ending."""
    scans = json.loads(study.run(f"segment {line} --classes liver --json"))["scans"]
    return {Path(row["label_map"]).name.removesuffix("_seg.nii.gz"): row["outcome"] for row in scans}


@pytest.mark.parametrize("separate", ["true", "false"])
def test_patients_come_and_go_in_a_flat_folder(study, separate):
    line = f"in --set separate_folder={separate}"
    save_series("in", "A", SeriesInstanceUID="1.5")
    assert places(study, line) == {"in": "done"}
    known = ["in"]
    for mark, (patient, uid) in enumerate([("B", "1.3"), ("C", "1.1")], start=1):  # Each sorts before all others.
        save_series("in", patient, mark=mark, SeriesInstanceUID=uid)
        now = places(study, line)
        (newcomer,) = now.keys() - set(known)
        assert now == dict.fromkeys(known, "skipped") | {newcomer: "done"}
        known.append(newcomer)

    for file in [*Path("in").glob("A*"), *Path("in").glob("C*")]:
        file.unlink()
    before = files()
    assert list(places(study, line)) == [known[1]]
    assert all(files()[name] == content for name, content in before.items() if name.endswith(".nii.gz"))
    assert not any("kept" in name for name in files())


def test_a_series_that_was_still_arriving_is_redone_in_its_place(study):
    save_series("in", "A"), save_series("in", "B", mark=1)
    late = sorted(Path("in").glob("B*"))[2].rename("late")  # The lowest slice.
    first = places(study, "in")
    late.rename("in/B2_late")
    second = places(study, "in")
    assert second.keys() == first.keys() and sorted(second.values()) == ["done", "skipped"]


def test_a_second_series_or_study_does_not_move_the_first(study):
    save_series("in/P1", "A", SeriesInstanceUID="1.5")
    assert places(study, "in") == {"P1": "done"}
    save_series("in/P1", "A", 3, mark=1, SeriesInstanceUID="1.6")
    assert places(study, "in") == {"P1": "skipped", "P1_3": "done"}
    save_series("in/P1", "A", 3, mark=2, prefix="later", SeriesInstanceUID="1.1", StudyInstanceUID="1.2")
    assert places(study, "in") == {"P1": "skipped", "P1_3a": "done", "P1_3": "skipped"}


def test_a_namesake_of_another_format_does_not_move_a_result(study):
    study.scan("in/ct.nii.gz"), study.scan("in/other.nii.gz")
    places(study, "in")
    study.scan("in/ct.nii", seed=1)
    assert places(study, "in") == {"ct.nii": "done", "ct": "skipped", "other": "skipped"}
    Path("in/ct.nii.gz").unlink()
    assert places(study, "in") == {"ct.nii": "skipped", "other": "skipped"}


def test_a_folder_that_is_called_like_another_folders_result_gets_its_own(study):
    save_series("in/P1", "A"), save_series("in/P1", "A", 3, mark=1)
    places(study, "in")
    save_series("in/P1_2", "B", mark=2)
    assert list(places(study, "in").values()) == ["skipped", "skipped", "done"]


def test_a_mistyped_series_leaves_the_results_alone(study):
    save_series("in/P1", "A"), Path("in/P1/README").write_text("a note")
    places(study, "in")
    before = files("prediction/P1")
    study.run("segment in --classes liver --series venus", status=1)
    assert files("prediction/P1") == before


def test_copied_scans_and_results_are_still_found(study):
    save_series("in/flat", "A"), save_series("in/flat", "B", mark=1)
    first = places(study, "in")
    shutil.copytree("in", "moved"), shutil.copytree("prediction", "out")
    assert places(study, "moved -o out") == dict.fromkeys(first, "skipped")
