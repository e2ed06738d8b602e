"""Uses an installed copy from outside the checkout: `check_install.py SCRATCH_FOLDER CHECK...`."""

import os
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import nibabel as nib
import numpy as np
import vista3d_trt

CHECKOUT = Path(__file__).resolve().parents[1]
PACKAGE = Path(vista3d_trt.__file__).parent
SCAN = Path(os.environ.get("VISTA3D_TEST_DATA", CHECKOUT.parent / "shared" / "data")).absolute() / "abdomen_ct.nii.gz"
SCRATCH = Path(sys.argv[1]).absolute()
WEIGHTS = SCRATCH / "cache" / "vista3d-trt" / "models" / "model.pt"
PHANTOM_LABELS = "demo_phantom/demo_phantom_seg.nii.gz"


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    print(done.stdout, done.stderr, sep="", end="", flush=True)
    done.check_returncode()
    return done


def labels_in(path):
    return np.asarray(nib.load(path).dataobj)


def demo(*flags):
    done = run("vista3d", *flags)
    assert float(re.search(r"Mean Dice: ([\d.]+)", done.stdout)[1]) >= 0.9
    assert Path("prediction", PHANTOM_LABELS).is_file()
    assert list(Path("prediction").rglob("*.png"))
    return done


def scan():
    """A real CT through the full-size network, with seeded weights in the user's cache, as one coarse window."""
    if not SCAN.exists():
        print(f"Skipped: there is no example scan at {SCAN}.")
        return
    if not WEIGHTS.exists():
        import torch
        from monai.networks.nets import vista3d132

        torch.manual_seed(0)
        WEIGHTS.parent.mkdir(parents=True, exist_ok=True)
        torch.save(vista3d132().state_dict(), WEIGHTS)
    run("vista3d", "--resample_to_spacing", "6", "--patch_size", "64", "-", "infer_everything", "--image_file", SCAN)
    result = nib.load("prediction/abdomen_ct/abdomen_ct_seg.nii.gz")
    original = nib.load(SCAN)
    assert (result.shape, result.get_data_dtype()) == (original.shape, np.uint8)
    assert np.array_equal(result.affine, original.affine)
    assert np.asarray(result.dataobj).any()


def fallback():
    """The demo with no TensorRT: one warning with `trt: true` and none by default, and the same result."""
    assert not any(map(find_spec, ("tensorrt", "tensorrt_rtx")))
    asked = demo("--trt", "true")
    assert asked.stderr.count("warning:") == 1
    assert "TensorRT" in asked.stderr
    assert "Backend: PyTorch" in asked.stdout
    assert "warning:" not in run("vista3d", "--infer#output_path", "plain").stderr
    assert np.array_equal(labels_in(f"prediction/{PHANTOM_LABELS}"), labels_in(f"plain/{PHANTOM_LABELS}"))


def bundle():
    """MONAI's runner needs nothing beyond the base install. Follows `demo` or `fallback`, for their phantom."""
    runner = (sys.executable, "-m", "monai.bundle", "run", "--config_file", PACKAGE / "configs/inference.yaml")
    small = ("--model", "vista3d_demo", "--infer#ckpt_name", PACKAGE / "models/demo.pt", "--patch_size", "64")
    run(*runner, *small, "--input_dict", "{'image': 'prediction/demo_phantom.nii.gz', 'label_prompt': [1]}")
    assert labels_in("eval/demo_phantom/demo_phantom_trans.nii.gz").max() == 1


def package_files():
    return {path for path in PACKAGE.rglob("*") if "__pycache__" not in path.parts}


if __name__ == "__main__":
    assert not PACKAGE.is_relative_to(CHECKOUT), f"{PACKAGE} is the checkout, not an installed copy"
    assert find_spec("scripts") is None, "a top-level package `scripts` was installed"
    SCRATCH.mkdir(exist_ok=True)
    os.chdir(tempfile.mkdtemp(dir=SCRATCH))
    os.environ["XDG_CACHE_HOME"] = str(SCRATCH / "cache")
    before = package_files()
    for name in sys.argv[2:]:
        print(f"-- {name}", flush=True)
        {"demo": demo, "scan": scan, "fallback": fallback, "bundle": bundle}[name]()
    assert package_files() == before, "the installed copy wrote into its own folder"
