"""Every kernel compiles for every GPU that may run it. That needs NVRTC, and no GPU."""

import struct

import pytest
from vista3d_trt.scripts.kernels import nvrtc, passes
from vista3d_trt.scripts.network.planned import programs

# What one block may have, in KiB, from the table of compute capabilities in the CUDA C++ Programming Guide.
SHARED_KIB = {(7, 5): 64, (8, 0): 163, (8, 6): 99, (8, 9): 99, (9, 0): 227, (10, 0): 227, (12, 0): 99}
PROGRAMS = {*programs(48, hopper=False), *programs(48, hopper=True), *programs(8, hopper=False)}


def static_shared_bytes(cubin):
    """The largest `.nv.shared.*` section of an ELF file."""
    (table,), (size, count, names) = struct.unpack_from("<Q", cubin, 40), struct.unpack_from("<3H", cubin, 58)
    sections = [struct.unpack_from("<I20xQQ", cubin, table + index * size) for index in range(count)]
    strings = cubin[sections[names][1] :]
    return max((size for name, _, size in sections if strings.startswith(b".nv.shared.", name)), default=0)


@pytest.mark.parametrize("capability", SHARED_KIB, ids=lambda capability: "sm_{}{}".format(*capability))
def test_every_kernel_compiles_and_fits_in_shared_memory(capability):
    wanted = [program for program in PROGRAMS if program.runs_on(capability)]
    assert {program.name for program in wanted} >= {"norm", "ends", "ring", *["tiled"] * (capability >= (8, 0))}
    for program in wanted:
        cubin = nvrtc.compile_for(program, capability)
        assert static_shared_bytes(cubin) + program.shared_bytes <= 1024 * SHARED_KIB[capability], program


def test_no_cuda_file_is_left_out():
    assert {program.name for program in PROGRAMS} == {file.stem for file in nvrtc.SOURCES.glob("*.cu")}


def test_a_failure_shows_the_compilers_log():
    with pytest.raises(nvrtc.KernelError, match=r"(?s)sm_75.*ring\.cu\(4\): error.*must keep its channels"):
        nvrtc.compile_for(passes.ring_program(40), (7, 5))


def test_a_cubin_is_kept_and_a_damaged_one_is_not_read(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    program, compiled, compile_for = passes.ring_program(8), [], nvrtc.compile_for
    monkeypatch.setattr(nvrtc, "compile_for", lambda *arguments: compiled.append(arguments) or compile_for(*arguments))
    cubin = nvrtc.binary(program, (7, 5))
    assert (nvrtc.binary(program, (7, 5)), len(compiled)) == (cubin, 1)
    (kept,) = nvrtc.cache_folder().iterdir()
    kept.write_bytes(kept.read_bytes()[:-1])
    assert (nvrtc.binary(program, (7, 5)), len(compiled)) == (cubin, 2)
    assert len({cubin, nvrtc.binary(program, (8, 0)), nvrtc.binary(passes.ring_program(16), (7, 5))}) == 3
