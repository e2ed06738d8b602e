"""Fit the demo's weights to phantoms. From `bundle/`: `python -m scripts.demo.fit models/demo.pt`.

That leaves the click head random. `fit_clicks` comes next.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from ..network.architecture import build_network
from ..segment.grid import HU_RANGE
from .checkpoint import save_checkpoint
from .phantom import LESION_ID, ORGANS, make_phantom

FITTED_SEEDS = range(1000, 1040)
"""The demo and the tests use none of these."""
_PATCHES = (32,) * 6 + (64,) + (32,) * 6 + (48,)
"""Taken in turn. Small windows are cheap; the larger ones keep instance norm from tying the result to one size."""
_GAIN = 100
_THRESHOLDS_HU = (20, -50, 20, 100, 175, 250, 330, 430)
_SPACING_MM = 1.5


def fit(steps: int) -> dict[str, torch.Tensor]:
    """The state of a `vista3d_demo` network fitted for `steps` pairs of windows."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    examples = [make_example(seed, rng) for seed in FITTED_SEEDS]
    network = build_network("vista3d_demo").train()
    torch.nn.utils.convert_conv3d_weight_memory_format(network, torch.channels_last_3d)
    _start_from_brightness(network.state_dict())
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps, pct_start=0.1)
    class_ids = torch.tensor(list(ORGANS))[:, None]

    for step in range(steps):
        patch = _PATCHES[step % len(_PATCHES)]
        chosen = rng.integers(len(examples), size=2)
        windows = torch.stack([_random_window(examples[index], patch, rng) for index in chosen])
        _, features = network.image_encoder(windows[:, :1], with_point=False, with_label=True)
        logits, _ = network.class_head(features, class_ids)
        loss = _loss(logits.flatten(1), windows[:, 1].flatten().long())
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step} of {steps}: loss {loss.item():.4f}", flush=True)
    return dict(network.state_dict())


def _start_from_brightness(state: dict[str, torch.Tensor]) -> None:
    """Begin as a bank of HU thresholds along the residual path.

    Instance norm hides absolute brightness from every other path, and from random weights the fit is slow to find it.
    """
    for name, tensor in state.items():
        if name.startswith("image_encoder") and name.endswith(("conv2.weight", "deconv.weight")):
            tensor *= 0.1
    first = state["image_encoder.encoder.conv_init.weight"]
    first *= 8
    first[0] = 0
    first[0, 0, 1, 1, 1] = _GAIN
    head = "image_encoder.up_layers_auto.1.head"
    state[f"{head}.weight"][:, 0] = 1
    state[f"{head}.weight"][0, 0] = -1
    bias = state[f"{head}.bias"]
    bias[:] = -_GAIN * torch.from_numpy(np.interp(_THRESHOLDS_HU, HU_RANGE, (0, 1)))
    bias[0] *= -1


def make_example(seed: int, rng: np.random.Generator, for_clicks: bool = False) -> torch.Tensor:
    """(2, X, Y, Z): a phantom of random size on the working grid, in 0...1, and its organs, numbered from 1.

    `for_clicks` keeps it near the demo's size, and gives the lesion the number after the last organ's.
    """
    scale = 1 if for_clicks else rng.uniform(0.45, 1.2)
    extent = np.array([166, 134, 120]) * scale * rng.uniform(0.9, 1.1, 3)
    spacing = rng.uniform(1.2, 2.6, 3)
    image, labels, _ = make_phantom(
        seed, (extent / spacing).astype(int).tolist(), spacing.tolist(), label_lesion=for_clicks
    )
    masks = [labels == class_id for class_id in (0, *ORGANS, LESION_ID)]
    channels = np.stack([np.interp(image, HU_RANGE, (0, 1)), *masks])
    size = (extent / _SPACING_MM).astype(int).tolist()
    grid = functional.interpolate(torch.from_numpy(channels)[None].float(), size, mode="trilinear", align_corners=True)
    return torch.stack([grid[0, 0], grid[0, 1:].max(0).indices.float()])


def _random_window(example: torch.Tensor, patch: int, rng: np.random.Generator) -> torch.Tensor:
    """A random cube of an example, with zeros on both sides of a short axis, as the sliding window cuts it."""
    gaps = [max(patch - size, 0) for size in reversed(example.shape[1:])]
    padded = functional.pad(example, [side for gap in gaps for side in (gap // 2, gap - gap // 2)])
    x, y, z = (np.clip(rng.integers(-4, size - patch + 5), 0, size - patch) for size in padded.shape[1:])
    return padded[:, x : x + patch, y : y + patch, z : z + patch]


def _loss(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Cross-entropy plus soft Dice of (organs, voxels) logits. Background's logit is 0, as in the label rule."""
    log_shares = functional.pad(logits, (0, 0, 1, 0)).log_softmax(0)
    shares = log_shares.exp()
    truth = torch.arange(len(log_shares))[:, None] == target
    dice = (2 * (shares * truth).sum(1) + 20) / (shares.sum(1) + truth.sum(1) + 20)
    return 1 - dice.mean() - 3 * log_shares.gather(0, target[None]).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--steps", type=int, default=1500)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    save_checkpoint(fit(arguments.steps), arguments.output)


if __name__ == "__main__":
    main()
