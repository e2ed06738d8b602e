"""Modules that several tests, and the processes that they start, have in common."""

import torch
from torch import nn


class SmallNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 3), nn.LayerNorm(3)
        self.register_buffer("offset", torch.ones(3))
        self.gains = [2.0]

    def forward(self, x, negate=False):
        y = self.norm(self.linear(x)) * self.gains[0] + self.offset
        return -y if negate else y


def small_net(seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return SmallNet().eval()


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)
