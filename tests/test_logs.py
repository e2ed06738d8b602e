import logging
import stat
from pathlib import Path

import pytest
from vista3d_trt.scripts.common import logs


def test_a_log_file_is_private_whether_it_is_new_or_not(tmp_path):
    new, old = tmp_path / "new/log", tmp_path / "old"
    old.touch()
    old.chmod(0o664)
    for path, mode in ((new, 0o600), (old, 0o660)):
        with logs.to_file(path):
            logs.log.info("Doe_Jane.nii.gz")
        assert "Doe_Jane" in path.read_text() and stat.S_IMODE(path.stat().st_mode) == mode


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_under_the_log_file_gives_one_warning_and_no_traceback(caplog, capsys):
    with logs.to_file(Path("/dev/full")):
        logs.log.info("first")
        logs.log.info("second")
    warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert len(warnings) == 1 and "No space left" in warnings[0]
    assert "Traceback" not in capsys.readouterr().err
