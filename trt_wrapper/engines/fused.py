"""A module's call as a fused network: our kernels for its 3D layers, and PyTorch or engines for the remainder."""

import logging
import pickle
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress

import torch
from torch import Tensor, nn

from ..errors import EngineError, LastingError, MismatchError, UnsupportedError, summarise
from ..export.operations import Piece, Trace, trace_call
from ..fusion import aliases, graph
from ..fusion.autotune import Autotuner, plan_path
from ..fusion.convert import convert
from ..fusion.executor import Executor, Values
from ..fusion.fuse import fuse
from ..fusion.layers import CONVOLUTIONS
from ..fusion.operators import ELEMENTWISE, OURS, PYTORCH, Operators, TunedOperators
from ..fusion.remainder import Stretch
from ..fusion.replay import Replay, can_capture
from ..fusion.steps import ConvolutionStep, Step, SumStep
from ..modules import reference
from ..modules.checksum import all_finite
from ..modules.contents import named_weights
from ..modules.fingerprint import fingerprint
from ..modules.measure import engine_error, mismatch, seconds_per_call, time_when_idle
from ..modules.reference import Reference
from ..options import PRECISIONS, Options
from ..status import EngineStatus, Part
from .engine import Engine, Interface
from .key import Request, toolchain
from .partition import PieceEngine
from .progress import Progress

log = logging.getLogger("trt_wrapper")

WORTH_AN_ENGINE = 0.1
"""The share of the network's time from which a stretch of the remainder is tried as an engine."""


class FusedEngine:
    """Compiles a request in this process. The result is `engine`, which has agreed with the module.

    The remainder is all that is not fused. It consists of stretches, which are runs of consecutive operations.

    Args:
        start: When, by `perf_counter`, the work on this call began.
        piece_options: Those of the engines that may run stretches of the remainder. With None, PyTorch runs them all.
    """

    def __init__(self, request: Request, start: float, piece_options: Options | None) -> None:
        self._request = request
        self._device = request.call.device
        self._pieces: dict[Stretch, EngineStatus] = {}
        expected = reference.compute(request.module, request.call, request.options, timed=True)
        with Progress(type(request.module).__name__) as progress:
            progress.stage = "exporting"
            self._trace, self._from_cache = _cached_trace(request, expected)
            progress.stage = "compiling and timing kernels"
            with _on(self._device), _explained():
                self.engine = self._compile(expected, piece_options, start)

    def _compile(self, expected: Reference, piece_options: Options | None, start: float) -> Engine:
        request = self._request
        trace = self._trace
        network = convert(trace, self._device, request.options.exposes_overflows)
        steps = fuse(network.outputs)
        if not any(isinstance(step, ConvolutionStep) for step in steps):
            raise UnsupportedError(_why_nothing_fuses(trace))
        weights = {**named_weights(request.module), **trace.constants}
        self._executor = Executor(steps, network.outputs, _operators(self._device, request.options), weights)
        self._inputs = dict(zip(network.inputs, _contiguous(request.call.tensors), strict=True))
        self._executor(self._inputs)  # Libraries load on their first call, which must not be timed.

        seconds = {step: took for step, _, took in self._timed_steps()}
        total = sum(seconds.values())
        in_our_kernels = sum(took for step, took in seconds.items() if self._runs_on(step).startswith(OURS))
        self.kernels_share = in_our_kernels / total
        """The share of the network's time that our kernels take."""
        if piece_options and not aliases.written_through_aliases(trace):
            self._try_engines({step for step in steps if seconds[step] >= WORTH_AN_ENGINE * total}, piece_options)

        run = _FusedCall(self._executor, self._inputs, trace)
        outputs = run(request.call.tensors)
        if not all_finite(outputs) and all_finite(expected.outputs):
            raise reference.overflow_error()
        error = engine_error(outputs, expected.outputs)
        if not error <= expected.tolerance:
            raise MismatchError(mismatch(error, expected.tolerance))
        del outputs
        speedup = expected.seconds / seconds_per_call(lambda: run(request.call.tensors), self._device)
        # An engine holds its own weights, and so does a trace that found some among its constants.
        engines_hold_weights = any(name in trace.weights for stretch in self._pieces for name in stretch.inputs)
        update_weights = run.update_weights if trace.reusable and not engines_hold_weights else None
        status = self._status(error, speedup, time.perf_counter() - start)
        return Engine(run, Interface.of(request.call, expected), status, update_weights)

    def _timed_steps(self) -> Iterator[tuple[Step, Values, float]]:
        """Run the network once. Yield each step, with the values before it and the seconds that it took."""
        values: Values = dict(self._inputs)
        for step in self._executor.steps:
            began = time_when_idle(self._device)
            after = self._executor.run([step], values)
            yield step, values, time_when_idle(self._device) - began
            values = after

    def _try_engines(self, slow_steps: set[Step], options: Options) -> None:
        """Give each slow stretch to an engine, if one can be built that is faster."""
        for step, values, _ in self._timed_steps():
            stretch = _stretch_of(step)
            if stretch is None or step not in slow_steps or any(map(aliases.writes_in_place, stretch.operations)):
                continue
            given = {name: values[node] for name, node in zip(stretch.inputs, step.reads, strict=True)}
            weights = {name: x for name, x in given.items() if name in self._trace.weights | self._trace.constants}
            inputs = [name for name in given if name not in weights]
            piece = Piece(stretch.operations, inputs, weights, stretch.outputs).eval()
            autocast = self._request.call.autocast
            try:
                with torch.autocast(self._device.type, autocast, enabled=autocast is not None):
                    engine = PieceEngine(piece, given, options)
            except (EngineError, torch.OutOfMemoryError) as error:
                log.info("PyTorch keeps %s. %s", stretch, error)
                continue
            _, flags = engine.run(given)
            if engine.status.speedup > 1 and not flags:  # A stretch has no output for an overflow flag.
                stretch.engine = engine
                self._pieces[stretch] = engine.status

    def _runs_on(self, step: Step) -> str:
        """The name of the kernel or library that runs the step."""
        chosen = self._executor.operators.chosen
        if isinstance(step, ConvolutionStep):
            return chosen.get(step.problem, PYTORCH)
        if isinstance(step, SumStep) or isinstance(step.result, graph.FromPlanar):
            return chosen.get(ELEMENTWISE, PYTORCH)
        stretch = _stretch_of(step)
        return self._pieces[stretch].library if stretch in self._pieces else PYTORCH

    def _status(self, error: float, speedup: float, seconds: float) -> EngineStatus:
        steps = self._executor.steps
        remainder = [stretch for step in steps if (stretch := _stretch_of(step)) and stretch not in self._pieces]
        from_cache = self._from_cache and all(piece.from_cache for piece in self._pieces.values())
        return EngineStatus(
            signature=self._request.call.describe({}),
            backend="kernels",
            library="trt_wrapper's kernels",
            from_cache=from_cache,
            build_seconds=0 if from_cache else seconds,
            library_load_seconds=0,
            overhead_seconds=seconds if from_cache else 0,
            error=error,
            speedup=speedup,
            pieces=len(self._pieces),
            pytorch_operators=tuple(dict.fromkeys(each.operator for part in remainder for each in part.operations)),
            parts=tuple(Part(name, self._runs_on(step)) for step in steps if (name := _name_of(step))),
        )


class _FusedCall:
    """Runs an executor on a call's tensors: as a CUDA graph where it can, and otherwise step by step."""

    def __init__(self, executor: Executor, examples: Mapping[graph.Node, Tensor], trace: Trace) -> None:
        self._executor = executor
        self._inputs = list(examples)
        self._constants = trace.constants
        self._device = executor.operators.device
        self._replay: Replay | None = None
        if all(can_capture(operation, trace.types) for operation in trace.operations):
            executor(examples)  # An engine is captured right after a call outside the capture.
            with suppress(torch.AcceleratorError):  # The user's own operator may wait for the GPU.
                self._replay = Replay(executor, self._inputs, list(examples.values()))

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self._replay and not torch.cuda.is_current_stream_capturing():
            return self._replay(tensors)
        with torch.autocast(self._device.type, enabled=False):
            return self._executor(dict(zip(self._inputs, _contiguous(tensors), strict=True)))

    def update_weights(self, module: nn.Module) -> None:
        with _on(self._device):
            (self._replay or self._executor).update_weights({**named_weights(module), **self._constants})


def _cached_trace(request: Request, expected: Reference) -> tuple[Trace, bool]:
    """The call's trace, and whether it came from the cache. It holds for any values of the weights."""
    call = request.call
    name = f"{fingerprint(expected.structure, call.describe({}), call.device.type, toolchain())}.steps"
    if known := request.store.read(name):
        request.store.mark_used(name)
        return pickle.loads(known.payload), True
    trace = trace_call(request.module, call.with_tensors(_contiguous(call.tensors)), expected, call.autocast)
    if trace.reusable:
        with request.store.lock(name.removesuffix(".steps")):
            request.store.write(name, {}, pickle.dumps(trace))
    return trace, False


def _contiguous(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The inputs with the strides that they are traced with. A trace's views hold for no others."""
    return [tensor.contiguous() for tensor in tensors]


def _why_nothing_fuses(trace: Trace) -> str:
    if not any(operation.short_name in CONVOLUTIONS for operation in trace.operations):
        return "It has no 3D convolution. Choose another backend."
    return (
        "It has no 3D convolution that can be fused. One needs a batch in 16 or 32 bits, weights that are not computed "
        "(as by a weight norm), and tensors that are not changed through a view. Choose another backend."
    )


def _operators(device: torch.device, options: Options) -> Operators:
    if device.type == "cuda" and options.precision == "fp16":
        return TunedOperators(device, Autotuner(plan_path(device)))
    return Operators(device, PRECISIONS[options.precision].dtype)


@contextmanager
def _on(device: torch.device) -> Iterator[None]:
    """The setting for our own work: on that device, with no autocast, and making tensors that can be changed later."""
    current = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with current, reference.probing(), torch.autocast(device.type, enabled=False):
        yield


@contextmanager
def _explained() -> Iterator[None]:
    """Turn a failure of the compiler into a reason for the module to run another way."""
    try:
        yield
    except (EngineError, torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        raise LastingError(f"Its layers cannot be fused ({summarise(error)}). Choose another backend.") from error


def _stretch_of(step: Step) -> Stretch | None:
    function: Callable[..., object] | None = getattr(step.result, "function", None)
    return function if isinstance(function, Stretch) else None


def _name_of(step: Step) -> str | None:
    """What `status` calls a step; None for one that does no work."""
    if isinstance(step, SumStep):
        return str(step)
    if isinstance(step.result, graph.OpaqueLayer):
        return str(step.result.function)
    if stretch := _stretch_of(step):
        return str(stretch)
    names: dict[type, str] = {graph.FromPlanar: "To channels last", graph.Concat: "Concatenation"}
    return names.get(type(step.result))
