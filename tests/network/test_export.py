"""What the bundle hands to the wrapper converts: run by ONNX Runtime, and built by TensorRT, which needs no GPU for it."""

import torch
from vista3d_trt.scripts.network.features import ChannelsLast, FeatureNet
from vista3d_trt.scripts.network.rewrites import for_export
from vista3d_trt.scripts.settings import REWRITES

from tests.networks import relative_error, shared_network
from trt_wrapper import TRTWrapper


def test_the_rewritten_network_survives_export(tmp_path):
    net, window = FeatureNet(shared_network(), "classes"), torch.rand(8, 12, 16, 1)
    options = {"backend": "onnxruntime", "precision": "fp32", "fallback": False, "cache_dir": tmp_path}
    with torch.no_grad():
        result = TRTWrapper(ChannelsLast(for_export(net, REWRITES)), **options)(window)
    assert relative_error(result, ChannelsLast(net)(window)) < 1e-4
