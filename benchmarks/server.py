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
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import numpy as np
import psutil
import torch
import xxhash
from isal import igzip
from vista3d_trt.scripts.anatomy.prompts import class_prompt
from vista3d_trt.scripts.config.load import load_settings
from vista3d_trt.scripts.editing.mask import Mask
from vista3d_trt.scripts.runtime.job import Job, run_job, run_jobs
from vista3d_trt.scripts.runtime.model import Model
from vista3d_trt.scripts.server.app import Server
from vista3d_trt.scripts.server.options import ServerOptions
from vista3d_trt.scripts.volumes.read import read_volume
from vista3d_trt.scripts.volumes.write import write_labels

CLIENTS, REPEATS, CLICKS, COHORT = 8, 3, 6, 10
Point = tuple[list[int], bool]


class Trip(NamedTuple):
    seconds: float
    """Until the reply is decoded. Python's time also ends before the change is applied to the client's labels."""
    painting: float
    """The seconds for that."""
    reply_bytes: int


def digest(gzipped: bytes) -> str:
    return xxhash.xxh128_hexdigest(igzip.decompress(gzipped))


def post_scans(url: str, scans: Sequence[Path], clients: int) -> list[tuple[float, float, str]]:
    """For each scan: the seconds until its label map had come back, when that was, and the label map's digest."""

    def post(scan: Path) -> tuple[float, float, str]:
        began = time.perf_counter()
        with scan.open("rb") as file:
            content = http.post("/api/segment", files={"file": file}).raise_for_status().content
        return time.perf_counter() - began, time.time(), digest(content)

    with httpx.Client(base_url=url, timeout=None, trust_env=False) as http, ThreadPoolExecutor(clients) as pool:
        return list(pool.map(post, scans))


def post_clicks(url: str, scan: Path, structure: int, points: Sequence[Point]) -> tuple[list[Trip], str]:
    """Each click's trip, and a digest of the labels that the replies add up to."""

    def decoded(reply: httpx.Response) -> dict[int, Mask]:
        masks = reply.raise_for_status().json()["masks"]
        return {int(class_id): Mask.decode(mask) for class_id, mask in masks.items()}

    as_the_page = {"reply": "masks"}
    with httpx.Client(base_url=url, timeout=None, trust_env=False) as http, scan.open("rb") as file:
        described = http.post("/api/scans", files={"file": file}).raise_for_status().json()
        address = f"/api/scans/{described['id']}"
        http.post(f"{address}/segmentation").raise_for_status()
        while http.get(address).json()["progress"]["state"] in ("waiting", "running"):
            time.sleep(0.05)
        masks = decoded(http.get(f"{address}/labels", params=as_the_page))
        trips = []
        for point, inside in points:
            began = time.perf_counter()
            click = {"structure": structure, "point": point, "inside": inside}
            reply = http.post(f"{address}/clicks", json=click, params=as_the_page)
            flips = decoded(reply)
            arrived = time.perf_counter()
            masks |= {class_id: masks.get(class_id, Mask()) ^ flipped for class_id, flipped in flips.items()}
            trips.append(Trip(arrived - began, time.perf_counter() - arrived, len(reply.content)))
        http.delete(address)
    labels = np.zeros(described["shape"], np.uint8, order="F")
    for class_id, mask in masks.items():
        mask.paint(labels, class_id)
    return trips, xxhash.xxh128_hexdigest(labels.ravel("F").data)


def click_in_python(model: Model, path: Path) -> tuple[int, list[Point], list[float], str]:
    """Inside and outside clicks in turn, on the largest structure."""
    scan = model.open(path)
    result = base = scan.segment()
    sample = base.labels[::2, ::2, ::2]
    structure = int(np.bincount(sample.ravel())[1:].argmax()) + 1
    voxels = 2 * np.random.default_rng(0).choice(np.argwhere(sample == structure), CLICKS)
    points, seconds = [(voxel, index % 2 == 0) for index, voxel in enumerate(voxels.tolist())], []
    for count in range(1, CLICKS + 1):
        inside, outside = ([point for point, kind in points[:count] if kind == side] for side in (True, False))
        began = time.perf_counter()
        result = scan.click(inside, outside, structure, base)
        seconds.append(time.perf_counter() - began)
    return structure, points, seconds, xxhash.xxh128_hexdigest(result.labels.ravel("F").data)


@contextmanager
def sampled(read: Callable[[], Sequence[float]]) -> Iterator[list[list[float]]]:
    """Rows of the time and what `read` gives, ten a second."""
    rows, stop = [], threading.Event()

    def watch() -> None:
        while not stop.wait(0.1):
            rows.append([time.time(), *read()])

    (thread := threading.Thread(target=watch)).start()
    try:
        yield rows
    finally:
        stop.set()
        thread.join()


def gauges(model: Model) -> Callable[[], Sequence[float]]:
    """GiB on the host, GiB on the GPU, and the share of the time in which the GPU ran a kernel."""
    process, device = psutil.Process(), model.segmenter().device
    if device.type != "cuda":
        return lambda: (process.memory_info().rss / 2**30, 0, 0)
    return lambda: (
        process.memory_info().rss / 2**30,
        torch.cuda.memory_reserved(device) / 2**30,
        torch.cuda.utilization(device) / 100,
    )


def steady(ends: Sequence[float], rows: list[list[float]]) -> tuple[float, Any]:
    """Scans a second, and the rows, from the first result to the last: without the filling of the pipeline."""
    table = np.array(rows)
    return (len(ends) - 1) / (max(ends) - min(ends)), table[(table[:, 0] >= min(ends)) & (table[:, 0] <= max(ends))]


def measure(model: Model, url: str, scan: Path, folder: Path, count: int, say: Callable[..., None]) -> None:
    # A second scan, so that a result that went to the wrong client is seen.
    volume = read_volume(scan)
    write_labels(volume.voxels[:, :, ::-1], volume, other := folder / "reversed.nii.gz")
    scans, prompt = [scan, other], class_prompt(None)

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients:
        warm = clients.submit(post_scans, url, [scan], 1)
        run_job(model, Job(other, prompt, folder / "other/seg.nii.gz"))
        warm.result()
        direct, remote = [], []
        for index in range(REPEATS):
            direct.append(run_job(model, Job(scan, prompt, folder / f"{index}/seg.nii.gz")).seconds["total"])
            remote += clients.submit(post_scans, url, [scan], 1).result()
        right = [digest((folder / name / "seg.nii.gz").read_bytes()) for name in ("0", "other")]
        ours, theirs = statistics.median(seconds for seconds, _, _ in remote), statistics.median(direct)
        say(
            "A scan",
            file_to_file_s=theirs,
            http_s=ours,
            more_s=ours - theirs,
            same=all(r[2] == right[0] for r in remote),
        )

        click_in_python(model, scan)  # Warms every shape that these clicks meet.
        structure, points, direct, expected = click_in_python(model, scan)
        trips, found = clients.submit(post_clicks, url, scan, structure, points).result()
        *seconds, sizes = zip(*trips, strict=True)
        python_ms, http_ms, painting_ms = np.round(np.multiply([direct, *seconds], 1000), 1).tolist()
        more = float(np.median(np.subtract(http_ms, python_ms)))
        say(
            "Clicks",
            python_ms=python_ms,
            http_ms=http_ms,
            median_more_ms=more,
            painting_ms=painting_ms,
            reply_bytes=sizes,
            same=found == expected,
        )

        ends: list[float] = []
        jobs = [Job(scans[index % 2], prompt, folder / f"cohort/{index}.nii.gz") for index in range(min(COHORT, count))]

        def finished(_: Job, result: object) -> None:
            if isinstance(result, Exception):
                raise result
            ends.append(time.time())

        with sampled(gauges(model)) as rows:
            run_jobs(model, jobs, finished)
        cohort_rate, cohort = steady(ends, rows)
        say("A cohort", scans=len(jobs), scans_per_s=cohort_rate, gpu_busy=cohort[:, 3].mean())

        with sampled(gauges(model)) as rows:
            replies = clients.submit(post_scans, url, [scans[index % 2] for index in range(count)], CLIENTS).result()
    rate, load = steady([end for _, end, _ in replies], rows)
    quarters = [part.max(axis=0).round(2).tolist() for part in np.array_split(load, 4)]
    say(
        f"{CLIENTS} clients",
        scans=count,
        right=sum(reply[2] == right[index % 2] for index, reply in enumerate(replies)),
        scans_per_s=rate,
        rate_of_cohort=rate / cohort_rate,
        gpu_busy=load[:, 3].mean(),
        busy_of_cohort=load[:, 3].mean() / cohort[:, 3].mean() if cohort[:, 3].any() else None,
        peak_host_gib_by_quarter=[quarter[1] for quarter in quarters],
        peak_gpu_gib_by_quarter=[quarter[2] for quarter in quarters],
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.server", description=__doc__)
    parser.add_argument("--scan", type=Path, required=True)
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--scans", type=int, default=100, help=f"for the {CLIENTS} clients")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="any setting; trt is false")
    parser.add_argument("--json", type=Path, help="also write the figures there")
    args = parser.parse_args()
    given = {"trt": False, "infer#ckpt_name": args.checkpoint} | dict(pair.split("=", 1) for pair in args.set)
    model, figures = Model(load_settings(None, given)), {}

    def say(title: str, **row: Any) -> None:
        figures[title] = {key: round(value, 3) if isinstance(value, float) else value for key, value in row.items()}
        print(f"{title}: {json.dumps(figures[title])}", flush=True)
        if args.json:
            args.json.write_text(json.dumps(figures, indent=2))

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
        server, ready = Server(model, ServerOptions(Path(folder, "data"), port=0)), threading.Event()
        running = pool.submit(server.run_until_stopped, ready.set)
        running.add_done_callback(lambda _: ready.set())
        try:
            ready.wait()
            if not running.done():
                say("Set-up", backend=model.backend, cores=psutil.cpu_count())
                measure(model, server.url, args.scan.absolute(), Path(folder), args.scans, say)
        finally:
            server.should_exit = True
        running.result()


if __name__ == "__main__":
    main()
