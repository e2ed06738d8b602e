"""`vista3d export` of a cohort."""

import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np

from tests.study import TINY, put, table


def save_labels(name, voxels):
    labels = np.zeros(TINY, np.uint8)
    labels[2, 2, 1 : 1 + voxels] = 1
    nib.save(nib.Nifti1Image(labels, np.diag([1.5, 1.5, 1.5, 1])), put(name))


def test_a_data_sets_labels_get_their_own_names_and_nothing_is_left_out_in_silence(study):
    for seed, name in enumerate("abc"):
        study.scan(f"data/imagesTr/{name}_0000.nii.gz", seed)
    for voxels, name in enumerate("abz", start=1):
        save_labels(f"data/labelsTr/{name}.nii.gz", voxels)
    put("data/dataset.json", b'{"labels": {"background": 0, "spleen": 1}}')

    line = "export data data/labelsTr --names data/dataset.json --outputs report --json"
    for _ in range(2):
        summary = json.loads(study.run(line, status=1))
    assert [row["outcome"] for row in summary["scans"]] == ["done", "done", "failed"]
    assert "c_0000.nii.gz has no labels" in study.err and "z.nii.gz: no single scan has its name" in study.err
    rows = [(Path(row["scan"]).name, row["name"], row["voxels"]) for row in table("prediction/statistics.csv")]
    assert rows == [("a_0000.nii.gz", "spleen", "1"), ("b_0000.nii.gz", "spleen", "2")]
    assert Path("prediction/report.html").is_file() and not list(Path("prediction").rglob("*kept*"))


def test_our_own_results_export_in_place_and_labels_of_another_scan_are_refused(study):
    study.scan("in/s1/ct.nii.gz", 1), study.scan("in/s2/ct.nii.gz", 2)
    study.run("segment in --classes liver,26 -o out --outputs statistics")
    segmented = table("out/statistics.csv")
    for _ in range(2):
        study.run("export in out -o out --outputs statistics,masks")
        assert table("out/statistics.csv") == segmented and "other data" not in study.err
    shutil.copy("in/s1/ct.nii.gz", "in/s2/ct.nii.gz")
    study.run("export in out --outputs statistics", status=1)
    assert study.err.count("was made from other data") == 1
    assert Path("prediction/s1").is_dir() and not Path("prediction/s2").exists()


def test_scans_and_labels_in_one_folder_need_a_glob(study):
    study.scan("in/a_ct.nii.gz"), save_labels("in/a_mask.nii.gz", 3)
    study.run("export in in --names vista3d --outputs statistics", status=1)
    assert "--glob" in study.err
    study.run("export in in --names vista3d --outputs statistics --glob *_ct.nii.gz")
    assert [row["voxels"] for row in table("prediction/statistics.csv")] == ["3"]
