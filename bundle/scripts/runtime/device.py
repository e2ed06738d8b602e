"""Which of several GPUs a process takes. Whether that GPU can be used is for the segmenter to say."""

import os

from ..common.errors import InputError


def rank_from_environment() -> int | None:
    """The index of the GPU that torchrun has given this process, if any."""
    return int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None


def device_for_rank(device: str, rank: int | None) -> str:
    """The setting `device`, with the GPU that `rank` or torchrun names filled in where the setting leaves it open."""
    import torch

    if device not in ("auto", "cuda"):
        if rank is None or device == f"cuda:{rank}" or (device == "cpu" and rank == 0):
            return device
        raise InputError(f"rank {rank} asks for GPU {rank}, but device is {device}. Give only one of them.")
    if not torch.cuda.is_available() and not rank:
        return device
    if rank is None:
        rank = rank_from_environment()
    if rank is None and os.environ.get("SLURM_LOCALID", "").isdecimal():
        rank = int(os.environ["SLURM_LOCALID"]) % torch.cuda.device_count()  # An `srun` task may see only its own GPU.
    if rank is None:
        rank = torch.cuda.current_device() if torch.cuda.is_initialized() else 0  # type: ignore[no-untyped-call]
    return f"cuda:{rank}"
