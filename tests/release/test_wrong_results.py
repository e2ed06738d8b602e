"""A rerun does not skip a result that a fault of an earlier release made wrong. Its records are imitated here."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from tests.cohort.studies import save_series
from tests.study import record


def make_old(name, **fields):
    path = Path(f"prediction/{name}/{name}_seg.json")
    old = record(path) | {"warnings": []} | fields
    del old["findings"], old["checksum"]
    path.write_text(json.dumps(old))


def test_an_old_warning_that_shows_a_fault_has_the_scan_run_again(study):
    warnings = {
        "shifted": "The values run from 0 to 1805, which does not look like Hounsfield units: with no negative values",
        "empty": "The result is empty: no voxel got a label.",
        "swapped": "Following MONAI, pixdim is used, with the directions in the qform's fields, and the sform is not.",
        "tilted": "It is kept as a shear in the result's sform, which some viewers ignore or refuse.",
        "sound": "The header's qform and sform disagree.",
    }
    for name in warnings:
        study.scan(f"in/{name}.nii.gz")
    study.run("segment in --classes liver")
    for name, warning in warnings.items():
        make_old(name, warnings=[warning])
    outcomes = study.outcomes("in --classes liver")
    assert outcomes == {f"in/{name}.nii.gz": "skipped" if name == "sound" else "done" for name in warnings}
    assert set(study.outcomes("in --classes liver").values()) == {"skipped"}


@pytest.mark.parametrize(("pipeline", "outcome"), [("zoo", "done"), ("research", "skipped")])
def test_old_results_of_the_pipelines_that_padded_with_zeros_are_redone(study, pipeline, outcome):
    study.scan("in/ct.nii.gz")
    line = f"in --classes liver --set pipeline={pipeline}"
    study.outcomes(line)
    make_old("ct")
    assert study.outcomes(line) == {"in/ct.nii.gz": outcome}


@pytest.mark.parametrize(("passes", "outcome"), [(1, "skipped"), (2, "done")])
def test_the_first_releases_result_does_not_count_for_a_volume_of_other_slices(study, passes, outcome):
    """Its records name no volume, so only the label map shows that it took two passes for one."""
    save_series("in/ct", "A")
    study.outcomes("in --classes liver")
    path = Path("prediction/ct/ct_seg.nii.gz")
    image = nib.load(path)
    nib.save(nib.Nifti1Image(np.asarray(image.dataobj).repeat(passes, axis=2), image.affine), path)
    made = record("prediction/ct/ct_seg.json")
    make_old("ct", input={key: made["input"][key] for key in ("path", "sha256", "stamp")})
    old = record("prediction/ct/ct_seg.json") | {"files": {path.name: path.stat().st_size}}
    del old["xxh128"]
    path.with_name("ct_seg.json").write_text(json.dumps(old))
    assert list(study.outcomes("in --classes liver").values()) == [outcome]
