"""Fits full-size weights for timing. Random ones give noisy labels, which slow stock's writer and flatter ratios."""

from pathlib import Path
from typing import Any

import torch
from monai.networks.nets.vista3d import vista3d132
from torch.nn import functional
from vista3d_trt.scripts.network.features import FeatureNet, class_vectors

from .stock import EVERYTHING, Stock
from .workload import load

WINDOW = 128


def centre_click_logits(network: Any) -> None:
    """Remove a random click head's offset, which gives every voxel one sign. Masks then have shapes and pieces."""
    last = network.point_head.output_upscaling[-1]
    last.weight.data -= last.weight.data.mean(1, keepdim=True)
    last.bias.data.zero_()


def fit(scan: Path, truth: Path, steps: int, seed: int, checkpoint: Path) -> None:
    """Fit the class branch to one scan, for smooth label maps and no useful anatomy."""
    torch.manual_seed(seed)
    torch.backends.cudnn.deterministic = True
    network = vista3d132().cuda()
    net = FeatureNet(network, "classes")
    image = Stock(None, "cuda").prepare(scan).as_tensor()[None]
    ranks = torch.zeros(256, device="cuda")
    ranks[EVERYTHING] = torch.arange(1.0, len(EVERYTHING) + 1, device="cuda")
    labels = ranks[torch.tensor(load(truth)[0], device="cuda").long()]
    target = functional.interpolate(labels[None, None], image.shape[2:], mode="nearest-exact")[0].long()

    # One rate for all layers makes FP16 overflow, so each tensor moves by a share of its own spread.
    weights = list(dict.fromkeys([*net.parameters(), *network.class_head.parameters()]))
    rates = [0.03 * (float(weight.detach().std()) or 0.1) for weight in weights]
    optimizer = torch.optim.Adam([{"params": [weight]} for weight in weights], fused=True)
    for step in range(steps):
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * min(1, (step + 1) / 10, 3 * (1 - step / steps))
        starts = (int(torch.randint(size - WINDOW + 1, ())) for size in image.shape[2:])
        box: Any = (..., *(slice(start, start + WINDOW) for start in starts))
        with torch.autocast("cuda", torch.bfloat16):
            features = net(image[box])
        # Background is the class whose logit is always 0.
        vectors = functional.pad(class_vectors(network, EVERYTHING), (0, 0, 1, 0))
        logits = features[0].flatten(1).T.float() @ vectors.T
        optimizer.zero_grad()
        torch.autograd.backward(functional.cross_entropy(logits, target[box].flatten()))
        optimizer.step()
    network.image_encoder.up_layers.load_state_dict(network.image_encoder.up_layers_auto.state_dict())
    centre_click_logits(network)
    unfinished = checkpoint.with_suffix(".part")  # A later run reuses whatever has the final name.
    torch.save(network.cpu().state_dict(), unfinished)
    unfinished.rename(checkpoint)
