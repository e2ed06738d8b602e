"""The commands and Python calls of the first release's manual, with what they gave there."""

import shlex
from pathlib import Path

import pytest
import torch
from vista3d_trt import InferClass, Vista3dError

from tests.study import TINY, put, record

LABEL_MAP = "prediction/scan/scan_seg.nii.gz"
COHORT = "prediction/summary.json"


@pytest.fixture(autouse=True)
def scans(study):
    study.scan("scan.nii.gz"), study.scan("scans/site_a/ct.nii.gz")
    put("list.json", b'{"testing": [{"image": "site_a/ct.nii.gz"}]}')


@pytest.mark.parametrize(
    ("line", "printed", "written"),
    [
        ("- infer_everything --image_file scan.nii.gz", "Label map: ", LABEL_MAP),
        ("infer-everything scan.nii.gz --label_prompt \"[1,'left rib 7']\" --rank 0", "Backend: ", LABEL_MAP),
        ("--notrt --infer#output_path masks - infer_everything scan.nii.gz", "Seconds: ", "masks/scan/scan_seg.json"),
        ('--outputs "[statistics,preview]" infer_everything scan.nii.gz', "Wrote ", "prediction/scan/scan_preview.png"),
        (
            '- infer --image_file scan.nii.gz --point "[[7,6,8]]" --point_label "[1]" --save_mask true',
            "Label",
            LABEL_MAP,
        ),
        ("infer scan.nii.gz --label_prompt liver", "Nothing was written", None),
        (
            "--outputs statistics - batch_infer_everything --input_dir scans",
            "Statistics: ",
            "prediction/statistics.csv",
        ),
        ("batch_infer_everything --input_dir scans --input_suffix '**/ct.*'", "Scans: 1 done, in", COHORT),
        ("- batch_infer_everything --datalist list.json --basedir scans", "[1/1] ", "prediction/site_a/ct/ct_seg.json"),
        ("clear_cache", "", None),
    ],
)
def test_a_verb_prints_to_stdout_and_writes_where_it_did(study, line, printed, written):
    assert study.bare(*shlex.split(line), "--config_file", "small.json") == 0
    assert (printed in study.out, study.err) == (True, "")
    assert Path(written).is_file() if written else not Path("prediction").exists()


@pytest.mark.parametrize(
    ("line", "status", "printed"),
    [
        ("classes", 0, "  2  kidney                             a group of 2 classes\n"),
        ("classes 'left rib'", 0, " 63  left rib 1\n"),
        ("classes --search spleen", 0, "  3  spleen\n"),
        ("classes - spleen --notrt", 0, "  3  spleen\n"),
        ("classes hippocampus --config_file configs/ctmr.yaml", 0, "229  Right-Hippocampus\n"),
        ("--config_file configs/ctmr.yaml - classes hippocampus", 0, "230  Left-Hippocampus\n"),
        ("--version", 0, "vista3d-trt "),
        ("infer --help", 0, "--point_label"),
        ("classes banana", 1, ""),
        ("--config_file small.json build_engines", 1, ""),
        ("infer_everthing scan.nii.gz", 1, ""),
    ],
)
def test_other_commands_keep_their_output_and_status(study, line, status, printed):
    assert study.bare(*shlex.split(line)) == status
    assert printed in study.out if status == 0 else (study.out, study.err[:6]) == ("", "error:")


def test_the_python_calls(study):
    model = InferClass("small.json", trt=False, infer={"output_path": "masks"})
    assert (
        model.infer_everything({"image": "scan.nii.gz"}, label_prompt=[1, 3], rank=None)
        == Path("masks/scan/scan_seg.nii.gz").absolute()
    )
    assert model.backend == "PyTorch on cpu, FP32"
    assert model.last_seconds.keys() == {"load", "read", "prepare", "windows", "restore", "write", "total"}
    model.infer("scan.nii.gz", point=[[5, 5, 5]], point_label=[1])
    mask = model.infer("scan.nii.gz", point=[[5, 5, 5], [9, 9, 9]], point_label=[1, 0], point_start=1)
    assert (mask.shape, mask.dtype) == ((1, *TINY), torch.uint8)
    model.clear_cache()
    assert model.classes("spleen") == {3: "spleen"}
    (row,) = record(model.batch_infer_everything("list.json", "scans", label_prompt="liver"))["scans"]
    assert (row["outcome"], row["error"], row["warnings"]) == ("done", None, [])
    assert Path(row["image"]).is_file() and Path(row["label_map"]).is_file()
    with pytest.raises(Vista3dError, match="does not exist"):
        model.infer_everything("absent.nii.gz")
