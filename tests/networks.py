"""Seeded networks and scans that several test folders share."""

from functools import cache

import nibabel as nib
import numpy as np
import torch
from vista3d_trt.scripts.network.architecture import build_network

from benchmarks.fit import centre_click_logits

SMALL, FULL = "vista3d_demo", "vista3d_segresnet_d"


def fresh_network(name=SMALL, seed=0):
    """Random weights, with norms that are not the identity."""
    torch.manual_seed(seed)
    network = build_network(name).eval().requires_grad_(False)
    for module in network.modules():
        if isinstance(module, torch.nn.InstanceNorm3d) and module.affine:
            module.weight.uniform_(0.5, 1.5)
            module.bias.normal_(0, 0.3)
    centre_click_logits(network)
    return network


shared_network = cache(fresh_network)


def overflowing_network():
    """Bright windows pass FP16's limit in the first convolution; dark ones do not."""
    network = fresh_network()
    network.image_encoder.encoder.conv_init.weight.abs_().mul_(5e4)
    return network


def relative_error(result, expected):
    result, expected = result.double().cpu(), expected.double().cpu()
    return float((result - expected).norm() / expected.norm())


def agreement(result, expected):
    result, expected = np.asarray(result), np.asarray(expected)
    assert result.shape == expected.shape
    return float((result == expected).mean())


def smooth_noise(shape, seed=0):
    """Values in 0..1 that vary over a few voxels."""
    coarse = torch.rand(1, 1, *(size // 4 + 2 for size in shape), generator=torch.Generator().manual_seed(seed))
    return torch.nn.functional.interpolate(coarse, tuple(shape), mode="trilinear")[0, 0]


def save_scan(path, shape=(30, 26, 40), affine=None, seed=0):
    hu = (smooth_noise(shape, seed) * 2400 - 1200).numpy().astype(np.int16)
    nib.save(nib.Nifti1Image(hu, np.diag([1.5, 1.5, 1.5, 1]) if affine is None else affine), path)
    return path
