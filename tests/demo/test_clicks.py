import numpy as np
import pytest
from vista3d_trt.scripts.demo.phantom import ORGANS, make_phantom

from tests.verbs import demo_model

HU, TRUTH, AFFINE = make_phantom(0)


@pytest.fixture(scope="module")
def scan():
    return demo_model(patch_size=64).open(HU, affine=AFFINE)


def middle_of(mask):
    return np.argwhere(mask).mean(axis=0).round()


def test_the_fitted_head_takes_and_removes_the_clicked_organ(scan):
    kidney = TRUTH == 14
    found = scan.click([middle_of(kidney)]).labels > 0
    assert 2 * (found & kidney).sum() / (found.sum() + kidney.sum()) > 0.85
    mistaken = np.where(kidney, 1, TRUTH)
    assert np.array_equal(scan.click([], [middle_of(kidney)], "liver", mistaken).labels, np.where(kidney, 0, TRUTH))


@pytest.mark.parametrize("class_id", [1, 3, 6, 12], ids=ORGANS.get)
def test_a_new_name_can_be_clicked_in_an_organ_which_stays_whole(scan, class_id):
    organ = class_id == TRUTH
    result = scan.click([middle_of(organ)], [], "lesion", TRUTH)
    assert organ[result.mask("lesion")].mean() > 0.5 and np.array_equal(result.mask(class_id), organ)
