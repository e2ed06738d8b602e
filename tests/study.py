"""A folder of tiny scans, with the real command run in it. Tests that use it ask for the fixture `study`."""

import csv
import json
from pathlib import Path

import pytest
from vista3d_trt.scripts.cli import run

from tests.networks import save_scan
from tests.verbs import json_in, small_settings

TINY = (14, 12, 16)


class Study:
    def __init__(self, folder, capture):
        self.folder, self._capture = folder, capture
        self.settings = small_settings(folder) | {"infer#log_output_file": None}
        del self.settings["infer#output_path"]
        Path("small.json").write_text(json.dumps(self.settings, default=str))
        self.out = self.err = ""

    def scan(self, name, seed=0):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        return save_scan(Path(name), TINY, seed=seed)

    def bare(self, *words):
        status = run([str(word) for word in words])
        self.out, self.err = self._capture.readouterr()
        return status

    def run(self, line, *words, status=0):
        """`line` is split at its spaces, and `words` are not."""
        assert self.bare(*line.split(), *words, "--config", "small.json") == status, self.err
        return self.out

    def outcomes(self, line, status=0):
        """By the name of each scan's path, and its series."""
        summary = json.loads(self.run(f"segment {line} --json", status=status))
        rows = {f"{self.name(row['image'])} {row['series'] or ''}".strip(): row for row in summary["scans"]}
        self.passed_over = [(self.name(row["image"]), row["reason"]) for row in summary["passed_over"]]
        return {name: row["outcome"] for name, row in rows.items()}

    def name(self, path):
        return Path(path).relative_to(self.folder).as_posix()


@pytest.fixture
def study(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return Study(tmp_path, capsys)


def put(name, content=b""):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content)
    return Path(name)


def files(folder="prediction"):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


def table(path):
    with Path(path).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def record(path):
    return json_in(Path(path))
