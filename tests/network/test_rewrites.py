import copy

import pytest
import torch
from torch import nn
from vista3d_trt.scripts.config.settings import REWRITES
from vista3d_trt.scripts.network import rewrites
from vista3d_trt.scripts.network.features import Conv, FeatureNet, InstanceNorm, class_vectors
from vista3d_trt.scripts.network.tensors import Weights

from tests.networks import fresh_network, relative_error, shared_network


def affine_norm():
    return InstanceNorm(Weights({"weight": torch.randn(6), "bias": torch.randn(6)}))


def blocks(part):
    return lambda: copy.deepcopy(FeatureNet(shared_network(), "classes").get_submodule(part))


def paired(pooled):
    return lambda blocks: rewrites.Paired(copy.deepcopy(blocks), pooled)


@pytest.mark.parametrize("size", [(4, 4, 4), (3, 5, 2), (7, 1, 10)])
@pytest.mark.parametrize(
    ("rewrite", "original", "channels"),
    [
        (rewrites.SubpixelUp, lambda: Conv(torch.randn(6, 3, 3, 3, 3) / 9, "up"), 6),
        (paired(pooled=True), blocks("top.encode"), 8),
        (paired(pooled=False), blocks("top.inner.encode"), 16),
        (paired(pooled=True), blocks("refine"), 8),
        (rewrites.WideStem, lambda: Conv(torch.randn(6, 1, 3, 3, 3) / 5), 1),
        (rewrites.WideNorm, affine_norm, 6),
        (rewrites.WideNorm, InstanceNorm, 6),
        (lambda _: rewrites.StrictRelu(), nn.ReLU, 6),
    ],
)
def test_each_rewrite_computes_what_its_original_does(rewrite, original, channels, size):
    torch.manual_seed(0)
    module, x = original(), torch.randn(1, channels, *size) + 0.5
    torch.testing.assert_close(rewrite(module)(x), module(x), atol=1e-5, rtol=1e-5)


def test_the_pooled_norm_keeps_its_statistics_out_of_fp16():
    torch.manual_seed(0)
    norm, x = affine_norm(), (torch.rand(1, 6, 8, 8, 8) * 60000).half()
    assert relative_error(rewrites.WideNorm(norm).half()(x), norm(x.float()).detach()) < 2e-3


def test_features_times_class_vectors_are_monais_logits():
    network, x, ids = shared_network(), torch.rand(1, 1, 8, 12, 16), [1, 7, 115]
    logits = torch.einsum("kc,cxyz->kxyz", class_vectors(network, ids), FeatureNet(network, "classes")(x)[0])
    torch.testing.assert_close(logits, network(x, class_vector=torch.tensor(ids)[:, None])[:, 0], atol=1e-5, rtol=1e-4)


def test_click_features_are_monais():
    network, x = shared_network(), torch.rand(1, 1, 8, 12, 16)
    torch.testing.assert_close(FeatureNet(network, "clicks")(x), network.image_encoder(x, with_label=False)[0])


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("subpixel", rewrites.SubpixelUp),
        ("paired", rewrites.Paired),
        ("stem", rewrites.WideStem),
        ("pooled_norm", rewrites.WideNorm),
    ],
)
def test_each_rewrite_can_be_switched_off_and_leaves_the_network_alone(name, kind):
    network, x = fresh_network(), torch.rand(1, 1, 8, 12, 16)
    net, before = FeatureNet(network, "classes"), str(network)
    for chosen in (REWRITES, REWRITES - {name}):
        rewritten = rewrites.for_export(net, chosen)
        assert any(isinstance(m, kind) and getattr(m, "pooled", True) for m in rewritten.modules()) == (name in chosen)
        assert relative_error(rewritten(x), net(x)) < 1e-5
    assert str(network) == before
