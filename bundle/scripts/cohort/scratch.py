"""Local copies of what lies in object storage, so that readers and writers need to know only local files."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..common.errors import Vista3dError
from ..common.logs import log
from ..common.urls import Url
from .sweeper import swept_prefix

_URLS: dict[str, str] = {}
"""For each scratch folder in use, the URL that it stands for."""


@contextmanager
def scratch_for(url: Url) -> Iterator[Path]:
    """Yield an empty, private folder that stands for `url`. Errors and log messages show the URL in its place."""
    with tempfile.TemporaryDirectory(prefix=swept_prefix(tempfile.gettempdir())) as scratch:
        _URLS[scratch] = str(url)
        try:
            yield Path(scratch)
        except Vista3dError as error:
            error.args = (with_urls(str(error)),)
            raise
        finally:
            del _URLS[scratch]


def with_urls(text: str) -> str:
    """The text with a URL in place of each path in a scratch folder."""
    for scratch, url in _URLS.copy().items():
        text = text.replace(scratch, url)
    return text


def _show_urls(record: logging.LogRecord) -> bool:
    if _URLS:
        record.msg = with_urls(record.getMessage())
        record.args = None
    return True


log.filters.insert(0, _show_urls)  # Ahead of the filter that hands messages to log files.
