"""Runs that write to one folder: shards, the tasks of an `srun`, and cohorts that overlap in time."""

import random
import threading
from contextlib import suppress
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from vista3d_trt import InferClass, Vista3d, Vista3dError
from vista3d_trt.scripts.cohort import run as cohort

from tests.cohort.studies import voxels
from tests.study import files, put, record, table
from tests.verbs import labels_in
from tests.volumes.scans import AFFINE, dicom_slices, save_dicom

REPORT = "--classes liver,spleen --outputs report"


def reported():
    return sorted((Path(row["scan"]).name, row["outcome"]) for row in table("prediction/report.csv"))


def shard(study, name, scans):
    for scan in scans:
        if not Path(f"in/{scan}.nii").exists():
            study.scan(f"in/{scan}.nii", seed=ord(scan))
    put(name, "\n".join(f"in/{scan}.nii" for scan in scans).encode())


def meanwhile(monkeypatch, action):
    """Run `action` once: after the next cohort has segmented its first scans, and before it writes its tables."""
    segment, actions = cohort._segment_here, [action]

    def interleaved(*arguments):
        segment(*arguments)
        if actions:
            actions.pop()()

    monkeypatch.setattr(cohort, "_segment_here", interleaved)


def test_shards_give_tables_of_all_the_folders_scans_and_each_answers_for_its_own(study):
    shard(study, "0.txt", "abc"), shard(study, "1.txt", "def"), put("in/c.nii", b"cut short")
    study.run(f"segment 0.txt {REPORT}", status=1)
    assert list(study.outcomes(f"1.txt {REPORT}").values()) == ["done"] * 3
    assert reported() == [(f"{scan}.nii", "failed" if scan == "c" else "done") for scan in "abcdef"]
    assert [Path(row["scan"]).stem for row in table("prediction/report.csv")] == list("abdefc")
    assert len(table("prediction/statistics.csv")) == 10 and len(record("prediction/summary.json")["scans"]) == 6

    shard(study, "0.txt", "ab"), study.scan("in/a.nii", seed=1)
    study.run(f"segment 0.txt {REPORT}")
    assert reported() == [(f"{scan}.nii", "done") for scan in "abdef"]


def test_another_runs_result_counts_only_while_it_is_true(study):
    shard(study, "0.txt", "abcd"), shard(study, "1.txt", "e"), shard(study, "2.txt", "f")
    study.run(f"segment 0.txt {REPORT}")
    study.run("segment 2.txt --classes aorta --outputs report")
    study.scan("in/a.nii", seed=1), put("prediction/in/b/b_seg.nii.gz", b"edited"), Path("in/c.nii").unlink()
    study.run(f"segment 1.txt {REPORT}")
    assert [name for name, _ in reported()] == ["c.nii", "d.nii", "e.nii"]  # c may lie on another node's disk.


def test_a_scan_that_was_deleted_from_the_folder_leaves_the_tables(study):
    shard(study, "0.txt", "abc")
    study.run(f"segment in {REPORT}")
    Path("in/b.nii").unlink()
    study.run(f"segment in {REPORT}")
    assert reported() == [("a.nii", "done"), ("c.nii", "done")]


def test_the_tables_are_no_more_readable_than_any_shards_scans(study):
    shard(study, "0.txt", "ab"), shard(study, "1.txt", "cd"), Path("in/b.nii").chmod(0o600)
    for name in ("0.txt", "1.txt"):
        study.run(f"segment {name} {REPORT}")
        assert {path.stat().st_mode & 0o077 for path in Path("prediction").glob("[rs]*.*")} == {0}


@pytest.mark.parametrize("outputs", ["statistics", "[]"])
def test_a_cohort_whose_result_another_patients_has_displaced_says_so(study, monkeypatch, outputs):
    study.scan("siteA/ct.nii", seed=1), study.scan("siteA/own.nii"), study.scan("siteB/ct.nii", seed=2)
    other = InferClass(**study.settings, outputs=outputs)
    meanwhile(monkeypatch, lambda: other.batch_infer_everything(input_dir="siteB"))
    outcomes = study.outcomes(f"siteA --set outputs={outputs}", status=1)
    assert outcomes == {"siteA/ct.nii": "failed", "siteA/own.nii": "done"}
    assert "siteB/ct.nii, took the place of" in study.err
    assert b"siteA/ct.nii" not in files().get("statistics.csv", b"")


@pytest.fixture
def as_task(monkeypatch):
    def become(index):
        for name, value in {"PROCID": index, "NTASKS": 2, "STEP_NUM_TASKS": 2, "JOB_ID": 7, "STEP_ID": 0}.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    return become


def test_the_tasks_of_an_srun_share_a_list(study, monkeypatch, as_task):
    shard(study, "list.txt", "abcde")
    second, shares, segment = InferClass(**study.settings, outputs="report"), [], cohort._segment_here

    def counted(entries, *arguments):
        shares.append("".join(entry.stem for entry in entries))
        segment(entries, *arguments)

    monkeypatch.setattr(cohort, "_segment_here", counted)
    meanwhile(monkeypatch, lambda: (as_task(1), second.batch_infer_everything("list.txt", label_prompt="liver,spleen")))
    as_task(0)
    assert set(study.outcomes(f"list.txt {REPORT}").values()) == {"done"}
    assert shares == ["ace", "bd"]
    assert reported() == [(f"{scan}.nii", "done") for scan in "abcde"]
    assert not list(Path("prediction").glob(".*"))


def test_a_task_leaves_nothing_out_if_the_others_have_another_list_or_none(study, monkeypatch, as_task):
    shard(study, "0.txt", "abc"), shard(study, "1.txt", "def")
    second = InferClass(**study.settings, outputs="report")
    meanwhile(monkeypatch, lambda: (as_task(1), second.batch_infer_everything("1.txt", label_prompt="liver,spleen")))
    as_task(0)
    study.run(f"segment 0.txt {REPORT}")
    assert reported() == [(f"{scan}.nii", "done") for scan in "abcdef"]


class Hospital:
    """Makes volumes that all differ, stores them at random, and knows the true statistics of each."""

    def __init__(self, chance, model):
        self.chance, self.model = chance, model
        self.truths = {}
        """By the scan's path and description: its labels, and its mean HU in each class."""
        self.stored = 0

    def admit(self, site):
        patient = f"patient{self.stored}"
        kind = self.chance.choice(["nifti", "series", "series", "phases", "passes"])
        folder = Path(site, self.chance.choice(["flat", "flat", "P1", "P2"])).absolute()
        if kind == "nifti":
            path = folder.with_name(self.chance.choice(["ct.nii", "ct.nii.gz", "P1.nii"]))
            path.parent.mkdir(exist_ok=True)
            nib.save(nib.Nifti1Image(self.volume(path, ""), AFFINE), path)
            return
        uid = f"1.{self.chance.randrange(10**9)}"
        for index in range(self.chance.choice([1, 2]) if kind == "series" else 2):
            description = f"volume {self.stored}"
            tags = {"PatientID": patient, "SeriesDescription": description, "SeriesInstanceUID": uid}
            affine = AFFINE.copy()
            if kind == "series":
                tags |= {"SeriesInstanceUID": f"{uid}.{index}", "SeriesNumber": self.chance.choice([2, 3])}
            else:
                tags["AcquisitionNumber"] = index + 1
            if kind == "passes":  # The slices of the second fall between those of the first.
                affine[:3, 3] += index * 0.4 * affine[:3, 2]
            save_dicom(folder, dicom_slices(self.volume(folder, description), affine, **tags), f"IM{self.stored}_")

    def volume(self, path, description):
        self.stored += 1
        values = voxels(7 * self.stored)
        labels = self.model.segment(values, "liver,spleen", affine=AFFINE).labels
        means = {class_id: values[labels == class_id].mean() for class_id in np.unique(labels) if class_id}
        self.truths[str(path), description] = labels, means
        return values

    def check_tables(self):
        """Returns the scans that the folder's present table holds."""
        scans = set()
        for row in table("prediction/statistics.csv"):
            scans.add(scan := (row["scan"], row["series_description"]))
            labels, means = self.truths[scan]
            assert int(row["voxels"]) == (labels == int(row["class_id"])).sum(), row
            if int(row["voxels"]):
                assert float(row["mean_hu"]) == pytest.approx(means[int(row["class_id"])], abs=1e-3), row
        for row in record("prediction/summary.json")["scans"]:
            if row["label_map"]:
                statistics = record(row["label_map"].replace("_seg.nii.gz", "_statistics.json"))
                labels, _ = self.truths[row["image"], statistics["series_description"] or ""]
                assert statistics["scan"] == row["image"] and np.array_equal(labels_in(row["label_map"]), labels)
        return scans


@pytest.mark.parametrize("seed", range(3))
def test_every_row_is_true_of_its_own_scan_however_scans_are_stored_and_runs_overlap(study, monkeypatch, seed):
    chance = random.Random(seed)
    hospital = Hospital(chance, Vista3d(**study.settings))
    models = {site: InferClass(**study.settings, outputs="statistics") for site in ("siteA", "siteB")}
    whole = []

    def batch(site):
        with suppress(Vista3dError):
            models[site].batch_infer_everything(input_dir=site, label_prompt="liver,spleen")
            whole.append(site)

    for _ in range(4):
        for site in [*models, *chance.choices(list(models), k=2)]:
            hospital.admit(site)
        first, second = chance.sample(list(models), 2)
        if chance.random() < 0.5:
            with monkeypatch.context() as patch:
                meanwhile(patch, lambda second=second: batch(second))
                batch(first)
        else:
            (thread := threading.Thread(target=batch, args=[second])).start()
            batch(first)
            thread.join()
        hospital.check_tables()

        whole.clear()
        batch(first)
        assert whole == [first]
        own = {scan for scan in hospital.truths if f"/{first}/" in scan[0]}
        assert own <= hospital.check_tables()
    assert any(means for _, means in hospital.truths.values())
