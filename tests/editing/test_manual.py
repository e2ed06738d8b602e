"""The command and the Python that docs/page.md shows."""

import re
import shlex
from functools import partial
from pathlib import Path

import nibabel as nib
import vista3d_trt
from vista3d_trt.scripts.cli.entry import run

from tests.editing.test_editor import AFFINE, HU, TRUTH
from tests.verbs import DEMO, demo_model, labels_in

MANUAL = (Path(__file__).parents[2] / "docs/page.md").read_text("utf-8")


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nib.save(nib.Nifti1Image(HU, AFFINE), "ct.nii.gz")
    demo_model().load_result("ct.nii.gz", TRUTH).save("prediction")
    assert run(shlex.split(re.search(r"^vista3d (edit .*)", MANUAL, re.M)[1])) == 0
    assert set(labels_in("prediction/ct/ct_edit.nii.gz").flat) == set(TRUTH.flat) - {3, 6} | {200}

    monkeypatch.setattr(vista3d_trt, "Vista3d", partial(vista3d_trt.Vista3d, **DEMO))
    exec(re.search(r"```python\n(.*?)```", MANUAL, re.S)[1], {})
    assert "liver" in Path("corrected/ct/ct_statistics.csv").read_text()
