import csv
import json
from pathlib import Path

import numpy as np
import pytest
from vista3d_trt.scripts.common.errors import Vista3dError
from vista3d_trt.scripts.outputs.statistics import load_statistics, write_table
from vista3d_trt.scripts.outputs.structures import Labelled
from vista3d_trt.scripts.outputs.writers import write_outputs

from ..volumes.scans import ORIENTATIONS, reoriented, turned, volume_of

NAMES = {1: "liver", 3: "spleen", 6: "aorta"}
NO_SERIES = {"series_number": None, "series_description": None}
COLUMNS = ("class_id", "name", "voxels", "volume_ml", "mean_hu", "std_hu", "touches_edge")
EXPECTED = [
    dict(zip(COLUMNS, row, strict=True))
    for row in [
        (1, "liver", 1000, 3, 60, 20, False),
        (3, "spleen", 0, 0, None, None, False),
        (6, "aorta", 12, 0.036, 30000, 0, True),
    ]
]


def write(folder, scan="ct.nii", orientation=ORIENTATIONS[0], angle=0.0, hu=True):
    """Two boxes in voxels of 3 cubic millimetres: one a voxel away from the edge, and one on it."""
    labels, values = np.zeros((12, 16, 14), np.uint8), np.full((12, 16, 14), -1000, np.int16)
    labels[1:11, 1:11, 1:11], labels[4:6, 12:14, 11:] = 1, 6
    values[1:11, 1:11, 1:6], values[1:11, 1:11, 6:11], values[labels == 6] = 40, 80, 30000
    labels, affine = reoriented(labels, orientation, turned(np.diag([0.8, 1.5, 2.5, 1]), angle, angle, 0))
    volume = volume_of(Path(scan), reoriented(values, orientation)[0], affine)
    return write_outputs(["statistics"], Labelled.of(volume, labels, NAMES, hu), folder)


def rows_of(table):
    with table.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("index", range(0, 48, 5))
def test_statistics_are_exact_on_known_volumes_in_any_orientation(tmp_path, index):
    document, _ = write(tmp_path, orientation=ORIENTATIONS[index], angle=index / 10)
    assert document == tmp_path / "scan_statistics.json"
    assert json.loads(document.read_text()) == {"version": 1, "scan": "ct.nii", **NO_SERIES, "structures": EXPECTED}


def test_the_table_holds_the_same_numbers(tmp_path):
    assert rows_of(write(tmp_path)[1]) == [
        ["scan", *COLUMNS, *NO_SERIES],
        ["ct.nii", "1", "liver", "1000", "3.0", "60.0", "20.0", "False", "", ""],
        ["ct.nii", "3", "spleen", "0", "0.0", "", "", "False", "", ""],
        ["ct.nii", "6", "aorta", "12", "0.036", "30000.0", "0.0", "True", "", ""],
    ]


def test_mr_gets_volumes_but_no_hu(tmp_path):
    liver = json.loads(write(tmp_path, hu=False)[0].read_text())["structures"][0]
    assert liver == EXPECTED[0] | {"mean_hu": None, "std_hu": None}


def test_a_cohort_gets_one_table_in_which_file_names_stay_text(tmp_path):
    risky = ["=1+1.nii", "+a.nii", "-a.nii", "@a.nii", "\t=a.nii", "007", "1-2", "1e5", "MAR1", "true"]
    plain = ['a,"b"\n.nii', "Müller 肝.nii.gz", "/data/007"]
    sources = [write(tmp_path / str(index), scan)[0] for index, scan in enumerate(risky + plain)]
    write_table(map(load_statistics, sources), tmp_path / "all.csv")
    _, *rows = rows_of(tmp_path / "all.csv")
    assert [row[0] for row in rows[::3]] == [f"'{name}" for name in risky] + plain
    assert [row[4] for row in rows] == ["3.0", "0.0", "0.036"] * len(sources)
    assert [json.loads(source.read_text())["scan"] for source in sources] == risky + plain


@pytest.mark.parametrize("content", [None, "{", "[]", '{"version": 2}', '{"version": 1, "structures": [{}]}'])
def test_unusable_statistics_are_named(tmp_path, content):
    if content:
        (tmp_path / "bad.json").write_text(content)
    with pytest.raises(Vista3dError, match=r"bad\.json.*Segment that scan again"):
        load_statistics(tmp_path / "bad.json")
