"""A real S3 server and real Ray clusters. `test_cloud.py` runs these in a network namespace; they skip elsewhere."""

import ipaddress
import json
import logging
import os
import subprocess
import sys
import threading
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import pytest
from vista3d_trt.scripts.common.errors import DeviceError

from tests.cohort.studies import save_series
from tests.isolated import is_isolated
from tests.study import files, put
from tests.verbs import BUNDLE, ENVIRONMENT

pytestmark = pytest.mark.skipif(not is_isolated(), reason="needs `python -m tests.isolated`")

SECRET = "secret-of-the-test"
OPTIONS = ["--classes", "liver,spleen", "--outputs", "report"]


class S3:
    """moto's server. `hook` sees each request first, and may answer it."""

    def __init__(self):
        import s3fs
        from moto.moto_server.werkzeug_app import create_backend_app
        from werkzeug.serving import make_server

        self.requests, self.hook = [], None
        self._moto = create_backend_app("s3")
        self.server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        threading.Thread(target=self.server.serve_forever, daemon=True).start()
        os.environ.update(
            AWS_ENDPOINT_URL=f"http://127.0.0.1:{self.server.port}",
            AWS_ACCESS_KEY_ID="key-of-the-test",
            AWS_SECRET_ACCESS_KEY=SECRET,
            AWS_DEFAULT_REGION="us-east-1",
            AWS_CONFIG_FILE=os.devnull,
            AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        )
        self.client = s3fs.S3FileSystem(use_listings_cache=False)

    def _serve(self, request, respond):
        self.requests.append((request["REQUEST_METHOD"], request["PATH_INFO"], request["QUERY_STRING"]))
        answer = self.hook and self.hook(request, respond)
        return self._moto(request, respond) if answer is None else answer

    def upload(self, folder, bucket):
        self.client.mkdir(bucket)
        self.client.pipe({f"{bucket}/{folder}/{name}": content for name, content in files(folder).items()})

    def files(self, folder):
        return {name.removeprefix(f"{folder}/"): self.client.cat_file(name) for name in self.client.find(folder)}


@pytest.fixture(scope="module")
def server():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    yield (s3 := S3())
    s3.server.shutdown()


@pytest.fixture
def s3(server):
    yield server
    server.hook = None


@pytest.fixture
def scratch_folders(study, monkeypatch):
    """Lists the scratch folders of the processes that the test starts."""
    scratch = study.folder / "scratch"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setenv("RAY_TMPDIR", "/tmp")
    return lambda: list(scratch.glob("vista3d-*"))


def downloaded_scan(request):
    return request["REQUEST_METHOD"] == "GET" and "/in/" in request["PATH_INFO"] and Path(request["PATH_INFO"]).name


def assert_like_a_local_run(study, s3, bucket):
    study.run("segment in", *OPTIONS)
    remote = s3.files(f"{bucket}/out")
    for name, content in files().items():
        if name.endswith((".nii.gz", ".csv")):
            assert remote[name].replace(f"s3://{bucket}".encode(), str(study.folder).encode()) == content, name
    assert not any(SECRET.encode() in content for content in remote.values())


def start_driver(study, bucket, address):
    """`vista3d segment` in a process of its own, whose messages go to driver.log."""
    words = [f"s3://{bucket}/in", "-o", f"s3://{bucket}/out", "--ray", address, *OPTIONS, "--json"]
    command = [sys.executable, "-m", "scripts.infer", "segment", *words, "--config", study.folder / "small.json"]
    with Path("driver.log").open("a") as log:
        return subprocess.Popen(command, cwd=BUNDLE, env=ENVIRONMENT | os.environ, stdout=subprocess.PIPE, stderr=log)


def wait_for(condition, driver=None):
    deadline = time.monotonic() + 300
    while not condition():
        assert (driver is None or driver.poll() is None) and time.monotonic() < deadline, Path("driver.log").read_text()
        time.sleep(0.1)


def test_storage_is_listed_in_pages_outlasts_passing_errors_and_is_not_downloaded_again(study, s3, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "3")
    for seed in (2, 3):
        study.scan(f"in/{seed} +é.nii.gz", seed)
    save_series("in/P1", "A"), save_series("in/P1", "A", 3, mark=1)
    s3.upload("in", "scans")
    s3.client.pipe({"scans/in/empty/": b"", "scans/out/P1_2/P1_2_seg.nii.gz": b"the user's"})
    spared = set()

    def slow_down_once(request, respond):
        if "3 +" in request["PATH_INFO"] and (request["REQUEST_METHOD"], request["PATH_INFO"]) not in spared:
            spared.add((request["REQUEST_METHOD"], request["PATH_INFO"]))
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            respond("503 Slow Down", [("Content-Type", "application/xml")])
            return [b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"]
        return None

    s3.hook = slow_down_once
    line = "segment s3://scans/in -o s3://scans/out --json"
    assert [row["outcome"] for row in json.loads(study.run(line, *OPTIONS))["scans"]] == ["done"] * 4
    assert {method for method, _ in spared} >= {"GET", "PUT"} and SECRET not in study.err
    assert any("continuation-token" in query for _, _, query in s3.requests)
    assert s3.files("scans/out")["P1_2/P1_2_seg.kept-1.nii.gz"] == b"the user's"
    assert_like_a_local_run(study, s3, "scans")

    s3.requests.clear()
    assert [row["outcome"] for row in json.loads(study.run(line, *OPTIONS))["scans"]] == ["skipped"] * 4
    fetched = [path for method, path, _ in s3.requests if method == "GET"]
    assert not [path for path in fetched if "/in/" in path or path.endswith(".nii.gz")]


def test_a_key_that_no_path_can_spell_fails_by_name_and_is_never_taken_for_its_neighbour(study, s3):
    scan = Path(study.scan("a.nii")).read_bytes()
    odd = ["/a.nii", "./a.nii", "../a.nii", "x//y/a.nii", "a.nii?versionId=1.nii", "P1//last.dcm"]
    save_series("P1", "A")
    slices = {f"P1/{name}": content for name, content in files("P1").items()}
    s3.client.mkdir("odd")
    for key, content in (dict.fromkeys([*odd, "a.nii", "/notes.txt"], scan) | slices | {"empty//": b""}).items():
        s3.client.call_s3("put_object", Bucket="odd", Key=f"in/{key}", Body=content)
    summary = json.loads(study.run("segment s3://odd/in --outputs report --json", status=1))
    outcomes = {row["image"].removeprefix("s3://odd/in/"): row["outcome"] for row in summary["scans"]}
    assert outcomes == dict.fromkeys(odd, "failed") | {"a.nii": "done", "P1": "done"}
    assert [row["image"] for row in summary["passed_over"]] == ["s3://odd/in//notes.txt"]
    assert study.err.count("must be renamed") == len(odd)

    put("list.txt", b"s3://odd/in/P1")
    study.run("segment list.txt -o listed", status=1)
    assert "s3://odd/in/P1//last.dcm" in study.err


def test_storage_that_is_absent_or_forbidden_gets_one_message(study, s3):
    study.scan("in/a.nii"), study.scan("in/b.nii")
    study.run("segment in -o s3://absent/out", status=1)
    assert "Cannot write in s3://absent/out" in study.err

    def deny(request, respond):
        respond("403 Forbidden", [("Content-Type", "application/xml")])
        return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]

    s3.hook = deny
    for line in ("segment s3://private/in", "segment in -o s3://private/out"):
        study.run(line, status=1)
        assert "s3://private/" in study.err and "credentials" in study.err and study.err.count("\n") == 1
    assert not list(Path().glob("s3*"))


def test_cluster_loses_a_node_gains_one_loses_its_driver_and_ends_like_a_local_run(study, s3, scratch_folders):
    from ray.cluster_utils import Cluster

    for seed in range(11):
        study.scan(f"in/{seed:02}.nii.gz", seed)
    save_series("in/P1", "A")
    s3.upload("in", "cluster")
    held, gate = set(), threading.Event()
    to_hold = {f"{seed:02}.nii.gz" for seed in range(2, 11)}

    def hold_scans(request, _):
        if (name := downloaded_scan(request)) in to_hold:
            held.add(name)
            gate.wait(300)

    def sent_records():
        uploads = [path for method, path, _ in list(s3.requests) if method == "PUT"]
        return {path for path in uploads if path.startswith("/cluster/out/") and path.endswith("_seg.json")}

    s3.hook = hold_scans
    small = {"num_cpus": 1, "object_store_memory": 80 << 20}
    cluster = Cluster(initialize_head=True, head_node_args=small | {"include_dashboard": False})
    try:
        doomed = cluster.add_node(**small)
        driver = start_driver(study, "cluster", cluster.address)
        wait_for(lambda: len(held) == 8 and len(sent_records()) >= 2, driver)  # Four on each node.
        cluster.remove_node(doomed, allow_graceful=False)
        wait_for(lambda: "was lost" in Path("driver.log").read_text(), driver)

        # The head's worker is still held, so only the node that joins can finish the lost node's scans.
        to_hold.clear()
        joined = cluster.add_node(**small)
        wait_for(lambda: len(sent_records()) >= 7, driver)  # All but the five that the head's worker may have.
        assert scratch_folders()
        driver.kill(), driver.wait()
        wait_for(lambda: not actors() and not scratch_folders())
        cluster.remove_node(joined, allow_graceful=False)  # One worker is enough for the rest.
        gate.set()

        finished = sum(name.endswith("_seg.json") for name in s3.client.find("cluster/out"))
        driver = start_driver(study, "cluster", cluster.address)
        summary = json.loads(driver.communicate(timeout=600)[0])
        assert driver.returncode == 0, Path("driver.log").read_text()
    finally:
        gate.set()
        cluster.shutdown()
    outcomes = [row["outcome"] for row in summary["scans"]]
    assert (outcomes.count("skipped"), outcomes.count("done")) == (finished, 12 - finished) and 0 < finished < 12
    assert_like_a_local_run(study, s3, "cluster")


@pytest.mark.parametrize("address", ["127.0.0.1:1", "nonsense"])
def test_cluster_that_is_not_there_gets_one_message(study, address):
    study.run(f"segment {study.scan('a.nii')} --ray {address}", status=1)
    assert f"Cannot reach a Ray cluster at {address}" in study.err and study.err.count("\n") == 1


def test_local_cluster_starts_under_a_long_tmpdir_and_does_not_wait_for_a_gpu(study):
    scratch = study.folder / ("scratch" * 10)
    scratch.mkdir()
    words = ["segment", study.folder / study.scan("a.nii"), "-o", study.folder / "out", "--ray", "local"]
    command = [sys.executable, "-m", "scripts.infer", *words, "--device", "cuda"]
    command += ["--config", study.folder / "small.json"]
    environment = ENVIRONMENT | os.environ | {"TMPDIR": str(scratch), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=BUNDLE, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "Ray finds no GPU" in done.stderr and done.stderr.count("\n") == 1


def actors():
    return [process for process in psutil.process_iter(["name"]) if process.info["name"].startswith("ray::Cohort")]


def test_scans_that_a_failing_gpu_has_lost_run_on_another(study, monkeypatch):
    import ray
    from vista3d_trt.scripts.cohort.actors import CohortActor

    started, working, failures = (study.folder / name for name in ("started", "working", "failures"))
    failures.touch()

    class Faulty(CohortActor):
        """GPU 0 fails every scan. GPU 1, which is the CPU, stays busy until that has happened to two workers."""

        def __init__(self, settings, *others):
            super().__init__(replace(settings, model=replace(settings.model, device="cpu")), *others)
            self.is_broken = os.environ["CUDA_VISIBLE_DEVICES"] == "0"
            if self.is_broken and not started.exists():
                started.touch()
                raise ImportError("A library is missing.")

        def load(self):
            if self.is_broken:
                self._model.load = lambda: wait_for(working.exists)
            return super().load()

        def segment(self, entry):
            if self.is_broken:
                with failures.open("a") as file:
                    print(os.getpid(), entry.stem, file=file)
                raise DeviceError("The GPU has failed.")
            working.touch()
            wait_for(lambda: len(set(failures.read_text().split()[::2])) >= 2)
            return super().segment(entry)

    for number in range(12):
        study.scan(f"in/{number}.nii")
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # The workers cannot import this file.
    monkeypatch.setattr("vista3d_trt.scripts.cohort.actors.CohortActor", Faulty)
    monkeypatch.setattr(ray, "init", partial(ray.init, num_gpus=2))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert set(study.outcomes("in --ray local --device cuda").values()) == {"done"}
    tried = failures.read_text().split()[1::2]
    assert len(tried) == len(set(tried)) >= 2
    assert "could not load the model: ImportError: A library is missing.\n" in study.err


def test_local_cluster_listens_on_loopback_only_and_outlasts_a_scan_that_kills_its_worker(study, s3, scratch_folders):
    # The namespace gets an address that Ray takes for the machine's public one. It leads nowhere but back here.
    subprocess.run(["ip", "address", "add", "192.0.2.1/32", "dev", "lo"], check=True)
    subprocess.run(["ip", "route", "add", "default", "dev", "lo", "src", "192.0.2.1"], check=True)
    for seed, name in enumerate(("a", "b", "poison")):
        study.scan(f"in/{name}.nii", seed)
    put("in/bad.nii", b"no scan")
    s3.upload("in", "local")
    listening, driver_maps = set(), []

    def kill_the_worker(request, _):
        if downloaded_scan(request) == "poison.nii":
            listening.update(found.laddr.ip for found in psutil.net_connections("tcp") if found.status == "LISTEN")
            driver_maps.append(Path(f"/proc/{driver.pid}/maps").read_text())
            for actor in actors():
                actor.kill()

    s3.hook = kill_the_worker
    driver = start_driver(study, "local", "local")
    rows = json.loads(driver.communicate(timeout=600)[0])["scans"]
    assert driver.returncode == 1
    assert [row["outcome"] for row in rows] == ["done", "done", "failed", "failed"], Path("driver.log").read_text()
    assert "s3://local/in/bad.nii" in rows[2]["error"] and "ended its worker 3 times" in rows[3]["error"]
    addresses = [ipaddress.ip_address(text.removeprefix("::ffff:")) for text in listening]
    assert addresses and all(address.is_loopback for address in addresses), listening
    assert not any("libtorch" in maps for maps in driver_maps)
    wait_for(lambda: not scratch_folders())
