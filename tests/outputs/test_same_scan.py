"""Labels of another scan on the same grid, wherever labels can be given."""

import shutil
from pathlib import Path

import nibabel as nib
import pytest
from vista3d_trt import InputError

from tests.editing.test_editor import AFFINE, HU, TRUTH
from tests.verbs import demo_model, json_in

WARNING = "was made from other data"


@pytest.fixture
def labels(study):
    """The label map of `own.nii.gz`. `copy.nii.gz` has that scan's bytes, and `other.nii.gz` only its grid."""
    nib.save(nib.Nifti1Image(HU, AFFINE), "own.nii.gz")
    nib.save(nib.Nifti1Image(HU + 1, AFFINE), "other.nii.gz")
    shutil.copy("own.nii.gz", "copy.nii.gz")
    return demo_model().load_result("own.nii.gz", TRUTH).save("made", ["slicer", "masks"])


@pytest.mark.parametrize(
    "line",
    ["export {} {} --outputs masks", "edit {} {} --delete liver", "click {} --inside 8,8,8 --structure spot --base {}"],
)
def test_each_command_says_so_once_and_keeps_it_in_the_record(study, labels, line):
    for name, times in (("copy", 0), ("other", 1)):
        study.run(line.format(f"{name}.nii.gz", labels))
        (record,) = Path("prediction", name).glob("*.json")
        assert study.err.count(WARNING) == times
        assert sum(WARNING in warning for warning in json_in(record)["warnings"]) == times


@pytest.mark.parametrize("name", ["own_seg.nii.gz", "own.seg.nrrd", "own_masks/liver.nii.gz", "../link.nii.gz"])
def test_python_warns_of_any_file_that_the_record_lists(labels, name):
    Path("made/link.nii.gz").symlink_to(labels)
    model, path, names = demo_model(), labels.parent / name, "vista3d"
    assert WARNING in model.load_result("other.nii.gz", path, names=names).warnings[-1]
    assert WARNING in model.edit(model.open("other.nii.gz"), path, names=names).warnings[-1]
    assert WARNING not in str(model.load_result("own.nii.gz", path, names=names).warnings)
    assert WARNING not in str(model.load_result(HU, path, names=names, affine=AFFINE).warnings)


def test_the_editor_refuses_another_scans_result():
    model = demo_model()
    result = model.load_result(HU, TRUTH, affine=AFFINE)
    assert model.edit(model.open(HU, affine=AFFINE), result).result().names == result.names
    with pytest.raises(InputError, match="another scan"):
        model.edit(model.open(HU + 1, affine=AFFINE), result)
