"""We touch only what we wrote."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from vista3d_trt import InferClass, Vista3d
from vista3d_trt.scripts.outputs import itksnap
from vista3d_trt.scripts.outputs.record_file import is_whole, read_record

from tests.study import files, put, record, table

ALL = "--outputs masks,slicer,itksnap,statistics,preview"


def whole(path):
    return is_whole(read_record(Path(path)), Path(path).parent)


def test_the_users_own_files_are_left_alone_or_kept_under_a_new_name(study):
    study.scan("case.nii.gz")
    for name in ("case_seg.nii.gz", "case.seg.nrrd", "case_masks/liver.nii.gz"):
        put(f"prediction/case/{name}", name.encode())
    study.run("segment case.nii.gz")
    found = files("prediction/case")
    assert found["case_seg.kept-1.nii.gz"] == b"case_seg.nii.gz"
    assert [found[name] for name in ("case.seg.nrrd", "case_masks/liver.nii.gz")] == [
        b"case.seg.nrrd",
        b"case_masks/liver.nii.gz",
    ]
    assert "kept as case_seg.kept-1.nii.gz" in study.err

    study.run("segment case.nii.gz --outputs slicer")
    assert files("prediction/case")["case.kept-1.seg.nrrd"] == b"case.seg.nrrd"


@pytest.mark.parametrize("name", ["ct_masks", "ct_seg.nii.gz/notes", "ct_seg.json/notes"])
def test_a_file_where_a_folder_goes_is_kept_and_so_is_the_reverse(study, name):
    study.scan("ct.nii.gz")
    put(f"prediction/ct/{name}", b"mine")
    study.run("segment ct.nii.gz --outputs masks")
    assert b"mine" in files().values() and whole("prediction/ct/ct_seg.json")


def test_a_click_keeps_the_map_of_all_organs_with_its_record(study):
    model = InferClass(**study.settings)
    everything = model.infer_everything(study.scan("ct.nii.gz")).read_bytes()
    model.infer("ct.nii.gz", [[5, 5, 5]], [1], save_mask=True)
    assert files()["ct/ct_seg.kept-1.nii.gz"] == everything
    assert len(record("prediction/ct/ct_seg.kept-1.json")["settings"]["classes"]) == 117
    assert whole("prediction/ct/ct_seg.kept-1.json")


def test_the_result_of_another_scan_of_the_same_name_is_kept_whole(study):
    study.run(f"segment {study.scan('siteA/ct.nii.gz')} {ALL}")
    first = files()
    study.run(f"segment {study.scan('siteB/ct.nii.gz', seed=1)}")
    kept = {name.replace(".kept-1", ""): content for name, content in files().items() if ".kept-1" in name}
    assert kept.pop("ct/ct_seg.json") != first.pop("ct/ct_seg.json")
    assert kept == first and whole("prediction/ct/ct_seg.kept-1.json")
    assert "siteA" in record("prediction/ct/ct_seg.kept-1.json")["input"]["path"]
    assert "It is kept as ct_seg.kept-1.nii.gz" in study.err


def test_a_rerun_replaces_its_own_result_without_a_word_and_marks_what_it_does_not_renew(study):
    study.run(f"segment {study.scan('ct.nii.gz')} --outputs itksnap,preview")
    put("prediction/ct/ct_preview.png.outdated", b"mine")
    study.run("segment ct.nii.gz --outputs itksnap --set overlap=0.5")
    assert "warning" not in study.err
    found = files("prediction/ct")
    assert found.pop("ct_preview.png.outdated") == b"mine"
    assert set(found) == {"ct_seg.nii.gz", "ct_seg.json", "ct_itksnap.txt", "ct_preview.png.2.outdated"}


def test_an_edit_that_keeps_the_size_and_the_time_makes_the_file_the_users(study):
    study.scan("in/ct.nii.gz")
    study.run("segment in --set output_ext=.nii")
    label_map = Path("prediction/ct/ct_seg.nii")
    before, edited = label_map.stat(), label_map.read_bytes()[:-1] + b"\xff"
    label_map.write_bytes(edited)
    os.utime(label_map, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert study.outcomes("in --set output_ext=.nii") == {"in/ct.nii.gz": "done"}
    assert files()["ct/ct_seg.kept-1.nii"] == edited


@pytest.mark.parametrize("content", [b'{"reader": "A",}', b'{"format_version": 1, "reader": "A"}', b"", b"[]"])
def test_somebody_elses_json_is_kept(study, content):
    put("prediction/case/case_seg.json", content)
    study.run(f"segment {study.scan('case.nii.gz')}")
    assert files()["case/case_seg.kept-1.json"] == content


def test_a_record_with_a_note_in_it_is_the_users(study):
    study.run(f"segment {study.scan('ct.nii.gz')}")
    noted = put("prediction/ct/ct_seg.json", json.dumps(record("prediction/ct/ct_seg.json") | {"checked": 1}).encode())
    content = noted.read_bytes()
    study.run("segment ct.nii.gz")
    assert files()["ct/ct_seg.kept-1.json"] == content


def test_two_postfixes_keep_their_own_statistics_and_tables(study):
    study.scan("in/ct.nii.gz")
    first, second = "in --classes liver --outputs statistics", "in --classes spleen --set output_postfix=b"
    study.outcomes(first)
    before = files("prediction/ct")
    study.outcomes(second)
    assert before.items() <= files("prediction/ct").items()

    study.outcomes(f"{second} --outputs statistics")
    assert [row["name"] for row in table("prediction/statistics.csv")] == ["spleen"]
    for line, name in ((first, "liver"), (f"{second} --outputs statistics", "spleen")):
        assert study.outcomes(line) == {"in/ct.nii.gz": "skipped"}
        assert [row["name"] for row in table("prediction/statistics.csv")] == [name]


def test_the_users_summary_and_table_are_kept(study):
    study.scan("in/ct.nii.gz")
    for name in ("summary.json", "statistics.csv", "report.html"):
        put(f"prediction/{name}", name.encode())
    study.run("segment in --outputs report")
    assert all(
        files()[name.replace(".", ".kept-1.")] == name.encode()
        for name in ("summary.json", "statistics.csv", "report.html")
    )


def test_a_copied_result_is_still_ours(study):
    study.run(f"segment {study.scan('ct.nii.gz')}")
    shutil.copytree("prediction", "copy", copy_function=shutil.copy)
    study.run("segment ct.nii.gz -o copy")
    assert set(files("copy")) == {"ct/ct_seg.nii.gz", "ct/ct_seg.json"}


def test_a_writer_that_fails_leaves_the_earlier_result_as_it_was(study, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    study.run(f"segment {study.scan('ct.nii.gz')}")
    before = files()
    monkeypatch.setattr(itksnap, "replacing", full_disk)
    study.run("segment ct.nii.gz --classes liver,spleen,aorta --outputs itksnap", status=1)
    assert files() == before and "No space left" in study.err


def test_threads_that_save_to_one_place_lose_nothing(study):
    scan = Vista3d(**study.settings).open(study.scan("ct.nii.gz"))
    results = [scan.segment([class_id]) for class_id in (1, 3, 4, 6)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda result: result.save("out", ["statistics"]), results))
    records = list(Path("out/ct").glob("ct_seg*.json"))
    assert sorted(record(path)["settings"]["classes"] for path in records) == [[1], [3], [4], [6]]
    assert all(map(whole, records))
