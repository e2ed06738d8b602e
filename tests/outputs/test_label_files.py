"""Overlapping structures in every output, and labels that come back from other tools."""

import json
import shutil
from pathlib import Path

import highdicom as hd
import nibabel as nib
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import dcmread, uid
from pydicom.sr.codedict import codes
from vista3d_trt import InputError, Vista3d
from vista3d_trt.scripts.outputs.segments import Segment
from vista3d_trt.scripts.volumes.read import read_volume

from ..volumes.scans import AFFINE, HU, LPS, ORIENTATIONS, dicom_slices, reoriented, save_dicom, save_nifti
from .results import with_segments
from .test_pacs import SERIES, STUDY, grid_of, hard_labels, on_grid, run

MODEL = Vista3d()
WHOLE = tuple(slice(0, size) for size in HU.shape)


def cube(start, stop):
    mask = np.zeros(HU.shape, bool)
    mask[start:stop, start:stop, start:stop] = True
    return mask


MASKS = {"liver": cube(2, 12), "hepatic vessel": cube(5, 8), "hepatic tumor": cube(7, 14), "Läsion": cube(9, 10)}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The scan, and the label map of a result whose four structures overlap, with every output beside it."""
    folder = tmp_path_factory.mktemp("layers")
    scan = save_dicom(folder / "ct", dicom_slices(**STUDY))
    empty = MODEL.load_result(scan, np.zeros(HU.shape, np.uint8))
    ids = zip((1, 25, 26, 200), MASKS.items(), strict=True)
    segments = [Segment(label, name, level, WHOLE, mask) for level, (label, (name, mask)) in enumerate(ids)]
    result = with_segments(empty, segments)
    return scan, result.save(folder / "out", ["masks", "statistics", "slicer", "dicom_seg", "rtstruct"])


def assert_whole(result, masks=MASKS):
    assert set(result.names.values()) == set(masks)
    for name, mask in masks.items():
        assert np.array_equal(result.mask(name), mask), name


@pytest.mark.parametrize("name", ["ct_seg.nii.gz", "ct.seg.nrrd", "ct_seg.dcm", "ct_rtstruct.dcm"])
def test_every_structure_comes_back_whole_with_the_inner_one_on_top(saved, name):
    result = MODEL.load_result(saved[0], saved[1].with_name(name))
    assert_whole(result)
    assert np.diagonal(np.diagonal(result.labels))[:14].tolist() == [0, 0, 1, 1, 1, 25, 25, 26, 26, 200, *[26] * 4]


def test_other_programs_read_every_structure_whole(saved, tmp_path):
    folder, volume = saved[1].parent, MODEL.load_result(*saved).volume
    rows = json.loads((folder / "ct_statistics.json").read_text())["structures"]
    for row, mask in zip(rows, MASKS.values(), strict=True):
        assert (row["voxels"], row["mean_hu"]) == (mask.sum(), pytest.approx(HU[mask].mean()))
    assert np.array_equal(nib.load(folder / "ct_masks/liver.nii.gz").dataobj, MASKS["liver"])

    layers, header = nrrd.read(str(folder / "ct.seg.nrrd"))
    assert header["kinds"][0] == "list"
    assert dcmread(folder / "ct_seg.dcm").SegmentsOverlap == "YES"
    assert (
        run("segimage2itkimage", "--inputDICOM", folder / "ct_seg.dcm", "--outputDirectory", tmp_path).returncode == 0
    )
    for index, mask in enumerate(MASKS.values()):
        layer, value = (int(header[f"Segment{index}_{key}"]) for key in ("Layer", "LabelValue"))
        assert np.array_equal(layers[layer] == value, mask)
        assert np.array_equal(on_grid(tmp_path / f"{index + 1}.nrrd", volume) > 0, mask), "by dcmqi"


def test_an_edited_label_map_keeps_what_lies_under_its_inner_structures(saved, tmp_path):
    label_map = Path(shutil.copytree(saved[1].parent, tmp_path / "ct")) / saved[1].name
    image = nib.load(label_map)
    labels = np.asarray(image.dataobj).copy()
    labels[11, 11, 11], labels[10, 10, 10] = 0, 1
    nib.save(nib.Nifti1Image(*reoriented(labels, ORIENTATIONS[29], image.affine)), label_map)
    edited = {"liver": MASKS["liver"] & ~cube(11, 12), "hepatic tumor": cube(7, 14) & ~cube(11, 12) & ~cube(10, 11)}
    assert_whole(MODEL.load_result(saved[0], label_map), MASKS | edited)

    label_map.with_name("ct_seg.overlap.seg.nrrd").unlink()
    with pytest.raises(InputError, match=r"overlap\.seg\.nrrd is missing"):
        MODEL.load_result(saved[0], label_map)


def test_a_result_that_was_set_aside_stays_whole(saved, tmp_path):
    shutil.copytree(saved[1].parent, tmp_path / "ct")
    MODEL.load_result(saved[0], cube(0, 3)).save(tmp_path)
    assert_whole(MODEL.load_result(saved[0], tmp_path / "ct/ct_seg.kept-1.nii.gz"))


def slicer_file(path, layers, segments, corner=(0, 0, 0)):
    lps = LPS @ AFFINE
    header = {"space": "left-posterior-superior", "space origin": nib.affines.apply_affine(lps, corner)}
    header["space directions"] = lps[:3, :3].T if layers.ndim == 3 else np.vstack([[np.nan] * 3, lps[:3, :3].T])
    header |= {f"Segment{n}_{key}": str(value) for n, each in enumerate(segments) for key, value in each.items()}
    nrrd.write(str(path), layers.astype(np.uint8), header)
    return path


@pytest.mark.parametrize("modern", [True, False])
def test_slicers_layers_may_share_a_value_and_cover_only_their_extent(tmp_path, modern):
    masks = {"scar": cube(4, 6), "Spleen": cube(3, 9)}
    segments = [{"Name": name} | ({"Layer": n, "LabelValue": 1} if modern else {}) for n, name in enumerate(masks)]
    layers = np.stack(list(masks.values()))[:, 3:9, 2:9, 1:9]
    scan = save_dicom(tmp_path / "ct", dicom_slices(**STUDY))
    result = MODEL.load_result(scan, slicer_file(tmp_path / "a.seg.nrrd", layers, segments, (3, 2, 1)))
    assert_whole(result, masks)
    assert result.names[result.labels[4, 4, 4]] == "scar"
    written = dcmread(result.save(tmp_path, "dicom_seg").with_name("ct_seg.dcm")).SegmentSequence
    assert [each.SegmentedPropertyTypeCodeSequence[0].CodeMeaning for each in written] == ["Tissue", "Spleen"]


@pytest.mark.parametrize(("corner", "message"), [((3.5, 0, 0), "another place"), ((-1, 0, 0), "outside")])
def test_a_slicer_file_that_is_off_the_scans_voxels_is_refused(tmp_path, corner, message):
    path = slicer_file(tmp_path / "a.seg.nrrd", np.ones((3, 3, 3)), [{"Name": "liver", "LabelValue": 1}], corner)
    with pytest.raises(InputError, match=message):
        MODEL.load_result(HU, path, affine=AFFINE)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="truncated"):
        MODEL.load_result(HU, path, affine=AFFINE)


@pytest.mark.parametrize("kind", SERIES)
def test_both_dicom_outputs_come_back_on_any_series(tmp_path, kind):
    scan = save_dicom(tmp_path / "ct", SERIES[kind]())
    volume = read_volume(scan)
    result = MODEL.load_result(scan, hard_labels(volume.voxels.shape))
    folder = result.save(tmp_path / "out", ["dicom_seg", "rtstruct"]).parent
    planes = list(volume.source.planes)
    for name in ("ct_seg.dcm", "ct_rtstruct.dcm"):
        back = MODEL.load_result(scan, folder / name)
        assert back.names == result.names and np.array_equal(back.labels[..., planes], result.labels[..., planes])


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_a_segmentation_by_highdicom_is_read(saved, tmp_path, kind):
    images = sorted(map(dcmread, saved[0].iterdir()), key=lambda image: image.ImagePositionPatient[2])
    for image in images:
        image.ReferringPhysicianName = ""
    masks = {"scar": cube(0, 2), "spleen": cube(3, 9)}
    tissue = codes.SCT.Tissue
    described = [hd.seg.SegmentDescription(n, name, tissue, tissue, "MANUAL") for n, name in enumerate(masks, start=1)]
    pixels = np.stack([mask.T for mask in masks.values()], axis=-1).astype(np.uint8)
    identity = uid.generate_uid(), 2, uid.generate_uid(), 1, "maker", "model", "1", "1"
    hd.seg.Segmentation(images, pixels, kind, described, *identity).save_as(tmp_path / "viewer")
    result = MODEL.load_result(saved[0], tmp_path / "viewer")
    assert_whole(result, masks)
    assert result.names == {3: "spleen", 200: "scar"}


def test_a_structure_set_by_plastimatch_is_read_with_its_holes(saved, tmp_path):
    ring = cube(2, 12)
    ring[5:9, 5:9] = False
    image = sitk.GetImageFromArray(ring.T.astype(np.uint8))
    image.CopyInformation(grid_of(MODEL.load_result(*saved).volume))
    (tmp_path / "masks").mkdir()
    sitk.WriteImage(image, tmp_path / "masks/ring.mha")
    options = "--input-prefix", tmp_path / "masks", "--referenced-ct", saved[0], "--output-dicom", tmp_path / "rt"
    assert run("plastimatch", "convert", *options).returncode == 0
    assert_whole(MODEL.load_result(saved[0], next((tmp_path / "rt").glob("rtss*"))), {"ring": ring})


@pytest.mark.parametrize("name", ["ct_seg.dcm", "ct_rtstruct.dcm"])
def test_dicom_labels_of_another_patient_or_cut_short_are_refused(saved, tmp_path, name):
    other = save_dicom(tmp_path / "other", dicom_slices(**STUDY | {"FrameOfReferenceUID": uid.generate_uid()}))
    with pytest.raises(InputError, match="another patient or frame of reference"):
        MODEL.load_result(other, saved[1].with_name(name))
    content = saved[1].with_name(name).read_bytes()
    for share in (0.3, 0.6, 0.85):
        (tmp_path / name).write_bytes(content[: int(share * len(content))])
        with pytest.raises(InputError, match=name):
            MODEL.load_result(saved[0], tmp_path / name)


def test_names_come_from_a_header_or_an_option_and_never_from_a_guess(study):
    scan, labels = save_nifti(Path("ct.nii.gz")), save_nifti(Path("theirs.nii.gz"), cube(2, 5).astype(np.uint8))
    study.run(f"export {scan} {labels} --outputs masks", status=1)
    assert "Give --names" in study.err and not Path("prediction").exists()
    study.run(f"export {scan} {labels} --outputs masks --names totalsegmentator")
    assert Path("prediction/ct/ct_masks/spleen.nii.gz").is_file()

    image = nib.Nifti1Image(cube(2, 5).astype(np.uint8) + cube(4, 7), AFFINE)
    table = b'<LabelTable><Label Key="1" Red="1"><![CDATA[kidney_left]]></Label></LabelTable>'
    image.header.extensions.append(nib.nifti1.Nifti1Extension(0, table))
    nib.save(image, labels)
    result = MODEL.load_result(scan, labels)
    assert result.names == {1: "kidney_left", 2: "class 2"} and "no name" in result.warnings[0]
    assert "calls label 1 'kidney_left'" in MODEL.load_result(scan, labels, names="vista3d").warnings[0]


def test_the_first_releases_results_keep_their_names():
    cohort = Path(__file__).parents[1] / "release" / "cohort"
    result = MODEL.load_result(cohort / "scans/site_a/ct.nii.gz", cohort / "out/site_a/ct/ct_seg.nii.gz")
    assert result.names == {1: "liver", 3: "spleen"}
    assert np.array_equal(result.mask("spleen"), nib.load(cohort / "out/site_a/ct/ct_masks/spleen.nii.gz").dataobj)


def test_a_slicer_file_cannot_point_at_another_file_or_declare_endless_voxels(tmp_path):
    path = slicer_file(tmp_path / "a.seg.nrrd", np.ones((3, 3, 3)), [{"Name": "liver", "LabelValue": 1}])
    content = path.read_bytes()
    for old, new, message in (
        (b"encoding:", b"data file: a.seg.nrrd\nencoding:", "its own voxels"),
        (b"sizes: 3 3 3", b"sizes: 3000 3000 3000", "declares"),
    ):
        path.write_bytes(content.replace(old, new))
        with pytest.raises(InputError, match=message):
            MODEL.load_result(HU, path, affine=AFFINE)
