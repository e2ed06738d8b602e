"""A scan that a request names by URL or by path. Nothing is fetched from a place that the operator has not allowed."""

import os
import shutil
from pathlib import Path

import httpx
from fastapi import HTTPException, Request

from ..common.errors import Cancelled, InputError
from ..common.identity import files_under
from .limits import SLACK_SECONDS, Pace, too_large, too_slow
from .options import ServerOptions
from .uploads import MAX_FILES, Upload

_MAX_REDIRECTS = 5
_DEFAULT_PORTS = {"http": 80, "https": 443}


def copy_in(image: str, folder: Path, options: ServerOptions) -> list[Upload]:
    """Copy a file of the server's, or all those in one of its folders, into `folder` as if they were uploads."""
    source = _allowed_path(image, options)
    try:
        if source.is_dir():
            files = [(file.relative_to(source.parent), _allowed_path(str(file), options)) for file in _list(source)]
        else:
            files = [(Path(image), source)]
        if not files or not all(file.is_file() and os.access(file, os.R_OK) for _, file in files):
            raise InputError(f"{image} is not a file, or a folder of files, that the server can read. Check the path.")
        size = sum(file.stat().st_size for _, file in files)
    except OSError as error:
        raise InputError(f"The server cannot read {image}: {error.strerror}. Check the path.") from error
    if size > options.upload_bytes:
        raise too_large(options.upload_bytes)
    return [
        Upload("image", os.fsencode(name).decode(errors="replace"), shutil.copyfile(file, folder / f"{index:05}"))
        for index, (name, file) in enumerate(files)
    ]


async def download(image: str, folder: Path, options: ServerOptions, request: Request) -> Upload:
    """Fetch a URL into `folder`, within the limits of an upload, for as long as the request's client waits."""
    path = folder / "fetched"
    try:
        url = httpx.URL(image)
        _check_host(url, options)
        final_url = await _download(url, path, options, request)
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise InputError(f"Cannot fetch the image: {type(error).__name__}: {error}. Check the URL.") from error
    except TimeoutError as error:
        raise InputError(f"The image {too_slow()}. Check its host.") from error
    asked = Upload("image", url.path, path)
    final = Upload("image", final_url.path, path)  # After redirects, whose name may show the format.
    return final if final.suffix() and not asked.suffix() else asked


def _list(folder: Path) -> list[Path]:
    files = files_under(folder)
    if len(files) > MAX_FILES:
        raise InputError(f"That folder has more than {MAX_FILES:,} files. Name one study's folder.")
    return files


def _allowed_path(name: str, options: ServerOptions) -> Path:
    """Where a path really leads, if that is in an allowed folder."""
    try:
        path = Path(os.path.realpath(name))
    except ValueError:
        raise InputError("That path holds a character that no file's name can. Check it.") from None
    if not any(path.is_relative_to(folder.resolve()) for folder in options.allowed_folders):
        raise HTTPException(403, "That path is in no allowed folder. The operator can add one with --allow-folder.")
    return path


async def _download(url: httpx.URL, path: Path, options: ServerOptions, request: Request) -> httpx.URL:
    """Save what `url` leads to at `path`, and return the URL after its redirects."""
    pace = Pace()
    async with httpx.AsyncClient(timeout=SLACK_SECONDS, trust_env=False) as client:
        outgoing = client.build_request("GET", url, headers={"Accept-Encoding": "identity"})
        for _ in range(_MAX_REDIRECTS + 1):
            response = await pace.wait_for(client.send(outgoing, stream=True))
            if response.next_request is None:
                break
            await response.aclose()
            outgoing = response.next_request
            _check_host(outgoing.url, options)
        else:
            raise InputError(f"The image's URL redirects more than {_MAX_REDIRECTS} times. Give the final one.")
        if response.status_code != 200:
            raise InputError(f"{response.url.host} answered {response.status_code} for the image. Check the URL.")

        chunks = response.aiter_raw()
        with path.open("wb") as file:
            while (chunk := await pace.wait_for(anext(chunks, None))) is not None:
                if file.tell() + len(chunk) > options.upload_bytes:
                    raise too_large(options.upload_bytes)
                if await request.is_disconnected():
                    raise Cancelled("The work was cancelled.")
                pace.credit(len(chunk))
                file.write(chunk)
    return response.url


def _check_host(url: httpx.URL, options: ServerOptions) -> None:
    host = f"[{url.host}]" if ":" in url.host else url.host
    port = url.port or _DEFAULT_PORTS.get(url.scheme)
    allowed = {name.lower() for name in options.allowed_hosts}
    if url.scheme not in _DEFAULT_PORTS or allowed.isdisjoint({host, f"{host}:{port}"}):
        raise HTTPException(403, "That URL leads to no allowed host. The operator can add one with --allow-host.")
