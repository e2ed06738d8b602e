import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml
from vista3d_trt import InferClass, InputError
from vista3d_trt.scripts.common.paths import CONFIGS, DEMO_CHECKPOINT
from vista3d_trt.scripts.config.load import load_settings
from vista3d_trt.scripts.config.settings import REWRITES, HubFile, ModelSettings, OutputSettings, Settings

INFER = CONFIGS / "infer.yaml"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def from_text(text, name="mine.yaml", encoding="utf-8", **overrides):
    Path(name).write_bytes(text.encode(encoding))
    return load_settings([INFER, name], overrides)


def research_config():
    """The keys and spellings of the research code's infer.yaml."""
    steps = [
        ("LoadImaged", {"image_only": True}),
        ("EnsureChannelFirstd", {}),
        (
            "ScaleIntensityRanged",
            {"a_min": -963.8247715525971, "a_max": 1053.678477684517, "b_min": 0.0, "b_max": 1.0, "clip": True},
        ),
        ("Orientationd", {"axcodes": "RAS"}),
        (
            "Spacingd",
            {"keys": ["@image_key"], "pixdim": "@resample_to_spacing", "mode": ["bilinear"], "align_corners": [True]},
        ),
        ("CastToTyped", {"dtype": "$torch.float32"}),
    ]
    names = {"ckpt_name": "model.pt", "output_path": "prediction", "log_output_file": "inference.log"}
    return {
        "amp": True,
        "input_channels": 1,
        "patch_size": [128] * 3,
        "bundle_root": "./models",
        "fold": 0,
        "infer": {key: f"$@bundle_root + '/{name}'" for key, name in names.items()},
        "huggingface": {
            "enabled": True,
            "repo_id": "nvidia/NV-Segment-CT",
            "checkpoint_file": "vista3d_pretrained_model/model_monai1.3.pt",
            "download_counter_file": "vista3d_pretrained_model/config.json",
            "revision": "main",
        },
        "resample_to_spacing": [1.5] * 3,
        "model": "vista3d_segresnet_d",
        "image_key": "image",
        "transforms_infer": {
            "_target_": "Compose",
            "transforms": [{"_target_": name, "keys": "@image_key", **arguments} for name, arguments in steps],
        },
    }


def test_the_shipped_config_holds_the_defaults(tmp_path):
    assert load_settings(INFER, {}) == Settings(
        ModelSettings(
            trt=True,
            checkpoint=tmp_path / "models/model.pt",
            hub_file=HubFile("nvidia/NV-Segment-CT", "vista3d_pretrained_model/model.pt", "main"),
        ),
        output=OutputSettings(tmp_path / "models/prediction", log_file=tmp_path / "models/inference.log"),
    )


def test_no_config_keeps_weights_in_the_cache_and_results_in_the_current_folder(tmp_path):
    settings = load_settings(None, {})
    assert settings.model.checkpoint.is_relative_to(tmp_path / "cache")
    assert settings.output.path == tmp_path / "prediction"
    assert settings.model.hub_file is not None
    assert settings.model.required_folders == ()


def test_a_config_from_the_research_code_takes_the_fast_path_and_may_download():
    settings = from_text(yaml.safe_dump(research_config()), resample_to_spacing="[3,3,3]")
    assert settings.model.transforms is None
    assert settings.model.hub_file.filename.endswith("model_monai1.3.pt")
    assert replace(settings.model, hub_file=None) == replace(
        load_settings(INFER, {}).model, hub_file=None, spacing=(3, 3, 3)
    )


def test_an_edited_list_is_built_without_its_loading_steps():
    config = research_config() | {"floor": -500}
    config["transforms_infer"]["transforms"][2]["a_min"] = "@floor"
    steps = from_text(yaml.safe_dump(config), resample_to_spacing="2,2,3").model.transforms.compose.transforms
    assert [type(step).__name__ for step in steps] == [
        "ScaleIntensityRanged",
        "Orientationd",
        "Spacingd",
        "CastToTyped",
    ]
    assert steps[0].scaler.a_min == -500
    assert steps[2].spacing_transform.pixdim.tolist() == [2, 2, 3]


def test_a_flag_edits_one_step_of_the_list():
    settings = load_settings(None, {"transforms_infer#transforms#2#a_min": "-500"})
    assert settings.model.transforms.compose.transforms[0].scaler.a_min == -500
    assert load_settings(None, {}).model.transforms is None


@pytest.mark.parametrize("name", ["weights", "007", "1.10", "$HOME", "@home", "a#b", "it's here", "%x", "[a]", "no"])
def test_paths_follow_bundle_root_and_stay_text(tmp_path, name):
    settings = load_settings(INFER, {"bundle_root": name})
    assert settings.model.checkpoint == tmp_path / name / "model.pt"
    assert settings.output.path == tmp_path / name / "prediction"
    assert settings.model.required_folders == (tmp_path / name,)


@pytest.mark.parametrize("name", ["007", "1.10", "2024-01-05", "no", "a#b", "me@site", "./$cash", "größe"])
def test_a_path_in_a_file_stays_text(tmp_path, name):
    assert from_text(f"bundle_root: {name}\n").model.checkpoint == tmp_path / name / "model.pt"


@pytest.mark.parametrize(("value", "truth"), [("false", 0), ("False", 0), ("0", 0), (0, 0), ("TRUE", 1), (True, 1)])
def test_every_spelling_of_a_truth_value(value, truth):
    settings = load_settings(None, {"trt": value, "huggingface#enabled": value})
    assert settings.model.trt is bool(truth)
    assert (settings.model.hub_file is not None) == truth


@pytest.mark.parametrize("value", ["[96,96,96]", "(96, 96, 96)", "96,96,96", "96", [96.0] * 3, np.array([96] * 3)])
def test_every_spelling_of_a_size(value):
    assert load_settings(None, {"patch_size": value}).model.patch_size == (96, 96, 96)


@pytest.mark.parametrize("files", [["a.yaml", "b.json"], "['a.yaml', 'b.json']", "a.yaml,b.json"])
def test_later_files_override_earlier_ones_key_by_key(tmp_path, files):
    Path("a.yaml").write_text("overlap: 0.5\namp: false\ninfer: {ckpt_name: a.pt, output_path: a}\n")
    Path("b.json").write_text(json.dumps({"overlap": 0.1, "infer": {"output_path": "b"}}, indent="\t"))
    settings = load_settings(files, {"rewrites": {"paired": False}})
    assert (settings.model.overlap, settings.model.amp) == (0.1, False)
    assert (settings.model.checkpoint, settings.output.path) == (tmp_path / "a.pt", tmp_path / "b")
    assert settings.model.rewrites == REWRITES - {"paired"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(encoding):
    assert from_text("# größe\r\noverlap: 0.5\r\n", encoding=encoding).model.overlap == 0.5


def test_packaged_overlays_are_found_from_any_folder():
    assert load_settings("configs/fast.yaml", {}).model == replace(load_settings(None, {}).model, overlap=0.25)
    zoo = load_settings("configs/inference.yaml", {"output_dir": "there", "resample_spacing": 2})
    assert (zoo.model.pipeline, zoo.model.overlap, zoo.model.spacing, zoo.output.path.name) == (
        "zoo",
        0.25,
        (2, 2, 2),
        "there",
    )
    assert zoo.model.checkpoint == Path("models/model.pt").absolute()


@pytest.mark.parametrize("base", ["configs/infer.yaml", "configs/inference.yaml"])
def test_the_ctmr_overlay_has_its_own_weights(base):
    settings = load_settings([base, "configs/ctmr.yaml"], {"modality": "mri_body"})
    assert settings.model.checkpoint == Path("models/model_ctmr.pt").absolute()
    assert settings.model.hub_file.repo_id == "nvidia/NV-Segment-CTMR"
    assert (settings.model.pipeline, settings.model.patch_size, settings.scan.modality) == (
        "ctmr",
        (192, 192, 128),
        "MRI_BODY",
    )


def test_the_demo_has_its_own_weights_whatever_the_settings():
    settings = load_settings([INFER, "configs/ctmr.yaml"], {"bundle_root": "nowhere", "trt": "0"}, demo=True)
    assert (settings.model.checkpoint, settings.model.hub_file, settings.model.required_folders) == (
        DEMO_CHECKPOINT,
        None,
        (),
    )
    assert (settings.model.architecture, settings.model.pipeline, settings.model.trt) == (
        "vista3d_demo",
        "research",
        False,
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"pach_size": 96}, "Did you mean 'patch_size'"),
        ({"output_path": "x"}, "Did you mean 'infer#output_path'"),
        ({"infer": {"ckpt": "x"}}, "Did you mean 'infer#ckpt_name'"),
        ({"rewrites#pared": False}, "Did you mean 'rewrites#paired'"),
        ({"trt": "maybe"}, "trt must be true or false"),
        ({"patch_size": "[100,100,100]"}, "multiples of 16"),
        ({"patch_size": "[96,96]"}, "three numbers"),
        ({"patch_size": 16}, "above 16"),
        ({"overlap": 1}, "below 1"),
        ({"overlap": "0,5"}, "overlap must be a number"),
        ({"resample_to_spacing": "[1,5,1,5,1,5]"}, "three numbers"),
        ({"resample_to_spacing": "nan"}, "must be a number"),
        ({"resample_to_spacing": 0}, "above 0"),
        ({"device": "gpu"}, "auto, cpu, cuda"),
        ({"outputs": "[masks,stats]"}, "statistics"),
        ({"input_channels": 2}, "input_channels must be 1"),
        ({"modality": "MRI_BODY"}, "ctmr.yaml"),
        ({"pipeline": "ctmr"}, "ctmr.yaml"),
        ({"model": "vista3d_demo"}, "only its phantom"),
        ({"output_postfix": "../x"}, "without slashes"),
        ({"infer#output_path": ""}, "a name or a path"),
        ({"transforms_infer": None}, "Compose"),
        ({"transforms_infer#transforms#9#a_min": 1}, "does not define"),
    ],
)
def test_a_bad_setting_is_refused_by_name(overrides, message):
    with pytest.raises(InputError, match=message):
        InferClass(**overrides)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ovelap: 0.5", "mine.yaml. Did you mean 'overlap'"),
        ("overlap: [0.5", "not valid .* line 1"),
        ("- trt", "key: value"),
        ("", "key: value"),
        ("bundle_root: $HOME/weights", "Python expression"),
        ("bundle_root: '@elsewhere'", "does not define"),
        ("bundle_root: '@infer#output_path'", "circle"),
        ("transforms_infer: {_target_: Compost}", "Cannot build transforms_infer.*Compost"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(text, message):
    with pytest.raises(InputError, match=message):
        from_text(text)


def test_a_missing_config_is_refused():
    with pytest.raises(InputError, match=r"Cannot read the config .*other/infer.yaml"):
        load_settings("other/infer.yaml", {})


@pytest.mark.parametrize(
    ("name", "text", "key"),
    [
        ("mine.yaml", "infer:\n  ckpt_name: a.pt\ninfer:\n  output_path: b", "infer"),
        ("mine.yaml", "infer:\n  ckpt_name: a.pt\n  ckpt_name: b.pt", "ckpt_name"),
        ("mine.yaml", "infer:\n  ckpt_name: a.pt\ninfer::ckpt_name: b.pt", "infer#ckpt_name"),
        ("mine.json", '{"overlap": 0.5, "overlap": 0.25}', "overlap"),
    ],
)
def test_a_key_that_is_given_twice_is_refused(name, text, key):
    with pytest.raises(InputError, match=f"{name}: '{key}' is given twice"):
        from_text(text, name)


def test_a_key_may_be_repeated_with_its_value_or_override_a_merge():
    assert from_text("<<: {overlap: 0.1}\noverlap: 0.5\noverlap: 0.5").model.overlap == 0.5
