"""The names under which the cache keeps things."""

import importlib.metadata
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import torch
from torch import nn

from ..backends import BACKENDS
from ..backends.protocol import Backend
from ..calls.arguments import Call
from ..modules.fingerprint import Digests, fingerprint
from ..options import Options, ShapeRange
from .cache import Cache

PACKAGE = Path(__file__).parents[1]
_COMMENT = re.compile(rb"(^|  )#.*", re.MULTILINE)


@dataclass(frozen=True)
class Request:
    """All that decides an engine. Each key covers what the one before it does, and more."""

    module: nn.Module
    digests: Digests
    call: Call
    ranges: Mapping[int, ShapeRange]
    options: Options

    @property
    def backend(self) -> Backend:
        return BACKENDS[self.options.backend]

    @cached_property
    def store(self) -> Cache:
        return Cache(self.options.cache_dir)

    @cached_property
    def signature(self) -> str:
        return self.call.describe(self.ranges)

    @cached_property
    def platform(self) -> tuple[str, str]:
        """GPUs of one kind share their engines, whatever their index."""
        return self.backend.library(), self.backend.hardware(self.call.device)

    @cached_property
    def trace_key(self) -> str:
        settings = self.call.device.type, self.options.precision, dict(self.options.translations)
        return fingerprint(self.digests.structure, self.signature, settings, toolchain())

    @cached_property
    def family_key(self) -> str:
        """Equal for engines that differ only in their weights."""
        return fingerprint(self.trace_key, self.platform, self.options.tolerance, self.options.refit)

    @cached_property
    def key(self) -> str:
        return fingerprint(self.family_key, self.digests.weights)


@cache
def toolchain() -> str:
    """Whatever shapes a graph besides the module: the exporter's versions and this package's own code."""
    versions = [importlib.metadata.version(name) for name in ("onnx", "onnxscript")]
    return fingerprint(str(torch.__version__), torch.version.cuda, versions, code_digest(PACKAGE))


def code_digest(folder: Path) -> str:
    """Of the source without its comments, which takes a fraction of the time of compiling it."""
    texts = [_COMMENT.sub(b"", path.read_bytes()) for path in sorted(folder.rglob("*.py"))]
    return fingerprint([b"\n".join(line for line in text.splitlines() if line.strip()) for text in texts])
