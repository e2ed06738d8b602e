import numpy as np
import pytest
from vista3d_trt import Vista3d

from tests.networks import save_scan
from tests.server.running import serving
from tests.verbs import SHAPE, small_settings


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """One seeded model behind both the servers and the Python API that they are compared with."""
    return Vista3d(**small_settings(tmp_path_factory.mktemp("weights")))


@pytest.fixture(scope="session")
def scan(tmp_path_factory):
    return save_scan(tmp_path_factory.mktemp("scans") / "ct.nii.gz", SHAPE, np.diag([-1.5, 1.4, 1.2, 1]))


@pytest.fixture(scope="module")
def http(model, tmp_path_factory):
    with serving(model, tmp_path_factory.mktemp("data")) as client:
        yield client
