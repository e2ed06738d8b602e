"""Making a TensorRT engine from an ONNX file."""

from typing import TYPE_CHECKING, Any

from ..protocol import Job
from .installation import bindings, capability, is_rtx, logger

if TYPE_CHECKING:
    import tensorrt as trt
else:
    trt = bindings()

_TURING = (7, 5)


def build(job: Job) -> memoryview:
    builder = trt.Builder(logger())
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger())
    if not parser.parse_from_file(str(job.model)):
        raise RuntimeError(" ".join(str(parser.get_error(index)) for index in range(parser.num_errors)))
    config = configure(builder, job)
    if not is_rtx():  # RTX does not time kernels
        attach_timings(config, job.tuning.read_bytes() if job.tuning.exists() else b"")
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise RuntimeError("the builder gave no engine")
    if not is_rtx():
        job.tuning.write_bytes(_view(config.get_timing_cache().serialize()))
    return _view(plan)


def attach_timings(config: trt.IBuilderConfig, earlier: bytes) -> None:
    """Give the build a timing cache: the earlier one, or an empty one if that is refused, as of another device."""
    for data in (earlier, b""):
        timings = config.create_timing_cache(data)
        if timings is not None and config.set_timing_cache(timings, ignore_mismatch=False):
            return
    raise RuntimeError("the builder refused an empty timing cache")


def configure(builder: trt.Builder, job: Job) -> trt.IBuilderConfig:
    config = builder.create_builder_config()
    if job.tf32:
        config.set_flag(trt.BuilderFlag.TF32)
    else:
        config.clear_flag(trt.BuilderFlag.TF32)
    if job.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, job.workspace)
    if job.optimization_level is not None:
        config.builder_optimization_level = job.optimization_level
    if job.refittable and job.device.type == "cuda":  # such a build needs the GPU
        config.set_flag(trt.BuilderFlag.REFIT)
    if job.ranges:
        profile = builder.create_optimization_profile()
        for name, (least, best, most) in job.ranges.items():
            profile.set_shape(name, trt.Dims(least), trt.Dims(best), trt.Dims(most))
        config.add_optimization_profile(profile)
    found = capability(job.device)
    if is_rtx() and found and (job.specialised or found == _TURING):
        _target(config, found)
    return config


def _target(config: Any, found: tuple[int, int]) -> None:
    """Build for this GPU alone. By default an RTX engine is for many, which is slower and of no use on Turing."""
    names = bindings().ComputeCapability
    config.num_compute_capabilities = 1
    config.set_compute_capability(names.SM75 if found == _TURING else names.CURRENT, 0)


def refit(job: Job, plan: bytes) -> memoryview | None:
    runtime = trt.Runtime(logger())
    engine = runtime.deserialize_cuda_engine(plan)
    if engine is None or not engine.refittable:
        return None
    refitter = trt.Refitter(engine, logger())
    parser = trt.OnnxParserRefitter(refitter, logger())  # holds the weights until the refit is done
    if not parser.refit_from_file(str(job.model)) or not refitter.refit_cuda_engine():
        return None
    return _view(engine.serialize())


def _view(memory: Any) -> memoryview:
    return memoryview(memory)
