"""Every kernel compiles for every GPU that may run it. That needs NVRTC, and no GPU."""

import struct
from dataclasses import make_dataclass, replace

import pytest
import torch
from vista3d_trt.scripts.segment.blend import blend_program

from trt_wrapper.kernels import checksum, elementwise, marching, nvrtc, pointwise, stem, tiled
from trt_wrapper.kernels.convolution import DOWN, POINTWISE, POINTWISE_UP, SAME, UP, Problem
from trt_wrapper.kernels.storage import cache_folder

# What one block may have, in KiB, from the table of compute capabilities in the CUDA C++ Programming Guide.
SHARED_KIB = {(7, 5): 64, (8, 0): 163, (8, 6): 99, (8, 9): 99, (9, 0): 227, (10, 0): 227, (12, 0): 99}
SIZE = (8, 8, 8)


def programs(problems):
    variants = [module.variants(problem) for module in (marching, pointwise, stem) for problem in problems]
    variants += [tiled.variants(problem, hopper) for hopper in (False, True) for problem in problems]
    return {variant.program for each in variants for variant in each}


# One variant of each file is compiled for every GPU, and those that differ most from it for the first that runs them.
ONE_OF_EACH = {
    *programs([Problem(DOWN, SIZE, (48,), 48), Problem(POINTWISE, SIZE, (32,), 25, planar=torch.float16)]),
    marching.variants(Problem(SAME, SIZE, (32, 32), 32))[0].program,
    stem.Stem(48).program,
    *(elementwise.PROGRAM, checksum.PROGRAM, blend_program(48)),
}
OTHERS = programs(
    [
        Problem(SAME, SIZE, (48,), 48, head=True),
        Problem(SAME, SIZE, (128,), 16),
        Problem(UP, SIZE, (96,), 48),
        Problem(POINTWISE_UP, SIZE, (64,), 32),
    ]
)


def static_shared_bytes(cubin):
    """The largest `.nv.shared.*` section of an ELF file."""
    (table,), (size, count, names) = struct.unpack_from("<Q", cubin, 40), struct.unpack_from("<3H", cubin, 58)
    sections = [struct.unpack_from("<I20xQQ", cubin, table + index * size) for index in range(count)]
    strings = cubin[sections[names][1] :]
    return max((size for name, _, size in sections if strings.startswith(b".nv.shared.", name)), default=0)


@pytest.mark.parametrize("capability", SHARED_KIB, ids=lambda capability: "sm_{}{}".format(*capability))
def test_every_kernel_compiles_and_fits_in_shared_memory(capability):
    wanted = [program for program in ONE_OF_EACH if program.runs_on(capability)]
    wanted += [program for program in OTHERS if capability == (nvrtc.HOPPER if program.hopper else (8, 0))]
    assert len(wanted) >= 5
    for program in wanted:
        cubin = nvrtc.compile_for(program, capability)
        assert static_shared_bytes(cubin) + program.shared_bytes <= 1024 * SHARED_KIB[capability], program


def test_every_variant_fits_in_the_shared_memory_of_every_gpu_that_runs_it():
    widths = range(16, 400, 16)
    geometries = (SAME, DOWN, UP, POINTWISE, POINTWISE_UP)
    for program in programs([Problem(kind, SIZE, (a,), b) for kind in geometries for a in widths[:7] for b in widths]):
        assert all(program.shared_bytes <= 1024 * kib for gpu, kib in SHARED_KIB.items() if program.runs_on(gpu))


def test_no_cuda_file_is_left_out():
    assert {program.file for program in ONE_OF_EACH} >= set(nvrtc.SOURCES.glob("*.cu"))


@pytest.mark.parametrize(
    "fields",
    [
        [("channels", int), ("voxels", int), ("width", int)],
        [("voxels", int), ("channels", float), ("width", int)],
        [("voxels", int), ("channels", int)],
    ],
    ids=["order", "type", "size"],
)
def test_arguments_that_differ_from_the_c_structure_do_not_compile(fields):
    with pytest.raises(nvrtc.KernelError, match=r"Strips.* in Python"):
        nvrtc.compile_for(replace(elementwise.PROGRAM, arguments=(make_dataclass("Strips", fields),)), (7, 5))


def test_a_failure_shows_the_compilers_log():
    with pytest.raises(nvrtc.KernelError, match=r"(?s)sm_75.*blend\.cu\(5\): error.*must keep its channels"):
        nvrtc.compile_for(blend_program(40), (7, 5))


def test_a_cubin_is_kept_and_a_damaged_one_is_not_read(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    program, compiled, compile_for = blend_program(8), [], nvrtc.compile_for
    monkeypatch.setattr(nvrtc, "compile_for", lambda *arguments: compiled.append(arguments) or compile_for(*arguments))
    cubin = nvrtc.binary(program, (7, 5))
    assert (nvrtc.binary(program, (7, 5)), len(compiled)) == (cubin, 1)
    (kept,) = cache_folder("kernels").iterdir()
    kept.write_bytes(kept.read_bytes()[:-1])
    assert (nvrtc.binary(program, (7, 5)), len(compiled)) == (cubin, 2)
    assert len({cubin, nvrtc.binary(program, (8, 0)), nvrtc.binary(blend_program(16), (7, 5))}) == 3
