"""`server/data` is a data folder that 87bddeb wrote, with the seeded small model.

`server/replies.json` has what that server said of it, by route. In `server/labels.npz`, `corrected` has one scan's
labels after a segmentation and after each of four clicks, the last of which was undone. `dicom` has another scan's.
"""

import numpy as np
import pytest
from vista3d_trt import Vista3d

from tests.release.data_folder import STORED, copy_data_folder
from tests.server.running import nifti_in, segment, serving
from tests.verbs import json_in, small_settings

REPLIES = json_in(STORED / "replies.json")
CORRECTED, DICOM, DATASTORE, SESSION = REPLIES


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with serving(Vista3d(**small_settings(folder)), copy_data_folder(folder / "data")) as client:
        yield client


def downloaded(http, address):
    return nifti_in(http.get(f"{address}/download").raise_for_status().content)


def test_the_pages_scans_have_their_labels_and_every_step(http):
    expected = np.load(STORED / "labels.npz")
    assert np.array_equal(downloaded(http, DICOM), expected["dicom"])
    assert np.array_equal(downloaded(http, CORRECTED), expected["corrected"][3])
    names = [{each["name"] for each in scan["structures"]} for scan in (http.get(CORRECTED).json(), REPLIES[CORRECTED])]
    assert names[0] == names[1]
    http.post(f"{CORRECTED}/redo").raise_for_status()
    for labels in expected["corrected"][::-1]:
        assert np.array_equal(downloaded(http, CORRECTED), labels)
        http.post(f"{CORRECTED}/undo").raise_for_status()


def test_old_corrections_are_kept_by_a_segmentation_and_can_be_edited_further(http):
    while http.get(CORRECTED).json()["can_redo"]:
        http.post(f"{CORRECTED}/redo").raise_for_status()
    before = downloaded(http, CORRECTED)
    clicked = [each["id"] for each in http.get(CORRECTED).json()["structures"] if each["corrected"]]
    after = segment(http, CORRECTED)
    assert clicked == [1, 3, 200] and all((after == class_id)[before == class_id].all() for class_id in clicked)
    http.delete(f"{CORRECTED}/structures/200").raise_for_status()
    assert 200 in before and 200 not in downloaded(http, CORRECTED)


def test_slicers_images_labels_and_session_are_there(http, tmp_path):
    assert http.get(SESSION).json() == REPLIES[SESSION]
    objects = http.get(DATASTORE).json()["objects"]
    assert objects.keys() == REPLIES[DATASTORE]["objects"].keys()
    for facts_file in copy_data_folder(tmp_path / "data").glob("scans/*/scan.json"):
        if image := json_in(facts_file).get("image"):
            assert objects[image]["labels"] == REPLIES[DATASTORE]["objects"][image]["labels"]
            upload = facts_file.with_name("upload.nii.gz")
            assert http.get("/datastore/image", params={"image": image}).content == upload.read_bytes()
            for label in facts_file.parent.glob("labels/*.nii.gz"):
                assert http.get("/datastore/label", params={"label": image}).content == label.read_bytes()
