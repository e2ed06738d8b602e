"""Engines for the stretches of a call that convert, with PyTorch running the operators between them."""

import dataclasses
import inspect
import itertools
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..calls.arguments import Call
from ..errors import LastingError, UnsupportedError
from ..export.steps import DEVICE, Piece, Program, Step, trace
from ..modules import reference
from ..modules.contents import named_weights
from ..modules.fingerprint import fingerprint
from ..modules.measure import mismatch, relative_error, seconds_per_call
from ..status import EngineStatus
from .engine import Engine, Interface
from .key import Request
from .obtain import obtain
from .progress import Progress
from .route import Route

Values = dict[str, Any]
_SIGNATURE = inspect.signature(lambda *inputs: None)


def obtain_partitioned(request: Request, start: float) -> Engine:
    """Each engine is checked in the child, like any other. Only this process has the user's kernels, so it checks
    the whole, each time that it is put together."""
    call = request.call
    name = f"{fingerprint(request.family_key, call.shapes)}.steps"
    expected = reference.compute(request.module, call, request.options, timed=True)
    if known := request.store.read(name):
        request.store.mark_used(name)
        program, eager = pickle.loads(known.payload)
    else:
        with Progress(type(request.module).__name__) as progress:
            progress.stage = "partitioning"
            program = trace(request.module, call, expected)
        translated = {*map(str, request.options.translations)}
        eager = {step.name for step in program.steps if _is_foreign(step) and step.operator not in translated}
    chain = _assemble(request, program, eager)
    error = relative_error(chain(call.tensors), expected.outputs)
    if not error <= expected.tolerance:
        raise LastingError(mismatch(error, expected.tolerance))
    if not known and program.reusable:
        request.store.write(name, {}, pickle.dumps((program, eager)))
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
        pytorch_operators=tuple(dict.fromkeys(step.operator for step in program.steps if step.name in eager)),
    )
    return Engine(chain, Interface.of(call, expected), status)


def _is_foreign(step: Step) -> bool:
    """A user's operator; or uninitialised memory for one to write to, which no check could compare."""
    library, _, rest = step.operator.partition(".")
    return library not in ("aten", "prims", "getitem") or rest.startswith(("empty", "new_empty"))


def _assemble(request: Request, program: Program, eager: set[str]) -> "Chain":
    """Extends `eager` by each further step that turns out not to convert."""
    while True:
        try:
            chain = Chain(request, program, eager)
        except _Refused as refused:
            eager |= {step.name for step in program.steps if step.settings() == refused.step.settings()}
            continue
        if not chain.statuses:
            raise LastingError("Nothing is left for an engine between the operators that do not convert. Use PyTorch.")
        return chain


@dataclass
class _Refused(Exception):
    step: Step


class Chain:
    """Runs a program on the caller's stream. It is made by running it once, since each engine needs a real input."""

    def __init__(self, request: Request, program: Program, eager: set[str]) -> None:
        self._program, device = program, request.call.device
        self.statuses: list[EngineStatus] = []
        self._stages: list[tuple[Callable[[Values], None], set[str]]] = []  # with the values that each leaves spent
        named = named_weights(request.module)
        weights = program.constants | {
            slot: named[name].detach().to(dtype) for slot, (name, dtype) in program.weights.items()
        }
        self._fixed: Values = {DEVICE.name: device}
        self._fixed |= {name: weights[name].to(device) for name in program.outputs if name in weights}
        values, stretches = self._bind(request.call.tensors), list(_stretches(program.steps, eager))
        for index, steps in enumerate(stretches):
            later = {*program.outputs, *(name for rest in stretches[index + 1 :] for name in _reads(rest))}
            own = {name: weights[name] for name in _reads(steps) if name in weights}
            inputs = [name for name in _reads(steps) if name not in own]
            if steps[0].name in eager or not inputs or all(map(_is_view, steps)):
                placed = {name: tensor.to(device) for name, tensor in own.items()}
                self._fixed |= placed
                values |= placed
                stage = _in_pytorch(steps)
            else:
                piece = Piece(steps, inputs, own, [step.name for step in steps if step.name in later]).eval()
                stage = self._in_engine(request, piece, steps, values)
            self._stages.append((stage, {*inputs, *(step.name for step in steps)} - later))
            _advance(values, *self._stages[-1])

    def _in_engine(self, request: Request, piece: Piece, steps: list[Step], values: Values) -> Callable[[Values], None]:
        inputs, outputs = piece.inputs, piece.outputs

        def call(values: Values) -> Call:
            return Call(_SIGNATURE, tuple(values[name] for name in inputs), {})

        try:
            options = dataclasses.replace(request.options, shapes={}, batch=None)
            route = Route(obtain(Request.of(piece, call(values), options), time.perf_counter()))
        except UnsupportedError as error:
            if not error.path:
                raise
            raise _Refused(steps[int(error.path.removeprefix("steps."))]) from error
        self.statuses.append(route.engine.status)
        return lambda values: values.update(zip(outputs, route(call(values)), strict=True))

    def _bind(self, inputs: Sequence[torch.Tensor]) -> Values:
        return self._fixed | dict(zip(self._program.inputs, inputs, strict=True))

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        values = self._bind(inputs)
        for stage, spent in self._stages:
            _advance(values, stage, spent)
        return [values[name] for name in self._program.outputs]


def _advance(values: Values, stage: Callable[[Values], None], spent: set[str]) -> None:
    stage(values)
    for name in spent:
        values.pop(name, None)


def _in_pytorch(steps: list[Step]) -> Callable[[Values], None]:
    def run(values: Values) -> None:
        for step in steps:
            values[step.name] = step.run(values)

    return run


def _stretches(steps: list[Step], eager: set[str]) -> Iterator[list[Step]]:
    """In the module's own order, which keeps writes in place right. Taking a tuple apart goes with its maker."""
    side = {step.name: step.name in eager for step in steps}
    side |= {step.name: side[step.reads()[0]] for step in steps if step.operator == "getitem"}
    return (list(group) for _, group in itertools.groupby(steps, lambda step: side[step.name]))


def _reads(steps: list[Step]) -> list[str]:
    """What these steps need from before them."""
    made = {step.name for step in steps}
    return list(dict.fromkeys(name for step in steps for name in step.reads() if name not in made))


def _is_view(step: Step) -> bool:
    return step.operator == "getitem" or step.function.is_view
