import re
import subprocess
import sys

import pytest
from vista3d_trt.scripts.cli import run
from vista3d_trt.scripts.upstream.arguments import VERBS, Command, parse_command

from tests.networks import save_scan
from tests.verbs import BUNDLE, ENVIRONMENT, SHAPE, labels_in, small_flags, small_model


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    "line",
    [
        "--trt false --infer#output_path 007 - infer --image_file a#b.nii --save_mask true",
        "--trt=false --infer::output_path=007 infer --image-file a#b.nii --save_mask",
        "--notrt --infer.output_path 007 - infer a#b.nii --save_mask",
        "infer --save_mask --image_file a#b.nii --trt false --infer#output_path 007",
    ],
)
def test_every_spelling_of_a_command(line):
    settings, arguments = {"trt": "false", "infer#output_path": "007"}, {"image_file": "a#b.nii", "save_mask": "true"}
    assert parse_command(line.split()) == Command(settings, "infer", arguments)


def test_a_list_that_the_shell_split_is_joined_again():
    command = parse_command(["--trt", "infer", "x.nii", "--point", "[[1,", "2,", "3]]", "--point_label", "-1"])
    assert command == Command(
        {"trt": "true"}, "infer", {"image_file": "x.nii", "point": "[[1, 2, 3]]", "point_label": "-1"}
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--trtt false", "Did you mean 'trt'"),
        ("--config configs/infer.yaml", "Did you mean --config_file"),
        ("- infer_everthing --image_file x.nii", "Did you mean infer_everything"),
        ("- infer_everything --image_fle x.nii", "Did you mean --image_file"),
        ("- infer_everything --image_file x.nii --label_promt 1", "Did you mean --label_prompt"),
        ("- infer_everything --image_file x.nii --point [1,2,3]", "argument of infer, not of infer_everything"),
        ("--image_file x.nii", "no verb is given"),
        ("- infer_everything", "needs --image_file"),
        ("- infer_everything --image_file", "needs a value"),
        ("- infer_everything --image_file my scan.nii", "Unexpected 'scan.nii'"),
        ("- infer_everything --image_file x.nii", "x.nii does not exist"),
        ("- infer_everything --image_file x.nii --label_prompt livr", "nearest are: liver"),
        ("--trt true --trt false", "given twice"),
        ("--config_file configs/demo.yaml - infer_everything --image_file x.nii", "only its phantom"),
    ],
)
def test_a_bad_command_gets_one_line_and_does_no_work(tmp_path, capsys, line, message):
    assert run(line.split()) == 1
    captured = capsys.readouterr()
    assert (captured.out, captured.err.count("\n")) == ("", 1)
    assert message in captured.err
    assert list(tmp_path.iterdir()) == []


def test_help_shows_every_verb_and_its_examples_parse(capsys):
    assert run(["-", "--help"]) == 0
    text = capsys.readouterr().out
    assert all(f"\n  {verb} " in text for verb in VERBS)
    examples = [line.replace('"', "").split()[1:] for line in text.partition("examples:\n")[2].splitlines()]
    assert {parse_command(words).verb for words in examples} >= {None, "infer", "infer_everything"}


def test_help_classes_and_refusals_do_not_wait_for_torch():
    code = (
        "import sys; from vista3d_trt.scripts.cli import run;"
        "[run(line.split()) for line in ('--help', 'classes rib', '--outputs masks --trtt 0', 'infer absent.nii')];"
        "sys.exit('torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert " 63  left rib 1\n" in done.stdout


def test_a_scan_ends_with_its_path_backend_and_times(tmp_path, capsys):
    scan = save_scan(tmp_path / "$1 @a#b.nii.gz", SHAPE)
    assert run([*small_flags(tmp_path, trt="true"), "-", "infer_everything", "--image_file", scan.name]) == 0
    captured = capsys.readouterr()
    label_map = tmp_path / "out/$1 @a#b/$1 @a#b_seg.nii.gz"
    path, backend, seconds = captured.out.splitlines()[-3:]
    assert (path, backend) == (f"Label map: {label_map}", "Backend: PyTorch on cpu, FP32")
    assert re.findall(r"(\w+) \d+\.\d+", seconds) == ["load", "read", "prepare", "windows", "restore", "write", "total"]
    assert captured.err.count("warning:") == 1
    assert (labels_in(label_map) == small_model(tmp_path).infer(scan)[0].numpy()).all()


def test_clicks_without_save_mask_say_that_nothing_was_written(tmp_path, capsys):
    save_scan(tmp_path / "ct.nii", SHAPE)
    words = [*small_flags(tmp_path), "-", "infer", "--image_file", "{'image': 'ct.nii'}", "--point", "[[5,5,5]]"]
    assert run([*words, "--point_label", "[1]", "--save_mask", "false"]) == 0
    assert "Nothing was written" in capsys.readouterr().out
    assert not (tmp_path / "out").exists()


def test_settings_without_a_verb_run_the_demo_from_the_bundles_folder(tmp_path):
    command = [sys.executable, "-m", "scripts.infer", "--config_file", "configs/infer.yaml", "--device", "cpu"]
    command += ["--bundle_root", tmp_path / "new", "--patch_size", "[96,96,96]"]
    done = subprocess.run(command, cwd=BUNDLE, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"Mean Dice: ([\d.]+)", done.stdout)[1]) >= 0.9
    assert all(words in done.stdout for words in ("demo model", "its own patch_size", "Seconds:", "vista3d segment"))
    assert [len(list((tmp_path / "new/prediction").rglob(name))) for name in ("*_seg.nii.gz", "*.png")] == [1, 1]
