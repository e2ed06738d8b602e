"""Requests that are too large or too slow are refused, and cost the others nothing."""

import gzip
import socket
import time
from contextlib import ExitStack

import numpy as np
import pytest
from vista3d_trt.scripts.segment import grid
from vista3d_trt.scripts.server import forms, limits
from vista3d_trt.scripts.volumes.geometry import header_for

from tests.networks import save_scan
from tests.server.running import files, serving, until

UPLOADS = [("POST", "/api/segment"), ("POST", "/api/scans"), ("POST", "/infer/vista3d"), ("PUT", "/datastore/")]


def begin_upload(http, method="POST", path="/api/scans", length=10**6):
    connection = socket.create_connection((http.base_url.host, http.base_url.port), 30)
    head = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: multipart/form-data; boundary=x\r\n"
    part = '--x\r\nContent-Disposition: form-data; name="file"; filename="ct.nii"\r\n\r\n'
    connection.sendall(f"{head}Content-Length: {length}\r\n\r\n{part}".encode())
    return connection


def test_an_upload_past_the_limit_is_refused_whether_or_not_it_says_its_size(model, scan, tmp_path):
    with serving(model, tmp_path, upload_bytes=5000) as http:
        request = http.build_request("POST", "/api/scans", files=files(scan))
        chunked = {"content": iter([request.read()]), "headers": {"content-type": request.headers["content-type"]}}
        for reply in (http.send(request), http.post("/api/scans", **chunked)):
            assert reply.status_code == 413 and "0.005 MB" in reply.json()["detail"]
        assert not [*(tmp_path / "tmp").iterdir(), *(tmp_path / "scans").iterdir()]


def test_a_form_with_too_many_files_or_too_much_text_is_refused(http, monkeypatch):
    monkeypatch.setattr(forms, "MAX_FILES", 2)
    assert "more than 2 files" in http.post("/api/scans", files=[("file", ("IM", b"1"))] * 3).json()["detail"]
    assert "as a file" in http.post("/api/scans", files={"file": (None, "x" * 2_000_000)}).json()["detail"]


def test_uploads_under_way_hold_no_place_in_the_queue_but_their_bytes_are_bounded(model, scan, tmp_path):
    with serving(model, tmp_path, queue=1, upload_bytes=3_000_000) as http, ExitStack() as stack:
        slow = [stack.enter_context(begin_upload(http, *route, length=3_000_000)) for route in UPLOADS * 4]
        until(lambda: len(list((tmp_path / "tmp").iterdir())) == len(slow))
        assert http.post("/api/segment", files=files(scan), data={"classes": "1"}).status_code == 200
        slow[0].sendall(bytes(2_000_000))
        until(lambda: sum(file.stat().st_size for file in tmp_path.glob("tmp/*/*")) > 1_900_000)
        slow[1].sendall(bytes(1_500_000))
        assert slow[1].recv(12) == b"HTTP/1.1 503"


@pytest.mark.parametrize("head_start", [0, 500_000])
def test_an_upload_that_trickles_is_ended_however_fast_it_began(http, monkeypatch, head_start):
    monkeypatch.setattr(limits, "SLACK_SECONDS", 0.3)
    with begin_upload(http) as connection:
        connection.sendall(bytes(head_start))
        connection.settimeout(0.05)
        for _ in range(200):
            try:
                connection.sendall(b"1")
                answer = connection.recv(12)
                break
            except TimeoutError:
                answer = None
        assert answer == b"HTTP/1.1 408"


def test_an_upload_above_the_minimum_rate_may_take_longer_than_the_slack(http, monkeypatch):
    monkeypatch.setattr(limits, "SLACK_SECONDS", 1)
    with begin_upload(http, length=13 * 10_000) as connection:
        for _ in range(13):
            time.sleep(0.1)
            connection.sendall(bytes(10_000))
        assert connection.recv(12) == b"HTTP/1.1 400"


@pytest.mark.parametrize(("method", "path"), [*UPLOADS, ("PUT", "/session/")])
def test_a_tiny_file_with_huge_voxels_is_refused_before_it_is_resampled(http, tmp_path, monkeypatch, method, path):
    monkeypatch.setattr(grid, "trilinear", None)
    coarse = save_scan(tmp_path / "coarse.nii", (26, 26, 24), np.diag([56, 56, 56, 1]))
    before = set(http.server.service.data.root.rglob("*"))
    reply = http.request(method, path, files=files(coarse))
    assert reply.status_code == 413 and "coarse would need" in reply.text and "--memory" in reply.text
    assert set(http.server.service.data.root.rglob("*")) == before


def test_a_header_that_declares_too_many_voxels_is_refused_before_they_are_read(http):
    header = header_for((1500, 1500, 1500), np.diag([0.1, 0.1, 0.1, 1]))
    reply = http.post("/api/scans", files={"file": ("fine.nii.gz", gzip.compress(header.binaryblock + bytes(999)))})
    assert reply.status_code == 413 and "--memory" in reply.text
