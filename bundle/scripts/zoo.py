"""What `python -m monai.bundle run` calls, through configs/inference.yaml."""

import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .common import values
from .common.errors import InputError, Vista3dError
from .common.paths import CONFIGS
from .config.files import find_configs, flatten, read_config
from .config.layers import referenced_keys
from .upstream.infer_class import InferClass

_INPUT_KEYS = ("image", "label_prompt", "points", "point_labels")
_RUNNER_KEYS = ("imports", "initialize", "finalize", "_meta_", "rewrites", "fold")
_RUNNER_FLAGS = ("config_file", "meta_file", "logging_file", "args_file", "run_id", "init_id", "final_id", "tracking")


def run(settings: Mapping[str, Any], input_dict: Any, input_dir: Any, input_suffix: str) -> None:
    """Segment `input_dict`, or else the scans of `input_dir`, with the settings that MONAI's parser resolved."""
    from_command_line = Path(sys.argv[0]).parts[-3:] == ("monai", "bundle", "__main__.py")
    try:
        if from_command_line:
            _refuse_unknown_flags(sys.argv[1:])
        _refuse_unknown_keys()
        _segment(_unmangled(flatten(settings)), _unmangled(input_dict), _unmangled(input_dir), input_suffix)
    except Vista3dError as error:
        if from_command_line:  # The runner would bury the message in a traceback.
            raise SystemExit(f"error: {error}") from None
        raise


def _segment(settings: dict[str, Any], input_dict: Any, input_dir: Any, input_suffix: str) -> None:
    # What the user left as shipped goes in as a config file, because only weights in that place may be downloaded.
    configs = [CONFIGS / "inference.yaml"]
    if settings["infer#ckpt_name"] == f"{settings['weights_dir']}/model.pt":
        del settings["infer#ckpt_name"]
    elif settings["infer#ckpt_name"] == f"{settings['weights_dir']}/model_ctmr.pt":
        del settings["infer#ckpt_name"]
        configs.append(CONFIGS / "ctmr.yaml")
    if settings["weights_dir"] == f"{settings['bundle_root']}/models":
        del settings["weights_dir"]
    model = InferClass(configs, **settings)

    if input_dict is None and input_dir is not None:
        model.batch_infer_everything(input_dir=input_dir, input_suffix=input_suffix)
        return
    if input_dir is not None:
        raise InputError("Give input_dict for one scan or input_dir for a folder, not both.")
    if not isinstance(input_dict, Mapping) or "image" not in input_dict:
        raise values.refusal("input_dict", "like \"{'image': 'scan.nii.gz', 'label_prompt': [1]}\"", input_dict)
    for key in input_dict:
        if key not in _INPUT_KEYS:
            raise InputError(f"Unknown key {key!r} in input_dict.{values.suggestion(key, _INPUT_KEYS)}")
    model.infer(
        input_dict["image"],
        point=input_dict.get("points"),
        point_label=input_dict.get("point_labels"),
        label_prompt=input_dict.get("label_prompt"),
        save_mask=True,
    )


def _unmangled(value: Any) -> Any:
    """Undo the parser's rewriting of `#` as `::`, which it applies to paths too."""
    if isinstance(value, Mapping):
        return {key: _unmangled(item) for key, item in value.items()}
    return value.replace("::", "#") if isinstance(value, str) else value


def _refuse_unknown_flags(argv: list[str]) -> None:
    """Refuse a misspelt flag. MONAI's runner accepts any, so its setting would silently stay as it was."""
    shipped = read_config(CONFIGS / "inference.yaml")
    known = [*shipped, *_RUNNER_FLAGS]
    for word in argv:
        name = word.partition("=")[0][2:].replace("-", "_").replace("::", "#")
        if word.startswith("--") and name and name not in known and not name.startswith("rewrites"):
            raise InputError(f"Unknown flag --{name}.{values.suggestion(name, known, '--{}')}")


def _refuse_unknown_keys() -> None:
    """Refuse a misspelt or repeated key in the config files. Only the runner's own stack frame knows those files."""
    frame = inspect.currentframe()
    while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) != ("monai.bundle.scripts", "run"):
        frame = frame.f_back
    layers = {path: read_config(path) for path in find_configs(frame and frame.f_locals.get("config_file"))}
    shipped = [*read_config(CONFIGS / "inference.yaml"), *_RUNNER_KEYS]
    known = {key.partition("#")[0] for key in shipped} | set().union(*map(referenced_keys, layers.values()))
    for path, layer in layers.items():
        for key in layer:
            if key.removeprefix("+").partition("#")[0] not in known:
                raise InputError(f"Unknown setting {key!r} in {path}.{values.suggestion(key, shipped)}")
