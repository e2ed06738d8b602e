"""Labels of another scan on the same grid, wherever labels can be given."""

import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from vista3d_trt import InputError, Vista3d
from vista3d_trt.scripts.volumes.read import read_volume

from tests.editing.test_editor import AFFINE, HU, TRUTH
from tests.verbs import demo_model, json_in
from tests.volumes import scans

REFUSAL = "was made from other data"


@pytest.fixture
def labels(study):
    """The label map of `own.nii.gz`. `copy.nii` has that scan's voxels, and `other.nii` only its grid."""
    nib.save(nib.Nifti1Image(HU, AFFINE), "own.nii.gz")
    nib.save(nib.Nifti1Image(HU.astype(np.float32), AFFINE), "copy.nii")
    nib.save(nib.Nifti1Image(HU + 1, AFFINE), "other.nii")
    return demo_model().load_result("own.nii.gz", TRUTH).save("made", ["slicer", "masks"])


@pytest.mark.parametrize(
    "line",
    ["export {} {} --outputs masks", "edit {} {} --delete liver", "click {} --inside 8,8,8 --structure spot --base {}"],
)
def test_each_command_refuses_once_and_writes_nothing_unless_told(study, labels, line):
    study.run(line.format("copy.nii", labels))
    assert REFUSAL not in study.err
    study.run(line.format("other.nii", labels), status=1)
    assert study.err.count(REFUSAL) == 1 and not Path("prediction/other").exists()
    study.run(line.format("other.nii", labels) + " --set check_labels=false")
    assert Path("prediction/other").is_dir()


@pytest.mark.parametrize("name", ["own_seg.nii.gz", "own.seg.nrrd", "own_masks/liver.nii.gz", "../link.nii.gz"])
def test_python_refuses_any_file_that_the_record_lists(labels, name):
    Path("made/link.nii.gz").symlink_to(labels)
    model, path, names = demo_model(), labels.parent / name, "vista3d"
    with pytest.raises(InputError, match=REFUSAL):
        model.load_result("other.nii", path, names=names)
    with pytest.raises(InputError, match=REFUSAL):
        model.edit(model.open(HU + 1, affine=AFFINE), path, names=names)
    assert model.load_result("own.nii.gz", path, names=names).labels.any()
    assert model.load_result(HU, path, names=names, affine=AFFINE).labels.any()


def test_a_record_without_a_fingerprint_goes_by_the_scans_bytes(labels):
    path = labels.with_name("own_seg.json")
    path.write_text(json.dumps({key: value for key, value in json_in(path).items() if key != "fingerprint"}))
    assert demo_model().load_result(shutil.copy("own.nii.gz", "moved.nii.gz"), labels).labels.any()
    assert demo_model().load_result(HU, labels, affine=AFFINE).labels.any()
    with pytest.raises(InputError, match=REFUSAL):
        demo_model().load_result("other.nii", labels)


def test_the_editor_refuses_another_scans_result():
    model = demo_model()
    result = model.load_result(HU, TRUTH, affine=AFFINE)
    assert model.edit(model.open(HU, affine=AFFINE), result).result().names == result.names
    with pytest.raises(InputError, match="another scan"):
        model.edit(model.open(HU + 1, affine=AFFINE), result)


def test_a_fingerprint_survives_any_axis_order_and_dicom_but_no_mirroring(tmp_path):
    def fingerprint(voxels, affine):
        return Vista3d().load_result(voxels, np.zeros(voxels.shape, np.uint8), affine=affine).volume.fingerprint

    voxels = np.tile(scans.HU, (3, 2, 3))  # Large enough that the sample skips voxels.
    found = {fingerprint(*scans.reoriented(voxels, turn, scans.AFFINE)) for turn in scans.ORIENTATIONS}
    assert found == {read_volume(scans.save_dicom(tmp_path, scans.dicom_slices(voxels))).fingerprint}
    assert fingerprint(voxels[::-1], scans.AFFINE) not in found
