"""Engines for the stretches of a call that convert, with PyTorch running the operators between them."""

import dataclasses
import inspect
import itertools
import pickle
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..calls.arguments import Call
from ..errors import LastingError, UnsupportedError
from ..export.operations import DEVICE, Operation, Piece, Trace, trace_call
from ..fusion import overflow
from ..modules import reference
from ..modules.contents import named_weights
from ..modules.fingerprint import fingerprint
from ..modules.measure import engine_error, mismatch, seconds_per_call
from ..options import Options
from ..status import EngineStatus
from .engine import Engine, Interface
from .key import Request
from .obtain import obtain
from .progress import Progress
from .route import Route

Values = dict[str, Any]
_FLAGS = "<flags>"  # among the values, the list of the sums that make the overflow flag
_SIGNATURE = inspect.signature(lambda *inputs: None)


def obtain_partitioned(request: Request, start: float, excluded: Sequence[str] = ()) -> Engine:
    """Chain engines and PyTorch, which runs what does not convert and the submodules at the `excluded` paths.

    Each engine is checked in the child, like any other. Only this process has the user's kernels, so it checks the
    whole, each time that it is put together.
    """
    call = request.call
    name = f"{fingerprint(request.family_key, call.shapes, excluded)}.steps"
    expected = reference.compute(request.module, call, request.options, timed=True)
    if known := request.store.read(name):
        request.store.mark_used(name)
        trace, eager = pickle.loads(known.payload)
    else:
        with Progress(type(request.module).__name__) as progress:
            progress.stage = "partitioning"
            trace = trace_call(request.module, call, expected)
        translated = {*map(str, request.options.translations)}
        prefixes = tuple(f"{path}." for path in excluded)
        eager = {
            operation.name
            for operation in trace.operations
            if (_is_foreign(operation) and operation.operator not in translated)
            or f"{operation.module}.".startswith(prefixes)
        }
    chain = _assemble(request, trace, eager)
    error = engine_error(chain(call.tensors), expected.outputs)
    if not error <= expected.tolerance:
        raise LastingError(mismatch(error, expected.tolerance))
    if not known and trace.reusable:
        request.store.write(name, {}, pickle.dumps((trace, eager)))
    pieces = chain.statuses
    building = sum(piece.build_seconds for piece in pieces if not piece.from_cache)
    loading = sum(piece.library_load_seconds for piece in pieces)
    status = EngineStatus(
        signature=call.describe({}),
        library=request.backend.library(),
        from_cache=all(piece.from_cache for piece in pieces),
        build_seconds=sum(piece.build_seconds for piece in pieces),
        library_load_seconds=loading,
        overhead_seconds=time.perf_counter() - start - building - loading,
        error=error,
        speedup=expected.seconds / seconds_per_call(lambda: chain(call.tensors), call.device),
        refitted=any(piece.refitted for piece in pieces),
        pieces=len(pieces),
        pytorch_operators=tuple(
            dict.fromkeys(operation.operator for operation in trace.operations if operation.name in eager)
        ),
    )
    return Engine(chain, Interface.of(call, expected), status)


def _is_foreign(operation: Operation) -> bool:
    """Whether this is a user's operator, or makes uninitialised memory for one, which no check could compare."""
    library, _, rest = operation.operator.partition(".")
    return library not in ("aten", "prims", "getitem") or rest.startswith(("empty", "new_empty"))


def _assemble(request: Request, trace: Trace, eager: set[str]) -> "Chain":
    """Make the chain. Each further operation that turns out not to convert is added to `eager`, PyTorch's share."""
    while True:
        try:
            chain = Chain(request, trace, eager)
        except _Refused as refused:
            eager |= {
                operation.name for operation in trace.operations if operation.settings() == refused.operation.settings()
            }
            continue
        if not chain.statuses:
            raise LastingError("Nothing is left for an engine between the operators that do not convert. Use PyTorch.")
        return chain


@dataclass
class _Refused(Exception):
    """A library cannot convert this operation."""

    operation: Operation


class PieceEngine:
    """An engine for a piece of a trace, built and checked on the given values of its inputs."""

    def __init__(self, piece: Piece, values: Mapping[str, Any], options: Options) -> None:
        self._inputs = piece.inputs
        options = dataclasses.replace(options, shapes={}, batch=None)
        self._route = Route(obtain(Request.of(piece, self._call(values), options), time.perf_counter()))
        self.status = self._route.engine.status

    def __call__(self, values: Mapping[str, Any]) -> Sequence[Any]:
        """Return the piece's outputs."""
        return self.run(values)[0]

    def run(self, values: Mapping[str, Any]) -> tuple[Sequence[Any], list[torch.Tensor]]:
        """Return the piece's outputs, and its overflow flags."""
        call = self._call(values)
        outputs = self._route.run(call)
        return self._route.deliver(call, outputs), outputs[len(self._route.engine.interface.dtypes) :]

    def _call(self, values: Mapping[str, Any]) -> Call:
        return Call(_SIGNATURE, tuple(values[name] for name in self._inputs), {})


class Chain:
    """Runs a trace on the caller's stream. It is made by running it once, since each engine needs a real input."""

    def __init__(self, request: Request, trace: Trace, eager: set[str]) -> None:
        self._trace = trace
        self._read = {name for operation in trace.operations for name in operation.reads()}
        device = request.call.device
        self.statuses: list[EngineStatus] = []
        self._stages: list[tuple[Callable[[Values], None], set[str]]] = []  # with the values that each leaves spent
        named = named_weights(request.module)
        weights = trace.constants | {
            slot: named[name].detach().to(dtype) for slot, (name, dtype) in trace.weights.items()
        }
        self._fixed: Values = {DEVICE.name: device}
        self._fixed |= {name: weights[name].to(device) for name in trace.outputs if name in weights}
        values = self._bind(request.call.tensors)
        stretches = list(_stretches(trace.operations, eager))
        for index, operations in enumerate(stretches):
            later = {*trace.outputs, *(name for rest in stretches[index + 1 :] for name in _reads(rest))}
            own = {name: weights[name] for name in _reads(operations) if name in weights}
            inputs = [name for name in _reads(operations) if name not in own]
            if operations[0].name in eager or not inputs or all(map(_is_view, operations)):
                placed = {name: tensor.to(device) for name, tensor in own.items()}
                self._fixed |= placed
                values |= placed
                stage = _in_pytorch(operations)
            else:
                outputs = [operation.name for operation in operations if operation.name in later]
                piece = Piece(operations, inputs, own, outputs).eval()
                stage = self._in_engine(request, piece, operations, values)
            self._stages.append((stage, {*inputs, *(operation.name for operation in operations)} - later))
            _advance(values, *self._stages[-1])

    def _in_engine(
        self, request: Request, piece: Piece, operations: list[Operation], values: Values
    ) -> Callable[[Values], None]:
        try:
            engine = PieceEngine(piece, values, request.options)
        except UnsupportedError as error:
            if not error.path:
                raise
            raise _Refused(operations[int(error.path.removeprefix("operations."))]) from error
        self.statuses.append(engine.status)
        # Any operator may come next and hide an overflow. What is not finite even now is meant so, as in a mask.
        outputs = dict(zip(piece.outputs, engine(values), strict=True))
        suspects = [name for name in piece.outputs if name in self._read and _is_finite_float(outputs[name])]
        if not request.options.exposes_overflows:
            suspects = []

        def run(values: Values) -> None:
            outputs, flags = engine.run(values)
            values.update(zip(piece.outputs, outputs, strict=True))
            values[_FLAGS] += [*(flag[0] for flag in flags), *(overflow.total(values[name]) for name in suspects)]

        return run

    def _bind(self, inputs: Sequence[torch.Tensor]) -> Values:
        return self._fixed | dict(zip(self._trace.inputs, inputs, strict=True)) | {_FLAGS: []}

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        values = self._bind(inputs)
        for stage, spent in self._stages:
            _advance(values, stage, spent)
        flags = [overflow.flag(*values[_FLAGS])] if values[_FLAGS] else []
        return [*(values[name] for name in self._trace.outputs), *flags]


def _is_finite_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and bool(value.isfinite().all())


def _advance(values: Values, stage: Callable[[Values], None], spent: set[str]) -> None:
    """Run a stage, and free the values that no later one reads."""
    stage(values)
    for name in spent:
        values.pop(name, None)


def _in_pytorch(operations: list[Operation]) -> Callable[[Values], None]:
    def run(values: Values) -> None:
        for operation in operations:
            values[operation.name] = operation.run(values)

    return run


def _stretches(operations: list[Operation], eager: set[str]) -> Iterator[list[Operation]]:
    """Cut the operations, in their order, into runs for PyTorch and for engines. `getitem` stays with its tuple."""
    side = {operation.name: operation.name in eager for operation in operations}
    side |= {operation.name: side[operation.reads()[0]] for operation in operations if operation.operator == "getitem"}
    return (list(group) for _, group in itertools.groupby(operations, lambda operation: side[operation.name]))


def _reads(operations: list[Operation]) -> list[str]:
    """What these operations need from before them."""
    made = {operation.name for operation in operations}
    return list(dict.fromkeys(name for operation in operations for name in operation.reads() if name not in made))


def _is_view(operation: Operation) -> bool:
    return operation.operator == "getitem" or operation.function.is_view
