"""Scans, lists and results behind URLs, in fsspec's own in-memory storage. `isolated_cloud.py` has the real S3."""

import json
import pickle
import shutil
import sys
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from vista3d_trt import InferClass, Vista3d, Vista3dError
from vista3d_trt.scripts.common.urls import parse_url

from tests.cohort.studies import SMALL, save_series
from tests.study import files, put, record
from tests.volumes.scans import save_nrrd

OPTIONS = "--classes liver,spleen --outputs statistics,masks"


class Bucket:
    def __init__(self, monkeypatch):
        self.storage = fsspec.filesystem("memory")
        self.changes, self.reads, self.changes_left = [], [], None
        for name in ("cat_file", "get_file"):
            monkeypatch.setattr(MemoryFileSystem, name, self._noted(name, self.reads, 0))
        for name, position in (("put_file", 1), ("pipe_file", 0), ("rm_file", 0)):
            monkeypatch.setattr(MemoryFileSystem, name, self._noted(name, self.changes, position))

    def _noted(self, name, notes, position):
        real = getattr(MemoryFileSystem, name)

        def noted(storage, *arguments, **options):
            if notes is self.changes and self.changes_left is not None:
                self.changes_left -= 1
                if self.changes_left < 0:
                    raise ConnectionError("The connection was lost")
            notes.append(arguments[position].removeprefix("memory://bucket/"))
            return real(storage, *arguments, **options)

        return noted

    def put(self, name, content):
        self.storage.pipe_file(f"/bucket/{name}", content)

    def upload(self, folder):
        for name, content in files(folder).items():
            self.put(f"{folder}/{name}", content)

    def files(self, folder="out"):
        start = f"/bucket/{folder}/"
        return {name.removeprefix(start): self.storage.store[name].getvalue() for name in self.storage.find(start)}


@pytest.fixture
def bucket(study, monkeypatch):
    yield (bucket := Bucket(monkeypatch))
    bucket.storage.store.clear()


def outcomes(study, line, status=0):
    return [row["outcome"] for row in json.loads(study.run(f"segment {line} --json", status=status))["scans"]]


def test_a_bucket_gives_the_results_of_a_folder_and_a_rerun_downloads_no_scan(study, bucket):
    study.scan("in/a b#1?x=1.nii.gz"), study.scan("in/site/b.nii", seed=1), put("in/notes.txt", b"text")
    save_nrrd(Path("in/c.nhdr"), SMALL, compress=False)
    save_series("in/P1", "A"), save_series("in/P1", "A", 3, mark=1)
    shutil.make_archive("in/P2", "zip", save_series("loose", "B", mark=2))
    bucket.upload("in")
    study.run(f"segment in {OPTIONS}")
    line = f"memory://bucket/in -o memory://bucket/out {OPTIONS}"
    assert outcomes(study, line) == ["done"] * 6
    assert "/vista3d-" not in study.err + study.out

    local, remote = files(), bucket.files()
    assert remote.keys() == local.keys()
    for name, content in remote.items():
        if name.endswith("_seg.json"):
            made, expected = json.loads(content)["input"], json.loads(local[name])["input"]
            assert made["sha256"] == expected["sha256"] and made["path"].startswith("memory://bucket/in/")
        elif name.endswith((".nii.gz", "statistics.csv", "statistics.json")):
            as_local = content.replace(b"memory://bucket", str(study.folder).encode())
            assert as_local == local[name], name

    bucket.reads.clear()
    assert outcomes(study, line) == ["skipped"] * 6
    assert {name for name in bucket.reads if not name.endswith((".json", ".json.gz", ".csv"))} == {"in/c.nhdr"}
    assert bucket.files().keys() == local.keys()


def test_lists_globs_and_single_scans_may_be_urls_and_mix_with_paths(study, bucket):
    study.scan("in/a_ct.nii"), study.scan("in/b.nii", seed=1), bucket.upload("in")
    bucket.put("lists/list.csv", b"image\n../in/a_ct.nii\nmemory://bucket/in/absent.nii\n")
    assert outcomes(study, "memory://bucket/lists/list.csv --dry-run", status=1) == ["to do", "failed"]
    assert outcomes(study, "memory://bucket/in --glob *_ct.nii -o globbed") == ["done"]
    put("list.txt", b"in/b.nii\nmemory://bucket/in/b.nii\n")
    study.run("segment list.txt -o mixed")
    assert files("mixed")["in/b/b_seg.nii.gz"] == files("mixed")["memory/bucket/in/b/b_seg.nii.gz"]
    printed = study.run("segment memory://bucket/in/b.nii -o memory://bucket/out")
    assert printed.split() == ["memory://bucket/out/b/b_seg.nii.gz"] and len(bucket.files()) == 2
    model = InferClass(**study.settings, infer={"output_path": "memory://bucket/batch"})
    summary = model.batch_infer_everything(input_dir="memory://bucket/in")
    assert str(summary) == "memory://bucket/batch/summary.json" and len(json.loads(summary.read_bytes())["scans"]) == 2
    study.run(f"segment file://{study.folder}/in/b.nii -o file://{study.folder}/plain")
    assert record("plain/b/b_seg.json")["input"]["path"] == f"{study.folder}/in/b.nii"


def test_a_scan_that_went_bad_is_named_by_its_url_and_loses_its_old_result(study, bucket):
    study.scan("in/a.nii"), study.scan("in/b.nii", seed=1), bucket.upload("in")
    line = f"memory://bucket/in -o memory://bucket/out {OPTIONS}"
    outcomes(study, line)
    bucket.put("in/a.nii", b"cut short")
    assert outcomes(study, line, status=1) == ["failed", "skipped"]
    assert "memory://bucket/in/a.nii is" in study.err and "/vista3d-" not in study.err
    assert all(".kept-1" in name for name in bucket.files("out/a"))
    assert b"a.nii" not in bucket.files()["statistics.csv"]


@pytest.mark.parametrize("separate", ["true", "false"])
def test_wherever_the_connection_is_lost_no_users_byte_is_lost_and_no_record_is_untrue(study, bucket, separate):
    study.scan("in/a.nii")
    line = f"segment in -o memory://bucket/out --set separate_folder={separate} --outputs statistics --classes"
    study.run(f"{line} liver")
    folder = "out/a" if separate == "true" else "out"
    old_map = bucket.files(folder)["a_seg.nii.gz"]
    bucket.put(f"{folder}/a_statistics.csv", b"edited by the user")
    start = dict(bucket.storage.store)

    for allowed in range(2, 40):
        bucket.storage.store.clear(), bucket.storage.store.update(start)
        bucket.changes_left = allowed
        status = study.bare(*line.split(), "spleen", "--config", "small.json")
        now = bucket.files(folder)
        assert {b"edited by the user", old_map} <= set(now.values())
        for name in ("a_seg.json", "a_seg.kept-1.json"):
            listed = json.loads(now[name])["files"] if name in now else {}
            assert all(now[file].startswith(b"edited") or len(now[file]) == size for file, size in listed.items())
        if status == 0:
            break
        assert "The connection was lost" in study.err
    assert status == 0 and allowed > 10
    assert [name for name in bucket.changes if name.startswith(f"{folder}/a_")][-1].endswith("a_seg.json")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("segment in -o s4://bucket/out", "s4:// is no known kind of object storage"),
        ("segment in -o gs://bucket/out", "gs:// needs a package that is not installed"),
        ("segment gs://bucket/in", "gcsfs"),
        ("segment in -o memory://", "names no bucket"),
        ("segment memory://key:SECRET@bucket/in", "password"),
        ("segment memory://key:a@b/SECRET@bucket/in", "The URL memory://bucket/in was"),
        ("segment memory://bucket/12:30/a@b.nii", "does not exist"),
        ("segment in -o memory://bucket/out?signature=SECRET", "password or a query"),
        ("segment list.txt", "password"),
        ("segment in --weights memory://key:SECRET@bucket/model.pt", "a local path"),
        ("segment memory://bucket/absent", "does not exist"),
        ("click in/a.nii --inside 1,1,1 -o memory://bucket/out", "only `segment` and cohorts"),
        ("export memory://bucket/a.nii in/a.nii --outputs masks", "only `segment` and cohorts"),
    ],
)
def test_a_url_that_cannot_be_served_is_refused_and_never_becomes_a_folder(study, monkeypatch, line, message):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    study.scan("in/a.nii"), put("list.txt", b"memory://key:SECRET@bucket/a.nii")
    before = set(Path().iterdir())
    assert study.bare(*line.split(), "--config", "small.json") in (1, 2)
    assert message in study.err and "SECRET" not in study.err + study.out
    assert set(Path().iterdir()) == before


def test_python_calls_that_write_only_local_files_refuse_a_url(study):
    study.scan("a.nii")
    with pytest.raises(Vista3dError, match="only `segment` and cohorts"):
        InferClass(**study.settings, infer={"output_path": "memory://bucket/out"}).infer_everything("a.nii")
    with pytest.raises(Vista3dError, match="only `segment` and cohorts"):
        Vista3d(**study.settings).segment("a.nii").save("memory://bucket/out")
    assert not list(Path().glob("memory*"))


def test_a_url_is_a_path_that_keeps_its_scheme():
    url = pickle.loads(pickle.dumps(parse_url("MEMORY:/bucket/x/../in/") / "a.nii"))
    assert (str(url), str(url.parent), url.name) == ("memory://bucket/in/a.nii", "memory://bucket/in", "a.nii")
    assert Path("out") / url.relative_to(url.parents[1]) == Path("out/in/a.nii")
