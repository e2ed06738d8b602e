import gzip
import json

import nibabel as nib
import numpy as np
import pytest
import SimpleITK
from vista3d_trt.scripts.cli.entry import run
from vista3d_trt.scripts.common.paths import DEMO_CHECKPOINT
from vista3d_trt.scripts.demo.phantom import make_phantom
from vista3d_trt.scripts.segment.geometry import Reorient
from vista3d_trt.scripts.verify.agreement import Tolerance, compare

pytestmark = pytest.mark.filterwarnings("ignore:.*non-tuple sequence")

MODEL = ["--weights", str(DEMO_CHECKPOINT), "--device", "cpu", "--set=model=vista3d_demo", "--set=patch_size=32"]


@pytest.fixture
def scan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hu, _, affine = make_phantom(0, (40, 30, 20), (2.0, 2.0, 2.0))
    nib.save(nib.Nifti1Image(hu, affine * [-1, 1, 1, 1]), tmp_path / "Jane Doe.nii.gz")
    return tmp_path / "Jane Doe.nii.gz"


def verify(capsys, scan, *words):
    status = run(["verify", str(scan), *MODEL, *words])
    return status, capsys.readouterr().out


def test_the_default_passes_with_a_report_that_names_no_file_and_writes_none(scan, capsys):
    status, report = verify(capsys, scan, "--classes=liver,spleen,aorta,hepatic tumor")
    assert status == 0
    for expected in ("verify: passed", "stock FP32", "by MONAI", "| liver (1) | 1.0000 |", "monai 1.", "at most 0.5%"):
        assert expected in report
    assert "upright" not in report
    assert "Jane" not in report and str(scan.parent) not in report
    assert list(scan.parent.iterdir()) == [scan]


def test_fast_applies_to_our_side_only_and_fails_past_the_tolerance(scan, capsys):
    status, printed = verify(capsys, scan, "--fast", "--json", "--classes=1,3,6", "--tolerance=0.01")
    summary = json.loads(printed)
    assert (status, summary["passed"], summary["settings"]["overlap"]) == (1, False, 0.25)
    assert summary["differing_voxels"] > 0


def test_a_fault_in_our_pipeline_is_caught(scan, capsys, monkeypatch):
    monkeypatch.setattr(Reorient, "restore", lambda self, labels: labels)
    status, report = verify(capsys, scan, "--classes=1,3,6")
    assert status == 1 and "FAILED" in report


def test_other_formats_and_pipelines_reach_stock_through_our_reader(scan, capsys):
    SimpleITK.WriteImage(SimpleITK.ReadImage(scan), nrrd := scan.with_name("ct.nrrd"))
    status, report = verify(capsys, nrrd, "--classes=1,3,6", "--set=pipeline=zoo", "--set=overlap=0.25")
    assert status == 0 and "by vista3d-trt" in report


OBLIQUE = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.1, 0.05) * [-2, 2, 2] + 1e-5, [3, 5, 7])
ENDS_ON_A_HALF = nib.affines.from_matvec(np.diag([-2, 2, 1.25]), [0, 0, -82.3])


@pytest.mark.parametrize("pipeline", [[], ["--set=pipeline=zoo", "--set=overlap=0.25"]], ids=["research", "zoo"])
@pytest.mark.parametrize("affine", [OBLIQUE, ENDS_ON_A_HALF], ids=["oblique", "half"])
def test_stock_gets_a_scan_upright_if_its_grid_would_lie_elsewhere(scan, capsys, affine, pipeline):
    nib.save(nib.Nifti1Image(make_phantom(0, (40, 30, 28), (2.0, 2.0, 2.0))[0], affine), scan)
    status, report = verify(capsys, scan, "--classes=1,3,6", *pipeline)
    assert status == 0
    if affine is OBLIQUE:  # Which way the half is rounded may depend on the machine.
        assert "by MONAI, and set upright" in report


def test_stock_gets_our_voxels_if_monai_reads_others(scan, capsys):
    content = bytearray(gzip.decompress(scan.read_bytes()))
    content[108:112] = bytes(4)  # With a vox_offset of 0, nibabel takes the header for voxels.
    scan.write_bytes(gzip.compress(content))
    status, report = verify(capsys, scan, "--classes=1,3,6")
    assert status == 0 and "by vista3d-trt" in report


def test_bad_input_is_refused_at_once(scan, capsys):
    assert verify(capsys, scan.with_name("absent.nii"))[0] == 1
    assert verify(capsys, scan, "--tolerance=nan")[0] == 2


def test_a_small_organ_that_is_missing_fails_and_a_speck_does_not():
    stock = np.ones((100, 100, 50), np.uint8)
    stock[:10, :10, :10], stock[50, 50, 40] = 8, 9
    tolerance = Tolerance(0.5, 0.95)
    without_speck, without_organ = (compare([(np.where(stock == gone, 1, stock), stock)]) for gone in (9, 8))
    assert (without_speck.differing, without_speck.classes[0].dice, tolerance.failures(without_speck)) == (1, 0, [])
    assert tolerance.failures(without_organ) == ["the Dice is below 0.95 in 1 of 3 classes"]
    assert "nothing to compare" in tolerance.failures(compare([(0 * stock, 0 * stock)]))[0]
