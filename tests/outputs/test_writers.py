import gzip
import shlex

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from vista3d_trt.scripts.common.errors import Vista3dError
from vista3d_trt.scripts.demo.phantom import ORGANS
from vista3d_trt.scripts.outputs.structures import Labelled
from vista3d_trt.scripts.outputs.writers import WRITERS, check_outputs, write_outputs
from vista3d_trt.scripts.volumes.read import read_volume

from ..volumes.scans import HU, PATIENT, TRUTH, dicom_slices, save_dicom, volume_of

FOR_ANY_SCAN = ("masks", "slicer", "itksnap", "statistics", "preview")


def write(folder, kinds, labels=TRUTH, names=ORGANS):
    return write_outputs(kinds, Labelled.of(volume_of(folder / "scan.nii"), labels, names), folder)


def files_in(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def test_only_what_is_asked_for_is_written_and_returned(tmp_path):
    assert write(tmp_path, []) == [] and not list(tmp_path.iterdir())
    for kind in FOR_ANY_SCAN:
        assert set(write(tmp_path / kind, [kind])) == files_in(tmp_path / kind) != set()
    with pytest.raises(Vista3dError, match=r"one of masks, .* not 'mask'"):
        check_outputs(["mask"], volume_of(None))


def test_each_class_found_gets_a_binary_mask_named_after_it(tmp_path):
    paths = write(tmp_path, ["masks"], names=ORGANS | {22: "brain"})
    assert [path.name for path in paths] == [f"{name.replace(' ', '_')}.nii.gz" for name in ORGANS.values()]
    for path, class_id in zip(paths, ORGANS, strict=True):
        assert np.array_equal(nib.load(path).dataobj, np.equal(TRUTH, class_id))


def test_awkward_class_names_stay_in_the_folder_and_apart(tmp_path):
    paths = write(tmp_path, ["masks"], names={1: "../up", 3: "a/b", 5: "A b", 6: "?", 12: "Mägen"})
    assert {path.parent for path in paths} == {tmp_path / "scan_masks"}
    names = [path.name.removesuffix(".nii.gz") for path in paths]
    assert names == ["up", "a_b-3", "A_b-5", "class", "Mägen", "class_14", "class_37"]


def test_slicer_and_itksnap_get_the_same_ids_names_and_colours(tmp_path):
    labels = np.where(TRUTH == 37, np.uint16(345), TRUTH)
    names = {class_id: name for class_id, name in ORGANS.items() if class_id != 37} | {345: "top\nclass"}
    slicer, itksnap = write(tmp_path, ["slicer", "itksnap"], labels, names)
    image = sitk.ReadImage(slicer)
    assert np.array_equal(sitk.GetArrayFromImage(image).T, labels)
    clear, *rows = filter(None, (shlex.split(line, comments=True) for line in itksnap.read_text().splitlines()))
    assert clear == ["0"] * 7 + ["Clear Label"]
    assert {int(row[0]): row[7] for row in rows} == names | {345: "top class"}
    assert len({tuple(row[1:4]) for row in rows}) == len(rows)
    for index, row in enumerate(rows):
        value, name, colour, extent = (
            image.GetMetaData(f"Segment{index}_{key}") for key in ("LabelValue", "Name", "Color", "Extent")
        )
        assert (value, name) == (row[0], row[7])
        assert [str(round(float(share) * 255)) for share in colour.split()] == row[1:4]
        assert extent == " ".join(f"{axis.min()} {axis.max()}" for axis in np.nonzero(labels == int(value)))


def test_an_empty_result_has_every_output_but_masks(tmp_path):
    paths = write(tmp_path, WRITERS, np.zeros_like(TRUTH))
    assert len(paths) == 5 and set(paths) == files_in(tmp_path)


def test_no_output_or_warning_carries_a_patient_identifier(tmp_path):
    images = dicom_slices(SeriesDescription="follow-up")
    folder = save_dicom(save_dicom(tmp_path / "ct", images), dicom_slices(HU[..., :1]), "OTHER")
    volume = read_volume(folder)
    assert volume.warnings
    contents = [" ".join(volume.warnings).encode()]
    for path in write_outputs(FOR_ANY_SCAN, Labelled.of(volume, TRUTH, ORGANS), tmp_path / "out"):
        contents.append(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())
    for secret in ("Quixote", images[0].SeriesInstanceUID, *PATIENT.values()):
        assert not any(secret.encode() in content for content in contents)
