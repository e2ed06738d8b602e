"""Windows that start while the file is still being read. On a CPU that gains nothing, so the tests switch it on."""

import gzip
import time

import nibabel as nib
import numpy as np
import pytest
from vista3d_trt import InputError, Vista3d
from vista3d_trt.scripts.network.runner import FeatureRunner
from vista3d_trt.scripts.remote import connection, wire
from vista3d_trt.scripts.segment import resample
from vista3d_trt.scripts.segment.segmenter import Segmenter
from vista3d_trt.scripts.server import head_start
from vista3d_trt.scripts.volumes import nifti, parallel_gzip, read

from tests.networks import smooth_noise
from tests.server.running import serving, until
from tests.verbs import small_settings

CLASSES = [1, 3, 4, 6]
PLAIN = np.diag([-1.2, 1.4, 1.3, 1])


def save(path, shape=(24, 18, 48), affine=PLAIN, seed=0, dtype=np.int16, scaling=(1, 0), change=lambda hu: hu):
    hu = change((smooth_noise(shape, seed) * 2400 - 1200).numpy())
    image = nib.Nifti1Image(((hu - scaling[1]) / scaling[0]).astype(dtype), affine)
    image.header.set_slope_inter(*scaling)
    nib.save(image, path)
    return path


@pytest.fixture
def events(monkeypatch):
    """A "w" for each window, and a "|" when a file has been read and its checksum has passed."""
    log, features, to_volume = [], FeatureRunner.features, read.to_volume
    monkeypatch.setattr(FeatureRunner, "features", lambda *args: log.append("w") or features(*args))
    monkeypatch.setattr(read, "to_volume", lambda *args, **options: log.append("|") or to_volume(*args, **options))
    monkeypatch.setattr(nifti, "_REPORT_BYTES", 1)
    monkeypatch.setattr(resample, "SLAB_VOXELS", 3000)
    return log


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def model(request, tmp_path, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(Segmenter, "can_start_early", True)
    settings = {"device": request.param, "patch_size": 16, "overlap": 0.25, "check_hu": False}
    model = Vista3d(**small_settings(tmp_path) | settings)
    model.segment(save(tmp_path / "first.nii", (16, 16, 16)), CLASSES)
    return model


def run_both_ways(model, path, events):
    """The windows before and after the end of the reading, and how many an ordinary run has."""
    events.clear()
    expected = model.open(path).segment(CLASSES).labels
    ordinary, steps = events.count("w"), []
    events.clear()
    result = model.segment(path, CLASSES, progress=lambda done, _: steps.append(done))
    assert np.array_equal(result.labels, expected) and len(np.unique(expected)) > 1
    assert steps == list(range(1, ordinary + 1))
    return *map(len, "".join(events).split("|")), ordinary


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shape": (60, 18, 36)},
        {"shape": (10, 18, 48)},
        {"dtype": np.uint16, "scaling": (1, -1200)},
        {"scaling": (0.37, 12.5)},
        {"dtype": np.float32, "affine": PLAIN[:, [1, 0, 2, 3]]},
    ],
    ids=["plain", "widest across", "narrow", "unsigned", "scaled", "axes swapped"],
)
def test_the_first_windows_run_during_the_reading_and_only_once(model, events, tmp_path, options):
    before, after, ordinary = run_both_ways(model, save(tmp_path / "ct.nii.gz", **options), events)
    assert before > 0 and before + after == ordinary


def test_so_they_do_with_parallel_inflating(model, events, tmp_path, monkeypatch):
    monkeypatch.setattr(parallel_gzip, "MIN_FILE_BYTES", 0)
    monkeypatch.setattr(parallel_gzip, "MIN_CORES", 1)
    before, after, ordinary = run_both_ways(model, save(tmp_path / "ct.nii.gz"), events)
    assert before > 0 and before + after == ordinary


def test_so_they_do_on_a_server_while_the_voxels_arrive(model, events, tmp_path, monkeypatch):
    path = save(tmp_path / "ct.nii.gz")
    expected = model.open(path).segment(CLASSES).labels
    ordinary = events.count("w")

    def slowly(message, **options):
        *pieces, last = wire.encode(message)
        for piece in pieces:
            yield piece
            time.sleep(0.01)
        until(lambda: "w" in events)
        yield last

    monkeypatch.setattr(wire, "SLAB_BYTES", 2048)
    monkeypatch.setattr(head_start, "_STEP_BYTES", 1)
    monkeypatch.setattr(connection, "encode", slowly)
    with serving(model, tmp_path / "data") as client:
        events.clear()
        labels = Vista3d(server=client.server.url, check_hu=False).segment(path, CLASSES).labels
    assert np.array_equal(labels, expected) and events.count("w") == ordinary


@pytest.mark.parametrize(
    "options", [{"affine": PLAIN * [1, 1, -1, 1]}, {"shape": (24, 18, 12)}], ids=["flipped", "short"]
)
def test_none_start_if_the_first_window_needs_the_files_end(model, events, tmp_path, options):
    assert run_both_ways(model, save(tmp_path / "ct.nii.gz", **options), events)[0] == 0


def test_windows_on_values_that_the_reader_then_mends_run_again(model, events, tmp_path):
    path = save(tmp_path / "ct.nii.gz", dtype=np.float32, change=lambda hu: np.where(hu > 600, np.inf, hu))
    before, after, ordinary = run_both_ways(model, path, events)
    assert before > 0 and after == ordinary


def test_a_failed_checksum_gives_no_result_and_its_windows_reach_no_other_scan(model, events, tmp_path):
    other = model.open(save(tmp_path / "other.nii.gz", seed=1))
    expected = other.segment(CLASSES).labels
    damaged = bytearray(gzip.compress(save(tmp_path / "ct.nii").read_bytes()))
    damaged[-8] ^= 1
    (tmp_path / "damaged.nii.gz").write_bytes(damaged)
    events.clear()
    with pytest.raises(InputError, match="damaged"):
        model.segment(tmp_path / "damaged.nii.gz", CLASSES)
    assert set(events) == {"w"}
    assert np.array_equal(other.segment(CLASSES).labels, expected)
