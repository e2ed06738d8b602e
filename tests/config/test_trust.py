"""A config may have been downloaded, so it runs code only when the user says to trust it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from vista3d_trt import InferClass, InputError, Vista3d
from vista3d_trt.scripts.config.load import load_settings

TOUCH = "open('ran', 'w').close()"
LIST = "transforms_infer#transforms#"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def load(config, **overrides):
    Path("mine.json").write_text(json.dumps(config))
    return load_settings("mine.json", overrides)


@pytest.mark.parametrize(
    "expression",
    [
        "$@study + '/' + 'a1'",
        "$str(@study) + '/a' + str(3 - 2)",
        "$os.path.join(@study, 'a1')",
        "$Path(@study) / 'a1'",
        "$'%s/a%s' % (@study, 1)",
        "$'{}/a1'.format(@study)",
        "$'/'.join([@study, 'a1'])",
        "$f'{@study}/a{@sizes[0] // 2}'",
    ],
)
def test_paths_are_joined_without_trust(tmp_path, expression):
    config = {"study": "liver", "infer#output_path": expression, "imports": ["$import os", "$import numpy as np"]}
    config |= {"sizes": [2], "resample_to_spacing": "$@sizes * 3", "output_dtype": "$np.int16"}
    settings = load(config)
    assert settings.output.path == tmp_path / "liver/a1"
    assert (settings.model.spacing, settings.output.dtype) == ((2, 2, 2), "int16")


@pytest.mark.parametrize("expression", ["$'{0.__class__}'.format(1)", "$'%999999999s' % 1", "$Path('a').touch()"])
def test_joining_paths_opens_no_way_to_more(expression):
    with pytest.raises(InputError, match="trust_config"):
        load({"infer#output_path": expression})


def test_monais_transforms_and_dtypes_need_no_trust():
    blur = {
        "_target_": "monai.transforms.intensity.dictionary.GaussianSmoothD",
        "keys": "image",
        "sigma": 1,
        "_desc_": "blur",
    }
    off = {"_target_": "Flipd", "keys": "image", "_disabled_": True}
    config = {f"{LIST}2": blur, f"{LIST}3": off, f"{LIST}5#dtype": "$torch.float16"}
    steps = load(config).model.transforms.compose.transforms
    assert [type(step).__name__ for step in steps] == ["GaussianSmoothd", "Spacingd", "CastToTyped"]
    assert steps[-1].dtype == (torch.float16,)


RUNS_CODE = {
    "a call": {"output_postfix": f"${TOUCH} or 'x'"},
    "a referenced key": {"overlap": "@mine", "mine": f"${TOUCH} or 0.5"},
    "a module's function": {"overlap": "$os.mkdir('ran') or 0.5"},
    "inside a text": {"output_postfix": f'$f"{{{TOUCH}}}"'},
    "an import": {"imports": [f"$import os; {TOUCH}"]},
    "a step's argument": {f"{LIST}2#a_max": f"${TOUCH} or 500"},
    "a target": {f"{LIST}2#a_max": {"_target_": "os.mkdir", "path": "ran"}},
    "a computed target": {f"{LIST}2#a_max": {"_target_": "$'os.' + 'mkdir'", "path": "ran"}},
    "a requirement": {f"{LIST}2#_requires_": {"_target_": "os.mkdir", "path": "ran"}},
}


@pytest.mark.parametrize("config", RUNS_CODE.values(), ids=RUNS_CODE)
def test_code_runs_only_with_trust(config):
    with pytest.raises(InputError, match="trust_config=true"):
        load(config)
    assert not Path("ran").exists()
    load(config, trust_config="true")
    assert Path("ran").exists()


@pytest.mark.parametrize(
    "config",
    [
        {"output_postfix": "$os.environ['HOME']"},
        {"output_postfix": "$str(@bundle_root).__class__"},
        {f"{LIST}2": {"_target_": "SaveImaged", "keys": "image"}},
        {f"{LIST}2": {"_target_": "monai.transforms.LoadImage", "reader": "os.abort"}},
        {f"{LIST}2": {"_target_": "monai.transforms.utils.os.mkdir", "path": "ran"}},
        {f"{LIST}2": {"_target_": "download_url", "url": "ran"}},
        {f"{LIST}2#_mode_": "debug"},
        {"infer#log_output_file": ".profile"},
    ],
    ids=str,
)
def test_whatever_reaches_beyond_the_image_needs_trust(config):
    with pytest.raises(InputError, match="trust_config=true"):
        load(config)


def test_a_computed_text_is_not_evaluated_again():
    load({f"{LIST}2#_requires_": f"$'$' + \"{TOUCH}\""})
    assert not Path("ran").exists()


def test_a_config_cannot_trust_itself():
    with pytest.raises(InputError, match="cannot trust itself"):
        load({"trust_config": True, **RUNS_CODE["a call"]})


@pytest.mark.parametrize(
    "text",
    [
        "overlap: $'a' * 10000000000",
        "k0: 9\n" + "".join(f"k{n + 1}: $@k{n} * @k{n}\n" for n in range(40)) + "overlap: '@k40'",
        "k0: [1]\n" + "".join(f"k{n + 1}: ['@k{n}', '@k{n}']\n" for n in range(40)) + "overlap: '@k40'",
        "fold:\n- &k0 [1]\n" + "".join(f"- &k{n + 1} [*k{n}, *k{n}]\n" for n in range(40)),
        "fold: &self [*self]",
    ],
    ids=["repetition", "products", "references", "aliases", "a list in itself"],
)
def test_a_small_config_cannot_fill_the_memory(text):
    Path("mine.yaml").write_text(text)
    with pytest.raises(InputError, match=r"too long|expands? to more than|Exceeds the limit"):
        load_settings("mine.yaml", {})


def test_no_entry_point_runs_an_untrusted_config(study):
    Path("mine.json").write_text(json.dumps(RUNS_CODE["a call"]))
    study.scan("ct.nii")
    for line in (
        "segment ct.nii --dry-run --config",
        "classes --config",
        "demo --config",
        "build --config",
        "--config_file",
    ):
        assert study.bare(*line.split(), "mine.json") != 0 and "trust_config=true" in study.err, line
    for model in (Vista3d, InferClass):
        with pytest.raises(InputError, match="trust_config=True"):
            model("mine.json")
    assert not Path("ran").exists()
    study.run("segment ct.nii --dry-run --config mine.json --set trust_config=true")
    assert Path("ran").exists()


def test_a_path_that_the_locale_cannot_encode_gets_a_message(study):
    study.scan("ct.nii")
    Path("path.yaml").write_text("infer:\n  output_path: résultats", "utf-8")
    Path("postfix.yaml").write_text("output_postfix: é", "utf-8")
    Path("scans.csv").write_text("image\nct.nii\nété.nii", "utf-8")
    lines = ["ct.nii --config path.yaml", "ct.nii --config postfix.yaml", "scans.csv"]
    program = (
        "import sys; from vista3d_trt.scripts.cli import run\n"
        f"print([run(['segment', *line.split(), '--dry-run', '--config', 'small.json']) > 0 for line in {lines}])"
    )
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run([sys.executable, "-c", program], env=ascii_locale, capture_output=True, text=True)
    assert done.stdout.endswith("[True, True, True]\n"), done.stderr
    assert (done.stdout + done.stderr).count("PYTHONUTF8=1") >= 3
