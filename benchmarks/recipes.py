"""Time the recipes of docs/recipes.md on a real scan: `python -m benchmarks.recipes SCAN [nnunet] [vista3d]`.

Each labels the scan with seeded weights: in FP32, under autocast as its makers run it, and with `trt_compile`.
`nnunet` needs `pip install nnunetv2`.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from trt_wrapper import status, trt_compile

from .timer import timed

FOLDS = 5
NNUNET_CLASSES = 25


class Recipe(NamedTuple):
    """Another program's inference, and the network in it that `trt_compile` wraps."""

    network: nn.Module
    label: Callable[[], Any]
    """A function that labels the scan, and returns a NumPy array."""
    windows_seconds: list[float]
    """For each call of `label` so far, the time of its sliding windows."""


def nnunet(scan: Path, device: torch.device, patch: int) -> Recipe:
    """`nnUNetPredictor` with its defaults: five folds, half overlap, and mirroring along all three axes."""
    from nnunetv2.imageio.nibabel_reader_writer import NibabelIO
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
    from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    plans = PlansManager(_nnunet_plans(patch))
    configuration = plans.get_configuration("3d_fullres")
    architecture = (
        configuration.network_arch_class_name,
        configuration.network_arch_init_kwargs,
        configuration.network_arch_init_kwargs_req_import,
    )
    networks = [
        get_network_from_plans(*architecture, 1, NNUNET_CLASSES, deep_supervision=False) for _ in range(FOLDS + 1)
    ]
    folds = [network.state_dict() for network in networks[1:]]
    labels = {"background": 0} | {f"class {n}": n for n in range(1, NNUNET_CLASSES)}
    dataset = {"labels": labels, "channel_names": {"0": "CT"}, "file_ending": ".nii.gz"}
    predictor = nnUNetPredictor(device=device, allow_tqdm=False)
    predictor.manual_initialization(networks[0], plans, configuration, folds, dataset, "nnUNetTrainer", (0, 1, 2))
    image, properties = NibabelIO().read_images([str(scan)])
    seconds: list[float] = []
    predictor.predict_logits_from_preprocessed_data = _timing(predictor.predict_logits_from_preprocessed_data, seconds)
    return Recipe(predictor.network, lambda: predictor.predict_single_npy_array(image, properties), seconds)


def _timing(function: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    """The function, which now also adds the time of each call to `seconds`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        took, result = timed(lambda: function(*args, **kwargs))
        seconds.append(took)
        return result

    return call


def _nnunet_plans(patch: int) -> dict[str, Any]:
    """Plans like those that nnU-Net makes for a CT data set with voxels of 2 mm."""
    network = {
        "n_stages": 6,
        "features_per_stage": [32, 64, 128, 256, 320, 320],
        "conv_op": "torch.nn.modules.conv.Conv3d",
        "kernel_sizes": [[3, 3, 3]] * 6,
        "strides": [[1, 1, 1]] + [[2, 2, 2]] * 5,
        "n_conv_per_stage": [2] * 6,
        "n_conv_per_stage_decoder": [2] * 5,
        "conv_bias": True,
        "norm_op": "torch.nn.modules.instancenorm.InstanceNorm3d",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "dropout_op": None,
        "dropout_op_kwargs": None,
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }
    configuration: dict[str, Any] = {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": [patch] * 3,
        "spacing": [2.0] * 3,
        "normalization_schemes": ["CTNormalization"],
        "use_mask_for_norm": [False],
        "architecture": {
            "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
            "arch_kwargs": network,
            "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
        },
    }
    for kind, order in (("data", 3), ("seg", 1), ("probabilities", 1)):
        configuration[f"resampling_fn_{kind}"] = "resample_data_or_seg_to_shape"
        configuration[f"resampling_fn_{kind}_kwargs"] = {"is_seg": kind == "seg", "order": order, "order_z": 0}
    intensities = {"mean": 50.0, "std": 200.0, "percentile_00_5": -1000.0, "percentile_99_5": 1000.0}
    return {
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "foreground_intensity_properties_per_channel": {"0": intensities},
        "configurations": {"3d_fullres": configuration},
    }


def vista3d(scan: Path, device: torch.device, patch: int) -> Recipe:
    """MONAI's `sliding_window_inference` over stock VISTA3D, with 117 classes."""
    from monai import transforms
    from monai.inferers import sliding_window_inference
    from monai.networks.nets import vista3d132

    prepare = transforms.Compose(
        [
            transforms.LoadImage(ensure_channel_first=True),
            transforms.ScaleIntensityRange(-964, 1054, 0, 1, clip=True),
            transforms.Spacing([1.5] * 3),
        ]
    )
    image = torch.as_tensor(prepare(scan))[None].to(device)
    network = vista3d132().eval().to(device)
    prompt = {"class_vector": torch.arange(1, 118, device=device)[:, None], "transpose": True}

    seconds: list[float] = []
    slide = _timing(sliding_window_inference, seconds)

    def label() -> Any:
        with torch.inference_mode(), torch.autocast("cuda"):
            logits = slide(image, [patch] * 3, 1, network, 0.625, "gaussian", **prompt)
        return logits[0].argmax(0).byte().cpu().numpy()

    return Recipe(network, label, seconds)


RECIPES = {"nnunet": nnunet, "vista3d": vista3d}


def compare(name: str, recipe: Recipe, folder: Path) -> str:
    """Time a recipe before and after `trt_compile`, each on its second run, and return its row of the table."""
    network, label, windows_seconds = recipe
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        # The reference is FP32, so turn off the recipe's own autocast inside the network.
        vars(network)["forward"] = torch.autocast("cuda", enabled=False)(network.forward)
        truth = label()
        del vars(network)["forward"]
    label()
    before, unwrapped = timed(label)
    trt_compile(network, folder / name)
    first, _ = timed(label)
    after, wrapped = timed(label)
    *_, windows_before, _, windows_after = windows_seconds
    times = [_change(before, after), _change(windows_before, windows_after), f"{first:.1f}"]
    shares = [f"{np.mean(a == b):.3%}" for a, b in ((wrapped, unwrapped), (unwrapped, truth), (wrapped, truth))]
    return f"| {' | '.join([name, *times, *shares, status(network)[0].backend])} |"


def _change(before: float, after: float) -> str:
    return f"{before:.2f} to {after:.2f}, {before / after:.1f} times"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", type=Path, help="a CT scan in NIfTI")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(RECIPES)}; by default, both")
    parser.add_argument("--patch", type=int, default=128, help="the window's side, a multiple of 32")
    args = parser.parse_args()
    if unknown := set(args.names) - set(RECIPES):
        parser.error(f"There is no recipe named {min(unknown)}. Choose from {', '.join(RECIPES)}.")
    torch.backends.cudnn.benchmark = True
    print("| Recipe | Unwrapped to wrapped, s | Its windows alone, s | First wrapped run, s ", end="")
    print("| Wrapped equals unwrapped | Unwrapped equals FP32 | Wrapped equals FP32 | Backend |")
    print(f"{'|---' * 8}|")
    with tempfile.TemporaryDirectory() as folder:
        for name in args.names or RECIPES:
            torch.manual_seed(0)
            recipe = RECIPES[name](args.scan, torch.device("cuda"), args.patch)
            print(compare(name, recipe, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
