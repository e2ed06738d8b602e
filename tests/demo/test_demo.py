import logging
import re

import nibabel as nib
import numpy as np
import torch
from PIL import Image
from vista3d_trt.scripts.common.paths import DEMO_CHECKPOINT
from vista3d_trt.scripts.config.load import load_settings
from vista3d_trt.scripts.demo import fit
from vista3d_trt.scripts.demo.phantom import ORGANS, make_phantom
from vista3d_trt.scripts.demo.run import dice_scores, run_demo
from vista3d_trt.scripts.network.weights import load_network
from vista3d_trt.scripts.segment.segmenter import Segmenter

from ..volumes.scans import volume_of


def round_to_fp16(network):
    """The CPU's own FP16 convolutions are very slow."""
    for module in network.modules():
        if not list(module.children()):
            module.register_forward_hook(lambda module, inputs, output: output.half().float())
    return network


def test_the_shipped_weights_segment_a_phantom_they_were_not_fitted_to_even_in_fp16():
    assert DEMO_CHECKPOINT.stat().st_size <= 1_500_000
    seed = max(fit.FITTED_SEEDS) + 1
    image, truth, affine = make_phantom(seed)
    settings = load_settings(None, {"trt": False}, demo=True).model
    segmenter = Segmenter(settings, round_to_fp16(load_network(settings.architecture, DEMO_CHECKPOINT)))
    labels = segmenter.label(segmenter.prepare(volume_of(None, image, affine)), list(ORGANS)).labels.numpy()
    scores = list(dice_scores(labels, truth).values())
    assert np.mean(scores) >= 0.94 and min(scores) >= 0.85


def test_the_report_is_about_the_labels_that_were_really_written(tmp_path, caplog):
    def find_only_the_liver(path, class_ids):
        scan, (image, truth, _) = nib.load(path), make_phantom(0)
        assert np.array_equal(scan.dataobj, image) and list(class_ids) == list(ORGANS)
        nib.save(nib.Nifti1Image(truth * (truth == 1), scan.affine), tmp_path / "labels.nii.gz")
        return tmp_path / "labels.nii.gz"

    with caplog.at_level(logging.INFO, "vista3d"):
        run_demo(find_only_the_liver, tmp_path)
    text = "\n".join(caplog.messages)
    assert re.search(r"liver +1\.000\n +spleen +0\.000", text)
    assert f"Mean Dice: {1 / len(ORGANS):.3f}" in text
    assert "demo model" in text and "infer_everything --image_file" in text
    assert Image.open(re.search("Overlay: (.*)", text)[1]).format == "PNG"


def test_fitting_changes_weights_that_the_product_can_load(tmp_path, monkeypatch):
    monkeypatch.setattr(fit, "FITTED_SEEDS", range(1000, 1001))
    torch.save(fit.fit(steps=2), tmp_path / "fitted.pt")
    network = load_network("vista3d_demo", tmp_path / "fitted.pt")
    assert network.image_encoder.encoder.conv_init.weight[0, 0, 0].abs().max() > 0
