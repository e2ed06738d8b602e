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


LISTED = ["own/own_seg.nii.gz", "own/own.seg.nrrd", "own/own_masks/liver.nii.gz"]
LINKED = ["link.nii.gz", "true_masks/link.nii.gz", "linked_folder/liver.nii.gz"]


@pytest.mark.parametrize("name", LISTED + LINKED)
def test_python_refuses_any_file_that_the_record_lists_and_knows_its_names(labels, name):
    Path("made/true_masks").mkdir()
    Path("made/link.nii.gz").symlink_to(labels)
    Path("made/true_masks/link.nii.gz").symlink_to(labels)
    Path("made/linked_folder").symlink_to(labels.with_name("own_masks"))
    model, path = demo_model(), Path("made", name)
    with pytest.raises(InputError, match=REFUSAL):
        model.load_result("other.nii", path)
    with pytest.raises(InputError, match=REFUSAL):
        model.edit(model.open(HU + 1, affine=AFFINE), path)
    liver = model.load_result(HU, TRUTH, affine=AFFINE).mask("liver")
    assert np.array_equal(model.load_result("own.nii.gz", path).mask("liver"), liver)
    assert np.array_equal(model.load_result(HU, path, affine=AFFINE).mask("liver"), liver)


def test_a_mask_has_its_own_structures_name_also_where_file_names_would_clash(labels):
    ids = np.zeros(HU.shape, np.uint8)
    ids[1], ids[2], ids[3] = 4, 5, 6
    names = {4: "node 1.5", 5: "Node (1-5)", 6: "spleen"}
    folder = demo_model().load_result("own.nii.gz", ids, names=names).save("named", ["masks"]).with_name("own_masks")
    masks = [demo_model().load_result("own.nii.gz", path) for path in folder.iterdir()]
    assert {int(ids[mask.labels == 1].max()): mask.names[1] for mask in masks} == names


def test_a_table_of_names_does_not_turn_a_mask_into_the_liver(labels):
    spleen = demo_model().load_result("own.nii.gz", 3 * (TRUTH > 0).astype(np.uint8))
    mask = spleen.save("named", ["masks"]).with_name("own_masks") / "spleen.nii.gz"
    assert demo_model().load_result("own.nii.gz", mask, names="vista3d").names == {1: "spleen"}


@pytest.mark.parametrize("path", ["made/own/own_seg.nii", "link.nii"])
def test_a_copy_in_another_format_goes_by_the_record_of_its_name(labels, path):
    nib.save(nib.load(labels), labels.with_name("own_seg.nii"))
    Path("link.nii").symlink_to(labels.with_name("own_seg.nii"))
    with pytest.raises(InputError, match=REFUSAL):
        demo_model().load_result("other.nii", path, names="vista3d")


def test_a_scan_that_was_replaced_is_said_to_have_changed(labels):
    nib.save(nib.Nifti1Image(HU + 1, AFFINE), "own.nii.gz")
    with pytest.raises(InputError, match="has changed since"):
        demo_model().load_result("own.nii.gz", labels)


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


def test_an_open_scan_in_place_of_the_image_is_named_as_the_cause():
    model = demo_model()
    with pytest.raises(InputError, match="not an open scan"):
        model.load_result(model.open(HU, affine=AFFINE), TRUTH)
