"""Random tensors, and what PyTorch makes of them in float64."""

import torch
from torch.nn import functional

from tests.networks import relative_error
from trt_wrapper.kernels.operands import Norm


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


def norm_of(x, group_channels=1, prelu=False):
    gamma, beta, slopes = random(x.device, 3, x.shape[3]).float()
    return Norm(moments_of(x), gamma, beta, 2 * slopes if prelu else None, slope=0.1, group_channels=group_channels)


def normalised(x, norm, residual=0):
    groups = x.shape[3] // norm.group_channels
    total = last(functional.group_norm(first(x), groups, norm.gamma.double(), norm.beta.double())) + residual
    return torch.where(total < 0, total * (norm.slope if norm.slopes is None else norm.slopes), total)
