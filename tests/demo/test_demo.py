import re

import nibabel as nib
import numpy as np
from PIL import Image
from vista3d_trt.scripts.common.paths import DEMO_CHECKPOINT
from vista3d_trt.scripts.config.load import load_settings
from vista3d_trt.scripts.demo import fit, run
from vista3d_trt.scripts.demo.checkpoint import save_checkpoint
from vista3d_trt.scripts.demo.phantom import ORGANS, make_phantom
from vista3d_trt.scripts.demo.run import dice_scores
from vista3d_trt.scripts.network.weights import load_network
from vista3d_trt.scripts.segment.segmenter import Segmenter

from ..study import files, put
from ..volumes.scans import volume_of


def round_to_fp16(network):
    """The CPU's own FP16 convolutions are very slow."""
    for module in network.modules():
        if not list(module.children()):
            module.register_forward_hook(lambda module, inputs, output: output.half().float())


def test_the_shipped_weights_segment_a_phantom_they_were_not_fitted_to_even_in_fp16():
    assert DEMO_CHECKPOINT.stat().st_size <= 1_500_000
    seed = max(fit.FITTED_SEEDS) + 1
    image, truth, affine = make_phantom(seed)
    settings = load_settings(None, {"trt": False}, demo=True).model
    segmenter = Segmenter(settings, load_network(settings.architecture, DEMO_CHECKPOINT))
    round_to_fp16(segmenter.features._net)
    labels = segmenter.label(segmenter.prepare(volume_of(None, image, affine)), list(ORGANS)).labels.numpy()
    scores = list(dice_scores(labels, truth).values())
    assert np.mean(scores) >= 0.94 and min(scores) >= 0.85


def test_the_demo_reports_on_the_labels_that_were_really_written_and_spares_the_users_files(study, monkeypatch):
    def find_only_the_liver(_, job):
        scan, (image, truth, _) = nib.load(job.image), make_phantom(0)
        assert np.array_equal(scan.dataobj, image) and list(job.prompt.class_ids) == list(ORGANS)
        job.label_map.parent.mkdir(exist_ok=True)
        nib.save(nib.Nifti1Image(truth * (truth == 1), scan.affine), job.label_map)

    monkeypatch.setattr(run, "run_reported", find_only_the_liver)
    put("shown/demo_phantom.nii.gz", b"mine")
    for warnings in (1, 0):
        assert study.bare("demo", "-o", "shown") == 0
        assert study.err.count("warning:") == warnings
    assert re.search(r"liver +1\.000\n +spleen +0\.000", study.err)
    assert f"Mean Dice: {1 / len(ORGANS):.3f}" in study.err
    assert "demo model" in study.err and "vista3d segment" in study.err
    assert Image.open(study.out.splitlines()[1]).format == "PNG"
    assert files("shown")["demo_phantom.kept-1.nii.gz"] == b"mine"


def test_fitting_changes_weights_that_the_product_can_load(tmp_path, monkeypatch):
    monkeypatch.setattr(fit, "FITTED_SEEDS", range(1000, 1001))
    save_checkpoint(fit.fit(steps=2), tmp_path / "fitted.pt")
    network = load_network("vista3d_demo", tmp_path / "fitted.pt")
    assert network["image_encoder.encoder.conv_init.weight"][0, 0, 0].abs().max() > 0
