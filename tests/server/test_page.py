"""The page in Chromium. A stand-in click head marks a small ball round each inside point."""

import io
import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from tests.clicks import stand_in_head
from tests.server.running import labels_at, serving
from tests.verbs import labels_in
from tests.volumes.scans import HU, ORIENTATIONS, dicom_slices, reoriented, save_dicom, turned

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
TOKEN = "a-long-secret"


@pytest.fixture(scope="module")
def http(model, tmp_path_factory):
    with serving(model, tmp_path_factory.mktemp("data"), token=TOKEN) as client:
        client.headers["Authorization"] = f"Bearer {TOKEN}"
        yield client


@pytest.fixture(scope="module")
def tab(http):
    """One tab for all tests, because WebGL in software is slow to start."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=["--enable-unsafe-swiftshader"])
        page = browser.new_page(viewport={"width": 1000, "height": 640})
        page.set_default_timeout(90_000)
        expect.set_options(timeout=90_000)
        page.faults = []
        page.on("pageerror", lambda error: page.faults.append(error))
        page.on(
            "request", lambda sent: sent.url.startswith((http.server.url, "blob:", "data:")) or page.faults.append(sent)
        )
        page.goto(http.server.url)
        for token in ("a-guess", TOKEN):
            page.fill("#login[open] #token", token)
            page.press("#token", "Enter")
            expect(page.locator("#login")).to_contain_text("That token is wrong")
        expect(page.locator("footer")).to_contain_text("on cpu")
        yield page


@pytest.fixture
def page(tab, monkeypatch):
    def ball(image, points, prompt_class):
        grid = torch.cartesian_prod(*map(torch.arange, image.shape)).float()
        inside = [point.place for point in points if point.label == 1] or [(-9, -9, -9)]
        return 2.2 - torch.cdist(grid, torch.tensor(inside).float()).amin(1).view(image.shape)

    stand_in_head(monkeypatch, ball)
    tab.click(".brand")
    yield tab
    assert tab.faults == []


def address(page):
    return f"/api/scans/{page.url.partition('#')[2]}"


def picture(page):
    """The planes as the user sees them, and where their corner lies."""
    box = page.locator("#views").bounding_box()
    return np.asarray(Image.open(io.BytesIO(page.screenshot(clip=box))).convert("RGB")), np.array([box["y"], box["x"]])


def test_from_upload_to_download(page, http, model, scan, tmp_path):
    hostile = "<img src=x onerror=alert(1)>"
    page.set_input_files("#files", {"name": "my & ct.nii.gz", "mimeType": "", "buffer": scan.read_bytes()})
    expect(page.locator("#scan-name")).to_have_text("my & ct")
    expect(page.locator("#no-structures")).to_be_visible()
    for words in ("liver", "kidney_left"):
        page.keyboard.press("/")
        page.fill("#search", words)
        page.press("#search", "Enter")
    page.click("#segment")
    result, rows = model.segment(scan, [1, 14]), page.locator("#structures li")
    expect(rows).to_have_text(
        [f"{row['name']}{row['volume_ml']:.{2 if row['volume_ml'] < 1 else 1}f} mL" for row in result.statistics()]
    )

    def coloured():
        return int((np.ptp(picture(page)[0], axis=-1) > 100).sum())

    shown = coloured()
    page.get_by_label("Show liver").uncheck()
    assert coloured() != shown
    page.keyboard.press("n")
    page.fill("#target", hostile)
    page.press("#target", "Enter")
    canvas = page.locator("#planes canvas")
    canvas.click(position={"x": 190, "y": 120})
    expect(rows.last).to_contain_text(hostile)
    clicked = labels_at(http, address(page))
    point = tuple(map(round, http.get(address(page)).json()["points"]["inside"][0]))
    assert clicked[point] == 200
    canvas.hover(position={"x": 190, "y": 120})
    expect(page.locator("#readout")).to_have_text(f"{hostile} · {labels_in(scan)[point]} HU · voxel {str(point)[1:-1]}")

    page.keyboard.press("Control+z")
    expect(rows).to_have_count(2)
    assert np.array_equal(labels_at(http, address(page)), result.labels)
    page.reload()
    expect(page.get_by_label("Show liver")).not_to_be_checked()
    page.click("#redo")
    expect(rows).to_have_count(3)

    page.keyboard.press("d")
    with page.expect_download() as download:
        page.get_by_text("NIfTI, compressed").click()
    download.value.save_as(saved := tmp_path / download.value.suggested_filename)
    assert saved.name == "my & ct_seg.nii.gz" and np.array_equal(labels_in(saved), clicked)

    rows.last.get_by_role("button").click()
    expect(page.locator("#marks .inside").first).to_be_visible()
    page.keyboard.press("o")
    page.locator("#marks .inside").first.hover(force=True)
    page.mouse.down(), page.mouse.up()
    expect(page.locator("#marks .outside").first).to_be_visible()

    # What another tab does shows with this one's next step.
    other = {"structure": "from elsewhere", "point": [3, 3, 3]}
    http.post(f"{address(page)}/clicks", json=other).raise_for_status()
    http.post(f"{address(page)}/clicks", json=other | {"structure": "taken back"}).raise_for_status()
    page.keyboard.press("Control+z")
    expect(rows.last).to_contain_text("from elsewhere")

    gone = address(page)
    page.click("#delete")
    page.click("#confirm .danger")
    expect(page.locator("#drop")).to_be_visible()
    assert http.get(gone).status_code == 404


@pytest.mark.parametrize(
    ("orientation", "angles"), [(7, (0, 0, 0)), (29, (0.25, -0.2, 0.3))], ids=["flipped", "oblique"]
)
def test_a_click_on_the_screen_lands_on_its_voxel_and_the_label_on_the_click(page, http, tmp_path, orientation, angles):
    # In RAS, one bright voxel in each middle plane. Each is in the right, front or top half of its other axes.
    spots = {"axial": (12, 10, 5), "coronal": (11, 6, 8), "sagittal": (7, 11, 9)}
    upright = np.full((15, 13, 11), -1000, np.int16)
    for value, voxel in enumerate(spots.values(), start=1000):
        upright[voxel] = value
    stored, affine = reoriented(upright, ORIENTATIONS[orientation], turned(np.diag([1.4, 1.5, 1.8, 1]), *angles))
    nib.save(nib.Nifti1Image(stored, affine), tmp_path / "spots.nii")
    page.set_input_files("#files", tmp_path / "spots.nii")
    expect(page.locator("#scan-name")).to_have_text("spots")
    before, corner = picture(page)
    white, size = (before == 255).all(axis=-1), np.array(before.shape[:2]) // 2
    page.fill("#target", "spot")
    page.press("#target", "Enter")

    for value, quarter in enumerate(np.array([(0, 0), (0, 1), (1, 0)]) * size, start=1000):
        pixels = np.argwhere(ndimage.binary_erosion(white)[quarter[0] :, quarter[1] :][: size[0], : size[1]])
        assert (pixels.mean(axis=0) < size / 2).all(), "as radiologists look: right and front to the left, top up"
        voxel = np.argwhere(stored == value)[0].tolist()
        for pixel in (pixels[0], pixels[-1]):
            page.mouse.move(*(corner + quarter + pixel)[::-1].tolist())
            expect(page.locator("#readout")).to_contain_text(f"{value} HU · voxel {str(voxel)[1:-1]}")
        with page.expect_response("**/clicks") as reply:
            page.mouse.click(*(corner + quarter + pixels[0])[::-1].tolist())
        assert json.loads(reply.value.body().partition(b"\n")[0])["scan"]["points"]["inside"][-1] == voxel
        expect(page.locator("#marks .inside")).to_have_count(3)
        assert np.ptp(picture(page)[0][tuple(quarter + pixels[-1])]) > 20
        assert labels_at(http, address(page))[tuple(voxel)] == 200
        page.keyboard.press("Control+z")
        expect(page.locator("#undo")).to_be_disabled()
        # The click moved the other two planes. A click on their crossing brings them back.
        page.keyboard.press("m")
        page.mouse.click(*(corner + quarter + size // 2)[::-1].tolist())
        page.keyboard.press("i")


def test_a_dropped_folder_of_two_series_asks_which_and_a_bad_file_gets_its_cause(page, tmp_path):
    page.set_input_files("#files", {"name": "broken.nii.gz", "mimeType": "", "buffer": b"not a scan"})
    expect(page.get_by_role("alert")).to_contain_text("broken is damaged")
    save_dicom(tmp_path / "patient/a", dicom_slices(HU[:12, :12, :8], SeriesDescription="arterial"))
    save_dicom(tmp_path / "patient/b", dicom_slices(HU[:14, :12, :8], SeriesNumber=5, SeriesDescription="<b>venous"))
    browser, dragged = page.context.new_cdp_session(page), {"files": [str(tmp_path / "patient")], "items": []}
    for kind in ("dragEnter", "dragOver", "drop"):
        event = {"type": kind, "x": 500, "y": 300, "data": dragged | {"dragOperationsMask": 1}}
        browser.send("Input.dispatchDragEvent", event)
    page.get_by_text("5: <b>venous").click()
    expect(page.locator("header")).to_contain_text("patient14 × 12 × 8 voxels")  # noqa: RUF001
    page.click(".brand")
    expect(page.locator("#recent a").first).to_have_text("patient")
