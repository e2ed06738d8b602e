"""The files that spare a later process the compiling and the timing. They are safe to delete."""

import secrets
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder(name: str) -> Path:
    return user_cache_path("trt_wrapper") / name


def store(path: Path, content: bytes) -> None:
    """Write a file whole or not at all. A folder that refuses it costs only the caching."""
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    with suppress(OSError):
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
