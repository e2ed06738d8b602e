import zipfile

import pytest
import torch
from safetensors.torch import save_file
from vista3d_trt import Vista3dError
from vista3d_trt.scripts.network.weights import load_network

from tests.networks import SMALL, fresh_network


@pytest.fixture
def weights():
    return dict(fresh_network().state_dict())


def load(tmp_path, content, **options):
    torch.save(content, tmp_path / "model.pt", **options)
    return load_network(SMALL, tmp_path / "model.pt")


def research_names(weights):
    renamed = {key.replace("mlp.linear", "mlp.lin"): tensor for key, tensor in weights.items()}
    assert renamed.keys() != weights.keys()
    unused = ("weight_mapper.0.weight", "point_head.output_add_hypernetworks_mlps.layers.0.bias")
    return renamed | dict.fromkeys(unused, torch.zeros(2))


LAYOUTS = {
    "monai": lambda weights: weights,
    "research": research_names,
    "model": lambda weights: {"model": weights, "epoch": 3},
    "state_dict": lambda weights: {"state_dict": {f"network.{key}": value for key, value in weights.items()}},
    "module": lambda weights: {f"module.{key}": value for key, value in research_names(weights).items()},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_frozen_network(tmp_path, weights, layout):
    network = load(tmp_path, LAYOUTS[layout](weights))
    torch.testing.assert_close(dict(network.state_dict()), weights, rtol=0, atol=0)
    assert not any(tensor.requires_grad for tensor in network.state_dict().values())


def test_safetensors_load_and_a_damaged_one_is_named(tmp_path, weights):
    save_file(research_names(weights) | {"weight_mapper.0.weight": torch.zeros(2)}, path := tmp_path / "m.safetensors")
    torch.testing.assert_close(dict(load_network(SMALL, path).state_dict()), weights, rtol=0, atol=0)
    (cut := tmp_path / "cut.safetensors").write_bytes(path.read_bytes()[:-9])
    with pytest.raises(Vista3dError, match=r"cut\.safetensors: it is damaged"):
        load_network(SMALL, cut)


def test_a_checkpoint_that_was_zipped_again_with_compression_gives_the_same_weights(tmp_path, weights):
    torch.save(weights, tmp_path / "plain.pt")
    with zipfile.ZipFile(tmp_path / "plain.pt") as plain, zipfile.ZipFile(tmp_path / "small.pt", "w") as small:
        for name in plain.namelist():
            small.writestr(name, plain.read(name), zipfile.ZIP_DEFLATED)
    loaded = load_network(SMALL, tmp_path / "small.pt")
    assert all(torch.equal(loaded[name], tensor) for name, tensor in weights.items())


def test_half_precision_in_the_older_file_format_loads_as_fp32(tmp_path, weights):
    halves = {key: tensor.half() for key, tensor in weights.items()}
    network = load(tmp_path, halves, _use_new_zipfile_serialization=False)
    torch.testing.assert_close(dict(network.state_dict()), {key: tensor.float() for key, tensor in halves.items()})


def test_a_missing_misshapen_or_foreign_tensor_is_named(tmp_path, weights):
    key = "point_head.mask_tokens.weight"
    with pytest.raises(Vista3dError, match=f"{key} is missing"):
        load(tmp_path, {name: tensor for name, tensor in weights.items() if name != key})
    with pytest.raises(Vista3dError, match=rf"{key} has shape \(2,\) instead of \(1, 8\)"):
        load(tmp_path, weights | {key: torch.zeros(2)})
    with pytest.raises(Vista3dError, match="adapter is not part"):
        load(tmp_path, weights | {"adapter": torch.zeros(2)})


def test_a_pickled_module_is_not_loaded(tmp_path):
    with pytest.raises(Vista3dError, match="state_dict"):
        load(tmp_path, fresh_network())


@pytest.mark.parametrize(
    "damage",
    [lambda whole: whole[: len(whole) // 2], lambda _: b"", lambda _: b"version https://git-lfs", lambda _: b"<html>"],
)
def test_a_damaged_file_is_named(tmp_path, weights, damage):
    path = tmp_path / "model.pt"
    torch.save(weights, path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(Vista3dError, match=r"model\.pt: it is damaged"):
        load_network(SMALL, path)
