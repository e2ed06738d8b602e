"""The full-size network with seeded weights, against pipelines made of MONAI's own transforms and inferers."""

import nibabel as nib
import numpy as np
import pytest
import torch
from vista3d_trt.scripts.anatomy.prompts import Clicks
from vista3d_trt.scripts.config.settings import ModelSettings
from vista3d_trt.scripts.demo.phantom import make_phantom
from vista3d_trt.scripts.segment.segmenter import Prior, Segmenter
from vista3d_trt.scripts.volumes.read import read_volume

from benchmarks.stock import EVERYTHING, Stock
from tests.networks import FULL, agreement, shared_network

pytestmark = pytest.mark.filterwarnings("ignore:.*non-tuple sequence")

PATCH = (32, 32, 32)
CROPS = {
    # 3 mm voxels, upsampled: two windows on each of two axes, and a short third axis.
    "abdomen": ("abdomen_ct", np.s_[40:60, 40:52, 30:51], (1, 1, 1)),
    # Stored LPS, so two axes are flipped: three windows along the first.
    "chest": ("chest_ct", np.s_[30:80, 40:72, 40:70], (1, 1, 1)),
    "unequal spacing": ("chest_ct", np.s_[20:90, 40:80, 50:64], (0.5, 0.7, 2.0)),
    "shorter than a window": ("abdomen_ct", np.s_[40:56, 40:52, 30:37], (1, 1, 1)),
    "edge of the body": ("abdomen_ct", np.s_[50:66, 72:101, 50:66], (1, -1, 1)),
}


def generated(scan):
    """Where the example scans are absent: a phantom with that scan's voxel size and axes."""
    spacing, signs = {"abdomen_ct": (3.0, (1, 1, 1)), "chest_ct": (1.5, (-1, -1, 1))}[scan]
    hu, _, _ = make_phantom(0, (100, 101, 80))
    return nib.Nifti1Image(hu, np.diag([*np.multiply(signs, spacing), 1]))


@pytest.fixture
def crop(data, tmp_path):
    def save(name):
        scan, box, stretch = CROPS[name]
        cut = (nib.load(data / f"{scan}.nii.gz") if data.is_dir() else generated(scan)).slicer[box]
        nib.save(nib.Nifti1Image(np.asarray(cut.dataobj), cut.affine * [*stretch, 1]), tmp_path / "crop.nii.gz")
        return tmp_path / "crop.nii.gz"

    return save


def both(path, pipeline="research"):
    overlap = 0.625 if pipeline == "research" else 0.25
    settings = ModelSettings(trt=False, device="cpu", patch_size=PATCH, pipeline=pipeline, overlap=overlap)
    ours, stock = Segmenter(settings, shared_network(FULL)), Stock(shared_network(FULL), "cpu", False, PATCH, pipeline)
    return ours, ours.prepare(read_volume(path)), stock, stock.prepare(path)


def assert_agrees(result, expected):
    expected = expected.as_tensor()[0].nan_to_num().numpy()
    assert np.unique(expected, return_counts=True)[1].max() < 0.99 * expected.size, "the reference is too plain to tell"
    assert agreement(result.labels.numpy(), expected) >= 0.999


@pytest.mark.parametrize(
    ("name", "pipeline", "ids"),
    [
        ("abdomen", "research", EVERYTHING),
        ("chest", "research", EVERYTHING),
        ("unequal spacing", "research", EVERYTHING),
        ("unequal spacing", "research", [3, 5, 14]),
        ("unequal spacing", "research", [1]),
        ("edge of the body", "zoo", EVERYTHING),
        ("shorter than a window", "zoo", EVERYTHING),
        ("shorter than a window", "ctmr", EVERYTHING),
        ("edge of the body", "ctmr", list(range(214, 346))),
    ],
    ids=lambda value: f"{len(value)} classes" if isinstance(value, list) else value,
)
def test_classes(crop, name, pipeline, ids):
    ours, scan, stock, image = both(crop(name), pipeline)
    result = ours.label(scan, ids)
    assert_agrees(result, stock.labels(image, stock.class_logits(image, ids), label_prompt=torch.tensor(ids)))
    assert result.labels.dtype == (torch.uint16 if pipeline == "ctmr" else torch.uint8)


def inside_the_mask(stock, image, points, labels):
    """Moves the first point until MONAI's mask holds it: seeded weights pay a click little heed."""
    for shift in range(12):
        moved = ((points[0][0] + shift, *points[0][1:]), *points[1:])
        logits, prompt = stock.click_logits(image, moved, labels)
        expected = stock.labels(image, logits, **prompt)
        if expected.nan_to_num().mean() > 0.01:
            return moved, expected
    raise AssertionError("no click gave a mask")


@pytest.mark.parametrize(("pipeline", "labels", "x"), [("research", (1, 0, 1), 23), ("zoo", (3, 2, 3), 24)])
def test_clicks(crop, pipeline, labels, x):
    ours, scan, stock, image = both(crop("unequal spacing"), pipeline)
    points, expected = inside_the_mask(stock, image, ((x, 17, 5), (41, 22, 8), (33, 9, 10)), labels)
    assert_agrees(ours.click(scan, Clicks(points, labels)), expected)


def test_a_class_with_clicks_and_then_a_further_click(crop):
    ours, scan, stock, image = both(crop("chest"))
    logits = stock.class_logits(image, [1])
    alone = stock.labels(image, logits.clone(), label_prompt=torch.tensor([1]))
    points, labels = ((9, 14, 11), (30, 20, 17)), (1, 0)
    previous = None
    for count in (1, 2):
        logits, _ = stock.click_logits(image, points[:count], labels[:count], prev_mask=logits, point_start=count - 1)
        expected = stock.labels(image, logits.clone(), label_prompt=torch.tensor([1]))
        made = ours.click(scan, Clicks(points[:count], labels[:count], class_id=1), previous)
        assert_agrees(made, expected)
        previous = Prior(made.logits, count)
    assert agreement(expected, alone) < 0.99, "the clicks changed too little to tell"
