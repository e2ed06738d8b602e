import pytest
import torch
from vista3d_trt.scripts.network import cpu
from vista3d_trt.scripts.network.features import FeatureNet

from tests.networks import relative_error, shared_network, smooth_noise


@pytest.mark.parametrize("at_once", [100, 600, 1 << 14])
@pytest.mark.parametrize("shape", [(24, 16, 12), (4, 36, 32), (8, 8, 8)])
def test_the_cpus_layers_give_the_plain_networks_features_channels_last(monkeypatch, shape, at_once):
    monkeypatch.setattr(cpu, "VOXELS_AT_ONCE", at_once)
    net, window = FeatureNet(shared_network(), "classes"), smooth_noise(shape)[None, None]
    fast, layouts = cpu.for_cpu(net, torch.float32), []
    for module in fast.modules():
        if isinstance(module, cpu._Convolution | cpu._InstanceNorm):
            module.register_forward_hook(lambda _, x, y: layouts.append(y[0].permute(1, 2, 3, 0).is_contiguous()))
    assert relative_error(fast(window), net(window)) < 2e-5
    assert layouts and all(layouts)
    assert {p.data_ptr() for p in fast.parameters()} == {p.data_ptr() for p in net.parameters()}
