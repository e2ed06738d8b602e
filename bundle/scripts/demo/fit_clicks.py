"""Fit a click head for the demo's weights. From `bundle/`: `python -m scripts.demo.fit_clicks`.

The head learns to find the clicked organ or lesion in the class decoder's features.
"""

import argparse
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from ..anatomy.clicking import FIRST_NEW_ID
from ..common.atomic import replacing
from ..common.paths import DEMO_CHECKPOINT
from ..network.architecture import build_network
from .clicks import HEAD, head_names, state_with_clicks
from .fit import FITTED_SEEDS, make_example, random_window
from .phantom import ORGANS

_PROMPTS_PER_STEP = 4
_LIVER, _LESION, _NOTHING = 1, len(ORGANS) + 1, -1
"""As `make_example` numbers them."""
_FREQUENCIES = [[0.3, 0, 0, 0.15], [0, 0.3, 0, 0.15], [0, 0, 0.3, 0.15]]
"""Of the position encoding. Low ones, in place of random ones, let eight channels tell what is near a point."""


def fit_head(steps: int, resume: bool) -> dict[str, torch.Tensor]:
    """The network's state after `steps` steps, from the shipped head if `resume`, or else from a random one."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    network = build_network("vista3d_demo").eval()
    network.load_state_dict(state_with_clicks() if resume else torch.load(DEMO_CHECKPOINT, weights_only=True))
    windows = (random_window(make_example(seed, rng, label_lesion=True), 64, rng) for seed in FITTED_SEEDS)
    examples = [_features(network, window) for window in windows]
    head: Any = network.point_head
    torch.nn.utils.convert_conv3d_weight_memory_format(head.output_upscaling, torch.channels_last_3d)
    head.pe_layer.positional_encoding_gaussian_matrix.copy_(torch.tensor(_FREQUENCIES))
    head.zeroshot_embed.load_state_dict(head.supported_embed.state_dict())
    optimizer = torch.optim.Adam(head.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps, pct_start=0.1)

    for step in range(steps):
        features, regions = examples[rng.integers(len(examples))]
        points, inside, prompt_class, truth = _prompts(regions, step, rng)
        logits = head(features, points, inside, prompt_class)[:, 0]
        shares = logits.sigmoid()
        dice = (2 * (shares * truth).sum((1, 2, 3)) + 20) / ((shares + truth).sum((1, 2, 3)) + 20)
        optimizer.zero_grad()
        torch.autograd.backward(1 - dice.mean() + 3 * functional.binary_cross_entropy_with_logits(logits, truth))
        torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step} of {steps}: Dice {dice.detach().numpy().round(2)}", flush=True)
    return dict(network.state_dict())


def _prompts(regions: torch.Tensor, step: int, rng: np.random.Generator) -> tuple[torch.Tensor, ...]:
    """Random clicks on numbered regions: their points, which are inside, their `prompt_class`, and the right masks.

    The first half name a class, and the second half a new structure. The last is on the lesion, if there is one.
    """
    present = np.unique(regions.numpy())[1:]
    wanted = rng.choice(present[present != _LESION], (_PROMPTS_PER_STEP, 1))
    if _LESION in present:
        wanted[-1] = _LESION
    clicked = wanted.copy()
    if step % 3 == 0:
        clicked = np.hstack([clicked, rng.choice(present, (_PROMPTS_PER_STEP, 1))])
    if step % 5 == 0:
        wanted[rng.integers(_PROMPTS_PER_STEP)] = _NOTHING  # Only outside points.
    points = [[rng.choice(np.argwhere(regions.numpy() == region)) for region in row] for row in clicked]

    is_new = np.arange(_PROMPTS_PER_STEP)[:, None] >= _PROMPTS_PER_STEP // 2
    inside = (clicked == wanted) | ((wanted == _LIVER) & (clicked == _LESION))
    truth = regions == torch.tensor(wanted)[..., None, None]
    truth |= (regions == _LESION) & torch.tensor(wanted == _LIVER)[..., None, None]
    prompt_class = torch.tensor(np.where(is_new, FIRST_NEW_ID, _LIVER)[:, 0])
    return torch.tensor(np.array(points)).float(), torch.tensor(inside).long(), prompt_class, truth.float()


def _features(network: Any, window: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A window's features and regions at every other voxel, which makes the fit eight times as quick."""
    with torch.no_grad():
        _, features = network.image_encoder(window[None, :1], with_point=False, with_label=True)
    return features[..., ::2, ::2, ::2].contiguous(), window[1, ::2, ::2, ::2].long()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4500)
    parser.add_argument("--resume", action="store_true", help="start from the shipped head")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    state = fit_head(arguments.steps, arguments.resume)
    with replacing(HEAD) as temporary, temporary.open("wb") as file:
        np.save(file, torch.cat([state[name].flatten() for name in head_names(state)]).half().numpy())


if __name__ == "__main__":
    main()
