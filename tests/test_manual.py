import re
import shlex
from pathlib import Path

import pytest
from vista3d_trt.scripts.cli.arguments import parse_command
from vista3d_trt.scripts.common.paths import CONFIGS
from vista3d_trt.scripts.config.files import read_config
from vista3d_trt.scripts.config.load import load_settings

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize("page", ["settings", "prompts", "cohorts", "migrating"])
def test_the_manuals_commands_are_accepted(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.yaml").write_text("trt: false")
    lines = re.findall(r"^(?:vista3d|python -m scripts\.infer) (.*)$", (DOCS / f"{page}.md").read_text("utf-8"), re.M)
    assert lines
    for line in lines:
        command = parse_command(shlex.split(line))
        assert command.verb
        load_settings(command.settings.pop("config_file", None), command.settings)


def test_every_setting_is_in_the_manual():
    text = (DOCS / "settings.md").read_text("utf-8")
    assert [key for key in read_config(CONFIGS / "infer.yaml") if f"`{key}`" not in text] == []
