"""The server with fine-tuned weights."""

import numpy as np
from vista3d_trt import Vista3d

from tests.server.running import segment, serving, upload
from tests.study import put
from tests.verbs import small_settings


def test_the_server_lists_and_segments_the_classes_of_the_table(tmp_path, scan):
    table = put(tmp_path / "classes.json", b'{"thymus": 28, "graft": 300}')
    model = Vista3d(**small_settings(tmp_path), class_table=table)
    with serving(model, tmp_path / "data") as http:
        info = http.get("/api/info").json()
        assert [(each["id"], each["name"]) for each in info["classes"]] == [(28, "thymus"), (300, "graft")]
        assert info["groups"] == {}
        labels = segment(http, upload(http, scan))
    assert labels.max() == 300 and np.array_equal(labels, model.segment(scan).labels)
