"""What will run the network on this machine and why, for `vista3d doctor`. Loads no weights."""

import torch

from trt_wrapper import tensorrt_installation
from trt_wrapper.fusion.autotune import Autotuner, plan_path
from trt_wrapper.kernels import elementwise, launch, nvrtc

from ..config.settings import ModelSettings


def describe(settings: ModelSettings) -> list[str]:
    """Lines on the device, the kernels, TensorRT and the plan."""
    if settings.device == "cpu":
        return ["Device: the CPU, as the setting `device` asks. A scan takes minutes there, and seconds on a GPU."]
    if not torch.cuda.is_available():
        cause = "PyTorch sees no NVIDIA GPU. Check the driver" if torch.version.cuda else "This PyTorch has no CUDA"
        return [f"Device: the CPU. {cause}. For seconds in place of minutes, use a GPU and a CUDA build of PyTorch."]
    index = int(settings.device.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        return [f"Device: there is no {settings.device}. PyTorch sees {torch.cuda.device_count()} CUDA GPUs."]
    device = torch.device("cuda", index)
    gpu = torch.cuda.get_device_properties(device)
    return [
        f"Device: {gpu.name}, compute capability {gpu.major}.{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB.",
        f"Kernels: {_kernels(settings, launch.capability(device))}",
        f"TensorRT: {_tensorrt(settings, device)}",
        *_plan(Autotuner(plan_path(device))),
    ]


def _kernels(settings: ModelSettings, capability: nvrtc.Capability) -> str:
    if not settings.amp or "kernels" not in settings.rewrites:
        return "switched off. They need `amp` and `rewrites#kernels`."
    if not elementwise.PROGRAM.runs_on(capability):
        return "none. They need compute capability 7.5 or later."
    try:
        nvrtc.compile_for(elementwise.PROGRAM, capability)
    except nvrtc.KernelError as error:
        return f"none. {error}"
    return "norms, sums and the blend" + (", and convolutions." if capability >= (8, 0) else "; cuDNN convolves.")


def _tensorrt(settings: ModelSettings, device: torch.device) -> str:
    found = tensorrt_installation(device)
    if found.problem:
        return f"{found.problem} Without it, PyTorch and our kernels do the job."
    if settings.trt == "auto":
        return f"{found.library}. With `trt: auto`, an engine runs only where the plan has measured a gain."
    return f"{found.library}." if settings.trt else f"{found.library}, but `trt` is false."


def _plan(plan: Autotuner) -> list[str]:
    if not plan.decisions:
        return ["Plan: none yet. The first scan times the choices on this GPU, or `vista3d build` does."]
    lines = [f"Plan: {plan.path}"]
    for key, decision in plan.decisions.items():
        times = sorted(decision.milliseconds.items(), key=lambda item: (item[0] != decision.winner, item[1]))
        part = key.partition(":")[0]
        ranking = "; then ".join(f"{candidate}, {milliseconds:.3f} ms" for candidate, milliseconds in times)
        lines.append(f"  {part}: {ranking}")
        lines += [f"    Failed, {candidate}: {cause}" for candidate, cause in decision.failures.items()]
    return lines
