"""The request log and the metrics."""

import errno
import logging
import re
import sys
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from vista3d_trt import ResourceError
from vista3d_trt.scripts.common.logs import to_console
from vista3d_trt.scripts.segment.segmenter import Segmenter
from vista3d_trt.scripts.server.data_folder import DataFolder

from tests.server.running import files, segment, serving, until, upload


def test_each_request_is_logged_and_counted_without_names_or_keys(model, scan, tmp_path, caplog, monkeypatch):
    def lack_memory(self, prepared, *_, **__):
        raise ResourceError(f"{prepared.volume} does not fit in memory.")

    caplog.set_level(logging.INFO, "vista3d")
    sent = {"file": ("Doe_Jane.nii.gz", scan.read_bytes())}
    with serving(model, tmp_path) as http:
        address = f"/api/scans/{http.post('/api/scans', files=sent).json()['id']}"
        http.put("/datastore/?image=Doe_Jane", files=sent)
        http.post("/api/segment", files=sent, data={"classes": "1"})
        http.get("/Doe_Jane")
        http.get(address, headers={"Origin": "https://other.example"})
        http.delete(address)
        monkeypatch.setattr(Segmenter, "label", lack_memory)
        assert "Doe_Jane does not fit" in http.post("/infer/vista3d?image=Doe_Jane", files={"params": (None, "")}).text
        until(lambda: "/infer/" in caplog.text)
        metrics = http.get("/metrics").text
    log = "\n".join(record.getMessage() for record in caplog.records if record.name == "vista3d")
    assert re.findall(r"^\S+Z 127\.0\.0\.1 (.*) \d+ ms$", log, re.M) == [
        "POST /api/scans 201",
        "PUT /datastore/ 200",
        "POST /api/segment 200",
        "GET - 404",
        "GET - 403",
        "DELETE /api/scans/{scan_id} 204",
        "POST /infer/{model} 500",
        "GET /metrics 200",
    ]
    assert "does not fit" in log and not re.search(r"Doe|[0-9a-f]{32}", log + metrics)

    samples = [sample for family in text_string_to_metric_families(metrics) for sample in family.samples]
    value = {(sample.name, *sample.labels.values()): sample.value for sample in samples}
    assert value["vista3d_requests_total", "POST", "/api/segment", "200"] == 1
    assert value["vista3d_queue_length", "scans"] == 0
    assert all(value["vista3d_stage_seconds_sum", stage] > 0 for stage in ("read", "prepare", "windows", "write"))
    assert value[("process_resident_memory_bytes",)] > value[("vista3d_open_scans_bytes",)] > 0


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_under_the_log_stops_nothing_and_hides_no_cause(http, scan, monkeypatch):
    def disk_is_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with Path("/dev/full").open("wb", buffering=0) as full, to_console(), monkeypatch.context() as patch:
        stream = type("Full", (), {"encoding": "utf-8", "write": lambda _, text: full.write(text.encode())})()
        patch.setattr(sys, "stdout", stream)
        patch.setattr(sys, "stderr", stream)
        assert segment(http, upload(http, scan), [1]).any()
        patch.setattr(DataFolder, "add", disk_is_full)
        reply = http.post("/api/scans", files=files(scan))
    assert reply.status_code == 500 and "No space left" in reply.json()["detail"]
