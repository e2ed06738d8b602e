"""The fused network and the click head, made of the reference operators, against MONAI's modules."""

import pytest
import torch
from vista3d_trt.scripts.config.settings import ModelSettings
from vista3d_trt.scripts.network.advice import describe
from vista3d_trt.scripts.network.architecture import WIDTHS_AND_BLOCKS, tensor_shapes
from vista3d_trt.scripts.network.click_head import ClickHead
from vista3d_trt.scripts.network.click_prompt import padded, prompt_table
from vista3d_trt.scripts.network.features import FeatureNet
from vista3d_trt.scripts.network.fused import FusedNet

from tests.networks import FULL, SMALL, overflowing_network, relative_error, shared_network
from trt_wrapper.fusion.operators import Operators

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", WIDTHS_AND_BLOCKS)
def test_the_table_of_shapes_is_monais(name):
    assert tensor_shapes(name) == {key: tensor.shape for key, tensor in shared_network(name).state_dict().items()}


@pytest.mark.parametrize(("size", "branch"), [((8, 12, 20), "classes"), ((12, 4, 8), "clicks")])
def test_the_fused_network_is_the_plain_one(size, branch):
    net, window, operators = FeatureNet(shared_network(), branch), torch.rand(size), Operators(CPU, torch.float16)
    features = FusedNet(net, size, operators, {})(window)
    assert features.check.isfinite()
    assert relative_error(features.dense(operators.elementwise), net(window[None, None])[0].permute(1, 2, 3, 0)) < 0.01


@pytest.mark.parametrize("branch", ["classes", "clicks"])
def test_an_overflow_anywhere_reaches_the_check(branch):
    fused = FusedNet(FeatureNet(overflowing_network(), branch), (8, 8, 8), Operators(CPU, torch.float16), {})
    window = torch.rand(8, 8, 8).half()
    assert fused(window / 20).check.isfinite()
    assert not fused(window / 20 + 0.9).check.isfinite()


@pytest.mark.parametrize("name", [SMALL, FULL])
@pytest.mark.parametrize(("labels", "prompt_class"), [([1], None), ([1, 0, 1], 7), ([3, 2], 132), ([1, 0], 133)])
def test_the_click_head_is_monais(name, labels, prompt_class):
    torch.manual_seed(0)
    network, size = shared_network(name), (8, 12, 16)
    features, places = torch.randn(*size, WIDTHS_AND_BLOCKS[name][0]), torch.rand(len(labels), 3) * torch.tensor(size)
    prompt = prompt_class and torch.tensor([[prompt_class]])
    expected = network.point_head(features.permute(3, 0, 1, 2)[None], places[None], torch.tensor([labels]), prompt)
    head = ClickHead(network, size, Operators(CPU, torch.float32))
    table = prompt_table(places.tolist(), labels, prompt_class, size)
    for tokens in (table, padded(table, 8)):
        assert relative_error(head.predict(head.embed(features), tokens), expected[0, 0]) < 1e-4


def test_the_doctor_says_why_the_cpu_runs():
    assert "the CPU, as the setting" in describe(ModelSettings(device="cpu"))[0]
