"""Random 3D U-Nets, made of the layers that segmentation networks use."""

import random

import torch
from torch import nn
from torch.nn import functional

NORMS = [
    lambda channels: nn.InstanceNorm3d(channels),
    lambda channels: nn.InstanceNorm3d(channels, affine=True),
    lambda channels: nn.GroupNorm(4, channels),
    lambda channels: nn.BatchNorm3d(channels),
]
ACTIVATIONS = [
    lambda channels: nn.ReLU(inplace=True),
    lambda channels: nn.LeakyReLU(0.1, inplace=True),
    lambda channels: nn.PReLU(),
    lambda channels: nn.PReLU(channels),
    lambda channels: nn.GELU(),
]


class Block(nn.Module):
    def __init__(self, rng, inputs, outputs, norm, activation):
        super().__init__()
        kernel = rng.choice([(3, 3, 3)] * 5 + [(1, 3, 3)])
        first = nn.Conv3d(inputs, outputs, kernel, padding="same", bias=rng.random() < 0.5)
        second = nn.Conv3d(outputs, outputs, 3, padding=1, bias=rng.random() < 0.5)
        self.style = rng.choice(["plain", "norm first", "norm last"])
        if self.style == "norm first":
            layers = [norm(inputs), activation(inputs), first, norm(outputs), activation(outputs), second]
        else:
            layers = [first, nn.Dropout3d(0.2), norm(outputs), activation(outputs), second, norm(outputs)]
        self.body = nn.Sequential(*layers)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv3d(inputs, outputs, 1)
        self.last = nn.Identity() if self.style == "norm first" else activation(outputs)

    def forward(self, x):
        y = self.body(x)
        if self.style != "plain":
            y += self.shortcut(x)
        return self.last(y)


class Level(nn.Module):
    def __init__(self, rng, widths, *layers):
        super().__init__()
        width, *coarser = widths
        self.encode = Block(rng, width, width, *layers)
        self.inner = Level(rng, coarser, *layers) if coarser else None
        if coarser:
            strided = nn.Conv3d(width, coarser[0], 3, 2, 1)
            pooled = nn.Sequential(nn.MaxPool3d(2, ceil_mode=True), nn.Conv3d(width, coarser[0], 1))
            self.down = rng.choice([strided, strided, pooled])
            interpolate = nn.Upsample(scale_factor=2, mode="trilinear", align_corners=rng.random() < 0.5)
            self.up = rng.choice(
                [
                    nn.ConvTranspose3d(coarser[0], width, 2, 2),
                    nn.ConvTranspose3d(coarser[0], width, 3, 2, 1, 1),
                    nn.Sequential(nn.Conv3d(coarser[0], width, 1), interpolate),
                ]
            )
            self.concatenates = rng.random() < 0.5
            self.decode = Block(rng, 2 * width if self.concatenates else width, width, *layers)

    def forward(self, x):
        x = self.encode(x)
        if self.inner is None:
            return x
        y = self.up(self.inner(self.down(x)))
        if y.shape != x.shape:  # An odd size has been rounded up.
            y = functional.interpolate(y, x.shape[2:], mode="trilinear")
        return self.decode(torch.cat([y, x], 1) if self.concatenates else y + x)


def random_unet(seed, largest_side):
    """A network in evaluation mode, and an input for it."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    widths = [rng.choice([16, 32, 48, 64]) for _ in range(rng.randint(1, 3))]
    inputs, layers = rng.randint(1, 4), (NORMS[seed % len(NORMS)], ACTIVATIONS[seed % len(ACTIVATIONS)])
    stem, head = nn.Conv3d(inputs, widths[0], 3, padding=1), nn.Conv3d(widths[0], rng.randint(1, 70), 1)
    network = nn.Sequential(stem, Level(rng, widths, *layers), head)
    for name, tensor in network.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5) if name.endswith(("weight", "var")) else tensor.uniform_(-0.5, 0.5)
    size = [rng.randint(5, largest_side) for _ in range(3)]
    return network.eval(), torch.randn(rng.randint(1, 3), inputs, *size)
