"""Runs the tests of `isolated_cloud.py`, which start Ray and an S3 server, where those can reach nothing else."""

import importlib.util
import sys
from pathlib import Path

import pytest

from tests.isolated import run_isolated, why_not_isolable


def test_in_a_network_namespace(tmp_path):
    if missing := [name for name in ("ray", "moto", "s3fs") if importlib.util.find_spec(name) is None]:
        pytest.skip(f"needs {', '.join(missing)}")
    if reason := why_not_isolable():
        pytest.skip(f"needs a network namespace: {reason}")
    cases = Path(__file__).with_name("isolated_cloud.py")
    pytest_words = ["-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}", cases]
    done = run_isolated(sys.executable, "-m", "pytest", *pytest_words, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0 and " skipped" not in done.stdout.splitlines()[-1], done.stdout + done.stderr
