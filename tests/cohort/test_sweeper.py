"""No copy of a scan outlasts the process that made it."""

import signal
import subprocess
import sys
import time

import psutil
from vista3d_trt.scripts.cohort import sweeper

OWNER = """
import os, runpy, sys
parent = sys.argv[2]
os.mkdir(os.path.join(parent, runpy.run_path(sys.argv[1])["swept_prefix"](parent) + "scan"))
print("ready", flush=True)
sys.stdin.read()
"""


def test_scratch_is_swept_when_all_processes_of_a_job_are_terminated_as_slurm_does(tmp_path):
    (tmp_path / "vista3d-of-another-process").mkdir()
    command = [sys.executable, "-c", OWNER, sweeper.__file__, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        assert owner.stdout.readline() and len(list(tmp_path.iterdir())) == 2
        processes = psutil.process_iter(["cmdline"])
        (helper,) = [each for each in processes if {"sweep", str(tmp_path)} <= set(each.info["cmdline"] or ())]
        helper.send_signal(signal.SIGTERM)
        owner.terminate()
    deadline = time.monotonic() + 10
    while len(list(tmp_path.iterdir())) > 1 and time.monotonic() < deadline:
        time.sleep(0.02)
    assert [path.name for path in tmp_path.iterdir()] == ["vista3d-of-another-process"]
