"""`dicom/` holds a flat DICOM folder and its results from each release, made with the words of COMMAND."""

import shutil
from pathlib import Path

import pytest
from vista3d_trt.scripts.cli import run

from tests.cohort.studies import save_series
from tests.release import test_cohort
from tests.study import files, record

COMMAND = [word.replace("statistics,masks", "[]") for word in test_cohort.COMMAND]


def rows():
    assert run(COMMAND) == 0
    return {Path(row["label_map"]).parent.name: row["outcome"] for row in record("out/summary.json")["scans"]}


@pytest.mark.parametrize(("release", "places"), [("4bfc96c", ["flat"]), ("87bddeb", ["flat_2a", "flat_2b"])])
def test_a_releases_results_keep_their_places_when_a_patient_is_added(tmp_path, monkeypatch, release, places):
    for part in ("scans", "out"):  # In the order in which they came to be.
        stored = Path(__file__).with_name("dicom") / release / part
        shutil.copytree(stored, tmp_path / part, copy_function=test_cohort.copy_with_todays_weights)
    monkeypatch.chdir(tmp_path)
    before = [files(f"out/{place}") for place in places]
    assert rows() == dict.fromkeys(places, "skipped")

    save_series("scans/flat", "C", mark=2, SeriesInstanceUID="1.1")  # By its UID, it now comes first.
    after = rows()
    (newcomer,) = after.keys() - set(places)
    assert after == {newcomer: "done"} | dict.fromkeys(places, "skipped")
    assert rows() == dict.fromkeys(after, "skipped")
    assert [files(f"out/{place}") for place in places] == before
