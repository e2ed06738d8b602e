"""`result/` was written by 87bddeb, before results had layers: three classes and a clicked structure called Läsion."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from vista3d_trt import Vista3d

from tests.study import files, record, table
from tests.verbs import labels_in

LABEL_MAP = "out/ct/ct_seg.nii.gz"
SLICER_FILE = "out/ct/ct.seg.nrrd"


@pytest.fixture(autouse=True)
def in_a_copy(study):
    shutil.copytree(Path(__file__).with_name("result"), ".", dirs_exist_ok=True)


@pytest.mark.parametrize("labels", [LABEL_MAP, SLICER_FILE])
def test_it_opens_with_its_voxels_names_and_statistics(labels):
    result = Vista3d().load_result("ct.nii.gz", labels)
    assert np.array_equal(result.labels, labels_in(LABEL_MAP))
    assert result.names == {1: "liver", 3: "spleen", 26: "hepatic tumor", 200: "Läsion"}
    assert result.edited == {200} and not result.warnings
    assert result.statistics() == record("out/ct/ct_statistics.json")["structures"]


def test_it_can_be_evaluated_and_exported_and_stays_as_it_is(study):
    before = files("out")
    study.run(f"evaluate {LABEL_MAP} {SLICER_FILE}")
    assert [row["dice"] for row in table("prediction/evaluation.csv")] == ["1.0"] * 4
    study.run(f"export ct.nii.gz {LABEL_MAP} --outputs masks -o out")
    assert np.array_equal(labels_in("out/ct/ct_masks/Läsion.nii.gz"), labels_in(LABEL_MAP) == 200)
    assert before.items() <= files("out").items()
