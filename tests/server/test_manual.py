"""The `curl` lines of docs/server.md, as they are typed."""

import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

from tests.server.running import serving
from tests.volumes.scans import HU, dicom_slices, save_dicom

MANUAL = Path(__file__).parents[2] / "docs/server.md"


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_each_curl_line_saves_a_result(model, scan, tmp_path):
    (work := tmp_path / "work").mkdir()
    shutil.copy(scan, work)
    series = save_dicom(tmp_path / "series", dicom_slices(HU[::2, ::2, ::2], SeriesDescription="venous"))
    shutil.make_archive(work / "study", "zip", series)
    lines = re.findall(r"^curl (?:.*\\\n)*.*", MANUAL.read_text("utf-8"), re.M)
    with serving(model, tmp_path / "data", allowed_folders=(work,)) as http:
        for line in lines:
            here = line.replace("http://127.0.0.1:8000", http.server.url).replace("/data/scans", str(work))
            here = here.replace("curl", "curl -q --noproxy '*'", 1).replace("140, 260, 90", "9, 12, 12")
            subprocess.run(here, shell=True, cwd=work, check=True, capture_output=True)
    assert {"ct_seg.nii.gz", "study_seg.zip", "ct.zip"} <= {file.name for file in work.iterdir()}
    assert "study_statistics.csv" in zipfile.ZipFile(work / "study_seg.zip").namelist()
