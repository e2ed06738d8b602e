import os

import pytest
import torch

from trt_wrapper.__main__ import main
from trt_wrapper.engines.cache import Cache

from .conftest import record
from .networks import small_net

FAILURE = {"module": "Other", "precision": "fp16", "library": "Some 1.0", "signature": "x", "failure": "It crashed."}


def test_the_bare_command_says_whether_engines_run_and_what_to_do(target, capsys):
    code, output = main([]), capsys.readouterr().out
    assert "engines build and run on cpu" in output
    if target[0] == "tensorrt" or code == 0:
        assert (code, "engines build and run on cuda" in output) == (0, True)
    else:
        assert "engines cannot run here" in output
        assert "nstall" in output


def test_list_shows_engines_failures_and_damage(warm, capsys):
    Cache(warm.cache).write(f"{'a' * 32}.failed", FAILURE)
    (warm.cache / f"{'b' * 32}.engine").write_text("junk")
    assert main(["list", "--cache-dir", str(warm.cache)]) == 0
    output = capsys.readouterr().out
    assert all(text in output for text in ("SmallNet  fp32", "(2, 4)", "failed: It crashed.", "damaged"))


def test_prune_removes_only_what_was_asked_for(warm):
    def prune(*flags):
        main(["prune", "--cache-dir", str(warm.cache), *flags])
        return sorted(path.suffix for path in warm.cache.iterdir() if path.suffix in (".engine", ".failed", ".txt"))

    (warm.cache / "notes.txt").write_text("the user's own")
    Cache(warm.cache).write(f"{'b' * 32}.engine", {})
    for path in warm.cache.iterdir():
        os.utime(path, (0, 0))
    Cache(warm.cache).write(f"{'a' * 32}.failed", FAILURE)
    fast = warm.wrap(small_net())
    fast(torch.ones(2, 4, device=warm.device))
    assert record(fast).from_cache
    assert prune() == [".engine", ".failed", ".txt"]
    assert prune("--failed") == [".engine", ".txt"]
    assert prune("--all") == [".txt"]


@pytest.mark.parametrize("words", [["list", "--cache-dir", "no/such/folder"], ["prune", "--days", "-1"], ["clean"]])
def test_bad_words_get_one_message_and_a_failing_status(words, capsys):
    with pytest.raises(SystemExit) as caught:
        main(words)
    assert caught.value.code == 2
    assert words[-1] in capsys.readouterr().err
