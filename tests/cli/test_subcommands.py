import json
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from vista3d_trt import Vista3d
from vista3d_trt.scripts.outputs.writers import WRITERS

from tests.study import files, put, record, table
from tests.verbs import ENVIRONMENT, labels_in, save_weights

COMMANDS = ("segment", "click", "export", "classes", "demo", "build", "doctor")


@pytest.fixture(autouse=True)
def scan(study):
    return study.scan("ct.nii.gz")


def test_segment_prints_paths_on_stdout_and_all_else_on_stderr(study):
    out = study.run("segment ct.nii.gz -o masks --classes liver,kidney_left --classes 3 --outputs itksnap")
    assert [study.name(line) for line in out.splitlines()] == ["masks/ct/ct_seg.nii.gz", "masks/ct/ct_itksnap.txt"]
    assert "Backend: PyTorch on cpu" in study.err
    expected = Vista3d(**study.settings).segment("ct.nii.gz", [1, 14, 3]).labels
    assert expected.any() and np.array_equal(labels_in("masks/ct/ct_seg.nii.gz"), expected)
    assert not Path("masks/summary.json").exists()


def test_options_reach_their_settings(study):
    weights = save_weights(Path("other.pt"), seed=1)
    put("mine.yaml", b"overlap: 0.5\noutput_postfix: mine")
    study.run("segment ct.nii.gz --config mine.yaml --weights other.pt --fast --set infer.output_path=007")
    made = record("007/ct/ct_mine.json")
    assert (made["weights"]["path"], made["settings"]["overlap"]) == (str(weights.absolute()), 0.25)


def test_several_scans_folders_and_lists_make_one_resumable_cohort(study):
    study.scan("site/a.nii.gz"), study.scan("site/a_label.nii.gz"), study.scan("other/ct.nii.gz")
    put("list.txt", b"other/ct.nii.gz\nct.nii.gz")
    line = "ct.nii.gz site list.txt --glob a.*"
    paths = [study.name(path) for path in study.run(f"segment {line}").splitlines()]
    assert paths == [
        f"prediction/{name}"
        for name in ("ct/ct_seg.nii.gz", "site/a/a_seg.nii.gz", "other/ct/ct_seg.nii.gz", "summary.json")
    ]
    assert list(study.outcomes(line).values()) == ["skipped"] * 3
    assert study.passed_over == [("site/a_label.nii.gz", "it does not match a.*")]


def test_json_has_one_shape_for_a_scan_and_for_a_cohort_that_fails(study):
    put("bad.nii.gz", b"no scan")
    one = json.loads(study.run("segment ct.nii.gz --json"))
    many = json.loads(study.run("segment ct.nii.gz bad.nii.gz --json", status=1))
    assert one["scans"][0].keys() == many["scans"][1].keys()
    assert [row["outcome"] for row in one["scans"] + many["scans"]] == ["done", "skipped", "failed"]
    stored = record("prediction/summary.json")
    assert many == {key: stored[key] for key in many}


def test_quiet_prints_only_errors(study):
    assert (study.run("segment ct.nii.gz -q --classes 1,26"), study.err) == ("", "")
    put("bad.nii.gz", b"no scan")
    assert study.run("segment ct.nii.gz bad.nii.gz --quiet", status=1) == ""
    assert [line[:6] for line in study.err.splitlines()] == ["error:"] * 2


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("segment", 2, "Missing argument"),
        ("segmnt ct.nii.gz", 2, "Did you mean 'segment'"),
        ("ct.nii.gz", 2, "vista3d segment ct.nii.gz"),
        ("segment ct.nii.gz --clases liver", 2, "--classes"),
        ("segment ct.nii.gz --trt false", 2, "--set trt=VALUE"),
        ("segment ct.nii.gz --classes livr", 2, "nearest are: liver"),
        ("segment ct.nii.gz --outputs mask", 2, "one of masks"),
        ("segment ct.nii.gz --set trt", 2, "KEY=VALUE"),
        ("segment ct.nii.gz --set trtt=0", 2, "Did you mean 'trt'"),
        ("segment ct.nii.gz -o a --set infer#output_path=b", 2, "given twice"),
        ("segment absent.nii.gz", 1, "absent.nii.gz does not exist"),
        ("segment ct.nii.gz --weights absent.pt", 1, "absent.pt does not exist"),
        ("click ct.nii.gz", 2, "--inside 128,128,16"),
        ("click ct.nii.gz --inside 5", 2, "three numbers"),
        ("click ct.nii.gz --inside 5,5,5 --structure ribs", 2, "is a group"),
        ("click ct.nii.gz --inside 5,5,500", 1, "outside the scan"),
        ("export ct.nii.gz ct.nii.gz", 2, "--outputs statistics"),
        ("export ct.nii.gz ct.nii.gz --outputs masks", 1, "is no label map"),
    ],
)
def test_a_bad_command_names_its_cause_and_writes_nothing(study, line, status, message):
    before = files(".")
    assert study.run(line, status=status) == ""
    assert message in study.err and files(".") == before


@pytest.mark.parametrize("line", ["banana", "classes banana", "segment ct.nii.gz --set banana=1"])
def test_no_far_spelling_is_suggested(study, line):
    assert study.bare(*line.split()) != 0
    assert "banana" in study.err and "you mean" not in study.err and "nearest" not in study.err


def test_click_corrects_a_result_in_voxels_or_millimetres_and_leaves_it_in_place(study):
    affine = np.array([[0, -1.5, 0, 20], [1.5, 0, 0, -30], [0, 0, 1.5, 5], [0, 0, 0, 1]])
    nib.save(nib.Nifti1Image(labels_in("ct.nii.gz"), affine), "turned.nii.gz")
    base = Path(study.run("segment turned.nii.gz --classes liver,spleen").strip())
    before = base.read_bytes()
    scan = Vista3d(**study.settings).open("turned.nii.gz")
    expected = scan.click([(4, 6, 8)], [(10, 2, 2)], "lesion", base).labels
    assert (expected == 200).any()
    for points in ("--inside 4,6,8 --outside 10,2,2", "--mm --inside 11,-24,17 --outside 17,-15,8"):
        clicked = Path(study.run(f"click turned.nii.gz {points} --structure lesion --base", base).strip())
        assert clicked == base.with_name("turned_click.nii.gz") and np.array_equal(labels_in(clicked), expected)
    assert base.read_bytes() == before


def test_export_measures_an_edited_map_and_leaves_it_as_it_is(study):
    path = Path(study.run("segment ct.nii.gz --classes liver,spleen --outputs statistics").splitlines()[0])
    edited = np.zeros_like(labels_in(path))
    edited[2:4, 2:5, 2:6] = 3
    nib.save(nib.Nifti1Image(edited, nib.load(path).affine), path)
    before = path.read_bytes()
    Path("small.pt").unlink()
    out = study.run("export ct.nii.gz --outputs statistics,masks", path)
    assert [(row["name"], row["voxels"]) for row in table(out.splitlines()[-1])] == [("liver", "0"), ("spleen", "24")]
    assert labels_in("prediction/ct/ct_masks/spleen.nii.gz").sum() == 24
    assert path.read_bytes() == before


def test_classes_takes_words_and_prints_json(study):
    assert study.run("classes rib left 7") == " 69  left rib 7\n"
    assert json.loads(study.run("classes urinary_bladder --json")) == {"15": "bladder"}


def test_build_succeeds_without_tensorrt(study):
    assert study.run("build") == ""
    assert "Backend: PyTorch on cpu" in study.err


def test_doctor_says_what_will_run_and_what_is_lacking_and_writes_nothing(study):
    before = files(".")
    assert study.bare("doctor") == 0
    assert all(words in study.out for words in ("torch 2.", "not here yet", "nvidia/NV-Segment-CT", "with pydicom"))
    assert "absent.pt does not exist" in study.run("doctor --weights absent.pt", status=1)
    assert "small.pt, " in study.run("doctor")
    assert files(".") == before
    Path("empty.pt").touch()
    assert "it is damaged" in study.run("doctor --weights empty.pt", status=1)


@pytest.mark.parametrize("words", [["help"], ["-h"], *([command, "--help"] for command in COMMANDS)])
def test_each_command_has_its_help(study, words):
    assert study.bare(*words) == 0
    assert all(command in study.out for command in (COMMANDS if len(words) == 1 else words))


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("seg", ["segment"]), ("segment x --cla", ["--classes"]), ("segment x --classes liver,spl", ["liver,spleen"])],
)
def test_the_shell_gets_completions(study, monkeypatch, typed, offered):
    asked = {"_VISTA3D_COMPLETE": "complete_bash", "COMP_WORDS": f"vista3d {typed}", "COMP_CWORD": len(typed.split())}
    for name, value in asked.items():
        monkeypatch.setenv(name, str(value))
    assert study.bare() == 0
    assert study.out.split() == offered


def test_help_dry_runs_export_and_refusals_load_neither_torch_nor_pydicom(study):
    label_map = study.run("segment ct.nii.gz").strip()
    lines = [
        "--help",
        "segment -h",
        "classes",
        "segment ct.nii.gz --dry-run",
        f"export ct.nii.gz {label_map} --outputs masks",
    ]
    code = (
        "import sys; from vista3d_trt.scripts.cli import run;"
        f"assert not any(run(line.split()) for line in {lines}) and run(['segment', 'absent.nii']);"
        "sys.exit('torch' in sys.modules or 'pydicom' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


UNTIDY_COMMAND = """
import atexit, threading
from vista3d_trt.scripts.cli import entry
def run(argv):
    threading.Timer(0.1, print, ["thread"]).start()
    atexit.register(print, "handler", end="")
    return 3
entry.run = run
entry.main()
"""


def test_the_programs_quick_exit_keeps_its_status_threads_exit_handlers_and_output():
    environment = ENVIRONMENT | {"PYTHONUNBUFFERED": ""}
    done = subprocess.run([sys.executable, "-c", UNTIDY_COMMAND], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (3, "thread\nhandler", "")


CTRL_C_ON_IMPORT = """
import runpy, sys
def interrupt(event, arguments):
    if event == "import" and arguments[0] == "{module}":
        raise KeyboardInterrupt
sys.addaudithook(interrupt)
{start}
"""


@pytest.mark.parametrize(
    ("module", "start"),
    [
        ("yaml", "from vista3d_trt.scripts.cli import main; main()"),
        ("typer", "from vista3d_trt.scripts.cli import main; main()"),
        ("yaml", "runpy.run_module('vista3d_trt.scripts.infer', run_name='__main__')"),
    ],
)
def test_ctrl_c_during_the_first_imports_gives_one_line(module, start):
    command = [sys.executable, "-c", CTRL_C_ON_IMPORT.format(module=module, start=start), "classes", "liver"]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "error: Interrupted. Finished results are kept.\n")


def test_the_help_lists_every_output(study):
    assert study.bare("segment", "--help") == 0
    assert [kind for kind in WRITERS if kind not in study.out] == []


def test_a_closed_standard_error_stops_nothing():
    command = [sys.executable, "-c", "from vista3d_trt.scripts.cli import main; main()", "classes", "liver"]
    done = subprocess.run(["sh", "-c", '"$@" 2>&-', "sh", *command], env=ENVIRONMENT, stdout=subprocess.PIPE, text=True)
    assert done.returncode == 0 and "liver" in done.stdout
