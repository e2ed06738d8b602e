"""Uploads that 87bddeb read otherwise than this release does, in a data folder of format 1 that is written here."""

import json

import numpy as np
import pytest
from vista3d_trt import Vista3d
from vista3d_trt.scripts.server.runs import encode_runs

from tests.server.running import nifti_in, serving, until
from tests.verbs import small_settings
from tests.volumes.scans import AFFINE, HU, save_dicom, save_nifti
from tests.volumes.studies import new_series, slices_at, zipped

STEP = 2.5
STRIPED = HU + np.arange(18, dtype=np.int16) % 2 * 5
TWO = [{"number": 2, "description": "", "summary": "CT"}] * 2


def acquisition(number, planes, values=HU):
    return slices_at(STEP * np.array(planes), values[..., planes], AcquisitionNumber=number)


def moved(planes):
    affine = AFFINE.copy()
    affine[:, 3] = AFFINE @ [0, 0, planes, 1]
    return affine


def store(data, name, voxels, affine=AFFINE, images=None, **facts):
    """A scan whose labels are its voxels above 20 HU. Without `images`, the caller writes upload.nii.gz."""
    folder = data / "scans" / name
    (folder / "history").mkdir(parents=True)
    if images:
        zipped(save_dicom(data.parent / name, images), folder / "upload.zip")
    facts |= {"name": name, "ctmr": False, "created": 1, "upload": "upload.zip" if images else "upload.nii.gz"}
    if voxels is not None:
        facts |= {"shape": voxels.shape, "affine": affine.tolist(), "dicom": bool(images), "warnings": []}
        step = {"number": 1, "names": [[1, "liver"]], "warnings": [], "clicks": None}
        runs = encode_runs((voxels > 20).astype(np.uint8).ravel("F"), 0, voxels.size)
        (folder / "history/1.step").write_bytes(json.dumps(step).encode() + b"\n" + runs)
        (folder / "history/index.json").write_text('{"steps": [1], "done": 1, "revision": 1, "clicked": true}')
    (folder / "scan.json").write_text(json.dumps(facts))
    return folder


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uploads")
    data = folder / "data"

    def striped():
        return new_series(acquisition(1, range(0, 18, 2), STRIPED) + acquisition(2, range(1, 18, 2), STRIPED))

    def halves():
        return new_series(acquisition(1, range(10)) + acquisition(2, range(9, 18)))

    store(data, "striped", STRIPED, images=striped())
    store(data, "upper", HU[..., 9:], moved(9), halves(), choices=TWO, choice=1)
    store(data, "lower", HU[..., :10], images=halves(), series="2a")
    store(
        data, "beside", HU + 9, images=striped() + slices_at(STEP * np.arange(18), HU + 9, SeriesNumber=3), series="3"
    )
    store(data, "unchosen", None, images=halves(), choices=TWO)
    store(data, "resampled", HU[..., [*range(9), *range(8, 18)]], images=acquisition(1, range(18)))
    swapped = np.diag([-1.0, 1, 1, 1])
    save_nifti(store(data, "sform", HU, swapped) / "upload.nii.gz", qform_code=0, pixdim=np.ones(8))
    (data / "format.json").write_text('{"format_version": 1}')
    return Vista3d(**small_settings(folder)), data


@pytest.mark.parametrize("start", ["first", "second"])
def test_each_scan_opens_with_its_labels_on_their_voxels(stored, start):
    expected = {
        "striped": (STRIPED, "mixed the slices of several passes"),
        "upper": (HU[..., 9:], "came in two parts"),
        "lower": (HU[..., :10], "came in two parts"),
        "beside": (HU + 9, None),
        "resampled": (HU[..., [*range(9), *range(8, 18)]], "another number of slices"),
        "sform": (HU, "left and right swapped"),
    }
    with serving(*stored) as http:
        for name, (voxels, warning) in expected.items():
            described = http.get(f"/api/scans/{name}").json()["warnings"]
            download = http.get(f"/api/scans/{name}/download").raise_for_status()
            assert np.array_equal(nifti_in(download.content), voxels > 20), name
            assert http.get(f"/api/scans/{name}/image").content[352:] == voxels.astype(np.int16).tobytes("F"), name
            for warnings in (described, json.loads(download.headers["X-Warnings"])):
                assert warning in " ".join(warnings) if warning else not warnings, name


def test_a_striped_volume_is_not_segmented_again(stored):
    with serving(*stored) as http:
        http.post("/api/scans/striped/segmentation", json={}).raise_for_status()
        assert "mixes the slices" in until(lambda: http.get("/api/scans/striped").json()["progress"]["error"])
        assert np.array_equal(nifti_in(http.get("/api/scans/striped/download").content), STRIPED > 20)


def test_a_scan_whose_series_was_never_chosen_offers_this_releases_volumes(stored):
    with serving(*stored) as http:
        assert len(http.get("/api/scans/unchosen").json()["choices"]) == 1
        assert http.put("/api/scans/unchosen/series", json={"index": 0}).json()["shape"] == list(HU.shape)
