"""What the bundle hands to the wrapper: run by ONNX Runtime, and built by TensorRT-RTX, which needs no GPU for it."""

import sys

import pytest
import torch
from vista3d_trt.scripts.network.features import ChannelsLast, FeatureNet
from vista3d_trt.scripts.network.rewrites import for_export
from vista3d_trt.scripts.settings import REWRITES

from tests.networks import FULL, relative_error, shared_network
from tests.trt_wrapper.test_models import ALSO_BUILD_WITH_RTX
from trt_wrapper import TRTWrapper, build


def test_the_rewritten_network_survives_export(tmp_path):
    net, window = FeatureNet(shared_network(), "classes"), torch.rand(8, 12, 16, 1)
    options = {"backend": "onnxruntime", "precision": "fp32", "fallback": False, "cache_dir": tmp_path}
    with torch.no_grad():
        result = TRTWrapper(ChannelsLast(for_export(net, REWRITES)), **options)(window)
    assert relative_error(result, ChannelsLast(net)(window)) < 1e-4


def test_tensorrt_builds_an_fp16_engine_from_the_rewritten_network(tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setattr(build, "CHILD", [sys.executable, "-c", ALSO_BUILD_WITH_RTX])
    net, window = FeatureNet(shared_network(FULL), "classes"), torch.rand(32, 32, 32, 1)
    options = {"backend": "onnxruntime", "precision": "fp16", "fallback": False, "cache_dir": tmp_path}
    with torch.no_grad():
        result = TRTWrapper(ChannelsLast(for_export(net, REWRITES)), **options)(window)
    assert relative_error(result, ChannelsLast(net)(window)) < 0.02
