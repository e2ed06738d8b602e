"""From a CUDA file to machine code, by the NVRTC that PyTorch's wheels bring, and kept on disk. Needs no GPU."""

import ctypes
import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from platformdirs import user_cache_path

from ..common.atomic import replacing
from ..common.errors import ResourceError

SOURCES = Path(__file__).parent
Capability = tuple[int, int]


class KernelError(RuntimeError):
    """One of our kernels does not compile, or gives a wrong result. Its twin can do the job."""


@dataclass(frozen=True)
class Program:
    """A CUDA file, with the constants that it is compiled for."""

    name: str
    constants: tuple[tuple[str, int], ...] = ()
    shared_bytes: int = 0
    """The most that a launch asks for."""
    oldest: Capability = (7, 5)
    hopper: bool = False
    """Whether it uses instructions that only compute capability 9.0 has."""

    def runs_on(self, capability: Capability) -> bool:
        return capability == (9, 0) if self.hopper else capability >= self.oldest

    def source(self) -> str:
        constants = "".join(f"#define {name} {value}\n" for name, value in self.constants)
        return constants + "".join(_text(name) for name in ("ptx.cuh", "common.cuh", f"{self.name}.cu"))


def cache_folder() -> Path:
    return user_cache_path("vista3d-trt", appauthor=False) / "kernels"


@cache
def sources_digest() -> str:
    return hashlib.sha256("".join(_text(file.name) for file in sorted(SOURCES.glob("*.cu*"))).encode()).hexdigest()


def binary(program: Program, capability: Capability) -> bytes:
    """The program's cubin. A cached one begins with its own checksum, and is compiled again if that is wrong."""
    key = hashlib.sha256(repr((program.source(), capability, torch.version.cuda)).encode()).hexdigest()
    path = cache_folder() / f"{program.name}-{key[:32]}.cubin"
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    made = compile_for(program, capability)
    with suppress(ResourceError), replacing(path) as temporary:
        temporary.write_bytes(hashlib.sha256(made).digest() + made)
    return made


def compile_ahead(programs: Iterable[Program], capability: Capability) -> None:
    """Fill the cache, side by side. A failure shows when that program is used."""
    with ThreadPoolExecutor() as pool:
        for program in programs:
            pool.submit(binary, program, capability)


def compile_for(program: Program, capability: Capability) -> bytes:
    nvrtc, handle = _library(), ctypes.c_void_p()
    architecture = f"sm_{capability[0]}{capability[1]}{'a' * program.hopper}"
    options = (ctypes.c_char_p * 3)(f"-arch={architecture}".encode(), b"-std=c++17", b"-default-device")

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(handle, ctypes.byref(size))
        getattr(nvrtc, f"nvrtcGet{what}")(handle, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    nvrtc.nvrtcCreateProgram(ctypes.byref(handle), program.source().encode(), program.name.encode(), 0, None, None)
    try:
        if nvrtc.nvrtcCompileProgram(handle, len(options), options):
            log = fetch("ProgramLog").decode(errors="replace").strip("\0\n")
            raise KernelError(f"NVRTC cannot compile {program.name}.cu for {architecture}: {log}")
        return fetch("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(handle))


@cache
def _text(name: str) -> str:
    """The marker makes the compiler's log name the file and its own line."""
    return f'#line 1 "{name}"\n{(SOURCES / name).read_text("utf-8")}'


@cache
def _library() -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)
    except (RuntimeError, OSError) as error:
        raise KernelError("NVRTC was not found. PyTorch's CUDA wheels bring it, so install one of those.") from error
