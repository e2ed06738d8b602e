"""A scan that a request names by URL or by path. Nothing is fetched from a place that the operator has not allowed."""

import os
import shutil
from pathlib import Path
from threading import Event

import httpx
from fastapi import HTTPException

from ..common.errors import Cancelled, InputError
from .guard import too_large
from .options import ServerOptions
from .uploads import Upload

_REDIRECTS = 5
_PATIENCE = 30  # seconds without a byte


def fetch(image: str, target: Path, options: ServerOptions, cancel: Event) -> Upload:
    """Copy it to `target`, where it is an upload like any other."""
    if "://" not in image:
        return _copy(image, target, options)
    try:
        return _download(httpx.URL(image), target, options, cancel)
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise InputError(f"Cannot fetch the image: {type(error).__name__}: {error}. Check the URL.") from error


def _copy(image: str, target: Path, options: ServerOptions) -> Upload:
    path = Path(os.path.realpath(image)) if image.isprintable() else None
    if path is None or not any(path.is_relative_to(folder.resolve()) for folder in options.allowed_folders):
        raise HTTPException(403, "That path is in no allowed folder. The operator can add one with --allow-folder.")
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):  # noqa: PTH113 - Path's raises on a long name
        raise InputError(f"{image} is not a file that the server can read. Check the path.")
    if path.stat().st_size > options.upload_bytes:
        raise too_large(options.upload_bytes)
    return Upload("image", image, shutil.copyfile(path, target))


def _download(url: httpx.URL, target: Path, options: ServerOptions, cancel: Event) -> Upload:
    asked = url.path
    with httpx.Client(timeout=_PATIENCE, trust_env=False, headers={"Accept-Encoding": "identity"}) as client:
        for _ in range(_REDIRECTS + 1):
            _check_allowed(url, options)
            with client.stream("GET", url) as response:
                if response.next_request is not None:
                    url = response.next_request.url
                    continue
                if response.status_code != 200:
                    raise InputError(f"{url.host} answered {response.status_code} for the image. Check the URL.")
                with target.open("wb") as file:
                    for chunk in response.iter_raw():
                        if file.tell() + len(chunk) > options.upload_bytes:
                            raise too_large(options.upload_bytes)
                        if cancel.is_set():
                            raise Cancelled("The work was cancelled.")
                        file.write(chunk)
            return max(
                Upload("image", asked, target), Upload("image", url.path, target), key=lambda u: bool(u.suffix())
            )
    raise InputError(f"The image's URL redirects more than {_REDIRECTS} times. Give the final one.")


def _check_allowed(url: httpx.URL, options: ServerOptions) -> None:
    host = f"[{url.host}]" if ":" in url.host else url.host
    port = url.port or {"http": 80, "https": 443}.get(url.scheme)
    if url.scheme not in ("http", "https") or not {host, f"{host}:{port}"} & {*map(str.lower, options.allowed_hosts)}:
        raise HTTPException(403, "That URL leads to no allowed host. The operator can add one with --allow-host.")
