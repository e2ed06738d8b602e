"""The manual's way from weights that MONAI has fine-tuned on a new class to their evaluation."""

import json
import re
import shlex
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from monai.losses import DiceCELoss
from monai.transforms import ScaleIntensityRange
from vista3d_trt.scripts.common.paths import DEMO_CHECKPOINT
from vista3d_trt.scripts.demo.phantom import make_phantom
from vista3d_trt.scripts.network.architecture import build_network

from tests.networks import SMALL
from tests.study import put, table

PAGE = (Path(__file__).parents[2] / "docs" / "evaluate.md").read_text("utf-8")
SIZE, SPACING = 32, 1.5


def case(seed):
    """A phantom in the data set's own ids. Its new class, 1, is the spleen and the left kidney together."""
    hu, organs, affine = make_phantom(seed, [SIZE] * 3, [SPACING] * 3)
    return hu, (np.isin(organs, [3, 14]) + 2 * (organs == 1)).astype(np.uint8), affine


def fine_tune(path):
    """Train the class embeddings of MONAI's network, and save it as MONAI's trainer does."""
    network = build_network(SMALL).requires_grad_(False)
    network.load_state_dict(torch.load(DEMO_CHECKPOINT), strict=False)
    hu, labels, _ = case(0)
    image = ScaleIntensityRange(-963.8247715525971, 1053.678477684517, 0, 1, clip=True)(hu).as_tensor()
    _, features = network.image_encoder(image[None, None], with_point=False, with_label=True)
    for block in network.class_head.image_post_mapping:  # Frozen, so it runs once.
        features = block(features)
    frozen, network.class_head.image_post_mapping = network.class_head.image_post_mapping, torch.nn.Identity()

    target = torch.from_numpy(np.stack([labels == 1, labels == 2])[:, None]).float()
    optimiser = torch.optim.Adam([network.class_head.class_embeddings.weight.requires_grad_()], lr=0.2)
    for _ in range(80):
        optimiser.zero_grad()
        DiceCELoss(sigmoid=True)(network.class_head(features, torch.tensor([[133], [1]]))[0], target).backward()
        optimiser.step()
    network.class_head.image_post_mapping = frozen
    torch.save({"model": network.state_dict()}, path)


def test_the_recipe_finds_and_measures_the_new_class(study):
    torch.manual_seed(0)
    fine_tune("tuned.pt")
    for seed in (1, 2):
        hu, labels, affine = case(seed)
        nib.save(nib.Nifti1Image(hu, affine), put(f"held_out/imagesTr/case_{seed}.nii.gz"))
        nib.save(nib.Nifti1Image(labels, affine), put(f"held_out/labelsTr/case_{seed}.nii.gz"))
    put("held_out/dataset.json", json.dumps({"labels": {"0": "background", "1": "graft", "2": "liver"}}).encode())
    put("classes.json", re.search(r"```json\n(.*?)```", PAGE, re.S)[1].encode())

    for line in re.findall(r"```sh\n\s*vista3d (.*)", PAGE):
        study.run("", *shlex.split(line), "--set", f"patch_size={SIZE}")
    rows = table("results/evaluation.csv")
    assert [(row["scan"], row["name"]) for row in rows] == [
        (f"case_{n}", k) for n in (1, 2) for k in ("liver", "graft")
    ]
    assert min(float(row["dice"]) for row in rows) > 0.7
    assert Path("results/evaluation.html").is_file()
