import subprocess
import sys

from vista3d_trt.scripts.common.paths import DEMO_CHECKPOINT

from tests.networks import save_scan

COMMAND = """
import sys
from vista3d_trt.scripts.cli import run
assert run(sys.argv[1:], own_process=True) == 0
assert "monai" in sys.modules and "matplotlib" not in sys.modules
import matplotlib
"""


def test_the_command_spares_monais_optional_imports_and_leaves_them_importable(tmp_path):
    settings = ["--model", "vista3d_demo", "--infer#ckpt_name", DEMO_CHECKPOINT, "--patch_size", "[32,32,32]"]
    verb = ["-", "infer_everything", "--image_file", save_scan(tmp_path / "ct.nii")]
    subprocess.run([sys.executable, "-c", COMMAND, *settings, "--trt", "false", *verb], cwd=tmp_path, check=True)
    assert (tmp_path / "prediction" / "ct" / "ct_seg.nii.gz").is_file()
