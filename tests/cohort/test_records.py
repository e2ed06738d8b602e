"""The records and the table are true."""

import hashlib
import itertools
import json
import os
import random
import shutil
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from vista3d_trt import InferClass, Vista3d, Vista3dError
from vista3d_trt.scripts.cohort import run as cohort

from tests.study import files, put, record, table
from tests.verbs import labels_in, save_weights

STATISTICS = "in --classes liver,spleen --outputs statistics"


@pytest.fixture(autouse=True)
def scans(study):
    return [study.scan(f"in/{name}.nii.gz", seed) for seed, name in enumerate("ab")]


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def test_weights_that_are_replaced_after_a_call_that_skipped_everything_get_their_own_hash(study):
    InferClass(**study.settings).batch_infer_everything(input_dir="in")
    model = InferClass(**study.settings)
    model.batch_infer_everything(input_dir="in")
    save_weights(Path("new.pt"), seed=1).replace("small.pt")
    summary = model.batch_infer_everything(input_dir="in")
    assert [row["outcome"] for row in record(summary)["scans"]] == ["done"] * 2
    assert record("prediction/a/a_seg.json")["weights"]["sha256"] == sha256("small.pt")


def test_a_cohort_with_other_classes_is_refused_while_one_runs_and_the_same_job_is_not(study, monkeypatch):
    started, proceed, segment = threading.Event(), threading.Event(), cohort._segment_here

    def held(*arguments):
        if not started.is_set():
            started.set()
            assert proceed.wait(60)
        segment(*arguments)

    def batch(classes):
        return InferClass(**study.settings).batch_infer_everything(input_dir="in", label_prompt=classes)

    monkeypatch.setattr(cohort, "_segment_here", held)
    (first := threading.Thread(target=batch, args=["liver"])).start()
    try:
        assert started.wait(60)
        with pytest.raises(Vista3dError, match=r"Another run, with other classes.* is writing"):
            batch("spleen")
        batch("liver")
    finally:
        proceed.set()
        first.join()
    assert set(files()) == {
        "summary.json",
        *(f"{name}/{name}_seg.{end}" for name in "ab" for end in ("json", "nii.gz")),
    }


def test_the_claim_of_a_killed_run_does_not_stand(study):
    put("prediction/.running-0-0.lock")
    study.run("segment in")
    assert not list(Path("prediction").glob(".*"))


@pytest.mark.parametrize("rerun", ["in", "in/a.nii.gz"])
def test_no_table_outlives_the_maps_that_it_describes(study, rerun):
    study.outcomes(STATISTICS)
    before = files()["statistics.csv"]
    study.outcomes(f"{rerun} --classes aorta")
    assert "statistics.csv" not in files() and files()["statistics.kept-1.csv"] == before


def test_an_extended_cohort_renews_its_table_in_place(study):
    study.outcomes(STATISTICS)
    study.scan("in/c.nii.gz")
    assert list(study.outcomes(STATISTICS).values()) == ["skipped", "skipped", "done"]
    assert len(table("prediction/statistics.csv")) == 6
    assert not any("kept" in name or "outdated" in name for name in files())


def test_the_table_has_todays_paths_after_the_input_folder_is_renamed(study):
    study.outcomes(STATISTICS)
    Path("in").rename("renamed")
    assert set(study.outcomes(STATISTICS.replace("in", "renamed", 1)).values()) == {"skipped"}
    assert [Path(row["scan"]).exists() for row in table("prediction/statistics.csv")] == [True] * 4


@pytest.mark.parametrize("rerun", ["in", "in/a.nii.gz"])
def test_the_old_result_of_a_scan_that_went_bad_no_longer_looks_current(study, rerun):
    study.outcomes(STATISTICS)
    old = files()["a/a_seg.nii.gz"]
    put("in/a.nii.gz", b"cut short")
    study.run(f"segment {STATISTICS.replace('in', rerun, 1)}", status=1)
    assert all(".kept-1" in name for name in files("prediction/a")) and files()["a/a_seg.kept-1.nii.gz"] == old
    assert b"a.nii.gz" not in files().get("statistics.csv", b"")


def test_a_scan_that_is_only_out_of_reach_keeps_its_result(study):
    put("list.txt", b"in/a.nii.gz\nin/b.nii.gz")
    study.outcomes("list.txt")
    before = files("prediction/in/a")
    Path("in/a.nii.gz").unlink()
    assert list(study.outcomes("list.txt", status=1).values()) == ["failed", "skipped"]
    assert files("prediction/in/a") == before


class Killed(BaseException):
    pass


class Killer:
    """From a chosen step on, every change to the file system fails, so that no clean-up runs either."""

    def __init__(self, monkeypatch):
        self.left = None
        for name in ("rename", "replace", "unlink"):
            monkeypatch.setattr(os, name, self._counted(getattr(os, name)))
        monkeypatch.setattr("shutil.rmtree", self._counted(shutil.rmtree))

    def _counted(self, change):
        def counted(*arguments, **options):
            if self.left is not None:
                self.left -= 1
                if self.left < 0:
                    raise Killed
            return change(*arguments, **options)

        return counted


@pytest.mark.parametrize("seed", range(6))
def test_no_sequence_of_runs_edits_and_kills_loses_a_users_byte_or_leaves_an_untrue_record(study, monkeypatch, seed):
    chance, killer, numbers = random.Random(seed), Killer(monkeypatch), itertools.count()
    model, truths, theirs = Vista3d(**study.settings), {}, {}
    choices = (["liver", "spleen"], ["aorta", "colon"])
    separate = f"--set separate_folder={seed % 2}"

    def new_scan(path):
        scan = model.open(study.scan(path, next(numbers)))
        for result in map(scan.segment, choices):
            truths[sha256(path), tuple(result.names)] = result.labels

    def results():
        return sorted(path for path in Path("prediction").rglob("*") if path.is_file() and "/." not in str(path))

    def write_as_user(path, content):
        if path.is_file():
            theirs.pop(path.read_bytes(), None)
        put(path, content)
        theirs[content] = path

    for path in ("in/a.nii.gz", "in/b.nii.gz", "elsewhere/a.nii.gz"):
        new_scan(path)
    for step in range(30):
        action = chance.choice(["run"] * 4 + ["kill"] * 3 + ["edit", "foreign", "new scan", "bad scan"])
        mark = f"user {step}".encode()
        if action == "edit" and results():
            path = chance.choice(results())
            write_as_user(path, mark + path.read_bytes()[len(mark) :])
        elif action == "foreign":
            name = chance.choice(
                ["a_seg.nii.gz", "a_seg.json", "a_statistics.csv", "a_masks/liver.nii.gz", "a_seg.kept-1.json"]
            )
            write_as_user(Path("prediction", chance.choice([f"{'a/' * (seed % 2)}{name}", "statistics.csv"])), mark)
        elif action == "new scan":
            new_scan("in/a.nii.gz")
        elif action == "bad scan":
            put("in/a.nii.gz", mark)
        elif action in ("run", "kill"):
            scans = chance.choice(["in", "in", "in/a.nii.gz", "elsewhere/a.nii.gz"])
            line = f"segment {scans} --classes {','.join(chance.choice(choices))} {separate} --config small.json"
            line += chance.choice(["", " --outputs statistics", " --outputs statistics,masks"])
            line += chance.choice(["", "", " --set output_postfix=other"])
            killer.left = chance.randrange(25) if action == "kill" else None
            with suppress(Killed):
                assert study.bare(*line.split()) == 0 or Path("in/a.nii.gz").read_bytes().startswith(b"user"), study.err
            killer.left = None

        contents = {path: path.read_bytes() for path in results()}
        assert set(theirs) <= set(contents.values()), f"step {step}"
        for path, content in contents.items():
            if path.suffix == ".json" and content not in theirs and "files" in (made := json.loads(content)):
                _check_record(path, made, contents, theirs, truths)


def _check_record(path, made, contents, theirs, truths):
    """Each file that it lists is there, and says what the network does, unless the user has changed it since."""
    listed = {name: path.parent / name for name in made["files"]}
    assert all(file in contents for file in listed.values()), path
    for name, file in listed.items():
        if contents[file] in theirs:
            continue
        assert len(contents[file]) == made["files"][name]
        if name == "statistics.csv":
            maps = {
                row["image"]: Path(row["label_map"] or "").relative_to(Path.cwd())
                for row in made["scans"]
                if row["label_map"]
            }
            for row in table(file):
                if contents[maps[row["scan"]]] not in theirs:
                    assert int(row["voxels"]) == (labels_in(maps[row["scan"]]) == int(row["class_id"])).sum()
        elif "input" in made:
            truth = truths[made["input"]["sha256"], tuple(made["settings"]["classes"])]
            if name.endswith(".nii.gz") and "/" not in name:
                assert np.array_equal(labels_in(file), truth)
            elif name.endswith(".json"):
                rows = record(file)["structures"]
                assert {row["class_id"]: row["voxels"] for row in rows} == {
                    n: (truth == n).sum() for n in made["settings"]["classes"]
                }
