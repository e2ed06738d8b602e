"""`Vista3d(server=...)` and `--server`, against a real server in this process."""

import gc
import http.server
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from vista3d_trt import Cancelled, InputError, ResourceError, Vista3d
from vista3d_trt.scripts.common.paths import DEMO_CHECKPOINT
from vista3d_trt.scripts.remote import connection, wire
from vista3d_trt.scripts.remote.wire import Message, encode
from vista3d_trt.scripts.segment.segmenter import Segmenter
from vista3d_trt.scripts.server import held_scans

from tests.networks import save_scan
from tests.server.nginx import proxy
from tests.server.running import serving, until
from tests.study import put, record
from tests.verbs import SHAPE, save_weights, small_settings


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("remote")


@pytest.fixture(scope="module")
def local(folder):
    return Vista3d(**small_settings(folder))


@pytest.fixture(scope="module")
def server(local, folder):
    with serving(local, folder / "data", queue=1) as client:
        yield client


@pytest.fixture
def url(server):
    return server.server.url


@pytest.fixture(scope="module")
def path(folder):
    return save_scan(folder / "ct.nii.gz", SHAPE, np.diag([-1.5, 1.4, 1.2, 1]))


def same(first, second):
    ours, theirs = first.layers.arrays, second.layers.arrays
    assert (first.names, first.warnings, first.edited) == (second.names, second.warnings, second.edited)
    return ours.keys() == theirs.keys() and all(np.array_equal(ours[level], theirs[level]) for level in ours)


def test_layers_clicks_probabilities_and_progress_are_as_here(local, url, path):
    outcomes = []
    for model in (local, Vista3d(server=url)):
        steps, scan = [], model.open(path)
        whole = model.segment(path, ["liver", "hepatic tumor", "hepatic vessel"], progress=lambda *s: steps.append(s))  # noqa: B023
        first = scan.click([(4, 9, 4)], structure="liver", base=whole)
        second = scan.click([(4, 9, 4)], [(15, 6, 19)], "liver", whole)
        results = [whole, first, second, scan.click([(9, 9, 9)], (), "node", second), scan.click([(9, 9, 9)])]
        outcomes.append((results, steps, scan.probability("spleen"), model.backend))
    (ours, steps, chance, backend), (theirs, their_steps, their_chance, their_backend) = outcomes
    assert len(theirs[0].layers.maps) == 3 and all(map(same, ours, theirs))
    assert steps and (steps, backend) == (their_steps, their_backend) and np.array_equal(chance, their_chance)


def test_an_open_scan_is_sent_once_and_again_only_if_the_server_has_dropped_it(server, url, path, monkeypatch):
    sent, held = [], server.server.service.held
    monkeypatch.setattr(connection, "encode", lambda message, **o: sent.append(len(message.arrays)) or encode(message))
    gc.collect()
    until(lambda: not len(held))
    model = Vista3d(server=url)
    base = model.segment(path, "liver")
    assert (sent, len(held)) == ([1], 0)
    scan = model.open(path)
    results = [scan.click([(4, 9, 4)], (), "liver", base) for _ in range(2)]
    assert (sent, len(held)) == ([1, 1, 1, 0], 1)
    monkeypatch.setattr(held_scans, "IDLE_SECONDS", -1)
    held.expire()
    assert same(results[0], results[1]) and same(results[0], scan.click([(4, 9, 4)], (), "liver", base))
    assert sent[4:] == [0, 2]
    del scan
    until(lambda: not len(held))


def test_the_servers_class_table_is_used_and_another_is_refused(folder, path):
    table = put(folder / "classes.json", b'{"1": "tail", "300": "whisker"}')
    tuned = Vista3d(**small_settings(folder), class_table=table)
    with serving(tuned, folder / "tuned") as client:
        model = Vista3d(server=client.server.url)
        assert model.classes() == {1: "tail", 300: "whisker"}
        theirs, ours = model.segment(path), tuned.segment(path)
        assert same(theirs, ours) and theirs.labels.dtype == np.uint16
        assert theirs.describe()["settings"] == ours.describe()["settings"]
        assert Vista3d(server=client.server.url, class_table=table).classes() == model.classes()
        with pytest.raises(InputError, match="class_table"):
            Vista3d(server=client.server.url, class_table=put(folder / "other.json", b'{"1": "nose"}'))


@pytest.mark.parametrize(
    "setting",
    [
        {"overlap": 0.625},  # The default, but not the server's.
        {"patch_size": 32},
        {"resample_to_spacing": 2},
        {"trt": True},
        {"device": "cuda"},
        {"cpu_precision": "bf16"},
        {"pipeline": "zoo"},
        {"engine_cache": "engines"},
        {"rewrites#paired": False},
        {"patch_size#0": 32},
        {"resample_to_spacing#2": 3},
        {"transforms_infer#transforms#2#a_max": 500},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*Orientationd:FutureWarning")
def test_a_setting_that_the_server_does_not_share_is_refused(url, setting):
    key = re.sub(r"#(\d|transforms#).*", "", next(iter(setting)))
    with pytest.raises(InputError, match=rf"runs with {key} .* cannot honour"):
        Vista3d(server=url, **setting)


def test_naming_the_bundles_config_asks_for_an_engine(url):
    with pytest.raises(InputError, match="cannot honour"):
        Vista3d("configs/infer.yaml", server=url)
    with pytest.raises(InputError, match=r"runs with trt \w+, and cannot honour true\."):
        Vista3d(server=url, trt=True)


def test_weights_are_compared_by_content_and_config_files_count_too(url, folder):
    copy = put(folder / "copy.pt", (folder / "small.pt").read_bytes())
    assert Vista3d(server=url, **small_settings(folder) | {"infer#ckpt_name": copy, "device": "auto"}).backend
    for weights in (save_weights(folder / "other.pt", seed=1), folder / "absent.pt"):
        with pytest.raises(InputError, match="runs with the weights"):
            Vista3d(server=url, infer={"ckpt_name": weights})
    with pytest.raises(InputError, match="cannot honour"):
        Vista3d("configs/ctmr.yaml", server=url, modality="MRI_BODY")


def test_a_cohort_waits_for_the_queue_goes_past_a_bad_scan_and_is_resumed(study, url, monkeypatch):
    for seed in range(4):
        study.scan(f"scans/{seed}.nii.gz", seed)
    put("scans/bad.nii.gz", b"no scan")
    monkeypatch.setenv("VISTA3D_SERVER", url)
    monkeypatch.setattr(connection, "_RETRY_SECONDS", 0.01)
    assert study.bare("segment", "scans", "--classes", "liver", "--outputs", "statistics") == 1
    assert [row["outcome"] for row in record("prediction/summary.json")["scans"]] == ["done"] * 4 + ["failed"]
    Path("scans/bad.nii.gz").unlink()
    assert study.bare("segment", "scans", "--classes", "liver", "--dry-run") == 0
    assert study.out.count("skipped") == 4
    assert set(study.outcomes("scans --classes liver").values()) == {"skipped"}
    assert study.bare("segment", "scans", "--classes", "liver", "--server", "", "--config", "small.json") == 0
    assert "4 skipped" in study.err, "a local run takes the server's results for its own"
    for refused in (["--set", "overlap=0.5"], ["--fast", "--set", "trt=true"], ["--server", url, "--ray", "local"]):
        assert study.bare("segment", "scans", *refused) == 2


def test_a_full_queue_is_waited_for_and_waiting_or_running_work_can_be_cancelled(url, path, held_up, monkeypatch):
    model, waits, wait = Vista3d(server=url), [], connection.Connection._wait_for_room
    monkeypatch.setattr(connection.Connection, "_wait_for_room", lambda *given: waits.append(1) or wait(*given))
    cancels = [threading.Event() for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        running = pool.submit(model.segment, path, "liver", cancel=cancels[0])
        until(held_up.entered.is_set)
        impatient, patient = (pool.submit(model.segment, path, "liver", cancel=cancel) for cancel in cancels[1:])
        until(lambda: len(waits) == 2)
        for future, cancel in ((impatient, cancels[1]), (running, cancels[0])):
            cancel.set()
            assert isinstance(future.exception(30), Cancelled)
        until(held_up.left.is_set)
        held_up.set()
        assert patient.result(30).names == {1: "liver"}


@pytest.mark.parametrize("side", [8, 256], ids=["waiting for the reply", "sending"])
def test_cancelling_does_not_wait_for_a_silent_server(side, monkeypatch):
    monkeypatch.setattr(connection, "_SILENCE_SECONDS", 5)
    voxels = np.random.default_rng(0).integers(0, 256, (side,) * 3, np.uint8)
    cancel = threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor(1) as pool:
        client = connection.Connection(f"127.0.0.1:{silent.getsockname()[1]}", None)
        running = pool.submit(client.exchange, "/run", Message({}, [voxels]), None, cancel)
        with silent.accept()[0]:
            cancel.set()
            assert isinstance(running.exception(3), Cancelled)


def test_a_client_is_warned_of_a_server_with_the_demos_weights(study, folder):
    demo = Vista3d("configs/demo.yaml", infer={"ckpt_name": DEMO_CHECKPOINT}, device="cpu", patch_size=16)
    with serving(demo, folder / "demo") as client:
        assert study.bare("segment", str(study.scan("ct.nii.gz")), "--dry-run", "--server", client.server.url) == 0
        assert f"{client.server.url} serves the demo model" in study.err


@pytest.mark.parametrize("keywords", [{"server": 8000}, {"server": False}, {"server": "", "token": b"open-sesame"}])
def test_a_server_or_token_that_is_not_text_is_refused(keywords):
    with pytest.raises(InputError, match="must be text"):
        Vista3d(**keywords)


def test_ctrl_c_ends_the_work_on_the_server(url, path, held_up):
    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Vista3d(server=url).segment(path, progress=interrupt)
    until(held_up.left.is_set)


def test_the_servers_errors_keep_their_type_and_its_faults_stay_in_its_log(url, path, monkeypatch):
    model = Vista3d(server=url, check_hu=False)
    with pytest.raises(InputError, match="working grid"):
        model.segment(np.zeros((30, 30, 30), np.int16), affine=np.diag([300, 300, 300, 1]))
    monkeypatch.setattr(Segmenter, "label", lambda *_, **__: {}["secret"])
    with pytest.raises(ResourceError, match=r"The server failed\. Its log has the cause\.$"):
        model.segment(path)


@pytest.mark.parametrize(
    ("change", "arrays", "status"),
    [
        ({}, ["i2"], 200),
        ({"fingerprint": "of other weights"}, ["i2"], 409),
        ({"affine": None, "scan": "0" * 32}, [], 410),
        ({"affine": np.zeros((4, 4)).tolist()}, ["i2"], 400),
        ({"task": {"kind": "classes", "layers": [[9999]]}}, ["i2"], 400),
        ({"task": {"kind": "classes", "layers": [[]]}}, ["i2"], 400),
        ({"name": "Doe"}, ["i2"], 400),
        ({}, [], 400),
        ({}, ["u1"], 400),
        ({}, ["i2", "u1"], 400),
    ],
)
def test_the_server_checks_each_request(server, change, arrays, status):
    fields = {"fingerprint": server.get("/api/remote/model").json()["fingerprint"], "scan": None}
    fields |= {"affine": np.eye(4).tolist(), "task": {"kind": "open"}} | change
    content = b"".join(encode(Message(fields, [np.zeros((8, 8, 8), dtype) for dtype in arrays])))
    until(lambda: server.get("/api/remote/room").is_success)
    assert server.post("/api/remote/run", content=content).status_code == status


def test_the_token_is_needed_and_a_server_that_has_gone_is_an_error(local, folder, path, study, monkeypatch):
    with serving(local, folder / "closed", token="open-sesame") as client:
        url = client.server.url
        for token, message in ((None, "needs a token"), ("wrong", "refuses this token")):
            with pytest.raises(ResourceError, match=message):
                Vista3d(server=url, token=token)
        monkeypatch.setenv("VISTA3D_TOKEN", "open-sesame")
        model = Vista3d(server=url.removeprefix("http://") + "/")
        assert model.segment(path, "liver").names == {1: "liver"}
    with pytest.raises(ResourceError, match="Cannot reach the server"):
        model.segment(path, "liver")
    for command in (f"segment {path}", f"click {path} --inside 4,4,4"):
        study.run(f"{command} --server {url}", status=1)
        assert study.err.startswith("error: Cannot reach the server") and not Path("prediction").exists()


@pytest.mark.parametrize(
    ("status", "message"), [(200, "does not answer as"), (404, "is no"), (503, "503"), (307, "307")]
)
def test_another_program_or_a_proxy_without_its_server_is_not_waited_for(status, message):
    class Other(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("Retry-After", "1")
            self.end_headers()
            self.wfile.write(b"<html>")

    with http.server.HTTPServer(("127.0.0.1", 0), Other) as other:
        threading.Thread(target=other.handle_request).start()
        with pytest.raises(ResourceError, match=message):
            Vista3d(server=f"http://127.0.0.1:{other.server_port}")


@pytest.mark.parametrize("url", ["ftp://x", "http://", "http://x:port", "http://me:secret@x", "http://x/?token=secret"])
def test_a_bad_address_is_refused_before_any_connection_and_no_secret_is_repeated(url, monkeypatch):
    monkeypatch.delattr(socket, "create_connection")
    with pytest.raises(InputError, match="must be a URL") as refusal:
        Vista3d(server=url)
    assert "secret" not in str(refusal.value)


def test_it_works_through_the_manuals_proxy_with_a_scan_of_many_slabs(local, folder, path, tmp_path, monkeypatch):
    monkeypatch.setattr(wire, "SLAB_BYTES", 1000)
    with serving(local, folder / "proxied", token="open-sesame") as client, proxy(client.server.url, tmp_path) as url:
        with pytest.raises(ResourceError, match="needs a token"):
            Vista3d(server=url)
        assert same(Vista3d(server=url, token="open-sesame").segment(path), local.segment(path))


def test_the_upload_limit_does_not_depend_on_how_well_a_scan_was_compressed(local, folder):
    with serving(local, folder / "narrow", upload_bytes=10**7) as client:
        model = Vista3d(server=client.server.url, check_hu=False)
        with pytest.raises(InputError, match=r"limit of 0\.01 GB.*--max-upload"):
            model.segment(np.zeros((200, 200, 200), np.int16), affine=np.eye(4))


def test_a_server_that_stops_or_whose_limit_is_passed_says_so(local, folder, path, held_up):
    with serving(local, folder / "small", memory_bytes=10**7) as client, ThreadPoolExecutor(1) as pool:
        model = Vista3d(server=client.server.url, check_hu=False)
        with pytest.raises(InputError, match=r"above the server's limit of 0\.01 GB"):
            model.segment(np.random.default_rng(0).integers(-999, 999, (200, 200, 200), np.int16), affine=np.eye(4))
        running = pool.submit(model.segment, path)
        until(held_up.entered.is_set)
        client.server.should_exit = True
        with pytest.raises(ResourceError, match="The server is stopping"):
            running.result(30)


def test_the_manuals_lines_run(study, url):
    page = (Path(__file__).parents[2] / "docs/remote.md").read_text("utf-8").replace("http://localhost:8000", url)
    study.scan("ct.nii.gz")
    assert study.bare(*re.search(r"^vista3d (segment .*?) +#", page, re.M)[1].split()) == 0
    assert record(study.out.strip().replace(".nii.gz", ".json"))["server"]["url"] == url
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], scope := {})
    assert scope["result"].names == {1: "liver"}
