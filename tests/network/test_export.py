"""What the bundle hands to the wrapper: run by ONNX Runtime, and built by TensorRT-RTX, which needs no GPU for it."""

import pytest
import torch
from monai.networks.nets.segresnet_ds import SegResBlock
from vista3d_trt.scripts.config.settings import REWRITES
from vista3d_trt.scripts.network.features import Block, ChannelsLast, FeatureNet
from vista3d_trt.scripts.network.rewrites import for_export
from vista3d_trt.scripts.network.tensors import Weights

from tests.networks import FULL, relative_error, shared_network
from tests.trt_wrapper.rtx import also_build_with_rtx
from trt_wrapper import TRTWrapper


def test_the_rewritten_network_survives_export(tmp_path):
    net, window = FeatureNet(shared_network(), "classes"), torch.rand(8, 12, 16, 1)
    options = {"backend": "onnxruntime", "precision": "fp32", "fallback": False, "cache_dir": tmp_path}
    with torch.no_grad():
        result = TRTWrapper(ChannelsLast(for_export(net, REWRITES)), **options)(window)
    assert relative_error(result, ChannelsLast(net)(window)) < 1e-4


def test_tensorrt_builds_an_fp16_engine_from_the_rewritten_network(tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    also_build_with_rtx(monkeypatch)
    net, window = FeatureNet(shared_network(FULL), "classes"), torch.rand(32, 32, 32, 1)
    options = {"backend": "onnxruntime", "precision": "fp16", "fallback": False, "cache_dir": tmp_path}
    with torch.no_grad():
        result = TRTWrapper(ChannelsLast(for_export(net, REWRITES)), **options)(window)
    assert relative_error(result, ChannelsLast(net)(window)) < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("rewrites", [set(), {"pooled_norm"}], ids=["plain norm", "pooled norm"])
def test_an_overflow_inside_an_engine_reaches_its_output(tmp_path, rewrites):
    torch.manual_seed(0)
    block = Block(Weights.of(SegResBlock(3, 32, ("instance", {"affine": True})).requires_grad_(False)))
    block.conv1.weight.mul_(8000)
    fast = TRTWrapper(
        ChannelsLast(for_export(block, rewrites)), cache_dir=tmp_path, backend="tensorrt", fallback=False, frozen=True
    )
    x = torch.randn(32, 32, 32, 32, device="cuda").half()
    assert fast(x).isfinite().all()
    x[9, 9, 9] = 1000  # The norm makes this spike 180, which overflows the first convolution and nothing before it.
    assert not fast(x).isfinite().all()
