"""The cache is never misread, and costs nothing but caching when it fails."""

import json
import os
import queue
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import filelock
import pytest

from trt_wrapper.engines.cache import Cache

from .conftest import close, record, with_tvm
from .networks import small_net

#: A user's script, with no `__main__` guard.
SCRIPT = """
import json, sys, torch, trt_wrapper
from tests.trt_wrapper.networks import small_net
{prelude}
module, x = small_net().to({rig.device!r}), torch.ones(2, 4, device={rig.device!r})
options = dict(backend={rig.backend!r}, cache_dir=sys.argv[1], precision="fp32", fallback=False, refit=True)
fast = trt_wrapper.TRTWrapper(module, **options)
with torch.no_grad():
    torch.testing.assert_close(fast(x), module(x), atol=2e-3, rtol=2e-3)
found = sorted({{"onnx", "onnxscript", "polygraphy", "monai", "torch._dynamo"}} & set(sys.modules))
sys.stdout.write(json.dumps([trt_wrapper.status(fast)[0].from_cache, found]) + "\\n")
"""


def start(rig, prelude=""):
    script = rig.cache.parent / "script.py"
    if not script.exists():
        script.write_text(SCRIPT.format(rig=rig, prelude=prelude))
    paths = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    environment = os.environ | {"PYTHONPATH": paths, "TMPDIR": str(rig.cache.parent)}
    return subprocess.Popen([sys.executable, script, rig.cache], stdout=subprocess.PIPE, env=environment)


def finish(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return [json.loads(line) for line in output.splitlines() if line.startswith((b"[true", b"[false"))]


@with_tvm
def test_another_process_hits_the_cache_and_imports_no_exporter(warm):
    assert finish(start(warm)) == [[True, []]]


BECOME_EIGHT = """
import os
if {0.backend!r} == "tvm":
    import tvm
for _ in range(3):
    os.fork()
"""


def test_eight_processes_that_start_together_build_once(traced):
    reports = finish(start(traced, BECOME_EIGHT.format(traced)))
    assert sorted(from_cache for from_cache, _ in reports) == [False] + [True] * 7


KILL_AT_RENAME = """
import os, pathlib
rename = pathlib.Path.replace
pathlib.Path.replace = lambda old, new: os.kill(os.getpid(), 9) if str(new).endswith(".engine") else rename(old, new)
"""


def test_a_build_killed_while_writing_leaves_nothing_trusted_and_no_lock(traced):
    rig = traced
    with start(rig, KILL_AT_RENAME) as process:
        assert process.wait() == -signal.SIGKILL
    assert list(rig.cache.glob("*.partial"))
    module, x = small_net(), rig.randn(2, 4)
    fast = rig.wrap(module)
    close(fast(x), module(x))
    assert not record(fast).from_cache
    assert not list(rig.cache.glob("*.partial"))


KILL_DURING_BUILD = """
import os
from trt_wrapper.engines import process
process.CHILD = [sys.executable, "-c", f'''
import os, time
from trt_wrapper.engines import child
child.perform = lambda task: (os.kill({os.getpid()}, 9), time.sleep(600))
child.main()
''']
"""


def test_a_killed_caller_takes_its_child_its_lock_and_its_files_with_it(traced):
    rig = traced
    with start(rig, KILL_DURING_BUILD) as process:
        assert process.wait() == -signal.SIGKILL
    (lock,) = rig.cache.glob("*.lock")
    with filelock.FileLock(lock, blocking=False):
        for _ in range(600):
            if not list(rig.cache.parent.glob("trt_wrapper-*")):
                return
            time.sleep(0.1)
    pytest.fail("the child outlived its parent")


@with_tvm
def test_a_damaged_engine_is_rebuilt(warm):
    (path,) = warm.cache.glob("*.engine")
    data = bytearray(path.read_bytes())
    data[-20] ^= 1
    path.write_bytes(data)
    module, x = small_net(), warm.randn(2, 4)
    for from_cache in False, True:
        fast = warm.wrap(module)
        close(fast(x), module(x))
        assert record(fast).from_cache == from_cache


def test_no_cut_flipped_extended_or_renamed_entry_is_read(tmp_path):
    rng, cache = random.Random(0), Cache(tmp_path)
    cache.write("entry", {"a": 1}, payload := rng.randbytes(300))
    assert cache.read("entry") == ({"a": 1}, payload)
    whole = (tmp_path / "entry").read_bytes()
    damaged = [whole + b"\0", *(whole[:size] for size in range(len(whole)))]
    damaged += [whole[:i] + bytes([whole[i] ^ 1 << rng.randrange(8)]) + whole[i + 1 :] for i in range(len(whole))]
    for data in damaged:
        (tmp_path / "entry").write_bytes(data)
        assert cache.read("entry") is None
    (tmp_path / "other").write_bytes(whole)
    assert cache.read("other") is None


def test_a_folder_that_cannot_be_written_costs_only_the_caching(rig, caplog):
    rig.cache.write_text("a file in the folder's place refuses every user, root included")
    module, x = small_net(), rig.randn(2, 4)
    close(rig.wrap(module)(x), module(x))
    assert "Cannot write to the engine cache" in caplog.text


def test_a_full_disk_keeps_the_old_entry_and_leaves_no_partial_file(tmp_path, caplog):
    resource = pytest.importorskip("resource")
    cache, limits = Cache(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    cache.write("entry", {}, b"old")
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
    try:
        cache.write("entry", {}, bytes(2**24))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Cannot write" in caplog.text
    assert (cache.read("entry").payload, list(tmp_path.iterdir())) == (b"old", [tmp_path / "entry"])


def test_the_default_folder_is_private_to_the_user(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with Cache(None).lock("key"):
        assert (tmp_path / "trt_wrapper").stat().st_mode & 0o777 == 0o700


def test_a_module_gets_its_engine_once_it_can_be_copied(rig):
    module, x = small_net(), rig.randn(2, 4)
    module.jobs = queue.SimpleQueue()
    fast = rig.wrap(module, fallback=True)
    close(fast(x), module(x))
    assert "cannot be copied" in record(fast).reason
    del module.jobs
    close(fast(x), module(x))
    assert record(fast).backend == rig.backend
