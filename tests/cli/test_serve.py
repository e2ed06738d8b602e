import re
import socket
import subprocess
import sys

import httpx
import numpy as np
from vista3d_trt.scripts.cli import run

from tests.server.running import labels_at, segment, serving, upload
from tests.verbs import BUNDLE, ENVIRONMENT, demo_model
from tests.volumes.scans import save_nifti


def test_the_demo_is_served_and_its_labels_survive_a_kill(tmp_path):
    command = [sys.executable, "-m", "scripts.infer", "serve", "--demo", "--port", "0", "--data-dir", tmp_path / "data"]
    with subprocess.Popen(
        command, cwd=BUNDLE, env=ENVIRONMENT | {"TMPDIR": str(tmp_path)}, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            url = next(found[1] for line in process.stderr if (found := re.search(r"(http://127\.0\.0\.1:\d+)", line)))
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
                assert http.get("/api/info").json()["demo"]
                assert http.post("/api/phantom").json()["shape"] == [104, 84, 60]
                labels = segment(http, address := upload(http, save_nifti(tmp_path / "ct.nii")), ["liver"])
        finally:
            process.kill()
    with serving(demo_model(), tmp_path / "data") as http:
        assert labels.any() and np.array_equal(labels_at(http, address), labels)


def test_what_cannot_be_served_is_refused_before_anything_is_made(tmp_path, capsys):
    words = ["serve", "--demo", "--data-dir", str(tmp_path / "data")]
    assert run([*words, "--host", "0.0.0.0"]) == 2
    assert "--no-token" in capsys.readouterr().err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert run([*words, "--port", str(taken.getsockname()[1])]) == 1
    assert "Give another --host or --port" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
