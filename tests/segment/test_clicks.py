"""What clicks mean, with a stand-in for the click head whose right answer is plain: the bright voxels."""

import nibabel as nib
import numpy as np
import pytest
import torch
from vista3d_trt.scripts.anatomy.prompts import Clicks
from vista3d_trt.scripts.common.errors import Vista3dError
from vista3d_trt.scripts.config.settings import ModelSettings
from vista3d_trt.scripts.segment.points import Point, place_windows
from vista3d_trt.scripts.segment.segmenter import Prior, Segmenter
from vista3d_trt.scripts.volumes.label_map import LabelMap
from vista3d_trt.scripts.volumes.read import read_volume

from tests.clicks import stand_in_head
from tests.networks import SMALL, shared_network

SHAPE = (48, 16, 16)
BLOBS = {"corner": np.s_[0:3, 0:3, 0:3], "near": np.s_[7:10, 7:10, 7:10], "far": np.s_[38:42, 6:9, 6:9]}
CORNER, NEAR, FAR = (0, 0, 0), (8, 8, 8), (40, 7, 7)


def mask_of(*names):
    mask = np.zeros(SHAPE, np.uint8)
    for name in names:
        mask[BLOBS[name]] = 1
    return mask


def opened(path, pipeline="research"):
    nib.save(nib.Nifti1Image(mask_of(*BLOBS).astype(np.int16) * 1900 - 1000, np.diag([1.5, 1.5, 1.5, 1])), path)
    segmenter = Segmenter(
        ModelSettings(architecture=SMALL, trt=False, device="cpu", patch_size=(16, 16, 16), pipeline=pipeline),
        shared_network(),
    )
    return segmenter, segmenter.prepare(read_volume(path))


@pytest.fixture
def seen(monkeypatch):
    """The points that each window was given."""
    windows = []

    def head(image, points, prompt_class):
        windows.append([point.place for point in points])
        return image - 0.5

    stand_in_head(monkeypatch, head)
    return windows


@pytest.fixture
def click(tmp_path, seen):
    segmenter, scan = opened(tmp_path / "scan.nii")
    logits = None

    def click(points, labels, start=0):
        nonlocal logits
        made = segmenter.click(scan, Clicks(points, labels), Prior(logits, start) if start else None)
        logits = made.logits
        segmenter.forget()
        return made.labels.numpy()

    return click


def test_only_the_clicked_piece_survives(click):
    assert np.array_equal(click((NEAR,), (1,)), mask_of("near"))
    assert not click((NEAR,), (0,)).any()


def test_a_click_on_a_windows_first_plane_counts(click, seen):
    assert np.array_equal(click((CORNER,), (1,)), mask_of("corner"))
    assert seen == [[(0, 0, 0)]]


def test_a_window_sees_every_point_inside_it_and_no_ignored_one(click, seen):
    assert np.array_equal(click((NEAR, CORNER, FAR, (9, 9, 9)), (1, 1, 1, -1)), mask_of(*BLOBS))
    assert [len(points) for points in seen] == [2, 1], "the first two points share a window"


def test_a_further_click_reaches_new_ground_and_keeps_the_rest(click, seen):
    click((NEAR,), (1,))
    assert np.array_equal(click((NEAR, FAR), (1, 1), start=1), mask_of("near", "far"))
    assert len(seen) == 2


def test_with_a_base_a_point_well_inside_an_earlier_window_shares_it(tmp_path, seen):
    segmenter, scan = opened(tmp_path / "scan.nii")
    base, points = LabelMap.of(np.zeros(SHAPE, np.uint8)), [(20, 8, 8), (24, 2, 14), (16, 8, 8), (25, 8, 8), FAR]
    heads = []
    for count in range(1, 6):
        seen.clear()
        made = segmenter.click(scan, Clicks(tuple(points[:count]), (1,) * count), base)
        heads.append(len(seen))
    assert heads == [1, 1, 1, 2, 1], "the fourth point is too near a face, and both its windows see it"
    assert np.array_equal(made.labels, mask_of("far"))
    segmenter.forget()
    seen.clear()
    segmenter.click(scan, Clicks(tuple(points), (1,) * 5))
    assert len(seen) == 5, "without a base, each point has its window, as upstream"


@pytest.mark.parametrize("seed", range(20))
def test_a_shared_window_reaches_a_quarter_of_its_side_past_each_point(seed):
    rng = np.random.default_rng(seed)
    shape, patch = rng.integers(32, 80, 3), np.array([32, 16, 24])
    places = rng.uniform(0, shape - 1, (12, 3))
    boxes = place_windows([Point(tuple(place), 1) for place in places], shape, patch, share=True)
    starts = np.array([[span.start for span in box] for box in boxes])
    for voxel in places.astype(int):
        low, high = np.maximum(voxel - patch // 4, 0), np.minimum(voxel + patch // 4, shape)
        assert ((starts <= low) & (high <= starts + patch)).all(axis=1).any()


def test_a_class_with_clicks_is_whole_outside_the_click_windows(tmp_path):
    segmenter, scan = opened(tmp_path / "scan.nii")
    alone = segmenter.label(scan, [3]).labels
    clicked = segmenter.click(scan, Clicks((NEAR,), (1,), class_id=3)).labels
    assert alone[16:].any()
    assert torch.equal(clicked[16:], alone[16:])
    assert set(clicked.unique().tolist()) <= {0, 3}


def test_a_point_in_the_cropped_part_is_refused(tmp_path, monkeypatch):
    monkeypatch.delitem(BLOBS, "far")
    segmenter, scan = opened(tmp_path / "scan.nii", "zoo")
    with pytest.raises(Vista3dError, match=r"\[40, 7, 7\].*cropped"):
        segmenter.click(scan, Clicks((FAR,), (1,)))
