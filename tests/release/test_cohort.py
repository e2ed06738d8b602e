"""`cohort/` was written by the first release, 4bfc96c, with the words of COMMAND and the demo's weights."""

import csv
import hashlib
import os
import shutil
from pathlib import Path

import pytest
from vista3d_trt.scripts.cli import run
from vista3d_trt.scripts.common.paths import DEMO_CHECKPOINT

from tests.verbs import json_in

COMMAND = [
    *("--model", "vista3d_demo", "--infer#ckpt_name", str(DEMO_CHECKPOINT), "--trt", "false", "--device", "cpu"),
    *("--patch_size", "32", "--overlap", "0.25", "--resample_to_spacing", "3", "--infer#log_output_file", "null"),
    *("--infer#output_path", "out", "--outputs", "statistics,masks"),
    *("-", "batch_infer_everything", "--input_dir", "scans", "--label_prompt", "liver,spleen"),
]
RELEASED_WEIGHTS = b"16f2e94fdcec23a8e9e1acfee6d42040fca3e6127d90ceca85c2bc36f9a74f4c"


def copy_with_todays_weights(source, target):
    """Copy a file. If it is a record, the hash of the releases' demo weights gives way to that of today's."""
    todays = hashlib.sha256(DEMO_CHECKPOINT.read_bytes()).hexdigest().encode()
    Path(target).write_bytes(Path(source).read_bytes().replace(RELEASED_WEIGHTS, todays))


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    """Like a clone, the copy has new times."""
    copy = shutil.copytree(
        Path(__file__).with_name("cohort"), tmp_path / "copy", copy_function=copy_with_todays_weights
    )
    monkeypatch.chdir(copy)


def results():
    return {path: path.read_bytes() for path in Path("out").glob("site_*/**/*") if path.is_file()}


def table():
    with Path("out/statistics.csv").open(encoding="utf-8-sig") as file:
        return [list(row.values())[1:8] for row in csv.DictReader(file)]


def test_the_releases_cohort_is_skipped_and_left_as_it_is():
    before, numbers = results(), table()
    assert run(COMMAND) == 0
    assert [row["outcome"] for row in json_in(Path("out/summary.json"))["scans"]] == ["skipped"] * 2
    assert (results(), table()) == (before, numbers)
    assert len(numbers) == 4


@pytest.mark.parametrize("edited", [False, True])
def test_its_records_still_say_which_files_are_ours(edited):
    """They hold no hashes, so a file is ours if it has its size and is no newer than they are."""
    for path in results():
        os.utime(path, (0, 0))
    if edited:
        Path("out/site_a/ct/ct_seg.nii.gz").touch()
    assert run([word.replace("0.25", "0.125") for word in COMMAND]) == 0
    assert [path.name for path in results() if "kept" in str(path)] == ["ct_seg.kept-1.nii.gz"] * edited
