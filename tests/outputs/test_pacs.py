"""The DICOM outputs, as programs that did not write them read them."""

import json
import shutil
import subprocess
import sys
from typing import NamedTuple

import highdicom as hd
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import dcmread, uid
from skimage.measure import grid_points_in_poly
from vista3d_trt.scripts.anatomy.classes import class_names
from vista3d_trt.scripts.common.errors import InputError, ResourceError
from vista3d_trt.scripts.outputs.dicom_seg import write_dicom_seg
from vista3d_trt.scripts.outputs.dicom_source import check_source
from vista3d_trt.scripts.outputs.rtstruct import write_rtstruct
from vista3d_trt.scripts.outputs.structures import Labelled
from vista3d_trt.scripts.volumes.read import read_volume

from ..volumes.scans import AFFINE, HU, LPS, PATIENT, dicom_slices, save_dicom, save_nifti, turned
from ..volumes.studies import enhanced, new_series, retagged, slices_at

STUDY = {
    **{"StudyInstanceUID": uid.generate_uid(), "FrameOfReferenceUID": uid.generate_uid(), "StudyID": "7"},
    **{"StudyDate": "20240229", "StudyTime": "101500", "AccessionNumber": "A1", "PatientSex": "M"},
}
TILTED = turned(AFFINE, 0, 0, 0.3)
TILTED[:, 2] = AFFINE[:, 2]
SERIES = {
    "classic": lambda: dicom_slices(**STUDY),
    "odd size": lambda: dicom_slices(HU[:27, :23], **STUDY),
    "enhanced": lambda: [enhanced(dicom_slices(**STUDY)[::-1])],
    "oblique": lambda: dicom_slices(affine=turned(AFFINE, 0.4, -0.2, 1.1), **STUDY),
    "tilted": lambda: dicom_slices(affine=TILTED, **STUDY),
    "uneven": lambda: slices_at(np.cumsum([0] + [2.5] * 8 + [3.75] + [5] * 5), **STUDY),
    "two series": lambda: (images := dicom_slices(**STUDY))[:9] + new_series(images[9:], SeriesNumber=3),
    "bare": lambda: [without(image, "SliceThickness", "SeriesNumber", *PATIENT) for image in dicom_slices()],
}
ON_A_GRID = ["classic", "odd size", "enhanced", "oblique", "two series", "bare"]


class Written(NamedTuple):
    volume: object
    labels: np.ndarray
    structures: list
    seg: object
    rtstruct: object


def without(image, *keywords):
    for keyword in keywords:
        del image[keyword]
    return image


def hard_labels(shape):
    """A ring around an island of its own, lone voxels, noise, the grid's edges and slices left empty."""
    labels = np.zeros(shape, np.uint16, order="F")
    labels[2:14, 3:15, 1:7] = 1
    labels[4:12, 5:13, 2:6] = 116
    labels[7:9, 8:10, 3:5] = 1
    labels[15:, :12, 9:] = np.random.default_rng(0).choice([0, 5, 300], labels[15:, :12, 9:].shape, p=[0.2, 0.7, 0.1])
    labels[0, -1, 0] = labels[1, -2, 0] = labels[0, 0, -1] = 14
    return labels


def write(folder, scan, labels=None, names=None):
    volume = read_volume(scan)
    check_source(volume)
    labels = hard_labels(volume.voxels.shape) if labels is None else labels
    structures = Labelled.of(volume, labels, names or class_names()).structures
    write_dicom_seg(volume, structures, folder / "seg.dcm")
    write_rtstruct(volume, structures, folder / "rtstruct.dcm")
    return Written(volume, labels, structures, folder / "seg.dcm", folder / "rtstruct.dcm")


@pytest.fixture(scope="module")
def written(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pacs")
    return write(folder, save_dicom(folder / "ct", SERIES[request.param]()))


def of_series(names):
    return pytest.mark.parametrize("written", names, indirect=True)


def run(program, *arguments):
    if not (found := shutil.which(program) or shutil.which(program, path=f"{sys.prefix}/bin")):
        pytest.skip(f"needs {program}")
    return subprocess.run([found, *arguments], capture_output=True, text=True, errors="replace")


def on_grid(path, volume):
    """A mask file's values, each at the voxel of the scan where SimpleITK says that it lies."""
    image = sitk.ReadImage(path)
    values, whole = sitk.GetArrayFromImage(image).T, np.zeros(volume.voxels.shape, np.uint16)
    lps = nib.affines.from_matvec(np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing(), image.GetOrigin())
    indices = nib.affines.apply_affine(np.linalg.solve(LPS @ volume.affine, lps), np.argwhere(values))
    assert np.allclose(indices, np.rint(indices), atol=0.01)
    whole[*np.rint(indices).astype(int).T] = values[values > 0]
    return whole


def by_dcmqi(written, folder):
    result = run("segimage2itkimage", "--inputDICOM", written.seg, "--outputDirectory", folder, "--mergeSegments")
    assert result.returncode == 0, result.stderr
    (segments,) = json.loads((folder / "meta.json").read_text())["segmentAttributes"]
    ids = np.zeros(len(segments) + 1, int)
    for segment in segments:
        ids[segment["labelID"]] = segment["SegmentDescription"].removeprefix("Class ")
    return ids[on_grid(next(folder.glob("*.nrrd")), written.volume)], segments


def assert_plastimatch_agrees(written, folder):
    sitk.WriteImage(grid_of(written.volume), folder / "grid.mha")
    options = "--fixed", folder / "grid.mha", "--output-prefix", folder / "masks", "--prefix-format", "mha"
    assert run("plastimatch", "convert", "--input", written.rtstruct, *options).returncode == 0
    for structure in written.structures:
        mask = on_grid(folder / "masks" / f"{structure.name}.mha", written.volume)
        assert np.array_equal(mask, written.labels == structure.class_id), structure.name


def grid_of(volume):
    image, lps = sitk.Image(volume.voxels.shape, sitk.sitkUInt8), LPS @ volume.affine
    image.SetSpacing(spacing := np.linalg.norm(lps[:3, :3], axis=0))
    image.SetDirection((lps[:3, :3] / spacing).ravel())
    image.SetOrigin(lps[:3, 3])
    return image


def source_slices(written):
    """By instance UID and frame number: the slice's position and steps in its file, and the labels that lie there."""
    slices = {}
    for image in map(dcmread, written.volume.series.files):
        shared = image.get("SharedFunctionalGroupsSequence", [None])[0]
        directions = (shared.PlaneOrientationSequence[0] if shared else image).ImageOrientationPatient
        spacing = (shared.PixelMeasuresSequence[0] if shared else image).PixelSpacing
        steps = np.reshape(directions, (2, 3)) * np.reshape(spacing, (2, 1))[::-1]
        frames = enumerate(image.PerFrameFunctionalGroupsSequence, 1) if shared else [(None, None)]
        for number, frame in frames:
            position = np.array((frame.PlanePositionSequence[0] if frame else image).ImagePositionPatient)
            z = np.linalg.solve(LPS @ written.volume.affine, [*position, 1])[2]
            slices[image.SOPInstanceUID, number] = position, steps, written.labels[..., round(z)]
    return slices


def referenced(item):
    return item.ReferencedSOPInstanceUID, item.get("ReferencedFrameNumber")


@of_series(ON_A_GRID)
def test_dcmqi_gets_back_the_label_map_exactly(written, tmp_path):
    assert np.array_equal(by_dcmqi(written, tmp_path)[0], written.labels)


@of_series(ON_A_GRID)
def test_plastimatch_fills_the_contours_to_the_label_map(written, tmp_path):
    assert_plastimatch_agrees(written, tmp_path)


@of_series(SERIES)
def test_each_frame_lies_on_the_slice_that_it_refers_to_and_none_is_empty(written):
    seg, slices = dcmread(written.seg), source_slices(written)
    found = {key: np.zeros_like(plane) for key, (_, _, plane) in slices.items()}
    for frame, pixels in zip(seg.PerFrameFunctionalGroupsSequence, seg.pixel_array, strict=True):
        key = referenced(frame.DerivationImageSequence[0].SourceImageSequence[0])
        assert pixels.any() and np.allclose(frame.PlanePositionSequence[0].ImagePositionPatient, slices[key][0])
        structure = written.structures[frame.SegmentIdentificationSequence[0].ReferencedSegmentNumber - 1]
        found[key] += pixels.T * np.uint16(structure.class_id)
    assert all(np.array_equal(found[key], plane) for key, (_, _, plane) in slices.items())
    listed = {
        item.ReferencedSOPInstanceUID for one in seg.ReferencedSeriesSequence for item in one.ReferencedInstanceSequence
    }
    assert listed == {instance for instance, _ in slices}


@of_series(SERIES)
def test_each_contour_lies_on_the_slice_that_it_refers_to(written):
    slices = source_slices(written)
    found = {key: np.zeros_like(plane) for key, (_, _, plane) in slices.items()}
    for region in dcmread(written.rtstruct).ROIContourSequence:
        for contour in region.ContourSequence:
            position, steps, plane = slices[key := referenced(contour.ContourImageSequence[0])]
            offsets = np.reshape(contour.ContourData, (contour.NumberOfContourPoints, 3)) - position
            polygon = offsets @ np.linalg.pinv(steps)
            assert np.allclose(polygon @ steps, offsets, atol=1e-3)
            found[key] += grid_points_in_poly(plane.shape, polygon) * np.uint16(region.ReferencedROINumber)
    assert all(np.array_equal(found[key], plane) for key, (_, _, plane) in slices.items())


def assert_valid(written):
    for path, kind in ((written.seg, "Segmentation"), (written.rtstruct, "RTStructureSet")):
        lines = run("dciodvfy", path).stderr.splitlines()
        assert kind in lines and [line for line in lines if "Error" in line] == []


@of_series(SERIES)
def test_dciodvfy_reports_no_error(written):
    assert_valid(written)


@of_series(["classic"])
def test_segments_have_their_names_colours_and_codes(written, tmp_path):
    segments = by_dcmqi(written, tmp_path)[1]
    for segment, structure in zip(segments, written.structures, strict=True):
        assert (segment["SegmentLabel"], segment["SegmentAlgorithmType"]) == (structure.name, "AUTOMATIC")
        assert np.allclose(segment["recommendedDisplayRGBValue"], structure.colour, atol=2)
    keys = "SegmentedPropertyType", "SegmentedPropertyTypeModifier"
    keys = *(f"{key}CodeSequence" for key in keys), "AnatomicRegionSequence", "AnatomicRegionModifierSequence"
    assert [[segment[key]["CodeMeaning"] for key in keys if key in segment] for segment in segments] == [
        ["Liver"],
        ["Kidney", "Right"],
        ["Kidney", "Left"],
        ["Cyst", "Kidney", "Left"],
        ["Tissue", "Right"],
    ]
    assert hd.seg.segread(written.seg).get_volume(combine_segments=True).array.max() == 5
    rtstruct = dcmread(written.rtstruct)
    assert [roi.ROIName for roi in rtstruct.StructureSetROISequence] == [one.name for one in written.structures]
    assert [tuple(roi.ROIDisplayColor) for roi in rtstruct.ROIContourSequence] == [
        one.colour for one in written.structures
    ]


@of_series(["classic"])
def test_both_files_are_in_the_scans_study_and_marked_for_research(written):
    for result in map(dcmread, (written.seg, written.rtstruct)):
        assert {keyword: result.get(keyword) for keyword in PATIENT | STUDY} == PATIENT | STUDY
        assert "research use" in result.SeriesDescription and result.SeriesInstanceUID != written.volume.series.uid


@pytest.mark.filterwarnings("ignore:Invalid value")
@pytest.mark.parametrize(("name", "label"), [("liver", "liver"), ("肝\\脏\n" + "é" * 40, "肝/脏 " + "é" * 28)])
def test_any_name_stays_text_and_faulty_tags_stay_as_they_are(tmp_path, name, label):
    tags = {"SpecificCharacterSet": "ISO_IR 100", "PatientName": "Müller^Jörg", "PatientSex": "unknown"}
    images = retagged(dicom_slices(**STUDY), **tags, StudyDescription="Körper", LossyImageCompression="01")
    written = write(tmp_path, save_dicom(tmp_path / "ct", images), (HU > 0).astype(np.uint8), {1: name})
    seg, rtstruct = dcmread(written.seg), dcmread(written.rtstruct)
    assert seg.SegmentSequence[0].SegmentLabel == rtstruct.StructureSetROISequence[0].ROIName == label
    for result in (seg, rtstruct):
        assert (result.PatientName, result.PatientSex, result.StudyDescription) == ("Müller^Jörg", "unknown", "Körper")
    assert seg.LossyImageCompression == "01"
    assert np.array_equal(by_dcmqi(written, tmp_path)[0], written.labels)
    for path in (written.seg, written.rtstruct):
        errors = [line for line in run("dciodvfy", path).stderr.splitlines() if "Error" in line]
        assert all("Sex" in line or "contains invalid data values" in line for line in errors), errors


def test_what_cannot_be_referred_to_is_found_by_the_check(tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"ct\.nii is not DICOM"):
        check_source(read_volume(save_nifti(tmp_path / "ct.nii")))
    with pytest.raises(InputError, match="without a series, class or instance UID"):
        check_source(read_volume(save_dicom(tmp_path / "a", dicom_slices(SeriesInstanceUID=None))))
    for file in save_dicom(tmp_path / "c").iterdir():
        file.write_bytes(file.read_bytes().replace(b"\x10\0\x30\0DA", b"\x10\0\x30\0D9"))
    with pytest.raises(InputError, match="damaged PatientBirthDate"):
        check_source(read_volume(tmp_path / "c"))
    volume = read_volume(save_dicom(tmp_path / "b", dicom_slices(StudyInstanceUID="1.2")))
    (warning,) = check_source(volume)
    assert "no Frame of Reference UID" in warning
    monkeypatch.setitem(sys.modules, "highdicom", None)
    with pytest.raises(ResourceError, match="pip install highdicom"):
        check_source(volume)


@pytest.mark.data
def test_a_real_series_with_ragged_structures_comes_back_from_both(tmp_path, data):
    labels = np.array([0, 1, 3, 97], np.uint8)[np.digitize(read_volume(data / "abdomen_dicom").voxels, [-30, 70, 250])]
    labels[..., 2:] = labels[:200] = labels[300:] = labels[:, :230] = labels[:, 300:] = 0
    written = write(tmp_path, data / "abdomen_dicom", labels)
    assert np.array_equal(by_dcmqi(written, tmp_path)[0], labels)
    assert_plastimatch_agrees(written, tmp_path)
    assert_valid(written)
