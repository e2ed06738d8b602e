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
