"""A rerun does not skip a result that a fault of an earlier release made wrong. Its records are imitated here."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from vista3d_trt.scripts.cohort import jobs
from vista3d_trt.scripts.demo.phantom import make_phantom
from vista3d_trt.scripts.volumes.read import read_volume

from tests.cohort.studies import save_series
from tests.study import files, record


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


def save_unwarned_cohort(study):
    """Old results with no warning: of a sound CT, of one that is 1024 too high beside its padding, and of a window."""
    hu, _, affine = make_phantom(0, (24, 20, 16), (3, 3, 3))
    shifted = hu + 1024
    shifted[0, 0] = -2000
    Path("in").mkdir()
    for name, voxels in {"sound": hu, "shifted": shifted, "windowed": hu.clip(-160, 60)}.items():
        nib.save(nib.Nifti1Image(voxels, affine), f"in/{name}.nii")
    save_series("in/series", "A")
    study.outcomes("in --classes liver --set check_hu=false")
    for name in ("sound", "shifted", "windowed", "series"):
        make_old(name)


def test_an_old_result_without_a_warning_stands_only_once_its_scan_has_been_read_and_is_in_hu(study, monkeypatch):
    save_unwarned_cohort(study)
    old = [files(f"prediction/{name}") for name in ("sound", "series", "shifted")]
    read = []

    def noting(path, **options):
        read.append(path.stem)
        return read_volume(path, **options)

    monkeypatch.setattr(jobs, "read_volume", noting)
    assert set(study.outcomes("in --classes liver --dry-run").values()) == {"to do"} and not read
    sound = {"in/sound.nii": "skipped", "in/series 2": "skipped"}
    for expected in (["series", "shifted", "sound", "windowed"], ["shifted", "windowed"]):
        outcomes = study.outcomes("in --classes liver", status=1)
        assert outcomes == sound | {"in/shifted.nii": "failed", "in/windowed.nii": "failed"}
        assert study.err.count("does not look like Hounsfield units") == 2
        assert sorted(read) == expected
        read.clear()
    assert [files(f"prediction/{name}") for name in ("sound", "series", "shifted")] == old

    outcomes = study.outcomes("in --classes liver --set check_hu=false")
    assert outcomes == sound | {"in/shifted.nii": "done", "in/windowed.nii": "done"}
    assert "Hounsfield" in record("prediction/shifted/shifted_seg.json")["warnings"][0]


def test_another_runs_unchecked_result_is_in_no_summary(study):
    save_unwarned_cohort(study)
    Path("in/shifted.nii").unlink()  # It is out of reach.
    Path("in/list.txt").write_text("sound.nii")
    study.outcomes("in/list.txt --classes liver")
    assert [Path(row["image"]).name for row in record("prediction/summary.json")["scans"]] == ["sound.nii"]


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
