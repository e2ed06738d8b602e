import subprocess
import sys

from vista3d_trt.scripts.common.paths import DEMO_CHECKPOINT

from tests.networks import save_scan

PROGRAM = """
import sys
from vista3d_trt import Vista3d
scan = Vista3d(model="vista3d_demo", patch_size=32, trt=False, infer={"ckpt_name": sys.argv[1]}).open(sys.argv[2])
assert scan.segment().labels.shape == scan.click([(5, 5, 5)]).labels.shape
assert not {"monai", "triton", "onnx", "polygraphy", "torch._dynamo"} & sys.modules.keys()
"""


def test_classes_and_clicks_need_neither_monai_nor_a_compiler(tmp_path):
    subprocess.run([sys.executable, "-c", PROGRAM, DEMO_CHECKPOINT, save_scan(tmp_path / "ct.nii")], check=True)


LEAN = """
import sys
from vista3d_trt import Vista3d
from vista3d_trt.scripts.common import imports
imports.owns_process.set()
scan = Vista3d(model="vista3d_demo", patch_size=32, trt=False, infer={"ckpt_name": sys.argv[1]}).open(sys.argv[2])
assert scan.segment().labels.shape == scan.click([(5, 5, 5)]).labels.shape
import torch
assert ("torch._prims" not in sys.modules) == torch.__version__.startswith(imports._TORCH_RELEASES)
imports.load_meta_kernels()
assert torch.conv3d(torch.empty(1, 2, 5, 5, 5, device="meta"), torch.empty(4, 2, 3, 3, 3, device="meta")).shape[1] == 4
assert torch._meta_registrations.meta_table
"""


def test_the_program_runs_without_meta_kernels_and_can_load_them_later(tmp_path):
    subprocess.run([sys.executable, "-c", LEAN, DEMO_CHECKPOINT, save_scan(tmp_path / "ct.nii")], check=True)
