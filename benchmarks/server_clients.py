"""The HTTP clients of the server's benchmark, which run in a process of their own."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
import xxhash
from isal import igzip
from vista3d_trt.scripts.editing.mask import Mask

from .clicks import Click


class Trip(NamedTuple):
    """One click over HTTP."""

    seconds: float
    """Until the reply is decoded. Python's time also ends before the change is applied to the client's labels."""
    painting: float
    """The seconds that the client took to apply the change."""
    reply_bytes: int


def digest(gzipped: bytes) -> str:
    """A hash of a gzip file's content."""
    return xxhash.xxh128_hexdigest(igzip.decompress(gzipped))


class Reply(NamedTuple):
    """One scan over HTTP."""

    seconds: float
    arrived: float
    """The time of arrival, by the clock that both processes share."""
    digest: str


def post_scans(url: str, scans: Sequence[Path], clients: int) -> list[Reply]:
    """Segment scans through the server, `clients` at a time."""

    def post(scan: Path) -> Reply:
        began = time.perf_counter()
        with scan.open("rb") as file:
            content = http.post("/api/segment", files={"file": file}).raise_for_status().content
        return Reply(time.perf_counter() - began, time.time(), digest(content))

    with httpx.Client(base_url=url, timeout=None, trust_env=False) as http, ThreadPoolExecutor(clients) as pool:
        return list(pool.map(post, scans))


def post_clicks(url: str, scan: Path, structure: int, points: Sequence[Click]) -> tuple[list[Trip], str]:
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
