"""From a CUDA file to machine code, by the NVRTC that PyTorch's wheels bring. Needs no GPU."""

import hashlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from .storage import cache_folder, store
from .structs import layout_checks

SOURCES = Path(__file__).parent
Capability = tuple[int, int]
HOPPER = (9, 0)


class KernelError(RuntimeError):
    """A kernel does not compile, or gives a wrong result. Its reference implementation can do the job."""


@dataclass(frozen=True)
class Program:
    """A CUDA file, with all that decides its machine code."""

    file: Path
    arguments: tuple[type, ...]
    """The dataclasses that its kernels take."""
    constants: tuple[tuple[str, int | str], ...] = ()
    shared_bytes: int = 0
    """The most shared memory that a launch asks for."""
    oldest: Capability = (7, 5)
    hopper: bool = False
    """Whether it uses instructions that only compute capability 9.0 has."""

    def runs_on(self, capability: Capability) -> bool:
        return capability == HOPPER if self.hopper else capability >= self.oldest

    def source(self) -> str:
        defines = [f"#define {name} {value}" for name, value in self.constants]
        texts = [_text(file) for file in (SOURCES / "ptx.cuh", SOURCES / "common.cuh", self.file)]
        checks = [line for kind in self.arguments for line in layout_checks(kind)]
        return "\n".join([*defines, *texts, *checks])


@cache
def sources_digest() -> str:
    """A digest of this folder's CUDA files."""
    return hashlib.sha256("".join(map(_text, sorted(SOURCES.glob("*.cu*")))).encode()).hexdigest()


def binary(program: Program, capability: Capability) -> bytes:
    """The program's cubin. A cached one begins with its own checksum, and is compiled again if that is wrong."""
    key = hashlib.sha256(repr((program.source(), capability, torch.version.cuda)).encode()).hexdigest()
    path = cache_folder("kernels") / f"{program.file.stem}-{key[:32]}.cubin"
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    cubin = compile_for(program, capability)
    store(path, hashlib.sha256(cubin).digest() + cubin)
    return cubin


def compile_ahead(
    programs: Iterable[Program], capability: Capability, meanwhile: Iterable[Callable[[], None]] = ()
) -> None:
    """Fill the cache, side by side. A failure shows when that program is used.

    This thread does the jobs of `meanwhile` for as long as it would have to wait, and leaves the rest.
    """
    with ThreadPoolExecutor() as pool:
        compiling = [pool.submit(binary, program, capability) for program in programs]
        for job in meanwhile:
            if all(future.done() for future in compiling):
                break
            job()


def compile_for(program: Program, capability: Capability) -> bytes:
    """Compile the program to a cubin."""
    major, minor = capability
    architecture = f"sm_{major}{minor}a" if program.hopper else f"sm_{major}{minor}"
    options = [f"-arch={architecture}".encode(), b"-std=c++17", b"-default-device"]
    try:
        from cuda.bindings import nvrtc

        _, handle = nvrtc.nvrtcCreateProgram(program.source().encode(), program.file.name.encode(), 0, [], [])
    except (ImportError, RuntimeError, OSError) as error:
        raise KernelError("NVRTC was not found. PyTorch's CUDA wheels bring it, so install one of those.") from error
    try:
        (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(handle)[1])
            nvrtc.nvrtcGetProgramLog(handle, log)
            complaint = log.decode(errors="replace").strip("\0\n")
            raise KernelError(f"NVRTC cannot compile {program.file.name} for {architecture}: {complaint}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(handle)[1])
        nvrtc.nvrtcGetCUBIN(handle, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


@cache
def _text(file: Path) -> str:
    """A file's text, after a marker that makes the compiler's log name the file and its own line."""
    return f'#line 1 "{file.name}"\n{file.read_text("utf-8")}'
