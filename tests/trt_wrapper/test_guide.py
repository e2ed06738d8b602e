import importlib.util
import re
from pathlib import Path

import pytest
import torch

GUIDE = Path(__file__).parents[2] / "docs" / "wrapper.md"
SECTIONS = {
    section.partition("\n")[0]: re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    for section in GUIDE.read_text().split("\n## ")
    if "```python" in section
}


@pytest.mark.parametrize("title", SECTIONS)
def test_the_snippets_of_each_section_run_after_the_first_of_the_guide(target, title, tmp_path_factory, monkeypatch):
    if (target[1] == "cuda") != torch.cuda.is_available():
        pytest.skip("the guide picks the other backend here")
    if title == "TVM" and not importlib.util.find_spec("tvm"):
        pytest.skip("needs apache-tvm")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache := tmp_path_factory.getbasetemp() / "guide"))
    snippets = dict.fromkeys([SECTIONS["Use"][0], *SECTIONS[title]])
    exec(compile("\n".join(snippets), GUIDE, "exec"), {"__name__": "__main__"})
    assert list(cache.glob("trt_wrapper/*.engine"))
