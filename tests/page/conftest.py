"""One server with the demo model, and one Chromium, for all the page's tests."""

import shutil

import nibabel as nib
import pytest

from tests.clicks import balls, stand_in_head
from tests.page.driving import AFFINE, HU, TOKEN, TRUTH, Page
from tests.server.running import serving, upload
from tests.verbs import BUNDLE, demo_model


@pytest.fixture(scope="package")
def http(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    model = demo_model(patch_size=64, class_table=BUNDLE / "configs/demo_classes.json")
    with serving(model, folder / "data", token=TOKEN, demo=True) as client:
        client.headers["Authorization"] = f"Bearer {TOKEN}"
        yield client


@pytest.fixture(scope="package")
def files(tmp_path_factory):
    """A folder with a small phantom, ct.nii.gz, and its labels, truth.nii.gz."""
    folder = tmp_path_factory.mktemp("files")
    nib.save(nib.Nifti1Image(HU, AFFINE), folder / "ct.nii.gz")
    nib.save(nib.Nifti1Image(TRUTH, AFFINE), folder / "truth.nii.gz")
    return folder


@pytest.fixture(scope="package")
def driver():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as started:
        yield started


@pytest.fixture(scope="package")
def chromium(driver):
    if not (path := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    browser = driver.chromium.launch(executable_path=path, args=["--enable-unsafe-swiftshader"])
    context = browser.new_context(viewport={"width": 1100, "height": 700})
    yield context
    browser.close()


@pytest.fixture(scope="package")
def tab(chromium, http):
    page = Page(chromium.new_page(), http)
    page.log_in()
    return page


@pytest.fixture
def ball_clicks(monkeypatch):
    """A stand-in click head marks a ball round each inside point."""
    stand_in_head(monkeypatch, balls)


@pytest.fixture
def start(tab, ball_clicks):
    """The first screen, with an empty list of scans."""
    tab.reset()
    yield tab
    assert tab.faults == []


@pytest.fixture
def page(start, http, files):
    """The small phantom, open with its true labels."""
    address = upload(http, files / "ct.nii.gz")
    form = {"files": {"file": ("truth.nii.gz", (files / "truth.nii.gz").read_bytes())}, "data": {"names": "vista3d"}}
    http.put(f"{address}/labels", **form).raise_for_status()
    start.open(address)
    return start
