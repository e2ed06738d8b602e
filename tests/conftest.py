import gc
import os
import threading
from pathlib import Path

import pytest
import torch

pytest_plugins = ["tests.study"]

DATA = Path(os.environ.get("VISTA3D_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))

if "PYTEST_XDIST_WORKER" in os.environ:  # Each worker has one core.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection_finish():
    """Tracing makes much garbage, and each collection would search all the imported modules again."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("data") and not DATA.is_dir():
        pytest.skip(f"needs the example scans in {DATA}")


@pytest.fixture(scope="session")
def data():
    return DATA


@pytest.fixture
def held_up(monkeypatch):
    """Keeps each segmentation at its first window until the event is set or the work is cancelled."""
    from vista3d_trt.scripts.segment.segmenter import Segmenter

    from tests.server.running import until

    label, release = Segmenter.label, threading.Event()
    release.entered, release.left = threading.Event(), threading.Event()

    def wait(self, scan, *layers, progress):
        release.entered.set()
        try:
            until(lambda: progress(1, 8) or release.is_set())
        finally:
            release.left.set()
        return label(self, scan, *layers, progress=progress)

    monkeypatch.setattr(Segmenter, "label", wait)
    yield release
    release.set()
