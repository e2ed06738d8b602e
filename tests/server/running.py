"""A real server on a free port of this machine, in a thread of the test's process."""

import gzip
import io
import json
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


def click(http, address, structure, point, inside=True):
    return http.post(f"{address}/clicks", json={"structure": structure, "point": point, "inside": inside})


def expanded(runs, dtype):
    """A value for each voxel, from runs as the routes' reference describes them."""
    stream = io.BytesIO(runs)
    short = stream.read(int.from_bytes(stream.read(4), "little"))
    long = iter(np.frombuffer(stream.read(2 * short.count(0)), "<u2"))
    given, values = iter(np.frombuffer(stream.read(), dtype)), []
    for byte in short:
        values.append(values[-2] if byte else next(given))
    assert next(given, None) is None
    return np.array(values, dtype).repeat([int(byte or next(long)) for byte in short])


def change_in(reply):
    line, _, runs = reply.raise_for_status().content.partition(b"\n")
    return json.loads(line) | {"runs": runs}


def applied(change, labels):
    return labels ^ expanded(change["runs"], change["dtype"]).reshape(labels.shape, order="F")


def labels_at(http, address):
    change = change_in(http.get(f"{address}/labels"))
    assert change["since"] == 0
    return applied(change, np.zeros(change["scan"]["shape"], change["dtype"]))


def nifti_in(content):
    return np.asarray(nib.Nifti1Image.from_bytes(gzip.decompress(content)).dataobj)
