"""A tumour and its organ come from one pass, and neither takes the other's voxels."""

import numpy as np
from vista3d_trt import Vista3d

from tests.study import table
from tests.verbs import labels_in


def test_asking_for_a_tumour_changes_no_voxel_of_an_organ_and_the_reverse(study):
    scan = Vista3d(**study.settings).open(study.scan("ct.nii.gz"))
    together = scan.segment(["hepatic tumor", "liver", "spleen", "hepatic vessel"])
    for classes in (["liver", "spleen"], ["hepatic tumor"], ["hepatic vessel"]):
        apart = scan.segment(classes)
        assert all(np.array_equal(together.mask(name), apart.mask(name)) for name in classes)
    tumour = together.mask("hepatic tumor")
    assert (tumour & together.mask("liver")).any() and np.array_equal(together.labels == 26, tumour)


def test_export_gives_the_volumes_that_segment_gave(study):
    study.run(f"segment {study.scan('ct.nii.gz')} --classes liver,26 --outputs statistics")
    study.run("export ct.nii.gz prediction/ct/ct_seg.nii.gz --outputs statistics -o again")
    rows = table("prediction/ct/ct_statistics.csv")
    assert table("again/ct/ct_statistics.csv") == rows
    assert int(rows[0]["voxels"]) > (labels_in("prediction/ct/ct_seg.nii.gz") == 1).sum()
