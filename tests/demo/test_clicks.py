import numpy as np
from vista3d_trt.scripts.demo.clicks import save_with_clicks
from vista3d_trt.scripts.demo.phantom import make_phantom

from tests.verbs import demo_model


def test_the_fitted_head_takes_and_removes_the_clicked_organ(tmp_path):
    hu, truth, affine = make_phantom(0)
    model = demo_model(patch_size=64, **{"infer#ckpt_name": save_with_clicks(tmp_path / "demo.pt")})
    scan, kidney = model.open(hu, affine=affine), truth == 14
    middle = np.argwhere(kidney).mean(axis=0).round()
    found = scan.click([middle]).labels > 0
    assert 2 * (found & kidney).sum() / (found.sum() + kidney.sum()) > 0.85
    mistaken = np.where(kidney, 1, truth)
    assert np.array_equal(scan.click([], [middle], "liver", mistaken).labels, np.where(kidney, 0, truth))
