"""What the DICOM outputs say of clicks, and their UIDs."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from pydicom import dcmread

from tests.clicks import stand_in_head
from tests.verbs import demo_model
from tests.volumes.scans import HU, dicom_slices, save_dicom

OUTPUTS = ["dicom_seg", "rtstruct", "slicer"]
IN_LIVER, IN_SPLEEN = (6, 6, 6), (20, 16, 10)


@pytest.fixture
def scan(tmp_path, monkeypatch):
    """Clicks on it mark a small cube."""

    def head(image, points, prompt_class):
        logits = torch.full(image.shape, -1.0)
        for point in points:
            logits[tuple(slice(max(index - 2, 0), index + 3) for index in point.voxel(image.shape))] = 1
        return logits

    stand_in_head(monkeypatch, head)
    return demo_model().open(save_dicom(tmp_path / "ct"))


@pytest.fixture
def organs():
    labels = np.zeros(HU.shape, np.uint8)
    labels[2:12, 2:12, 2:12], labels[16:26, 12:22, 6:14], labels[2:6, 18:22, 2:6] = 1, 3, 5
    return labels


def algorithms(result, folder):
    """By name. The two formats must agree."""
    folder = result.save(folder, OUTPUTS).parent
    seg, rtstruct = dcmread(folder / "ct_seg.dcm"), dcmread(folder / "ct_rtstruct.dcm")
    found = {item.SegmentLabel: item.SegmentAlgorithmType for item in seg.SegmentSequence}
    assert found == {item.ROIName: item.ROIGenerationAlgorithm for item in rtstruct.StructureSetROISequence}
    return found


def semiautomatic(result, folder):
    found = algorithms(result, folder)
    assert set(found.values()) <= {"AUTOMATIC", "SEMIAUTOMATIC"}
    return {name for name, kind in found.items() if kind == "SEMIAUTOMATIC"}


def uids(result, folder):
    folder = result.save(folder, OUTPUTS).parent
    files = dcmread(folder / "ct_seg.dcm"), dcmread(folder / "ct_rtstruct.dcm")
    return [{str(element.value) for element in file.iterall() if element.VR == "UI"} for file in files], {
        uid for file in files for uid in (file.SeriesInstanceUID, file.SOPInstanceUID)
    }


def test_only_what_clicks_changed_is_semiautomatic_and_it_stays_so(scan, organs, tmp_path):
    first = scan.click([IN_LIVER], structure="Läsion", base=organs)
    assert algorithms(first, tmp_path / "a") == {
        "liver": "AUTOMATIC",
        "spleen": "AUTOMATIC",
        "right kidney": "AUTOMATIC",
        "Läsion": "SEMIAUTOMATIC",
    }
    takes_from_the_spleen = scan.click([IN_SPLEEN], structure="right kidney", base=first)
    assert semiautomatic(takes_from_the_spleen, tmp_path / "b") == {"Läsion", "right kidney", "spleen"}
    for name in ("ct_seg.nii.gz", "ct.seg.nrrd", "ct_seg.dcm", "ct_rtstruct.dcm"):
        exported = demo_model().load_result(tmp_path / "ct", tmp_path / "a/ct" / name)
        assert semiautomatic(exported, tmp_path / "exported" / name) == {"Läsion"}, name
    assert semiautomatic(scan.click([IN_LIVER], structure="liver"), tmp_path / "c") == {"liver"}


def test_a_label_map_that_somebody_edited_is_not_called_automatic(scan, organs, tmp_path):
    model = demo_model()
    saved = model.load_result(tmp_path / "ct", organs).save(tmp_path / "a")
    assert semiautomatic(model.load_result(tmp_path / "ct", saved), tmp_path / "b") == set()
    organs[2] = 0
    nib.save(nib.Nifti1Image(organs, nib.load(saved).affine), saved)
    assert "liver" in semiautomatic(model.load_result(tmp_path / "ct", saved), tmp_path / "c")


def test_the_same_result_gets_the_same_uids_and_any_other_gets_new_ones(organs, tmp_path):
    model, series = demo_model(), save_dicom(tmp_path / "ct")
    every, own = uids(model.load_result(series, organs), tmp_path / "a")
    assert uids(model.load_result(series, organs.copy()), tmp_path / "b")[0] == every
    assert len(own) == 4

    one_voxel_less = organs.copy()
    one_voxel_less[IN_LIVER] = 0
    others = [
        model.load_result(series, one_voxel_less),
        model.load_result(series, organs, names={1: "hepar", 3: "spleen", 5: "right kidney"}),
        model.load_result(save_dicom(Path(tmp_path, "other/ct"), dicom_slices(PatientID="another")), organs),
    ]
    for number, other in enumerate(others):
        assert not own & uids(other, tmp_path / f"other {number}")[1]
