"""What the planes show, and how they are moved."""

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

from tests.page.driving import HU, IN_FAT, IN_LIVER, expect
from tests.server.running import until, upload
from tests.volumes.scans import ORIENTATIONS, reoriented, turned


def grey(hu, level=400, width=1800):
    return np.clip((hu - level + width / 2) * 255 / width, 0, 255)


def test_the_wheel_the_arrows_and_the_slider_step_and_ctrl_with_the_wheel_zooms(page):
    def shows_slice(index):
        page.shows("#axial .strip", f"{index + 1} of 30")
        return all(abs(page.colour_at((i, 30, 0))[0] - grey(HU[i, 30, index])) <= 1 for i in (14, 20, 36))

    page.keys("h")
    page.mouse.move(*page.pixel_of(IN_FAT))
    page.mouse.wheel(0, -120)
    assert shows_slice(16)
    page.keys("ArrowDown", "ArrowLeft")
    assert shows_slice(14)
    page.get_by_label("Axial slice").fill("3")
    assert shows_slice(3)
    body = (page.picture() > 30).sum()
    page.keyboard.down("Control")
    page.mouse.wheel(0, -300)
    page.keyboard.up("Control")
    assert until(lambda: (page.picture() > 30).sum() > 1.3 * body)
    page.shows("#axial .strip", "4 of 30")


def test_hidden_structures_leave_the_pixels_of_a_scan_without_labels(page, http, files):
    shown = page.picture()
    for box in page.locator("#structures input").all():
        box.uncheck()
    hidden = page.picture()
    page.open(upload(http, files / "ct.nii.gz"))
    expect(page.locator("#no-structures")).to_be_visible()
    assert np.array_equal(page.picture(), hidden) and not np.array_equal(shown, hidden)


def test_the_window_is_dragged_and_the_menu_shows_the_true_one(page):
    page.keys("h", "w")
    page.drag(IN_LIVER, (45, 38, 15))
    level, width = (float(page.input_value(field)) for field in ("#level", "#width"))
    assert page.input_value("#window") == "Custom" and level < 400 and width < 1800
    assert abs(page.colour_at(IN_LIVER)[0] - grey(HU[IN_LIVER], level, width)) <= 1
    page.keys("1")
    assert page.input_value("#window") == "Soft tissue"
    page.settle()
    assert abs(page.colour_at(IN_LIVER)[0] - grey(HU[IN_LIVER], 40, 400)) <= 1


def test_jumping_to_a_hidden_organ_while_zoomed_shows_it_in_every_plane(page):
    page.keys("h", *"+" * 10)
    page.get_by_title("Go to spleen").click()
    for plane in ("axial", "coronal", "sagittal"):
        picture = page.picture(f"#{plane} canvas")
        assert np.ptp(picture[picture.shape[0] // 2 + 4, picture.shape[1] // 2 + 4]) > 30
    page.shows("#readout", "spleen")


def test_3d_shows_the_structures_and_their_sides(page):
    page.shows("#solid", "3D needs WebGL 2")
    page.evaluate("localStorage.with3d = 1")
    page.set_viewport_size({"width": 760, "height": 520})
    page.reload()
    page.shows("#structures", "liver")
    expect(page.locator("#solid p")).to_be_hidden()
    box = page.locator("#solid canvas").bounding_box()

    def liver_is_on_the_left():
        red, green, blue = page.picture("#solid canvas").transpose(2, 0, 1)
        return np.nonzero((green > 2 * red) & (green > 4 * blue))[1].mean() < box["width"] / 2

    expect(page.locator("#solid .letter")).to_have_text(list("RLSI"))
    assert liver_is_on_the_left()
    page.mouse.move(box["x"] + 20, box["y"] + 60)
    page.mouse.down()
    page.mouse.move(box["x"] + 180, box["y"] + 60)
    page.mouse.up()
    expect(page.locator("#solid .letter")).to_have_text(list("LRSI"))
    assert not liver_is_on_the_left()


@pytest.mark.parametrize(
    ("orientation", "angles"), [(7, (0, 0, 0)), (29, (0.25, -0.2, 0.3))], ids=["flipped", "oblique"]
)
def test_each_plane_is_shown_as_radiologists_look_and_paints_the_voxel_under_the_pointer(
    start, http, tmp_path, orientation, angles
):
    # In RAS, one bright voxel in each middle plane. Each is in the right, front or top half of its other axes.
    spots = {"axial": (12, 10, 5), "coronal": (11, 6, 8), "sagittal": (7, 11, 9)}
    upright = np.full((15, 13, 11), -1000, np.int16)
    upright[:3] = 40
    for value, voxel in enumerate(spots.values(), start=1000):
        upright[voxel] = value
    stored, affine = reoriented(upright, ORIENTATIONS[orientation], turned(np.diag([1.4, 1.5, 1.8, 1]), *angles))
    nib.save(nib.Nifti1Image(stored, affine), tmp_path / "spots.nii")
    page = start
    page.open(upload(http, tmp_path / "spots.nii"))
    page.keys("2")
    page.work_on("spot", "brush")
    page.fill("#brush-size", "1")

    for value, (plane, letters) in enumerate(zip(spots, ["RLAP", "RLSI", "APSI"], strict=True), start=1000):
        picture, box = page.picture(f"#{plane} canvas"), page.locator(f"#{plane} canvas").bounding_box()
        pixels = np.argwhere(ndimage.binary_erosion((picture == 255).all(axis=-1), iterations=2))
        assert (pixels.mean(axis=0) < np.array(picture.shape[:2]) / 2).all(), "right and front to the left, top up"
        expect(page.locator(f"#{plane} .letter")).to_have_text(list(letters))
        for row, column in pixels[[0, -1]].tolist():
            page.mouse.move(box["x"] + column, box["y"] + row)
            page.shows("#readout", f"{value} HU")
        row, column = pixels.mean(axis=0).round().astype(int).tolist()
        page.mouse.click(box["x"] + column, box["y"] + row)
        assert np.array_equal(page.labels() == 200, (stored >= 1000) & (stored <= value))
        assert np.ptp(page.picture(f"#{plane} canvas")[row, column]) > 20
