"""An open scan's clicks. For their meaning, a stand-in head marks the voxels as bright as an inside point."""

import nibabel as nib
import numpy as np
import pytest
import torch
from scipy import ndimage
from vista3d_trt import InputError, Vista3d

from tests.clicks import stand_in_head
from tests.networks import save_scan
from tests.verbs import SHAPE, demo_model, json_in, small_model, small_settings

# Flipped, and twice as fine as the working grid.
AFFINE = np.diag([-0.75, 0.75, 1.5, 1])
BOXES = {"organ": np.s_[10:40, 10:40, 4:20], "spot": np.s_[20:28, 20:28, 8:12], "other": np.s_[100:116, 10:30, 4:12]}
ORGAN, SPOT, OTHER = (14, 14, 6), (24, 24, 10), (108, 20, 8)


def painted(**values):
    array = np.zeros((129, 49, 24), np.int16)
    for name, value in values.items():
        array[BOXES[name]] = value
    return array


def near(result, expected):
    """Equal but for the voxels on a face, which the working grid cannot place."""
    plain = ndimage.minimum_filter(expected, (5, 5, 1)) == ndimage.maximum_filter(expected, (5, 5, 1))
    return np.array_equal(result.labels[plain], expected[plain])


@pytest.fixture
def runs(monkeypatch):
    def embedded():
        counts["features"] += 1

    def head(image, points, prompt_class):
        counts["heads"] += 1
        counts["prompt"] = prompt_class, [point.label for point in points]
        logits = torch.full(image.shape, -1.0)
        for point in points:
            if point.label in (1, 3):
                logits[(image - image[point.voxel(logits.shape)]).abs() < 0.08] = 1
        return logits

    counts = {"features": 0, "heads": 0}
    stand_in_head(monkeypatch, head, embedded)
    return counts


@pytest.fixture
def scan(runs):
    return demo_model().open(painted(organ=1000, spot=1400, other=1000) - 900, affine=AFFINE)


def test_a_click_depends_on_its_arguments_alone_and_equals_infer(tmp_path):
    path, points = save_scan(tmp_path / "ct.nii", SHAPE), [(4, 9, 4), (15, 6, 19), (9, 9, 9)]
    scan = Vista3d(**small_settings(tmp_path)).open(path)
    seen = set()
    for structure in (None, "spleen"):
        first = [scan.click(points[:1], points[1:count], structure).labels for count in (1, 2, 3)]
        seen |= {labels.tobytes() for labels in first}
        for count in (3, 1, 2):
            assert np.array_equal(scan.click(points[:1], points[1:count], structure).labels, first[count - 1])
            fresh = small_model(tmp_path).infer(path, points[:count], [1, 0, 0][:count], structure)
            assert np.array_equal(fresh[0], first[count - 1])
    assert len(seen) > 2


def test_a_further_click_runs_only_the_windows_that_it_changes(scan, runs):
    scan.click([ORGAN])
    assert near(scan.click([ORGAN, OTHER]), painted(organ=1, spot=0, other=1))
    scan.click([ORGAN])
    assert (runs["features"], runs["heads"]) == (2, 2)
    scan.click([ORGAN, OTHER], [(104, 44, 20)])
    assert (runs["features"], runs["heads"]) == (2, 3), "the new point shares the window at the edge"


def test_clicks_add_and_remove_pieces_of_one_structure_and_keep_the_others(scan):
    base = painted(organ=1, spot=6)
    grown = scan.click([OTHER], structure="liver", base=base)
    assert near(grown, painted(organ=1, spot=6, other=1))
    assert np.array_equal(grown.labels[:90], base[:90]) and grown.names == {1: "liver", 6: "aorta"}
    assert grown.layers.maps[0].values.size < base.size / 10
    assert np.array_equal(scan.click([], [OTHER], 1, grown).labels, base)
    assert np.array_equal(scan.click([], [ORGAN], "liver", base).labels, painted(spot=6))
    assert np.array_equal(scan.click([], [], "liver", base).labels, base)


def test_a_structure_takes_voxels_only_from_one_that_was_clicked(scan):
    base = painted(organ=0)
    base[30:40, 10:40, 4:20] = 3
    assert np.array_equal(scan.click([ORGAN], structure="liver", base=base).labels == 3, base == 3)
    assert near(scan.click([SPOT], structure="hepatic tumor", base=painted(organ=1)), painted(organ=1, spot=26))


def test_a_new_name_gets_a_free_id_and_keeps_it_through_a_file(scan, runs, tmp_path):
    first = scan.click([SPOT], structure="Läsion A", base=painted(organ=1))
    assert first.names == {1: "liver", 200: "Läsion A"} and runs["prompt"] == (200, [1])
    saved = first.save(tmp_path)
    assert "base" in json_in(saved.with_name("image_seg.json"))["settings"]
    second = scan.click([OTHER], structure="node", base=saved)
    assert near(second, painted(organ=1, spot=200, other=201)) and second.names[200] == "Läsion A"
    assert not scan.click([], [SPOT], "läsion a", second).mask("Läsion A").any()
    assert scan.click([SPOT], structure="lesion").names == {200: "lesion"}
    assert scan.click([OTHER], structure="liver", base=scan.click([SPOT])).names == {1: "clicked object", 200: "liver"}
    assert "nearest are: liver" in scan.click([SPOT], structure="livr").warnings[0]


def test_slicers_own_names_are_read_from_its_file(scan, tmp_path):
    saved = scan.click([SPOT], structure="node", base=painted(organ=1)).save(tmp_path, "slicer")
    assert scan.click(base=saved.with_name("image.seg.nrrd"), structure=1).names == {1: "liver", 200: "node"}


def test_special_classes_get_their_own_click_labels_and_wide_ids_wide_labels(scan, runs):
    scan.click([SPOT], [ORGAN], "hepatic tumor", painted(organ=1))
    assert runs["prompt"] == (None, [3, 2])
    assert near(scan.click([SPOT], structure=300, base=painted(organ=1)), painted(organ=1, spot=300))
    assert np.array_equal(scan.click([], [ORGAN], 300, painted(organ=44)).labels, painted(organ=44)), "300 - 256"
    highest = painted(organ=1, other=2).astype(np.uint16) * 30_000
    assert near(scan.click([SPOT], [OTHER], 60_000, highest), np.where(painted(spot=1), 60_000, highest % 60_000))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inside": [(129, 0, 0)]}, "outside the scan"),
        ({"inside": [(np.nan, 0, 0)]}, "outside the scan"),
        ({"inside": [(1, 2)]}, "inside must be voxel indices"),
        ({"outside": "here"}, "outside must be voxel indices"),
        ({"structure": "kidney"}, "is a group"),
        ({"structure": "ribs"}, "is a group"),
        ({"structure": " "}, "printable"),
        ({"structure": 0}, "an id from 1"),
        ({"base": np.zeros((4, 4, 4))}, "4 x 4 x 4 voxels"),
        ({"base": nib.Nifti1Image(painted(), AFFINE)}, "from a Nifti1Image"),
    ],
)
def test_a_bad_click_is_refused(scan, arguments, message):
    with pytest.raises(InputError, match=message):
        scan.click(**{"inside": [ORGAN]} | arguments)


def test_another_scans_result_is_no_base(scan):
    other = demo_model().open(painted(organ=1000) - 900, affine=np.abs(AFFINE)).click([ORGAN])
    with pytest.raises(InputError, match="another place"):
        scan.click([ORGAN], base=other)


def test_a_base_for_another_scan_on_the_same_grid_is_refused(scan):
    model = demo_model()
    same, other = (model.open(voxels, affine=AFFINE) for voxels in (scan.volume.voxels, painted(organ=1000) - 900))
    assert not scan.click([OTHER], (), "liver", same.click([ORGAN])).warnings
    with pytest.raises(InputError, match="another scan"):
        scan.click([OTHER], (), "liver", other.click([ORGAN]))


def test_what_was_said_about_a_base_when_it_was_read_is_passed_on_once(scan):
    first = scan.click([OTHER], (), "liver", painted(organ=1, spot=400))
    assert len(first.warnings) == 1 and "have no name" in first.warnings[0]
    assert not scan.click([OTHER], (), "liver", first).warnings
