"""A small seeded model behind the real verbs and the real command."""

import json
import os
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from vista3d_trt import InferClass, Vista3d
from vista3d_trt.scripts.common.paths import DEMO_CHECKPOINT

from tests.networks import SMALL, fresh_network

BUNDLE = Path(__file__).parents[1] / "bundle"
SHAPE = (20, 18, 24)
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}


def save_weights(path, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(fresh_network(seed=seed).state_dict(), path)
    return path


def small_settings(folder):
    checkpoint = folder / "small.pt"
    return {
        "model": SMALL,
        "trt": False,
        "device": "cpu",
        "patch_size": "[16,16,16]",
        "overlap": 0.25,
        "bundle_root": folder,
        "infer#ckpt_name": checkpoint if checkpoint.exists() else save_weights(checkpoint),
        "infer#output_path": folder / "out",
    }


def small_model(folder, config_file=None, **overrides):
    return InferClass(config_file, **small_settings(folder) | overrides)


def small_flags(folder, **overrides):
    return [word for key, value in (small_settings(folder) | overrides).items() for word in (f"--{key}", str(value))]


def labels_in(path):
    return np.asarray(nib.load(path).dataobj)


def json_in(path):
    return json.loads(path.read_text())


DEMO = {
    "model": SMALL,
    "infer#ckpt_name": DEMO_CHECKPOINT,
    "trt": False,
    "device": "cpu",
    "patch_size": 32,
    "overlap": 0.25,
}


def demo_model(**overrides):
    """The demo's weights, which find the phantom's organs."""
    return Vista3d(**DEMO | overrides)
