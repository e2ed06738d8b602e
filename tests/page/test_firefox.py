"""The main path in a stock Firefox, driven through WebDriver BiDi."""

import base64
import io
import itertools
import json
import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

from tests.page.driving import HU, IN_FAT, IN_LIVER, TOKEN, TRUTH, axial_pixel
from tests.server.running import until
from tests.verbs import labels_in

CONTROL, ENTER, ARROW_UP = "\ue009", "\ue007", "\ue013"


class Firefox:
    def __init__(self, socket):
        self._socket = socket
        self._numbers = itertools.count()
        self._call("session.new", capabilities={})
        self._context = self._call("browsingContext.create", type="tab")["context"]

    def _call(self, method, **params):
        number = next(self._numbers)
        self._socket.send(json.dumps({"id": number, "method": method, "params": params}))
        while (reply := json.loads(self._socket.recv(60))).get("id") != number:
            pass
        assert reply["type"] == "success", reply
        return reply["result"]

    def do(self, method, **params):
        return self._call(method, context=self._context, **params)

    def evaluate(self, expression):
        reply = self._call(
            "script.evaluate", expression=expression, target={"context": self._context}, awaitPromise=True
        )
        assert reply["type"] == "success", reply
        return reply["result"]

    def wait_for(self, selector, text=""):
        found = f"document.querySelector({selector!r})"
        until(lambda: self.evaluate(f"!!{found}?.checkVisibility() && {found}.textContent.includes({text!r})")["value"])

    def box(self, selector):
        self.wait_for(selector)
        return json.loads(
            self.evaluate(f"JSON.stringify(document.querySelector({selector!r}).getBoundingClientRect())")["value"]
        )

    def drag(self, *pixels):
        first, *rest = ({"type": "pointerMove", "x": round(x), "y": round(y)} for x, y in pixels)
        self._act("pointer", [first, {"type": "pointerDown", "button": 0}, *rest, {"type": "pointerUp", "button": 0}])

    def click(self, selector):
        box = self.box(selector)
        self.drag((box["x"] + box["width"] / 2, box["y"] + box["height"] / 2))

    def type(self, text, held=""):
        presses = [{"type": kind, "value": key} for key in text for kind in ("keyDown", "keyUp")]
        down, up = ([{"type": kind, "value": key} for key in held] for kind in ("keyDown", "keyUp"))
        self._act("key", [*down, *presses, *up])

    def scroll(self, pixel, down):
        self._act(
            "wheel", [{"type": "scroll", "x": round(pixel[0]), "y": round(pixel[1]), "deltaX": 0, "deltaY": down}]
        )

    def is_coloured(self, pixel):
        self.wait_for("body:not(.waiting)")
        picture = Image.open(io.BytesIO(base64.b64decode(self.do("browsingContext.captureScreenshot")["data"])))
        return np.ptp(picture.getpixel(tuple(map(round, pixel)))[:3]) > 15

    def _act(self, device, actions):
        self.do("input.performActions", actions=[{"type": device, "id": device, "actions": actions}])


@pytest.fixture
def firefox(tmp_path):
    client = pytest.importorskip("websockets.sync.client")
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("needs Firefox")
    (profile := tmp_path / "profile").mkdir()
    settings = {
        "browser.download.folderList": 2,
        "browser.download.dir": str(tmp_path),
        "webgl.disabled": True,
        # With no proxy and no names, Firefox's own services reach nothing.
        "network.proxy.type": 0,
        "network.dns.disabled": True,
    }
    (profile / "user.js").write_text("".join(f"user_pref({k!r}, {json.dumps(v)});\n" for k, v in settings.items()))
    command = [program, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port", "0"]
    with (log := tmp_path / "firefox.log").open("w") as output, subprocess.Popen(command, stderr=output) as process:
        try:
            address = until(lambda: re.search(r"ws://\S+(?=\n)", log.read_text()))[0]
            with client.connect(f"{address}/session", max_size=None, proxy=None, open_timeout=60) as socket:
                yield Firefox(socket)
        finally:
            process.terminate()


def test_a_scan_is_segmented_corrected_and_downloaded(firefox, http, files, ball_clicks, tmp_path):
    firefox.do("browsingContext.setViewport", viewport={"width": 1100, "height": 700})
    firefox.do("browsingContext.navigate", url=http.server.url, wait="complete")
    firefox.click("#token")
    firefox.type(TOKEN + ENTER)
    firefox.wait_for("footer", "on cpu")
    picker = firefox.evaluate("document.querySelector('#files')")
    firefox.do("input.setFiles", element={"sharedId": picker["sharedId"]}, files=[str(files / "ct.nii.gz")])
    firefox.click("#segment")
    firefox.wait_for("#structures", "liver")
    liver, fat, beside = (axial_pixel(firefox.box("#axial canvas"), voxel) for voxel in (IN_LIVER, IN_FAT, (20, 36)))
    assert firefox.is_coloured(liver) and not firefox.is_coloured(fat)

    firefox.type(f"nlesion{ENTER}")
    firefox.drag(liver)
    firefox.wait_for("#readout", f"lesion in liver · {HU[IN_LIVER]} HU")
    firefox.type("b")
    firefox.drag(beside, fat)
    assert firefox.is_coloured(fat)
    firefox.type("z", held=CONTROL)
    assert not firefox.is_coloured(fat)
    firefox.click("#redo")
    firefox.scroll(fat, 120)
    firefox.wait_for("#axial .strip", "15 of 30")
    firefox.type(ARROW_UP + "d")
    firefox.click("#downloads [value='nii.gz']")
    saved = tmp_path / "ct_seg.nii.gz"
    until(lambda: saved.exists() and saved.stat().st_size)
    labels = labels_in(saved)
    assert labels[IN_LIVER] == labels[IN_FAT] == 200 and (labels == 1)[TRUTH == 1].mean() > 0.8
