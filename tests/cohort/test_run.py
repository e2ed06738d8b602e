import csv
import shutil
import signal
import subprocess
import sys
import threading
import time
import weakref
from functools import partial

import numpy as np
import pytest
from vista3d_trt import Vista3dError
from vista3d_trt.scripts.runtime import reading
from vista3d_trt.scripts.segment.segmenter import Segmenter

from tests.networks import save_scan
from tests.verbs import BUNDLE, ENVIRONMENT, SHAPE, json_in, labels_in, save_weights, small_flags, small_model


@pytest.fixture
def scans(tmp_path):
    for seed, name in enumerate("abc"):
        (tmp_path / "in" / name).mkdir(parents=True)
        save_scan(tmp_path / "in" / name / "ct.nii.gz", SHAPE, seed=seed)
    return tmp_path / "in"


def run(scans, label_prompt=None, **overrides):
    small_model(scans.parent, **overrides).batch_infer_everything(input_dir=scans, label_prompt=label_prompt)
    return outcomes(scans)


def outcomes(scans):
    return [row["outcome"] for row in json_in(scans.parent / "out/summary.json")["scans"]]


def test_each_scan_gets_the_labels_of_a_single_run_and_a_row_in_the_summary(tmp_path, scans):
    (tmp_path / "list.json").write_text('{"training": [{"image": "c/ct.nii.gz", "fold": 0}, {"image": "a/ct.nii.gz"}]}')
    model = small_model(tmp_path)
    rows = json_in(model.batch_infer_everything(tmp_path / "list.json", scans))["scans"]
    assert [row["label_map"] for row in rows] == [str(tmp_path / "out" / name / "ct/ct_seg.nii.gz") for name in "ca"]
    for row in rows:
        assert np.array_equal(labels_in(row["label_map"]), model.infer(row["image"])[0])
        assert row["seconds"].keys() == {"read", "prepare", "windows", "restore", "write", "total"}


def test_a_bad_scan_is_reported_and_the_rest_go_on(tmp_path, scans):
    (scans / "b/ct.nii.gz").write_bytes(b"not a scan")
    with pytest.raises(Vista3dError, match="1 of 3 scans failed"):
        run(scans, outputs="statistics")
    assert outcomes(scans) == ["done", "failed", "done"]
    assert "b/ct.nii.gz" in json_in(tmp_path / "out/summary.json")["scans"][1]["error"]
    save_scan(scans / "b/ct.nii.gz", SHAPE)
    assert run(scans, outputs="statistics") == ["skipped", "done", "skipped"]
    with (tmp_path / "out/statistics.csv").open(encoding="utf-8-sig") as table:
        assert len(list(csv.DictReader(table))) == 3 * 117


def test_a_rerun_redoes_only_what_changed_or_is_not_whole(tmp_path, scans):
    assert run(scans) == ["done"] * 3
    shutil.copy(scans / "c/ct.nii.gz", tmp_path / "copy").replace(scans / "c/ct.nii.gz")
    assert run(scans) == ["skipped"] * 3
    save_scan(scans / "a/ct.nii.gz", SHAPE, seed=9)
    (tmp_path / "out/b/ct/ct_seg.nii.gz").write_bytes(b"cut")
    assert run(scans) == ["done", "done", "skipped"]
    (tmp_path / "out/a/ct/ct_seg.json").unlink()
    (tmp_path / "out/c/ct/ct_seg.json").write_text('{"format_ver')
    assert run(scans) == ["done", "skipped", "done"]


@pytest.mark.parametrize(
    "change",
    [{"overlap": 0.5}, {"label_prompt": "liver"}, {"outputs": "itksnap"}, {"transforms_infer#transforms#2#a_max": 0}],
)
def test_other_settings_redo_the_cohort(scans, change):
    run(scans)
    assert run(scans, **change) == ["done"] * 3
    assert run(scans, **change) == ["skipped"] * 3


def test_other_weights_under_the_same_name_redo_the_cohort(tmp_path, scans):
    run(scans)
    save_weights(tmp_path / "new.pt", seed=1).replace(tmp_path / "small.pt")
    assert run(scans) == ["done"] * 3


def test_ctrl_c_keeps_what_is_finished_and_a_rerun_does_the_rest(tmp_path, scans, monkeypatch, request):
    # A process that was started in the background ignores Ctrl-C.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(partial(signal.signal, signal.SIGINT, before))
    label, first = Segmenter.label, threading.Lock()

    def interrupted(self, *arguments, progress, **options):
        if not first.acquire(blocking=False):
            progress(0, 1)  # A scan that comes after the interrupt ends here.
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            while True:
                progress(0, 1)
                time.sleep(0.01)
        return label(self, *arguments, progress=progress, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Segmenter, "label", interrupted)
        run(scans)
    before = outcomes(scans)
    assert sorted(before) == ["done", "not run", "not run"]
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"abc"[before.index("done")], "summary.json"}
    assert run(scans) == ["skipped" if outcome == "done" else "done" for outcome in before]


def test_only_a_few_scans_are_in_memory_at_once(scans, monkeypatch):
    for index in range(13):
        shutil.copy(scans / "a/ct.nii.gz", scans / f"{index}.nii.gz")
    seen, counts = [], []
    read_volume = reading.read_volume

    def counting(*arguments, **options):
        volume = read_volume(*arguments, **options)
        seen.append(weakref.ref(volume.voxels))
        counts.append(sum(voxels() is not None for voxels in seen))
        return volume

    monkeypatch.setattr(reading, "read_volume", counting)
    assert run(scans) == ["done"] * 16
    assert max(counts) <= 8


def test_two_ranks_share_the_list_and_a_failure_in_one_does_not_stop_the_other(tmp_path, scans):
    (scans / "0.nii.gz").write_bytes(b"not a scan")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--rdzv_backend=c10d"]
    torchrun += ["--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1", "-m", "scripts.infer"]
    words = [*small_flags(tmp_path), "-", "batch_infer_everything", "--input_dir", str(scans)]
    environment = ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run([*torchrun, *words], cwd=BUNDLE, env=environment, capture_output=True, text=True)
    assert done.returncode != 0
    assert outcomes(scans) == ["failed", "done", "done", "done"], done.stderr
    assert len(json_in(tmp_path / "out/summary.json")["backends"]) == 2
    assert [done.stdout.count(f"out/{name}/ct/ct_seg.nii.gz") for name in "abc"] == [1, 1, 1]
