"""Drives the page as a user does, and looks at its pixels and its downloads."""

import io

import numpy as np
import pytest
from PIL import Image
from vista3d_trt.scripts.demo.phantom import make_phantom

from tests.server.running import nifti_in

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=60_000)

TOKEN = "a-long-secret"
HU, TRUTH, AFFINE = make_phantom(0, (52, 42, 30))
# In the middle axial slice, which a scan opens on.
IN_LIVER, IN_SPLEEN, IN_AORTA, IN_FAT = (33, 27, 15), (9, 19, 15), (23, 19, 15), (24, 36, 15)
_FITTED_MARGIN = 22
_WITHOUT_3D = """const own = HTMLCanvasElement.prototype.getContext;
HTMLCanvasElement.prototype.getContext = function (kind, ...rest) {
  return kind === "webgl2" && !localStorage.with3d ? null : own.call(this, kind, ...rest);
};"""


def axial_pixel(box, voxel, shape=HU.shape):
    """Where a fitted axial plane must show a voxel of a RAS scan with square pixels: right and front first."""
    scale = min((box[side] - 2 * _FITTED_MARGIN) / shape[axis] for axis, side in enumerate(["width", "height"]))
    x, y = (((shape[axis] - 1) / 2 - voxel[axis]) * scale for axis in (0, 1))
    return float(box["x"] + box["width"] / 2 + x), float(box["y"] + box["height"] / 2 + y)


class Page:
    """A tab. WebGL is off unless `with3d` is stored, because drawing in software is slow."""

    def __init__(self, tab, http):
        self.tab = tab
        self.http = http
        self.faults = []
        tab.set_default_timeout(60_000)
        tab.add_init_script(_WITHOUT_3D)
        tab.on("pageerror", lambda error: self.faults.append(error))
        own = (http.server.url, "blob:", "data:")
        tab.on("request", lambda sent: sent.url.startswith(own) or self.faults.append(sent))

    def __getattr__(self, name):
        return getattr(self.tab, name)

    @property
    def address(self):
        return f"/api/scans/{self.url.partition('#')[2]}"

    def log_in(self):
        self.goto(self.http.server.url)
        for token in ("a-guess", TOKEN):
            self.fill("#login[open] #token", token)
            self.press("#token", "Enter")
            self.shows("#login", "That token is wrong")
        self.shows("footer", "on cpu")

    def reset(self):
        self.faults.clear()
        self.unroute_all()
        self.set_viewport_size({"width": 1100, "height": 700})
        self.evaluate("localStorage.removeItem('scans'); localStorage.removeItem('with3d')")
        self.goto("about:blank")
        self.goto(self.http.server.url)
        self.shows("footer", "on cpu")

    def open(self, address):
        self.goto(f"{self.http.server.url}/#{address.rpartition('/')[2]}")
        self.shows("#readout", "voxel")
        expect(self.locator("#work")).to_be_visible()

    def shows(self, selector, text):
        expect(self.locator(selector)).to_contain_text(text)

    def keys(self, *keys):
        for key in keys:
            self.keyboard.press(key)

    def settle(self):
        """Wait for every edit's reply, and for the frame that shows it."""
        expect(self.locator("body.waiting")).to_have_count(0)
        self.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")

    def work_on(self, name, tool):
        self.fill("#target", name)
        self.click(f"#tools [value={tool}]")

    def pixel_of(self, voxel, shape=HU.shape):
        return axial_pixel(self.locator("#axial canvas").bounding_box(), voxel, shape)

    def click_on(self, voxel, shape=HU.shape):
        self.mouse.click(*self.pixel_of(voxel, shape))
        self.settle()

    def drag(self, *voxels, release=True):
        self.mouse.move(*self.pixel_of(voxels[0]))
        self.mouse.down()
        for voxel in voxels[1:]:
            self.mouse.move(*self.pixel_of(voxel), steps=3)
        if release:
            self.mouse.up()
        self.settle()

    def picture(self, selector="#axial canvas"):
        self.settle()
        return self._pixels(self.locator(selector).bounding_box())

    def colour_at(self, voxel):
        x, y = self.pixel_of(voxel)
        return self._pixels({"x": int(x), "y": int(y), "width": 1, "height": 1})[0, 0]

    def is_coloured(self, voxel):
        return np.ptp(self.colour_at(voxel)) > 15

    def edit_structure(self, name, button):
        self.get_by_label(f"Edit {name}", exact=True).click()
        if button:
            self.get_by_role("button", name=button).click()
            self.settle_dialog()

    def settle_dialog(self):
        """A dialog's answer arrives with the next frame."""
        self.settle()
        self.settle()

    def download(self, kind):
        self.click("#show-downloads")
        with self.expect_download() as download:
            self.click(f"#downloads [value='{kind}']")
        return download.value

    def labels(self):
        """The label map that the page's scan downloads as."""
        self.settle()
        return nifti_in(self.http.get(f"{self.address}/download").raise_for_status().content)

    def drop(self, path):
        session = self.context.new_cdp_session(self.tab)
        data = {"files": [str(path)], "items": [], "dragOperationsMask": 1}
        for kind in ("dragEnter", "dragOver", "drop"):
            session.send("Input.dispatchDragEvent", {"type": kind, "x": 500, "y": 300, "data": data})

    def _pixels(self, box):
        return np.asarray(Image.open(io.BytesIO(self.screenshot(clip=box))).convert("RGB")).astype(int)
