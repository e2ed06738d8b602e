"""A real server on a free port of this machine, in a thread of the test's process."""

import base64
import gzip
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import nibabel as nib
import numpy as np
from vista3d_trt.scripts.server.app import Server
from vista3d_trt.scripts.server.options import ServerOptions


@contextmanager
def serving(model, folder, **options):
    server = Server(model._model, ServerOptions(folder, port=0, **options))
    with ThreadPoolExecutor(1) as pool:
        ready = threading.Event()
        running = pool.submit(server.run_until_stopped, ready.set)
        until(lambda: ready.is_set() or running.done())
        try:
            with httpx.Client(base_url=server.url, timeout=60, trust_env=False, verify=False) as client:
                client.server, client.running = server, running
                yield client
        finally:
            server.should_exit = True
    running.result()


def until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


def files(*paths):
    return [("file", (path.name, path.read_bytes())) for path in paths]


def upload(http, *paths):
    """The scan's address."""
    return f"/api/scans/{http.post('/api/scans', files=files(*paths)).raise_for_status().json()['id']}"


def segment(http, address, classes=None):
    http.post(f"{address}/segmentation", json={"classes": classes}).raise_for_status()
    until(lambda: http.get(address).json()["progress"]["state"] not in ("waiting", "running"))
    return labels_at(http, address)


def runs_in(packed):
    """The start, the length and the value of each, as the routes' reference describes them."""
    gaps, lengths, values = np.frombuffer(gzip.decompress(packed), "<u4").reshape(3, -1).astype(int)
    return list(zip(*(row.tolist() for row in (np.cumsum(gaps + lengths) - lengths, lengths, values)), strict=True))


def applied(change, labels):
    flat = labels.flatten("F")
    for start, length, value in runs_in(base64.b64decode(change["runs"])):
        assert length and value
        flat[start : start + length] ^= value
    return flat.reshape(labels.shape, order="F")


def labels_at(http, address):
    change = http.get(f"{address}/labels").json()
    assert change["since"] == 0
    return applied(change, np.zeros(change["scan"]["shape"], change["dtype"]))


def nifti_in(content):
    return np.asarray(nib.Nifti1Image.from_bytes(gzip.decompress(content)).dataobj)
