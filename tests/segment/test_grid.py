import nibabel as nib
import numpy as np
import pytest
import torch
from monai import transforms as t
from monai.data import MetaTensor
from monai.data.utils import compute_shape_offset, zoom_affine
from monai.networks.utils import normalize_transform
from scipy.spatial.transform import Rotation
from vista3d_trt.scripts.common.errors import Vista3dError
from vista3d_trt.scripts.config.settings import EditedTransforms, ModelSettings
from vista3d_trt.scripts.segment import resample
from vista3d_trt.scripts.segment.geometry import covering_grid
from vista3d_trt.scripts.segment.grid import prepare, rehearse
from vista3d_trt.scripts.verify.stock import preparation
from vista3d_trt.scripts.volumes.read import read_volume

from benchmarks.stock import Stock
from tests.networks import agreement, save_scan

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def random_scan(path, seed):
    """Any axis order and flips. Some spacings put voxels midway; some scans are sheared, and oblique too."""
    rng = np.random.default_rng(seed)
    axes = np.eye(3)[rng.permutation(3)] * rng.choice([-1, 1], 3)
    axes = axes * rng.choice([0.5, 0.75, 0.8, 1.25, 1.5, 1.5004, 2.25, 3.0, 5.0], 3)
    if seed % 3 == 1:
        axes = Rotation.from_rotvec(rng.uniform(-0.3, 0.3, 3)).as_matrix() @ axes
    if seed % 3 == 1 or seed % 6 == 2:
        axes[:, 2] += 0.2 * axes[:, 1] * np.linalg.norm(axes[:, 2]) / np.linalg.norm(axes[:, 1])
    affine = nib.affines.from_matvec(axes, rng.uniform(-300, 300, 3))
    save_scan(path, rng.integers(9, 40, 3).tolist(), affine, seed)
    image = nib.load(path)
    hu = np.asarray(image.dataobj).copy()
    hu[: hu.shape[0] // 2] = -1000  # Something for the crop to cut.
    nib.save(nib.Nifti1Image(hu, image.affine), path)
    return path


def assert_same_both_ways(path, stock, settings, device=CPU):
    expected = stock.prepare(path)
    grid = prepare(read_volume(path), settings, device)
    torch.testing.assert_close(grid.image.cpu(), expected.as_tensor()[0], atol=1e-4, rtol=0)

    labels = torch.randint(1, 250, grid.image.shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    pair = {"image": expected, "pred": MetaTensor(labels[None].float())}
    back = t.Invertd("pred", stock.transforms, orig_keys="image", nearest_interp=True)(pair)["pred"][0]
    restored = grid.restore(labels.to(device))
    assert agreement(restored, back) >= 0.999
    assert restored.numpy().flags.f_contiguous

    point = np.array([[3.0, 5.0, 7.0]])
    world = nib.affines.apply_affine(expected.affine.numpy(), grid.locate(point))
    np.testing.assert_allclose(world, nib.affines.apply_affine(nib.load(path).affine, point), atol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("pipeline", ["research", "zoo", "ctmr"])
@pytest.mark.parametrize("seed", range(18))
def test_the_working_grid_and_the_way_back_are_monais(tmp_path, monkeypatch, seed, pipeline, device):
    monkeypatch.setattr(resample, "SLAB_VOXELS", 3000)
    path = random_scan(tmp_path / "scan.nii", seed)
    assert_same_both_ways(path, Stock(None, pipeline=pipeline), ModelSettings(pipeline=pipeline), torch.device(device))


@pytest.mark.parametrize("seed", range(0, 36, 3))
def test_a_rotation_of_the_header_changes_neither_the_grid_nor_the_way_back(tmp_path, seed):
    upright = nib.load(random_scan(tmp_path / "upright.nii", seed))
    turn = Rotation.from_rotvec(np.random.default_rng(seed).uniform(-0.3, 0.3, 3)).as_matrix()
    nib.save(nib.Nifti1Image(upright.dataobj, nib.affines.from_matvec(turn) @ upright.affine), tmp_path / "turned.nii")
    grids = [prepare(read_volume(tmp_path / name), ModelSettings(), CPU) for name in ("upright.nii", "turned.nii")]
    torch.testing.assert_close(grids[0].image, grids[1].image, atol=1e-5, rtol=0)
    labels = (grids[0].image * 255).byte()
    assert torch.equal(grids[0].restore(labels), grids[1].restore(labels))


@pytest.mark.parametrize("seed", range(36))
def test_our_geometry_is_monais_to_the_last_bit(tmp_path, seed):
    image, spacing = nib.load(random_scan(tmp_path / "scan.nii", seed)), np.array([1.5, 1.5, 1 + seed / 7])
    expected = zoom_affine(image.affine, spacing, False)
    sizes, expected[:3, 3] = compute_shape_offset(image.shape, image.affine, expected)
    ours = covering_grid(image.shape, image.affine, spacing)
    assert (ours[0].tolist(), ours[1].tolist()) == (sizes.tolist(), expected.tolist())
    assert torch.equal(resample._normalising(image.shape), normalize_transform(image.shape, dtype=torch.float64))


@pytest.mark.parametrize("pipeline", ["research", "zoo"])
@pytest.mark.parametrize("seed", range(18))
def test_a_box_is_restored_as_the_whole_grid_is(tmp_path, seed, pipeline):
    grid = prepare(read_volume(random_scan(tmp_path / "scan.nii", seed)), ModelSettings(pipeline=pipeline), CPU)
    rng = np.random.default_rng(seed)
    for _ in range(4):
        ends = [sorted(rng.integers(-size // 2, size * 3 // 2, 2).clip(0, size - 1)) for size in grid.image.shape]
        labels = torch.zeros(grid.image.shape, dtype=torch.uint8)
        labels[tuple(slice(low, high + 1) for low, high in ends)].random_(1, 250)
        whole = resample.Patch.of(labels)
        for step in reversed(grid.steps):
            whole = resample.Patch.of(step.restore(whole).whole())
        assert torch.equal(grid.undo(resample.Patch.around(labels)).whole().cpu(), whole.values)


def test_spacing_may_differ_between_axes(tmp_path):
    spacing = (1.0, 2.0, 3.5)
    stock = Stock(None, steps=preparation("research", spacing))
    assert_same_both_ways(random_scan(tmp_path / "scan.nii", 3), stock, ModelSettings(spacing=spacing))


@pytest.mark.parametrize("seed", range(3))
def test_edited_transforms_run_and_are_undone_through_monai(tmp_path, seed):
    def steps():
        return [*preparation("research", (2.0, 2.0, 2.0)), t.CropForegroundd("image", "image"), t.Flipd("image", 1)]

    path = random_scan(tmp_path / "scan.nii", seed)
    assert_same_both_ways(
        path, Stock(None, steps=steps()), ModelSettings(transforms=EditedTransforms(t.Compose(steps())))
    )


def test_transforms_that_cannot_be_undone_are_refused(tmp_path):
    volume = read_volume(save_scan(tmp_path / "scan.nii"))
    settings = ModelSettings(transforms=EditedTransforms(t.Compose([t.Lambdad("image", lambda image: image[:, 2:])])))
    grid = prepare(volume, settings, CPU)
    with pytest.raises(Vista3dError, match="cannot undo transforms_infer"):
        grid.restore(torch.zeros(grid.image.shape, dtype=torch.uint8))


@pytest.mark.parametrize("pipeline", ["research", "zoo"])
def test_a_working_grid_past_the_limit_is_refused(tmp_path, pipeline):
    volume = read_volume(save_scan(tmp_path / "scan.nii"))
    with pytest.raises(Vista3dError, match=r"scan\.nii.*limit is 1,500,000,000"):
        prepare(volume, ModelSettings(pipeline=pipeline, spacing=(0.01, 0.01, 0.01)), CPU)


def test_a_scan_of_air_leaves_nothing_to_crop(tmp_path):
    nib.save(nib.Nifti1Image(np.full((8, 8, 8), -1000, np.int16), np.eye(4)), tmp_path / "air.nii")
    with pytest.raises(Vista3dError, match="no voxel above 0"):
        prepare(read_volume(tmp_path / "air.nii", check_hu=False), ModelSettings(pipeline="zoo"), CPU)


def test_a_rehearsal_resamples_to_the_working_grid_and_back():
    """A model never reads its outcome, so a fault would only show as lost time."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        rehearse(ModelSettings(), CPU)
    assert {"aten::grid_sampler_3d", "aten::index"} <= {event.name for event in profile.events()}
