import importlib.util
import re
from pathlib import Path

import pytest
import torch

from .conftest import record

GUIDE = Path(__file__).parents[2] / "docs" / "wrapper.md"


def test_the_snippets_of_the_guide_run(target, tmp_path, monkeypatch):
    if (target[1] == "cuda") != torch.cuda.is_available():
        pytest.skip("the guide picks the other backend here")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    snippets = re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    exec(compile("\n".join(snippets), GUIDE, "exec"), scope := {"__name__": "__main__"})
    assert list(tmp_path.glob("trt_wrapper/*.engine"))
    assert record(scope["on_cpu"]).backend == ("tvm" if importlib.util.find_spec("tvm") else "pytorch")
