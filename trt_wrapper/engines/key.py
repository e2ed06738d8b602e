"""The names under which the cache keeps things."""

import importlib.metadata
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Self

import torch
from torch import nn

from ..backends import BACKENDS
from ..backends.protocol import Backend
from ..calls import samples
from ..calls.arguments import Call
from ..modules import reference
from ..modules.fingerprint import fingerprint, weights_digest
from ..modules.reference import Reference
from ..options import Options, ShapeRange
from .cache import Cache

PACKAGE = Path(__file__).parents[1]
_COMMENT = re.compile(rb"(^|  )#.*", re.MULTILINE)


@dataclass(frozen=True)
class Request:
    """All that decides an engine. Each key covers what the one before it does, and more."""

    module: nn.Module
    structure: str  #: A digest of what the module computes for the call, the values of its weights apart.
    call: Call
    ranges: Mapping[int, ShapeRange]
    options: Options

    @classmethod
    def of(cls, module: nn.Module, call: Call, options: Options, expected: Reference | None = None) -> Self:
        """The request for a call of a module with no side effects. Pass its reference run, if that is at hand."""
        ranges = call.ranges(options)
        typical = {index: allowed.opt for index, allowed in ranges.items() if call.shapes[index] != allowed.opt}
        if typical:  # the key must not depend on which shape of a range comes first
            with suppress(RuntimeError, ValueError, IndexError):
                expected = reference.compute(module, samples.resized(call, typical), options)
        expected = expected or reference.compute(module, call, options)
        return cls(module, expected.structure, call, ranges, options)

    @property
    def backend(self) -> Backend:
        return BACKENDS[self.options.backend]

    @property
    def refit(self) -> bool:
        """Whether new weights go into an earlier engine. Unless the caller says, the library's speed at it decides."""
        return self.backend.refits_quickly() if self.options.refit is None else self.options.refit

    @cached_property
    def store(self) -> Cache:
        return Cache(self.options.cache_dir)

    @cached_property
    def signature(self) -> str:
        return self.call.describe(self.ranges)

    @cached_property
    def platform(self) -> tuple[str, str]:
        """The library and the kind of device. GPUs of one kind share their engines, whatever their index."""
        return self.backend.library(), self.backend.hardware(self.call.device)

    @cached_property
    def trace_key(self) -> str:
        settings = self.call.device.type, self.options.precision, dict(self.options.translations)
        return fingerprint(type(self.module).__name__, self.structure, self.signature, settings, toolchain())

    @cached_property
    def family_key(self) -> str:
        """Equal for engines that differ only in their weights."""
        options = self.options
        builder = options.workspace, options.optimization_level, options.exposes_overflows
        return fingerprint(self.trace_key, self.platform, options.tolerance, self.refit, builder)

    @cached_property
    def weights(self) -> str:
        return weights_digest(self.module)

    @cached_property
    def key(self) -> str:
        return fingerprint(self.family_key, self.weights)


@cache
def toolchain() -> str:
    """Whatever shapes a graph besides the module: the exporter's versions and this package's own code."""
    versions = [importlib.metadata.version(name) for name in ("onnx", "onnxscript")]
    return fingerprint(str(torch.__version__), torch.version.cuda, versions, code_digest(PACKAGE))


def code_digest(folder: Path) -> str:
    """A digest of a package's source without its comments, which is far quicker than compiling it."""
    texts = [_COMMENT.sub(b"", path.read_bytes()) for path in sorted(folder.rglob("*.py"))]
    return fingerprint([b"\n".join(line for line in text.splitlines() if line.strip()) for text in texts])
