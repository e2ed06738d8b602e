"""The commands and the Python that the README and the manual show."""

import re
import shlex
from functools import partial
from pathlib import Path

import pytest
import vista3d_trt
from vista3d_trt.scripts.common.paths import CONFIGS
from vista3d_trt.scripts.config.files import read_config
from vista3d_trt.scripts.config.load import load_settings
from vista3d_trt.scripts.upstream.arguments import parse_command

from tests.study import put

ROOT = Path(__file__).parents[1]
PAGES = ("command", "settings", "prompts", "cohorts", "outputs", "migrating")


def text_of(page):
    return (ROOT / page).read_text("utf-8")


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_the_commands_run(page, study):
    """With a small model in place of NVIDIA's."""
    for name in ("ct", "scan", "mr", "scans/a"):
        study.scan(f"{name}.nii.gz")
    put("mine.yaml", b"trt: false"), put("list.csv", b"image\nct.nii.gz")
    study.run("segment ct.nii.gz")
    lines = re.findall(r"^vista3d (.*?)(?:  +# .*)?$", text_of(page), re.M)
    assert lines
    for line in lines:
        assert study.bare(*shlex.split(line), "--config", "small.json") == 0, (line, study.err)


def test_the_readme_leads_with_the_command_and_its_python_runs(study, monkeypatch):
    text = text_of("README.md")
    written = re.search(r"^vista3d .*", text, re.M)[0].removeprefix("vista3d segment ct.nii.gz ").split("# writes ")[1]
    assert study.name(study.run(f"segment {study.scan('ct.nii.gz')}").strip()) == written
    monkeypatch.setattr(vista3d_trt, "Vista3d", partial(vista3d_trt.Vista3d, **study.settings))
    exec(re.search(r"```python\n(.*?)```", text, re.S)[1], scope := {})
    assert scope["liver"].sum() == scope["rows"][0]["voxels"] and scope["fixed"].labels.shape == scope["liver"].shape
    assert Path("out/ct/ct_preview.png").is_file()


def test_the_research_scripts_command_is_accepted():
    (line,) = re.findall(r"^python -m scripts\.infer (.*)$", text_of("docs/migrating.md"), re.M)
    command = parse_command(shlex.split(line))
    assert command.verb and load_settings(command.settings.pop("config_file"), command.settings)


def test_every_setting_is_in_the_manual():
    text = text_of("docs/settings.md")
    assert [key for key in read_config(CONFIGS / "infer.yaml") if f"`{key}`" not in text] == []


def test_links_lead_to_pages_and_headings_that_exist():
    broken = []
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
            target = page.parent / file if file else page
            headings = re.findall(r"^#+ (.*)", text_of(target), re.M) if anchor and target.exists() else []
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append((page.name, file, anchor))
    assert broken == []
