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
        timings = config.create_timing_cache(job.tuning.read_bytes() if job.tuning.exists() else b"")
        config.set_timing_cache(timings, ignore_mismatch=False)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise RuntimeError("the builder gave no engine")
    if not is_rtx():
        job.tuning.write_bytes(_view(config.get_timing_cache().serialize()))
    return _view(plan)


def configure(builder: trt.Builder, job: Job) -> trt.IBuilderConfig:
    config = builder.create_builder_config()
    (config.set_flag if job.tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
    if job.refittable and job.device.type == "cuda":  # such a build needs the GPU
        config.set_flag(trt.BuilderFlag.REFIT)
    if job.ranges:
        profile = builder.create_optimization_profile()
        for name, (least, best, most) in job.ranges.items():
            profile.set_shape(name, trt.Dims(least), trt.Dims(best), trt.Dims(most))
        config.add_optimization_profile(profile)
    if is_rtx() and (found := capability(job.device)) and (job.specialised or found == _TURING):
        _target(config, found)
    return config


def _target(config: Any, found: tuple[int, int]) -> None:
    """By default an RTX engine is for many GPUs: slower than one for this GPU, and of no use on Turing."""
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
