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
from .fit import FITTED_SEEDS, make_example
from .phantom import ORGANS

_PHANTOMS = 12
_WINDOW = 32
"""The demo's window of 64, at every other voxel."""
_LIVER, _LESION = 1, len(ORGANS) + 1
"""As `make_example` numbers them."""
_FREQUENCIES = [[0.3, 0, 0, 0.15], [0, 0.3, 0, 0.15], [0, 0, 0.3, 0.15]]
"""Of the position encoding. Low ones, in place of random ones, let eight channels tell what is near a point."""


def fit_head(steps: int, resume: bool) -> dict[str, torch.Tensor]:
    """The network's state after `steps` steps, from the shipped head if `resume`, or else from a random one."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    network = build_network("vista3d_demo").eval()
    network.load_state_dict(state_with_clicks() if resume else torch.load(DEMO_CHECKPOINT, weights_only=True))
    examples = [_features(network, make_example(seed, rng, for_clicks=True)) for seed in FITTED_SEEDS[:_PHANTOMS]]
    head: Any = network.point_head
    torch.nn.utils.convert_conv3d_weight_memory_format(head.output_upscaling, torch.channels_last_3d)
    head.pe_layer.positional_encoding_gaussian_matrix.copy_(torch.tensor(_FREQUENCIES))
    head.zeroshot_embed.load_state_dict(head.supported_embed.state_dict())
    optimizer = torch.optim.Adam(head.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps, pct_start=0.1)

    for step in range(steps):
        optimizer.zero_grad()
        scores = []
        for region in (_LESION, *rng.integers(1, _LESION, size=2)):
            loss, dice = _loss(head, *examples[rng.integers(_PHANTOMS)], region, rng)
            torch.autograd.backward(loss)
            scores.append(dice)
        torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step} of {steps}: Dice of the lesion and two organs {np.round(scores, 2)}", flush=True)
    return dict(network.state_dict())


def _loss(
    head: Any, features: torch.Tensor, regions: torch.Tensor, region: int, rng: np.random.Generator
) -> tuple[torch.Tensor, float]:
    """The loss and the Dice of one random click on a numbered region, in the window around that click."""
    point = rng.choice(np.argwhere(regions.numpy() == region))
    corner = np.clip(point - _WINDOW // 2, 0, np.array(regions.shape) - _WINDOW)
    box = tuple(slice(start, start + _WINDOW) for start in corner)
    is_inside = region == _LESION or rng.random() < 0.8
    is_new_name = region == _LESION or rng.random() < 0.5
    wanted = [region, _LESION] if region == _LIVER else [region]
    truth = torch.isin(regions[box], torch.tensor(wanted)).float() * is_inside

    prompt_class = torch.tensor([FIRST_NEW_ID if is_new_name else _LIVER])
    points = torch.tensor(point - corner).float().view(1, 1, 3)
    logits = head(features[(..., *box)], points, torch.tensor([[int(is_inside)]]), prompt_class)[0, 0]
    shares = logits.sigmoid()
    dice = (2 * (shares * truth).sum() + 20) / ((shares + truth).sum() + 20)
    return 1 - dice + 3 * functional.binary_cross_entropy_with_logits(logits, truth), dice.item()


def _features(network: Any, example: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A phantom's features and regions at every other voxel, which makes the fit eight times as quick."""
    x, y, z = (size - size % 4 for size in example.shape[1:])  # The network halves its grid twice.
    example = example[:, :x, :y, :z]
    with torch.no_grad():
        _, features = network.image_encoder(example[None, :1], with_point=False, with_label=True)
    return features[..., ::2, ::2, ::2].contiguous(), example[1, ::2, ::2, ::2].long()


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
