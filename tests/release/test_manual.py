"""The commands and snippets of 87bddeb's manual still run, with a small model in place of NVIDIA's."""

import ast
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import monai.bundle
import nibabel as nib
import numpy as np
import pytest
import torch
import typer
import vista3d_trt
from vista3d_trt.scripts.cli.app import app
from vista3d_trt.scripts.demo.phantom import make_phantom

from tests.networks import save_scan
from tests.server.running import serving
from tests.study import put
from tests.verbs import BUNDLE, DEMO
from tests.volumes.scans import dicom_slices, save_dicom
from tests.volumes.studies import zipped

TEXT = Path(__file__).with_name("manual.md").read_text("utf-8").replace("\\\n", "")
PAGES = {section.partition("\n")[0]: section for section in TEXT.split("\n## ")[1:]}
# It holds every point that the manual clicks on, and is small on the working grid.
FINE = {"shape": (142, 262, 92), "affine": np.diag([0.15, 0.1, 0.25, 1])}


def commands(program, text=TEXT):
    """The arguments of each line that runs it."""
    return [shlex.split(line) for line in re.findall(rf"^{program} (.*?)(?:  +# .*)?$", text, re.M)]


def snippets(page):
    return re.findall(r"```python\n(.*?)```", PAGES[page], re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if commands("vista3d(?! serve)", PAGES[page])])
def test_the_commands(page, study):
    for name in ("ct", "scan", "mr", "scans/a"):
        study.scan(f"{name}.nii.gz")
    put("mine.yaml", b"trt: false"), put("list.csv", b"image\nct.nii.gz")
    study.run("segment ct.nii.gz")
    for words in commands("vista3d", PAGES[page]):
        assert study.bare(*words, "--config", "small.json") == 0, (words, study.err)


def test_the_python(study, monkeypatch):
    hu, _, affine = make_phantom(0, (64, 52, 36), (0.7, 0.85, 1.25))
    nib.save(nib.Nifti1Image(hu, affine), "ct.nii.gz")
    save_scan(Path("scan.nii.gz"), **FINE), put("mine.yaml", b"trt: false")
    monkeypatch.setattr(vista3d_trt, "Vista3d", partial(vista3d_trt.Vista3d, **DEMO))
    monkeypatch.setattr(vista3d_trt, "InferClass", partial(vista3d_trt.InferClass, **DEMO))
    scope = {}
    for page in ("README.md", "docs/settings.md", "docs/python.md", "docs/migrating.md"):
        exec("\n".join(snippets(page)), scope)
    assert scope["result"].mask("liver").any() and scope["mask"].shape == (1, *FINE["shape"])
    assert Path("out/ct/ct_preview.png").is_file() and Path("edited/ct/ct_statistics.csv").is_file()


def test_the_research_scripts_command_and_the_zoos(study, monkeypatch):
    for name in ("scan", "mr", "scans/a"):
        study.scan(f"{name}.nii.gz")
    shutil.copytree(BUNDLE / "configs", "configs")
    (words,) = commands("python -m scripts.infer")
    flags = [word for key, value in study.settings.items() for word in (f"--{key}", value)]
    assert study.bare(*flags, *words) == 0 and "scan_seg.nii.gz" in study.out

    monkeypatch.setattr(sys, "path", [str(BUNDLE), *sys.path])
    small = {key: str(study.settings[key]) for key in ("model", "infer#ckpt_name", "bundle_root", "trt", "device")}
    for words in commands("python -m monai.bundle run"):
        pairs = zip(words[::2], words[1::2], strict=True)
        given = {flag[2:]: ast.literal_eval(value) if value[0] in "[{" else value for flag, value in pairs}
        monai.bundle.run(**given, **small, patch_size=[16, 16, 16])
    assert {path.name for path in Path("eval").rglob("*.gz")} == {
        f"{name}_trans.nii.gz" for name in ("scan", "a", "mr")
    }


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_servers_options_and_its_curl_lines(study):
    serve = typer.main.get_command(app).commands["serve"]
    for words in commands("(?:VISTA3D_TOKEN.* )?vista3d", PAGES["docs/server.md"]):
        serve.make_context("serve", words[1:])

    save_scan(Path("ct.nii.gz"), **FINE)
    zipped(save_dicom(Path("study"), dicom_slices(SeriesDescription="venous")), Path("study.zip"))
    with serving(vista3d_trt.Vista3d(**study.settings), study.folder / "data", allowed_folders=(study.folder,)) as http:
        for words in commands("curl"):
            local = [
                w.replace("http://127.0.0.1:8000", http.server.url).replace("/data/scans", str(study.folder))
                for w in words
            ]
            subprocess.run(
                ["curl", "-sS", "--noproxy", "*", "--create-dirs", "--output-dir", "got", *local], check=True
            )
    assert nib.load("got/ct_seg.nii.gz").shape == FINE["shape"]
    assert "labels.json" in zipfile.ZipFile("got/ct.zip").namelist()


def test_the_wrappers_snippets_that_its_guide_no_longer_shows(tmp_path, monkeypatch):
    """The guide's own test runs the others."""
    if torch.cuda.is_available():
        pytest.importorskip("tensorrt")
    guide = (BUNDLE.parent / "docs/wrapper.md").read_text("utf-8")
    sections = [snippets(page) for page in PAGES if page.startswith("docs/wrapper.md")]
    changed = [code for section in sections if not all(code in guide for code in section) for code in section]
    if not changed:
        pytest.skip("the guide still shows them all")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    code = "\n".join(dict.fromkeys([sections[0][0], *changed])).replace("guide::", "old::").replace("guide.", "old.")
    exec(compile(code, "manual.md", "exec"), {"__name__": "__main__"})
    assert list(tmp_path.glob("trt_wrapper/*.engine"))
