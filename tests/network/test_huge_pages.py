import os
import sys
from pathlib import Path

import numpy as np
import pytest
from vista3d_trt.scripts.network import huge_pages
from vista3d_trt.scripts.network.checkpoint import Checkpoint
from vista3d_trt.scripts.network.huge_pages import HUGE_PAGE_BYTES, reserve_huge_pages

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps the copy in memory")


@pytest.mark.parametrize("size", [0, 1, HUGE_PAGE_BYTES - 1, HUGE_PAGE_BYTES, 3 * HUGE_PAGE_BYTES + 5])
@pytest.mark.parametrize("advice", [huge_pages._MADV_COLLAPSE, 999], ids=["collapsed", "refused"])
def test_a_checkpoints_copy_has_exactly_its_bytes(tmp_path, monkeypatch, size, advice):
    monkeypatch.setattr(huge_pages, "_MADV_COLLAPSE", advice)
    content = np.random.default_rng(size).bytes(size)
    (tmp_path / "model.pt").write_bytes(content)
    checkpoint = Checkpoint(tmp_path / "model.pt")
    assert checkpoint.copy_path().read_bytes() == content


def test_the_file_keeps_only_whole_huge_pages_and_no_mapping():
    with os.fdopen(os.memfd_create("reserved"), "rb") as file:
        reserve_huge_pages(file.fileno(), 2 * HUGE_PAGE_BYTES + 5)
        assert file.read() == bytes(2 * HUGE_PAGE_BYTES)
        assert "memfd:reserved" not in Path("/proc/self/maps").read_text()
