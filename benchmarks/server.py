"""The server against Python and a cohort, on one model: `python -m benchmarks.server --scan CT --checkpoint FILE`.

The clients run in another process, over the loopback interface. The server shares this one with its baselines.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
import xxhash
from vista3d_trt.scripts.anatomy.prompts import class_prompt
from vista3d_trt.scripts.config.load import load_settings
from vista3d_trt.scripts.runtime.job import Job, run_job, run_pipelined
from vista3d_trt.scripts.runtime.model import Model
from vista3d_trt.scripts.server.app import Server
from vista3d_trt.scripts.server.options import ServerOptions
from vista3d_trt.scripts.volumes.read import read_volume
from vista3d_trt.scripts.volumes.write import write_labels

from .clicks import Click, choose_clicks, corrections
from .server_clients import Reply, digest, post_clicks, post_scans
from .timer import seconds, timed

CLIENTS = 8
REPEATS = 3
CLICKS = 6
COHORT_SCANS = 10

Figures = dict[str, Any]


class Load(NamedTuple):
    """The machine's load at one moment."""

    time: float
    host_gib: float
    gpu_gib: float
    gpu_busy: float
    """The share of the time in which the GPU ran a kernel."""


class ServerBenchmark:
    """Each measure returns one row of figures. `cohort` must run before `many_clients`, which compares with it."""

    def __init__(self, model: Model, url: str, scan: Path, folder: Path, clients: ProcessPoolExecutor) -> None:
        self._model = model
        self._url = url
        self._folder = folder
        self._clients = clients
        self._prompt = class_prompt(None, model.settings.classes)
        # There is a second scan, so that a result that went to the wrong client is seen.
        volume = read_volume(scan)
        self._scans = [scan, folder / "reversed.nii.gz"]
        write_labels(volume.voxels[:, :, ::-1], volume, self._scans[1])
        self._digests = [digest(self._segment(path).read_bytes()) for path in self._scans]
        self._post([scan], clients=1)  # Warms up.
        self._cohort: Figures = {}

    def one_scan(self) -> Figures:
        """A scan over HTTP, against the same from file to file."""
        direct = []
        replies = []
        for _ in range(REPEATS):
            direct.append(seconds(partial(self._segment, self._scans[0])))
            replies += self._post(self._scans[:1], clients=1)
        return {
            "file_to_file_s": statistics.median(direct),
            "http_s": statistics.median(reply.seconds for reply in replies),
            "same_labels": all(reply.digest == self._digests[0] for reply in replies),
        }

    def clicks(self) -> Figures:
        """Clicks over HTTP, against `scan.click` in Python."""
        scan = self._model.open(self._scans[0])
        base = scan.segment()
        structure, points = choose_clicks(base, CLICKS)
        for call in corrections(scan, base, structure, points):  # Warms up every shape that these clicks meet.
            call()
        self._model.forget()
        python_ms = []
        kept: list[Click] = []
        present = base
        for point in points:
            elapsed, result = timed(corrections(scan, base, structure, [*kept, point])[-1])
            python_ms.append(round(1000 * elapsed, 1))
            if not np.array_equal(result.labels, present.labels):  # The server drops a point that changes nothing.
                kept.append(point)
                present = result
        expected = xxhash.xxh128_hexdigest(present.labels.ravel("F").data)
        trips, found = self._clients.submit(post_clicks, self._url, self._scans[0], structure, points).result()
        http_ms = [round(1000 * trip.seconds, 1) for trip in trips]
        return {
            "python_ms": python_ms,
            "http_ms": http_ms,
            "median_http_overhead_ms": float(np.median(np.subtract(http_ms, python_ms))),
            "client_painting_ms": [round(1000 * trip.painting, 1) for trip in trips],
            "reply_bytes": [trip.reply_bytes for trip in trips],
            "same_labels": found == expected,
        }

    def cohort(self, count: int) -> Figures:
        """The rate of a cohort, with no server."""
        ends = []

        def run(index: int, _: threading.Event) -> None:
            self._segment(self._scans[index % 2])
            ends.append(time.time())

        with self._watching() as samples:
            run_pipelined(run, range(count))
        rate, samples = _steady_state(ends, samples)
        self._cohort = {"scans": count, "scans_per_s": rate, "gpu_busy": statistics.mean(s.gpu_busy for s in samples)}
        return self._cohort

    def many_clients(self, count: int) -> Figures:
        """The rate and the memory of the server under load."""
        with self._watching() as samples:
            replies = self._post([self._scans[index % 2] for index in range(count)], CLIENTS)
        rate, samples = _steady_state([reply.arrived for reply in replies], samples)
        quarters = np.array_split(np.array([(sample.host_gib, sample.gpu_gib) for sample in samples]), 4)
        host_gib, gpu_gib = np.transpose([quarter.max(axis=0) for quarter in quarters]).round(2).tolist()
        return {
            "scans": count,
            "scans_with_right_labels": sum(reply.digest == self._digests[i % 2] for i, reply in enumerate(replies)),
            "scans_per_s": rate,
            "rate_divided_by_cohort_rate": rate / self._cohort["scans_per_s"],
            "gpu_busy": statistics.mean(sample.gpu_busy for sample in samples),
            "peak_host_gib_by_quarter": host_gib,
            "peak_gpu_gib_by_quarter": gpu_gib,
        }

    def _segment(self, scan: Path) -> Path:
        label_map = self._folder / uuid.uuid4().hex / "seg.nii.gz"
        run_job(self._model, Job(scan, self._prompt, label_map))
        return label_map

    def _post(self, scans: Sequence[Path], clients: int) -> list[Reply]:
        return self._clients.submit(post_scans, self._url, scans, clients).result()

    @contextmanager
    def _watching(self) -> Iterator[list[Load]]:
        """Sample the load ten times a second."""
        process = psutil.Process()
        device = self._model.segmenter().device
        samples = []
        stop = threading.Event()

        def watch() -> None:
            while not stop.wait(0.1):
                sample = Load(time.time(), process.memory_info().rss / 2**30, 0, 0)
                if device.type == "cuda":
                    gpu_gib = torch.cuda.memory_reserved(device) / 2**30
                    sample = sample._replace(gpu_gib=gpu_gib, gpu_busy=torch.cuda.utilization(device) / 100)
                samples.append(sample)

        thread = threading.Thread(target=watch)
        thread.start()
        try:
            yield samples
        finally:
            stop.set()
            thread.join()


def _steady_state(ends: Sequence[float], samples: list[Load]) -> tuple[float, list[Load]]:
    """Scans a second, and the samples, from the first result to the last: without the filling of the pipeline."""
    first, last = min(ends), max(ends)
    return (len(ends) - 1) / (last - first), [sample for sample in samples if first <= sample.time <= last]


@contextmanager
def _serving(model: Model, data_folder: Path) -> Iterator[str]:
    """Run the server in a thread of this process, and yield its URL."""
    server = Server(model, ServerOptions(data_folder, port=0))
    ready = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(server.run_until_stopped, ready.set)
        running.add_done_callback(lambda _: ready.set())
        try:
            ready.wait()
            if running.done():
                running.result()  # Raises what stopped it.
            yield server.url
        finally:
            server.should_exit = True


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.server", description=__doc__)
    parser.add_argument("--scan", type=Path, required=True)
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--scans", type=int, default=100, help=f"for the {CLIENTS} clients")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="any setting")
    parser.add_argument("--json", type=Path, help="also write the figures there")
    args = parser.parse_args()
    given = {"infer#ckpt_name": args.checkpoint} | dict(pair.split("=", 1) for pair in args.set)
    model = Model(load_settings(None, given))
    figures = {}

    def record(title: str, row: Figures) -> None:
        figures[title] = {key: round(value, 3) if isinstance(value, float) else value for key, value in row.items()}
        print(f"{title}: {json.dumps(figures[title])}", flush=True)
        if args.json:
            args.json.write_text(json.dumps(figures, indent=2))

    with (
        tempfile.TemporaryDirectory() as folder,
        _serving(model, Path(folder, "data")) as url,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients,
    ):
        record("Set-up", {"backend": model.backend, "cores": psutil.cpu_count()})
        benchmark = ServerBenchmark(model, url, args.scan.absolute(), Path(folder), clients)
        record("A scan", benchmark.one_scan())
        record("Clicks", benchmark.clicks())
        record("A cohort", benchmark.cohort(min(COHORT_SCANS, args.scans)))
        record(f"{CLIENTS} clients", benchmark.many_clients(args.scans))


if __name__ == "__main__":
    main()
