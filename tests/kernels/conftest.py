"""Kernels run on the GPU where there is one. Elsewhere g++ compiles their source against `ptx_on_cpu.h`."""

import ctypes
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest
import torch

from trt_wrapper.kernels import launch
from trt_wrapper.kernels.nvrtc import SOURCES
from trt_wrapper.kernels.structs import to_c

HEADER = Path(__file__).with_name("ptx_on_cpu.h")
COMPILE = ["g++", "-O1", "-march=native", "-std=c++17", "-w", "-fno-strict-aliasing", "-fPIC"]


def pytest_itemcollected(item):
    if torch.cuda.is_available() and "device" in item.fixturenames:
        item.add_marker(pytest.mark.gpu)


@pytest.fixture(scope="session")
def emulated(tmp_path_factory):
    @cache
    def common_parts():
        """The emulator as a library, and its header precompiled. Most of each kernel's build would go into them."""
        if not shutil.which("g++"):
            pytest.skip("needs a CUDA GPU, or g++")
        folder = tmp_path_factory.mktemp("emulator")
        emulator = folder / "emulator.so"
        header = shutil.copy(HEADER, folder)
        subprocess.run(
            [*COMPILE, "-shared", "-Wl,-Bsymbolic-functions", HEADER.with_suffix(".cpp"), "-o", emulator], check=True
        )
        subprocess.run([*COMPILE, "-xc++-header", header], check=True)
        return emulator, header

    @cache
    def library(program):
        emulator, header = common_parts()
        source = program.source().replace((SOURCES / "ptx.cuh").read_text(), "")
        source = f'#include "{header}"\n{source}\nextern "C" {{ const void* arguments; }}\n'
        for name, kind in re.findall(r"__global__ .* void (\w+)\(const (\w+) a\)", source):
            source += f'extern "C" void start_{name}() {{ {name}(*static_cast<const {kind}*>(arguments)); }}\n'
        path = tmp_path_factory.mktemp("kernel") / "kernel.so"
        subprocess.run(
            [*COMPILE, "-shared", "-xc++", "-", "-xnone", emulator, "-o", path], input=source.encode(), check=True
        )
        return ctypes.CDLL(path)

    def load(program, name, device):
        def run(grid, threads, shared_bytes, arguments):
            assert shared_bytes <= program.shared_bytes
            structure = to_c(arguments)
            ctypes.c_void_p.in_dll(code, "arguments").value = ctypes.addressof(structure)
            assert code.run_grid(code[f"start_{name}"], *(*grid, 1, 1)[:3], threads, shared_bytes) & 1

        code = library(program)
        return run

    return load


@pytest.fixture
def device(request, monkeypatch):
    torch.manual_seed(0)
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    monkeypatch.setattr(launch, "load", request.getfixturevalue("emulated"))
    monkeypatch.setattr(launch, "multiprocessors", lambda device: 2)
    return torch.device("cpu")
