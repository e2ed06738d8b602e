"""One module's loaded engines, each filed under the signature of the calls that it serves."""

import dataclasses
import logging
import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from ..backends import BACKENDS
from ..calls.arguments import Call
from ..errors import EngineError, LastingError
from ..options import Options
from ..status import EngineStatus
from . import choice, padding
from .engine import Engine
from .key import Request
from .obtain import discard
from .route import Route

log = logging.getLogger("trt_wrapper")


@dataclass(frozen=True)
class Refusal:
    """Why a call gets no engine. It is not the error itself, whose traceback would keep the call's tensors alive."""

    kind: type[EngineError]
    message: str
    until: float = math.inf
    status: EngineStatus | None = None  # of an engine that was right, but too slow

    def error(self) -> EngineError:
        return self.kind(self.message)


class _Signature(NamedTuple):
    """The calls that one engine serves."""

    kind: Hashable  # equal for calls that differ only in their shapes
    text: str


class _Loaded(NamedTuple):
    """An engine, and the module that it stands for."""

    engine: Engine
    structure: str
    weights: object  # equal for equal values of the weights


class EnginePool:
    """Loads a module's engines, and keeps them over a change of the module in case they can still serve."""

    def __init__(self, module: nn.Module, options: Options) -> None:
        self._module = module
        self._options = options
        self._engines: dict[_Signature, _Loaded] = {}
        self._refusals: dict[_Signature, Refusal] = {}
        self._earlier: dict[_Signature, _Loaded] = {}  # from before a change, which may turn out not to matter
        self._retired: set[_Signature] = set()
        self.captured: set[Engine] = set()  #: CUDA graphs read these engines' memory, whatever the module becomes.

    def statuses(self) -> tuple[EngineStatus, ...]:
        serving = [loaded.engine.status for loaded in list(self._engines.values())]
        too_slow = [refusal.status for refusal in list(self._refusals.values()) if refusal.status]
        return (*serving, *too_slow)

    def invalidate(self) -> None:
        """The module has changed. An engine serves again only once it turns out to be the right one still."""
        self._earlier |= self._engines
        self._engines = {}
        self._refusals = {}
        self._retired = set()

    def has_kind(self, call: Call) -> bool:
        """Whether an engine serves calls that differ from this one at most in their shapes."""
        return any(signature.kind == call.kind for signature in self._engines)

    def find(self, call: Call) -> Engine | None:
        """The call's engine, if one is loaded. Raises the reason if one has been refused."""
        signature = self._signature(call)
        if signature in self._refusals:
            raise self._refusals[signature].error()
        loaded = self._engines.get(signature)
        return loaded.engine if loaded else None

    def _signature(self, call: Call) -> _Signature:
        """The signature of the call's declared ranges, unless their engine serves only its own shapes."""
        ranged = _Signature(call.kind, call.describe(call.ranges(self._options)))
        loaded = self._engines.get(ranged)
        if loaded and loaded.engine.status.signature != ranged.text and loaded.engine.interface.shapes != call.shapes:
            return _Signature(call.kind, call.describe({}))
        return ranged

    def retire(self, engine: Engine, call: Call) -> bool:
        """Drop an engine that is wrong for the shapes that it was built on, here and in the cache, but only once."""
        signature = self._signature(call)
        if signature in self._retired or engine.interface.shapes != call.shapes:
            return False
        self._retired.add(signature)
        self._engines.pop(signature, None)
        if engine.status.backend in BACKENDS:
            options = dataclasses.replace(self._options, backend=engine.status.backend)
            discard(Request.of(self._module, call, options))
        return True

    def padded_route(self, call: Call) -> Route | None:
        """A route to the smallest engine that has this call's shapes, but for a larger batch."""
        engines = [loaded.engine for signature, loaded in self._engines.items() if signature.kind == call.kind]
        if any(engine.interface.writes or engine.interface.stores for engine in engines):
            return None
        for engine in sorted(engines, key=lambda engine: engine.interface.shapes):
            if missing := padding.missing_rows(call.shapes, engine.interface.shapes):
                proven = padding.prove(self._module, call, missing)
                return Route(engine, proven) if proven else None
        return None

    def load(self, call: Call, request: Request, weights: object, start: float) -> Engine:
        """File an engine for the call: the earlier one if it can still serve, or else a new one.

        Args:
            weights: Equal for equal values of the module's weights.
            start: When, by `perf_counter`, the work on this call began.
        """
        signature = self._signature(call)
        engine = self._revive(signature, request, weights)
        if engine is None:
            try:
                engine = choice.choose_engine(request, start)
            except LastingError as error:
                self._refusals[signature] = Refusal(type(error), str(error))
                raise
            self._judge_speed(signature, engine)
        self._engines[signature] = _Loaded(engine, request.structure, weights)
        return engine

    def _revive(self, signature: _Signature, request: Request, weights: object) -> Engine | None:
        """The engine from before the module's latest change, if it computes the same and has or takes these weights."""
        self._earlier = {
            key: loaded
            for key, loaded in self._earlier.items()
            if loaded.weights == weights or (loaded.engine.update_weights and loaded.engine not in self.captured)
        }
        earlier = self._earlier.pop(signature, None)
        if earlier is None or earlier.structure != request.structure:
            return None
        if earlier.engine.status.signature not in (request.signature, request.call.describe({})):
            return None
        if earlier.weights != weights and earlier.engine.update_weights:
            earlier.engine.update_weights(self._module)
        return earlier.engine

    def _judge_speed(self, signature: _Signature, engine: Engine) -> None:
        if engine.status.speedup >= 1:
            return
        finding = f"is slower than the module, at {engine.status.speedup:.2f} times its speed"
        options = self._options
        if options.keep == "faster" or (options.backend == "auto" and options.fallback):
            cause = "keep='faster'" if options.keep == "faster" else "backend='auto' keeps the faster"
            refusal = Refusal(EngineError, f"Its engine {finding}, and {cause}.", status=engine.status)
            self._refusals[signature] = refusal
            raise refusal.error()
        if self._options.fallback:  # without it, the caller has ruled PyTorch out
            name = type(self._module).__name__
            log.warning("The engine for %s %s. Pass keep='faster' to leave such calls in PyTorch.", name, finding)
