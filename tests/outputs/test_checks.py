"""Checks of the anatomy, the removal of islands, and meshes."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import trimesh
from scipy import ndimage
from vista3d_trt import Vista3d
from vista3d_trt.scripts.anatomy.classes import EVERYTHING, class_name
from vista3d_trt.scripts.demo.phantom import ORGANS, make_phantom
from vista3d_trt.scripts.outputs.checks import check_anatomy
from vista3d_trt.scripts.outputs.pieces import find_pieces, locate_labels
from vista3d_trt.scripts.outputs.segments import default_colour

from tests.study import record
from tests.verbs import labels_in
from tests.volumes.scans import ORIENTATIONS, reoriented, turned

NAMES = {class_id: class_name(class_id) for class_id in EVERYTHING["CT_BODY"]}
HU, PHANTOM, AFFINE = make_phantom(0, (52, 42, 30), (3.2, 3.2, 4.0))


@pytest.fixture(scope="module")
def abdomen(data):
    image = nib.load(data / "abdomen_labels.nii.gz")
    return np.asarray(image.dataobj).astype(np.uint8), image.affine


def swapped(labels, first, second):
    return np.where(labels == first, second, np.where(labels == second, first, labels))


@pytest.mark.data
@pytest.mark.parametrize("zoom", [1, 2])
def test_a_real_abdomen_raises_only_what_is_true_of_it_however_it_is_stored(abdomen, zoom):
    labels, affine = abdomen
    assert sorted(np.bincount(ndimage.label(labels == 4, np.ones((3, 3, 3)))[0].ravel())[1:])[-2] > 300
    fine = labels.repeat(zoom, 0).repeat(zoom, 1), affine @ np.diag([1 / zoom, 1 / zoom, 1, 1])
    for orientation in ORIENTATIONS[::13]:
        (finding,) = check_anatomy(*reoriented(fine[0], orientation, fine[1]), NAMES)
        assert finding.startswith("Pancreas is in 2 pieces")


@pytest.mark.data
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda labels: labels[::-1], "mirrored left to right: liver lies to the left of spleen"),
        (lambda labels: labels[:, ::-1], "turned front to back"),
        (lambda labels: labels[:, :, ::-1], "upside down"),
        (lambda labels: swapped(labels, 35, 36), "out of sequence: vertebrae L2 lies below vertebrae L3."),
        (lambda labels: swapped(labels, 5, 14), "unusual order: right kidney lies to the left of"),
        (lambda labels: labels * (labels != 35), "gap: no voxel of vertebrae L3."),
    ],
)
def test_a_fault_in_a_real_abdomen_is_caught(abdomen, fault, words):
    assert words in check_anatomy(fault(abdomen[0]), abdomen[1], NAMES)[0]


def test_findings_follow_the_names_and_enter_the_record(tmp_path, caplog):
    assert Vista3d().load_result(HU, PHANTOM, affine=AFFINE).findings == ()
    renumbered = np.searchsorted([0, *ORGANS], PHANTOM)
    names = dict(enumerate(ORGANS.values(), start=1))
    mirrored = Vista3d().load_result(HU[::-1], renumbered[::-1], affine=AFFINE, names=names)
    (finding,) = record(mirrored.save(tmp_path).with_suffix("").with_suffix(".json"))["findings"]
    assert "mirrored" in finding and finding in caplog.text


def test_stray_voxels_at_the_edge_cut_nothing_off_and_cleaning_removes_only_them():
    labels = PHANTOM.copy()
    labels[:2, :3, :2] = 5
    labels[-1, -1, 5] = labels[-1, 0, 5] = 26
    labels[30:34, 20:24, 18:22] = 26
    result = Vista3d().load_result(HU, labels, affine=AFFINE)
    assert [row["name"] for row in result.statistics() if row["touches_edge"]] == ["aorta"]
    cleaned = result.cleaned()
    assert cleaned.removed_voxels == {5: 12} and np.array_equal(cleaned.mask(5), PHANTOM == 5)
    assert np.array_equal(cleaned.mask(26), labels == 26) and np.array_equal(result.labels, labels)


def test_cleaning_is_off_by_default_and_the_record_counts_what_went(study):
    study.run(f"segment {study.scan('in/ct.nii.gz').parent} --classes liver,spleen,aorta")
    before = labels_in("prediction/ct/ct_seg.nii.gz")
    assert "removed_voxels" not in record("prediction/ct/ct_seg.json")
    study.run("segment in --classes liver,spleen,aorta --clean")
    after = labels_in("prediction/ct/ct_seg.nii.gz")
    assert 0 < sum(record("prediction/ct/ct_seg.json")["removed_voxels"].values()) == (before != after).sum()
    assert not after[before != after].any()


@pytest.mark.parametrize("seed", range(40))
def test_pieces_and_boxes_equal_scipys(seed):
    rng = np.random.default_rng(seed)
    share = seed % 5 / 10
    labels = rng.choice(np.array([0, 1, 300], np.uint16), rng.integers(1, 12, 3), p=[1 - 2 * share, share, share])
    boxes = ndimage.find_objects(labels)
    expected = {n: ((labels == n).sum(), box) for n, box in enumerate(boxes, start=1) if box}
    assert locate_labels(labels) == expected
    pieces = find_pieces(labels)
    for label in expected:
        numbers, _ = ndimage.label(labels == label, np.ones((3, 3, 3)))
        assert pieces.sizes[pieces.of(label)].tolist() == sorted(np.bincount(numbers.ravel())[1:], reverse=True)
        for number in pieces.of(label):
            piece = pieces.numbers == number
            assert np.array_equal(piece, numbers == numbers[piece][0])
            assert np.allclose(pieces.centres[number], ndimage.center_of_mass(piece))
            faces = [(axis, end) for axis in range(3) for end in (0, -1)]
            assert [pieces.reaches(number, *face) for face in faces] == [piece.take(e, a).any() for a, e in faces]
    assert np.array_equal(pieces.class_ids[pieces.numbers], labels)


@pytest.mark.parametrize("flip", [1, -1])
def test_meshes_are_closed_smooth_coloured_and_lie_on_their_structures(tmp_path, flip):
    labels = PHANTOM.copy()
    labels[3, 3, 3] = labels[4, 4, 3] = 26
    result = Vista3d().load_result(HU, labels, affine=turned(AFFINE, 0.3, 0, 1) @ np.diag([flip, 1, 1, 1]), name="ct")
    folder = result.save(tmp_path, ["meshes"]).parent
    scene = trimesh.load(folder / "ct_meshes.glb")
    shapes = sitk.LabelShapeStatisticsImageFilter()
    shapes.Execute(result.to_sitk())
    assert set(scene.geometry) == set(result.names.values())
    for class_id, name in result.names.items():
        mesh = trimesh.load(folder / "ct_meshes" / f"{name.replace(' ', '_')}.stl")
        assert mesh.is_volume and np.allclose(mesh.bounds, scene.geometry[name].bounds, atol=1e-3)
        assert np.allclose(mesh.center_mass, shapes.GetCentroid(class_id), atol=1), "in ITK's LPS millimetres"
        assert tuple(scene.geometry[name].visual.material.baseColorFactor[:3]) == default_colour(class_id)
        if class_id != 26:
            assert mesh.volume == pytest.approx(shapes.GetPhysicalSize(class_id), rel=0.1)
            assert np.degrees(np.percentile(mesh.face_adjacency_angles, 90)) < 35, "the steps of the voxels are gone"
