import subprocess
import sys

import numpy as np
import pytest
from monai.bundle import run, verify_metadata
from vista3d_trt import __version__

from tests.networks import SMALL, save_scan
from tests.verbs import BUNDLE, ENVIRONMENT, SHAPE, json_in, labels_in, save_weights, small_model

pytestmark = pytest.mark.filterwarnings("ignore:parsing config_file")
RUNNER = [sys.executable, "-m", "monai.bundle", "run", "--config_file", "configs/inference.yaml"]


@pytest.fixture
def scan(tmp_path):
    return save_scan(tmp_path / "ct#1.nii.gz", SHAPE)


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    small = {"model": SMALL, "infer#ckpt_name": str(save_weights(tmp_path / "small.pt")), "patch_size": [16, 16, 16]}
    return small | {"bundle_root": str(tmp_path), "trt": "false", "device": "cpu"}


def configs(*overlays):
    return [str(BUNDLE / "configs" / name) for name in ("inference.yaml", *overlays)]


def test_the_runner_writes_the_zoo_pipelines_labels_at_the_zoos_path(tmp_path, scan, settings):
    flags = [word for key, value in settings.items() for word in (f"--{key}", str(value))]
    flags += ["--input_dict", str({"image": str(scan), "label_prompt": [20, "liver"]})]
    done = subprocess.run([*RUNNER, *flags], cwd=BUNDLE, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    labels = labels_in(tmp_path / "eval/ct#1/ct#1_trans.nii.gz")
    assert labels.dtype == np.uint8
    assert labels.any()
    assert np.array_equal(labels, small_model(tmp_path, pipeline="zoo").infer(scan, label_prompt="lung,1")[0])


def test_the_runner_refuses_a_misspelt_flag_without_a_traceback():
    done = subprocess.run([*RUNNER, "--ouptut_dir", "x"], cwd=BUNDLE, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.endswith("error: Unknown flag --ouptut_dir. Did you mean --output_dir?\n")
    assert "Traceback" not in done.stderr


def test_clicks_and_the_zoos_output_keys(tmp_path, scan, settings):
    keys = {"output_dir": "there", "output_postfix": "mask", "output_ext": ".nii", "output_dtype": "$np.float32"}
    clicks = {"image": str(scan), "points": [[5, 5, 5]], "point_labels": [1]}
    run(config_file=configs(), input_dict=clicks, separate_folder="false", **keys, **settings)
    assert labels_in(tmp_path / "there/ct#1_mask.nii").dtype == np.float32
    assert json_in(tmp_path / "there/ct#1_mask.json")["settings"]["clicks"]["points"] == [[5, 5, 5]]


def test_the_batch_and_ctmr_overlays(tmp_path, scan, settings):
    run(config_file=configs("batch_inference.json", "ctmr.yaml"), modality="CT_BODY", **settings)
    assert labels_in(tmp_path / "eval/ct#1/ct#1_trans.nii.gz").dtype == np.uint16


@pytest.mark.parametrize(("overlays", "name"), [((), "model.pt"), (("ctmr.yaml",), "model_ctmr.pt")])
def test_the_weights_lie_under_models(tmp_path, scan, settings, overlays, name):
    keys = {"bundle_root": str(tmp_path), "modality": "CT_BODY", "huggingface#enabled": False}
    with pytest.raises(RuntimeError) as raised:
        run(config_file=configs(*overlays), input_dict={"image": str(scan)}, **keys)
    assert f"{tmp_path}/models/{name} does not exist" in str(raised.value.__cause__)


@pytest.mark.parametrize(
    ("input_dict", "message"),
    [(None, "input_dict must be"), ({"image": "ct.nii", "point": [[1, 2, 3]]}, "Did you mean 'points'")],
)
def test_a_bad_input_dict_is_refused(settings, input_dict, message):
    with pytest.raises(RuntimeError) as raised:
        run(config_file=configs(), input_dict=input_dict, **settings)
    assert message in str(raised.value.__cause__)


def test_the_metadata_has_the_packages_version():
    assert json_in(BUNDLE / "configs/metadata.json")["version"] == __version__


@pytest.mark.data
def test_the_metadata_passes_monais_check(data, capsys, caplog):
    verify_metadata(meta_file=str(BUNDLE / "configs/metadata.json"), filepath=str(data / "meta_schema_20240725.json"))
    assert "verified with no error" in caplog.text + capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:Duplicate key")
@pytest.mark.parametrize(
    ("overlay", "message"),
    [("ouptut_dir: there", "Did you mean 'output_dir'"), ("overlap: 0.1\noverlap: 0.2", "'overlap' is given twice")],
)
def test_a_misspelt_or_repeated_key_in_an_overlay_is_refused(tmp_path, scan, settings, overlay, message):
    (tmp_path / "mine.yaml").write_text(f"study: liver\noutput_postfix: '@study'\n{overlay}")
    with pytest.raises(RuntimeError) as raised:
        run(config_file=[*configs(), "mine.yaml"], input_dict={"image": str(scan)}, **settings)
    assert message in str(raised.value.__cause__)
