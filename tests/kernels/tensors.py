"""Random tensors, and what PyTorch makes of them in float64."""

import torch
from torch.nn import functional
from vista3d_trt.scripts.kernels.values import Norm

from tests.networks import relative_error


def random(device, *shape, scale=1.0):
    return ((torch.rand(shape) * 1.5 - 0.5) * scale).half().to(device)


def moments_of(x):
    x = x.double().flatten(0, 2)
    return torch.stack([x.sum(0), x.square().sum(0)])


def zero_moments(channels, device):
    return torch.zeros(2, channels, dtype=torch.float64, device=device)


def assert_moments(moments, x):
    assert max(map(relative_error, moments, moments_of(x))) < 1e-5


def first(x):
    return x.permute(3, 0, 1, 2)[None].double()


def last(x):
    return x[0].permute(1, 2, 3, 0)


def norm_of(x, slope=0.1):
    gamma, beta = random(x.device, 2, x.shape[3]).float()
    return Norm(moments_of(x), gamma, beta, slope=slope)


def normalised(x, norm, skip=0):
    normed = functional.instance_norm(first(x), weight=norm.gamma.double(), bias=norm.beta.double())
    return functional.leaky_relu(last(normed) + skip, norm.slope)
