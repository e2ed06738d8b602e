import json
from pathlib import Path

import pytest
from vista3d_trt import Vista3dError
from vista3d_trt.scripts.cohort.lists import read_list

from tests.study import put

BOTH = [("a.nii.gz", None), ("größe 2/b", None)]


def read(tmp_path, name, text, encoding="utf-8"):
    (tmp_path / "größe 2/b").mkdir(parents=True)
    entries = read_list(put(tmp_path / name, text.encode(encoding)), tmp_path, "image")
    return [(entry.scan.relative_to(tmp_path).as_posix(), entry.left_out or entry.series) for entry in entries]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.txt", '\ufeff# The cohort\r\n a.nii.gz \r\n\r\n"größe 2\\b"\r\n'),
        ("list.csv", "a.nii.gz\ngröße 2/b"),
        ("list.csv", "\ufeffid,Path\r\n1,a.nii.gz\r\n,\r\n2, größe 2/b\r\n"),
        ("list.csv", "Cohort, 2024;;\n\nid;image;dose\n1;a.nii.gz;1,5\n2;größe 2/b;2,5\n"),
        ("list.csv", "id;image;dose, mGy\n1;a.nii.gz;1,5\n2;größe 2/b\n"),
        ("list.csv", 'id,"Image",notes; misc\n1,"a.nii.gz",x; y\n2,größe 2/b,\n'),
        ("list.tsv", "file\timage\nx\ta.nii.gz\ny\tgröße 2/b\n"),
        ("list.txt", '["a.nii.gz", "größe 2/b"]'),
    ],
)
def test_lists_as_people_save_them(tmp_path, name, text):
    assert read(tmp_path, name, text) == BOTH


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.csv", "image,series\na,3.0\nb,\nc,5.0 B30f"),
        (
            "list.json",
            '[{"image": "a", "series": 3.0}, {"image": "b", "series": NaN}, {"image": "c", "series": "5.0 B30f"}]',
        ),
    ],
)
def test_a_series_as_pandas_writes_it(tmp_path, name, text):
    assert read(tmp_path, name, text) == [("a", "3"), ("b", None), ("c", "5.0 B30f")]


def test_train_val_and_test_all_count_and_other_sections_are_accounted_for(tmp_path):
    content = {"train": ["a.nii.gz"], "val": ["b.nii.gz"], "test": ["c.nii.gz"], "file_ending": ".nii.gz"}
    content |= {"name": "liver", "folds": [{"held_out": ["d.nii.gz", "größe 2/b"]}]}
    entries = read(tmp_path, "list.json", json.dumps(content))
    assert [name for name, reason in entries if reason is None] == ["a.nii.gz", "b.nii.gz", "c.nii.gz"]
    assert [name for name, reason in entries if "under 'folds'" in str(reason)] == ["d.nii.gz", "größe 2/b"]
    assert len(entries) == 5


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("list.json", '{"test": ["a.nii"], "test": ["b.nii"]}', "'test' is given twice"),
        ("list.json", '[{"image": "a.nii", "image": "b.nii"}]', "'image' is given twice"),
        ("list.csv", "id,image\n1,a.nii\n2,\n", "row 3 has no image"),
        ("list.csv", "1,a.nii\n2,b.nii\n", "Head the one"),
        ("list.csv", "image,image\na.nii,b.nii\n", "two columns"),
        ("list.csv", "a.nii\nscan\nb.nii\n", "above the header"),
        ("list.csv", "image\n", "lists no scan"),
        ("list.txt", "größe.nii", "Save it as UTF-8"),
        ("list.txt", "a.nii".encode("utf-16-le").decode(), "Save it as UTF-8"),
        ("list.json", r'["\ud800.nii"]', "no path in this system's encoding"),
    ],
)
def test_a_list_that_could_lose_a_scan_is_refused(tmp_path, name, text, message):
    with pytest.raises(Vista3dError, match=message) as caught:
        read(tmp_path, name, text, "cp1252")
    assert str(Path(tmp_path, name)) in str(caught.value)
