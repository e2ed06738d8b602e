"""Fit the click head of the demo's weights anew. From `bundle/`: `python -m scripts.demo.fit_clicks`.

The head learns to find the clicked organ or lesion in the class decoder's features.
"""

import argparse
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from ..anatomy.clicking import FIRST_NEW_ID
from ..common.paths import DEMO_CHECKPOINT
from ..network.architecture import build_network
from .checkpoint import save_checkpoint
from .fit import FITTED_SEEDS, make_example
from .phantom import ORGANS

_PROMPTS = 8
"""How many objects are clicked in each step's window."""
_WINDOW = 64
_STRIDE = 2
"""The fit sees every other voxel, which makes it eight times as quick."""
_ANY_CLASS = 1
_VERTEBRA = len(ORGANS)
"""Its region, as `make_example` numbers them from 1. The lesion inside it comes next."""
_LESION = _VERTEBRA + 1
_FREQUENCIES = [[0.3, 0, 0, 0.15], [0, 0.3, 0, 0.15], [0, 0, 0.3, 0.15]]
"""Of the position encoding. Low ones, in place of random ones, let eight channels tell what is near a point."""


class _Window(NamedTuple):
    """A part of a phantom, at every other voxel."""

    features: torch.Tensor
    regions: torch.Tensor
    voxels: dict[int, NDArray[np.intp]]
    """The (N, 3) indices of each region that is present."""


def fit_head(steps: int, device: torch.device) -> dict[str, torch.Tensor]:
    """The network's state after `steps` steps from a random head."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    network = build_network("vista3d_demo").eval()
    shipped = torch.load(DEMO_CHECKPOINT, weights_only=True)
    without_head = {name: tensor for name, tensor in shipped.items() if not name.startswith("point_head.")}
    network.load_state_dict(without_head, strict=False)
    network.to(device)
    windows = []
    for seed in FITTED_SEEDS:
        example = make_example(seed, rng, for_clicks=True)
        centres = [_LESION, *rng.integers(1, _VERTEBRA, 3)]
        windows += [_window_around(network, example, region, rng) for region in centres]
    head: Any = network.point_head
    head.pe_layer.positional_encoding_gaussian_matrix.copy_(torch.tensor(_FREQUENCIES))
    optimizer = torch.optim.Adam(head.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps, pct_start=0.1)

    for step in range(steps):
        points_per_prompt = 2 if step % 3 == 0 else 1
        loss, dice = _loss(head, windows[rng.integers(len(windows))], points_per_prompt, rng)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step} of {steps}: Dice {dice.item():.2f}", flush=True)
    return dict(network.cpu().state_dict())


def _window_around(network: Any, example: torch.Tensor, region: int, rng: np.random.Generator) -> _Window:
    """The window that a click on a random voxel of that region would get."""
    point = rng.choice(np.argwhere(example[1].numpy() == region))
    corner = np.clip(point - _WINDOW // 2, 0, np.array(example.shape[1:]) - _WINDOW)
    x, y, z = (slice(start, start + _WINDOW) for start in corner)
    image, regions = example[:, x, y, z].to(next(network.parameters()).device)
    with torch.no_grad():
        _, features = network.image_encoder(image[None, None], with_point=False, with_label=True)
    regions = regions[::_STRIDE, ::_STRIDE, ::_STRIDE].long()
    on_host = regions.cpu().numpy()
    voxels = {int(present): np.argwhere(on_host == present) for present in np.unique(on_host) if present}
    return _Window(features[..., ::_STRIDE, ::_STRIDE, ::_STRIDE].contiguous(), regions, voxels)


def _loss(
    head: Any, window: _Window, points_per_prompt: int, rng: np.random.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss and the mean Dice of some random prompts, each for a class or for a new name.

    A prompt's first point lies in its region, and a second one in any region. Now and then no point is inside.
    """
    clicked = rng.choice(list(window.voxels), (_PROMPTS, points_per_prompt))
    points = np.array([[rng.choice(window.voxels[region]) for region in row] for row in clicked])
    wanted = np.where(rng.random(_PROMPTS) < 0.1, -1, clicked[:, 0])
    is_new_name = (wanted == _LESION) | ((wanted != _VERTEBRA) & (rng.random(_PROMPTS) < 0.5))
    is_inside = _belongs(torch.tensor(clicked), torch.tensor(wanted)[:, None])

    device = window.features.device
    prompt_classes = torch.tensor(np.where(is_new_name, FIRST_NEW_ID, _ANY_CLASS), device=device)
    points_on_device = torch.tensor(points, dtype=torch.float32, device=device)
    logits = head(window.features, points_on_device, is_inside.long().to(device), prompt_classes)[:, 0]
    truth = _belongs(window.regions, torch.tensor(wanted, device=device).view(-1, 1, 1, 1)).float()
    shares = logits.sigmoid()
    dice = ((2 * (shares * truth).sum((1, 2, 3)) + 20) / ((shares + truth).sum((1, 2, 3)) + 20)).mean()
    return 1 - dice + 3 * functional.binary_cross_entropy_with_logits(logits, truth), dice


def _belongs(regions: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """Whether each region is a part of the wanted object. The vertebra includes its lesion."""
    return (regions == wanted) | ((regions == _LESION) & (wanted == _VERTEBRA))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)
    save_checkpoint(fit_head(arguments.steps, torch.device(arguments.device)), DEMO_CHECKPOINT)


if __name__ == "__main__":
    main()
