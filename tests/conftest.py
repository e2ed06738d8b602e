import gc
import os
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
