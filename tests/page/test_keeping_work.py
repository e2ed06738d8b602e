"""Nothing that a user does, and no failed request, loses work or leaves old labels on the screen."""

import numpy as np
import pytest
from vista3d_trt.scripts.cli.entry import run

from tests.page.driving import IN_FAT, IN_LIVER, TRUTH, Page, expect
from tests.server.running import upload
from tests.volumes.scans import HU, dicom_slices, save_dicom

STROKE = {"structure": "elsewhere", "points": [IN_FAT], "radius_mm": 4}


@pytest.fixture(scope="module")
def two_patients(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dicom") / "export"
    first = {"PatientID": "A1", "SeriesDescription": "arterial", "StudyDate": "20240131"}
    second = {"PatientID": "B2", "SeriesDescription": "<b>venous", "StudyDate": "20250607", "SeriesNumber": 5}
    save_dicom(folder / "a", dicom_slices(HU[:12, :12, :8], **first))
    save_dicom(folder / "b", dicom_slices(HU[:14, :12, :8], **second))
    return folder


def test_deleting_names_its_scan_is_cancelled_by_going_back_and_can_be_undone(page, http, files):
    corrected = page.address
    page.open(other := upload(http, files / "ct.nii.gz"))
    page.click("#delete")
    page.shows("#confirm[open]", "ct (52")
    page.go_back()
    expect(page.locator("#structures li")).to_have_count(7)
    expect(page.locator("dialog[open]")).to_have_count(0)
    assert http.get(corrected).is_success and http.get(other).is_success

    page.click("#delete")
    page.click("#confirm .danger")
    page.shows("#deleted", "ctcorrected")
    assert http.get(corrected).status_code == 404 and http.get(other).is_success
    page.get_by_label("Restore ct").click()
    page.click("#recent a:has(.tag)")
    assert np.array_equal(page.labels(), TRUTH)


def test_cancelling_the_choice_of_series_deletes_nothing(start, http, two_patients):
    start.drop(two_patients)
    expect(start.locator("#series h3")).to_have_text(["Patient 1, ID A1", "Patient 2, ID B2"])
    address = start.address
    http.put(f"{address}/series", json={"index": 0}).raise_for_status()
    http.post(f"{address}/strokes", json=STROKE | {"points": [[5, 5, 5]]}).raise_for_status()
    start.keys("Escape")
    start.click("#recent a:has(.tag)")
    assert start.labels()[5, 5, 5] == 200


def test_the_list_tells_scans_apart_and_the_owner_can_list_them_all(page, http, two_patients, capsys):
    first = page.address
    page.drop(two_patients)
    page.get_by_text("5: <b>venous").click()
    page.shows("header", "ID B2 · 2025-06-07 · 5: <b>venous · 14")
    second = page.address
    page.click(".brand")
    expect(page.locator("#recent a")).to_contain_text(["exportID B2 · 2025-06-07 · 5: <b>venous", "ctcorrected"])
    page.shows("#recent", "belongs to this browser")
    page.open(first)
    page.click(".brand")
    expect(page.locator("#recent a")).to_contain_text(["ct", "export"])

    assert run(["list-scans", "--data-dir", str(http.server.service.data.root), "--url", http.server.url]) == 0
    rows = [line.split("\t") for line in capsys.readouterr().out.splitlines()[1:3]]
    assert [row[0] for row in rows] == [f"{http.server.url}/#{scan[-32:]}" for scan in (first, second)]
    assert [row[2:] for row in rows] == [["corrected", "ct", ""], ["", "export", "ID B2, 2025-06-07, 5, <b>venous"]]


def test_segmenting_again_keeps_corrections_unless_the_user_agrees(start, http, files):
    page = start
    page.open(upload(http, files / "ct.nii.gz"))
    page.work_on("liver", "brush")
    page.click_on(IN_FAT)
    corrected = page.labels() == 1
    page.keys("s")
    page.shows("#replace[open]", "You have corrected liver.")
    page.keys("Enter")
    page.shows("#warnings", "corrections were kept")
    assert np.array_equal(page.labels() == 1, corrected) and (page.labels() == 3).any()
    page.keys("s")
    page.get_by_role("button", name="Replace them").click()
    expect(page.locator("#structures .corrected")).to_have_count(0)
    assert page.labels()[IN_FAT] == 0 and page.labels()[IN_LIVER] == 1


def test_a_tab_follows_another_and_its_stale_edit_or_download_is_refused(page, http, chromium):
    second = Page(chromium.new_page(), http)
    second.open(page.address)
    second.work_on("spot", "brush")
    second.click_on(IN_FAT)
    second.close()
    page.shows("#structures", "spot")
    assert page.is_coloured(IN_FAT)

    page.route(f"**{page.address}", lambda route: route.abort())  # It stops following.
    expect(page.locator("#offline")).to_be_visible()
    http.post(f"{page.address}/strokes", json=STROKE | {"points": [IN_LIVER]}).raise_for_status()
    page.keys("Control+z", "Control+z")
    page.shows("#error", "changed elsewhere")
    page.shows("#structures", "elsewhere")
    assert (page.labels()[IN_LIVER], page.labels()[IN_FAT]) == (201, 200)

    http.post(f"{page.address}/undo").raise_for_status()
    page.click("#show-downloads")
    expect(page.locator("#error")).to_be_hidden()
    page.click("#downloads [value='nii']")
    page.shows("#error", "changed elsewhere")
    expect(page.locator("#structures")).not_to_contain_text("elsewhere")
    page.unroute_all()
    http.delete(page.address)
    page.shows("#error", "ct has been deleted elsewhere")


def test_the_page_catches_up_after_failed_polls_and_lost_replies(start, http, files):
    page = start
    page.open(upload(http, files / "ct.nii.gz"))
    page.route(f"**{page.address}", lambda route: route.abort(), times=2)
    page.keys("s")
    page.shows("#structures", "liver")
    expect(page.locator("#segment")).to_be_visible()

    page.route("**/clicks?*", lambda route: (route.fetch(), route.abort()), times=1)
    page.work_on("lost", "inside")
    page.click_on(IN_FAT)
    assert page.is_coloured(IN_FAT)
    page.route("**/undo?*", lambda route: route.fetch(), times=1)  # No reply ever comes.
    page.keys("Control+z")
    expect(page.locator("#structures")).not_to_contain_text("lost")
    page.settle()
    assert not page.is_coloured(IN_FAT)
    expect(page.locator("#error")).to_be_hidden()


def test_a_stroke_that_fails_says_so_and_one_on_its_way_holds_the_tab_open(page):
    page.work_on("liver", "brush")
    page.route("**/strokes?*", lambda route: route.abort(), times=1)
    page.click_on(IN_FAT)
    page.shows("#error", "it was not done")
    assert not page.is_coloured(IN_FAT)

    held = []
    page.route("**/strokes?*", lambda route: held.append(route), times=1)
    page.mouse.click(*page.pixel_of(IN_FAT))
    with page.expect_event("dialog") as question:
        page.evaluate("setTimeout(() => location.reload())")
    assert question.value.type == "beforeunload"
    question.value.dismiss()
    held[0].continue_()
    assert page.labels()[IN_FAT] == 1
