"""What `status` reports."""

from dataclasses import dataclass
from typing import NamedTuple


class Part(NamedTuple):
    """A part of a fused network, and what runs it."""

    name: str  #: Such as "3x3x3 convolution, 32 to 32 channels on 128x128x128, after a norm".
    runs_on: str  #: Such as "our marching kernel", "cuDNN", "PyTorch" or "TensorRT-RTX 1.4.0.76".


@dataclass(frozen=True)
class EngineStatus:
    """What serves one kind of call: an engine, the engines of a partitioned call, or a fused network."""

    signature: str  #: The calls that it serves.
    library: str  #: Such as "TensorRT-RTX 1.4.0.76".
    from_cache: bool  #: False when this wrapper built it.
    build_seconds: float  #: Export, build and check, whenever they took place.
    library_load_seconds: float  #: The library's own load: deserialising and making an execution context.
    overhead_seconds: float  #: The rest of getting it ready, build apart: imports, hashing, reading, checksums.
    error: float  #: Relative L2 error against PyTorch in the check, for the worst output.
    speedup: float = 1.0  #: PyTorch's time over the engine's, in the check. Below 1, the engine is the slower.
    refitted: bool = False  #: Whether it came from an earlier engine, by a change of weights.
    pieces: int = 1  #: How many engines a partitioned call runs.
    pytorch_operators: tuple[str, ...] = ()  #: The operators that PyTorch runs between them.
    backend: str = ""  #: "kernels" for a fused network, or else the engines' backend.
    parts: tuple[Part, ...] = ()  #: Of a fused network, in order.
    report: str | None = None  #: Which layer made the first engine wrong, and how that was repaired.


@dataclass(frozen=True)
class Status:
    """One wrapper. The properties sum up its engines."""

    name: str  #: Its path in the model; "" for the model itself.
    backend: str  #: What ran the latest call: "kernels", "tensorrt", "onnxruntime", "tvm" or "pytorch".
    reason: str | None  #: Why that was PyTorch; None when it was an engine.
    precision: str
    engines: tuple[EngineStatus, ...]

    @property
    def library(self) -> str | None:
        return self.engines[0].library if self.engines else None

    @property
    def from_cache(self) -> bool:
        return bool(self.engines) and all(engine.from_cache for engine in self.engines)

    @property
    def report(self) -> str | None:
        """Which layer made an engine wrong: the report of its repair, or the reason why PyTorch runs in its place."""
        refusal = self.reason if self.reason and "Polygraphy finds" in self.reason else None
        return refusal or next((engine.report for engine in self.engines if engine.report), None)

    @property
    def refitted(self) -> bool:
        return any(engine.refitted for engine in self.engines)

    @property
    def speedup(self) -> float | None:
        return min((engine.speedup for engine in self.engines), default=None)

    @property
    def build_seconds(self) -> float:
        return sum(engine.build_seconds for engine in self.engines)

    @property
    def library_load_seconds(self) -> float:
        return sum(engine.library_load_seconds for engine in self.engines)

    @property
    def overhead_seconds(self) -> float:
        return sum(engine.overhead_seconds for engine in self.engines)

    @property
    def error(self) -> float | None:
        return max((engine.error for engine in self.engines), default=None)
