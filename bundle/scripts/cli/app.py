"""Assemble the subcommands of `vista3d`, and run one. Each imports heavy libraries only when it runs."""

import os
import sys
from collections.abc import Sequence

import typer

from ..common.values import setting_key
from ..config.load import setting_names
from .click import click
from .console import reporting
from .edit import edit
from .evaluate import evaluate
from .export import export
from .list_scans import list_scans
from .segment import segment
from .serve import serve
from .tools import build, classes, demo, doctor
from .verify import verify

_EXAMPLES = """\b
Examples:
  vista3d segment ct.nii.gz
  vista3d segment scans -o results --classes liver,kidney --outputs report
  vista3d click ct.nii.gz --inside 128,128,16

With no command, the demo runs. `vista3d - --help` describes infer_everything and the other verbs.
"""

app = typer.Typer(
    help="Segment CT scans with VISTA3D.",
    epilog=_EXAMPLES,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for _command in (segment, click, edit, export, evaluate, verify, serve, list_scans, classes, demo, build, doctor):
    app.command()(reporting(_command))


def run_subcommand(argv: Sequence[str], program: str) -> int:
    """Carry out a subcommand and return its exit status."""
    group = typer.main.get_command(app)
    try:
        group.main(list(argv), program, "_VISTA3D_COMPLETE")
    except SystemExit as end:
        if end.code == 2 and (hint := _hint(argv, group.commands)):  # type: ignore[attr-defined]
            print(hint, file=sys.stderr)
        return int(end.code or 0)
    return 0


def _hint(argv: Sequence[str], commands: dict[str, typer.core.TyperCommand]) -> str | None:
    """A hint for two common slips: a scan with no command before it, and a setting that is given as a flag."""
    if argv[0] not in commands:
        return f"To segment it: vista3d segment {argv[0]}" if os.path.exists(argv[0]) else None  # noqa: PTH110
    own = {name for parameter in commands[argv[0]].params for name in parameter.opts}
    flags = [word.partition("=")[0] for word in argv if word.startswith("--")]
    for key in (setting_key(flag[2:]) for flag in flags if flag not in own):
        if key in setting_names():
            return f"A setting goes after --set: --set {key}=VALUE"
    return None
