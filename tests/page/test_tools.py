"""The brush, the eraser, clicks, and what can be done to a whole structure."""

import numpy as np
from scipy import ndimage

from tests.page.driving import HU, IN_AORTA, IN_FAT, IN_LIVER, IN_SPLEEN, TRUTH, expect
from tests.server.running import upload


def test_a_stroke_shows_before_it_is_sent_spares_other_organs_and_is_one_step(page):
    page.work_on("liver", "brush")
    page.fill("#brush-size", "7")
    page.drag(IN_LIVER, IN_FAT, IN_SPLEEN, release=False)
    previewed = page.picture()
    assert page.is_coloured(IN_FAT) and np.array_equal(page.labels(), TRUTH)
    with page.expect_response("**/strokes?*") as reply:
        page.mouse.up()
    assert np.array_equal(page.picture(), previewed)
    assert len(reply.value.body()) < 2500
    changed = page.labels() != TRUTH
    assert changed[IN_FAT] and not TRUTH[changed].any() and changed.sum() == changed[..., 15].sum()

    page.keys("o")
    page.click_on(IN_FAT)
    assert (page.labels()[changed] == 1).all() and not (page.labels()[TRUTH == 1] == 1).all()
    page.keys("Control+z", "Control+z")
    assert np.array_equal(page.labels(), TRUTH)


def test_the_brush_keeps_to_a_range_of_hu_and_the_eraser_to_its_structure(page):
    page.work_on("bright", "brush")
    page.fill("#brush-size", "20")
    for box in ("#brush-3d", "#hu-only"):
        page.check(box)
    page.fill("#hu-low", "400")
    page.fill("#hu-high", "500")
    page.click_on(IN_AORTA)
    distance = np.linalg.norm((np.indices(HU.shape).T - IN_AORTA) * [1.6, 1.6, 2], axis=-1).T
    painted, in_range = page.labels() == 200, (HU >= 400) & (HU <= 500)
    assert painted[in_range & (distance < 9.5)].all() and not painted[~in_range | (distance > 10.5)].any()
    page.uncheck("#hu-only")
    page.keys("e", "]", "]")
    page.click_on(IN_AORTA)
    assert np.array_equal(page.labels(), TRUTH)


def test_a_structure_is_renamed_recoloured_isolated_cleaned_and_deleted(page):
    page.work_on("spleen", "brush")
    page.click_on(IN_FAT)
    page.edit_structure("spleen", "Keep only its largest piece")
    assert np.array_equal(page.labels(), TRUTH)

    page.edit_structure("liver", None)
    page.fill("#structure-name", "graft")
    page.fill("#structure-colour", "#0000ff")
    page.press("#structure-name", "Enter")
    page.shows("#structures", "graft")
    assert np.array_equal(page.labels(), np.where(TRUTH == 1, 200, TRUTH))
    red, green, blue = page.colour_at(IN_LIVER)
    assert red == green < blue - 50

    page.edit_structure("graft", "Show only this one")
    assert page.is_coloured(IN_LIVER) and not page.is_coloured(IN_SPLEEN)
    page.edit_structure("graft", "Delete it")
    assert np.array_equal(page.labels(), np.where(TRUTH == 1, 0, TRUTH)) and not page.is_coloured(IN_LIVER)


def test_a_dropped_label_map_becomes_the_scans_labels(start, http, files):
    start.open(upload(http, files / "ct.nii.gz"))
    start.drop(files / "truth.nii.gz")
    start.get_by_role("button", name="Use as labels").click()
    start.shows("#error", "choose whose names")
    start.drop(files / "truth.nii.gz")
    start.select_option("#label-names", "vista3d")
    start.get_by_role("button", name="Use as labels").click()
    start.shows("#structures", "liver")
    assert np.array_equal(start.labels(), TRUTH) and start.is_coloured(IN_LIVER)


def test_a_drag_is_no_click_and_a_click_that_takes_from_a_hidden_organ_says_so(page):
    page.get_by_label("Show liver").uncheck()
    page.work_on("spleen", "inside")
    page.drag(IN_FAT, IN_LIVER)
    assert np.array_equal(page.labels(), TRUTH)
    page.click_on(IN_LIVER)
    taken = (TRUTH == 1) & (page.labels() == 3)
    page.shows("#warnings", f"took {taken.sum() * 1.6 * 1.6 * 2 / 1000:.2f} mL from liver")


def test_a_double_click_is_one_point_and_a_click_without_effect_keeps_redo(page):
    before = page.picture("#coronal canvas")[..., 0].max(), page.input_value("#window")
    page.work_on("1", "inside")
    page.mouse.dblclick(*page.pixel_of(IN_FAT))
    labels = page.labels()
    assert labels[IN_FAT] == 200 and np.array_equal(labels == 1, TRUTH == 1), "a name of digits is no id"
    assert ndimage.label(labels == 200)[1] == 1
    assert before == (page.picture("#coronal canvas")[..., 0].max(), page.input_value("#window"))
    red, green, _ = page.colour_at(np.add(IN_FAT, (1, 1, 0)))
    assert red == green, "yellow, unlike any organ"

    page.keys("Control+z")
    assert np.array_equal(page.labels(), TRUTH)
    page.shows("#readout", "no label")
    page.keys("o")
    page.click_on(IN_SPLEEN)
    page.shows("#warnings", "That changed no voxel")
    page.click("#redo")
    assert np.array_equal(page.labels(), labels)


def test_the_keyboard_moves_the_crosshair_and_places_a_point(page):
    page.keys("n")
    page.keyboard.type("typed\n")
    page.settle()
    assert np.array_equal(page.labels(), TRUTH)
    page.keys(*["Shift+ArrowUp"] * 15, *["Shift+ArrowRight"] * 2, "ArrowDown")
    page.shows("#readout", "voxel 24, 36, 14")
    page.keys("Enter")
    assert page.labels()[24, 36, 14] == 200


def test_search_results_close_and_messages_name_no_flags(page):
    page.fill("#search", "kid")
    expect(page.locator("#found")).to_be_visible()
    page.click_on(IN_FAT)
    expect(page.locator("#found")).to_be_hidden()
    refusal = {"detail": "That needs 9 GB. Crop the scan. Or start with --memory 10. `vista3d doctor` says more."}
    page.route("**/undo?*", lambda route: route.fulfill(status=400, body=f'{{"detail": "{refusal["detail"]}"}}'))
    page.click("#undo")
    expect(page.locator("#error span")).to_have_text(
        "That needs 9 GB. Crop the scan. Whoever runs the server may be able to help."
    )
    page.click(".brand")
    page.set_input_files("#files", {"name": "broken.nii.gz", "mimeType": "", "buffer": b"not a scan"})
    page.shows("#error", "broken is damaged")


def test_the_brush_stays_with_a_structure_whose_renaming_is_undone(page):
    page.work_on("spleen", "brush")
    page.edit_structure("spleen", None)
    page.fill("#structure-name", "graft")
    page.press("#structure-name", "Enter")
    expect(page.locator("#target")).to_have_value("graft")
    page.click("#undo")
    page.settle()
    page.click_on(IN_FAT)
    assert page.labels()[IN_FAT] == 3
