"""The options that several subcommands share, and how they become settings."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..anatomy.classes import NAMED_GROUPS
from ..anatomy.table import standard_table
from ..common import values
from ..common.errors import InputError
from ..common.imports import import_nibabel
from ..common.paths import CONFIGS
from ..common.urls import is_url
from ..config.load import load_settings, setting_names
from ..config.settings import Settings
from ..outputs.writers import WRITERS, check_settings

if TYPE_CHECKING:
    from ..runtime.job import ModelLike


class UsageError(InputError):
    """The command line itself is at fault."""


def complete_class(incomplete: str) -> list[str]:
    """The shell's completions of the last name in a list of classes."""
    before, comma, last = incomplete.rpartition(",")
    names = (name.replace(" ", "_") for name in (*standard_table().names.values(), *NAMED_GROUPS))
    return [before + comma + name for name in names if name.startswith(last) and "(" not in name]


def _complete_key(incomplete: str) -> list[str]:
    return [f"{key}=" for key in setting_names() if key.startswith(incomplete)]


Scan = Annotated[Path, typer.Argument(metavar="SCAN", help="A scan's file, zip or DICOM folder.", show_default=False)]
Output = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="DIR", help="Where results go; by default ./prediction.")
]
Outputs = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KIND,...",
        help=f"What to write beside the label map: {', '.join(WRITERS)}; and for a cohort, report.",
    ),
]
Series = Annotated[
    str | None, typer.Option(metavar="TEXT", help="Which DICOM series: a number, a UID or part of a description.")
]
Weights = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A checkpoint, .pt or .safetensors; by default NVIDIA's.")
]
Fast = Annotated[bool, typer.Option("--fast", help="Run fewer windows. The labels differ a little.")]
Device = Annotated[str | None, typer.Option("--device", metavar="DEVICE", help="auto, cpu, cuda or cuda:N.")]
Config = Annotated[
    list[Path] | None, typer.Option(metavar="FILE", help="A config file. Later ones override earlier ones.")
]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any setting, such as trt=false.", autocompletion=_complete_key),
]
Clean = Annotated[bool, typer.Option("--clean", help="Remove small islands from the organs.")]
Names = Annotated[
    str | None,
    typer.Option(
        metavar="SOURCE",
        help="What the labels' ids mean, if no record or header says: vista3d, totalsegmentator, a dataset.json, "
        "or a file of names and ids.",
    ),
]
Server = Annotated[
    str | None,
    typer.Option(metavar="URL", help="Run the network on this `vista3d serve`; by default on VISTA3D_SERVER, if set."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the summary as JSON, in place of paths.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print only errors.")]

_KEYS = {"output": "infer#output_path", "weights": "infer#ckpt_name"}
"""The settings' keys of the options that have another name."""


@contextmanager
def usage() -> Iterator[None]:
    """Report whatever is refused within this block as a fault of the command line."""
    try:
        yield
    except InputError as error:
        raise UsageError(str(error)) from error


def overrides(assignments: Sequence[str] | None, **options: object) -> dict[str, str]:
    """Settings from `--set`, and from the options that stand for one."""
    pairs = [(_KEYS.get(name, name), joined(value)) for name, value in options.items() if value is not None]
    for assignment in assignments or ():
        key, equals, value = assignment.partition("=")
        if not equals:
            raise UsageError(f"--set takes KEY=VALUE, such as trt=false, not {assignment!r}.")
        pairs.append((values.setting_key(key.strip()), value))
    settings: dict[str, str] = {}
    for key, value in pairs:
        if settings.setdefault(key, value) != value:
            raise UsageError(f"{key} is given twice, as {settings[key]!r} and {value!r}. Give it once.")
    return settings


def config_files(config: Sequence[Path] | None, fast: bool) -> list[Path]:
    """The files of `--config`, and then the one that `--fast` stands for."""
    files = list(config or ())
    if fast:
        files.append(CONFIGS / "fast.yaml")
    return files


def load(config: Sequence[Path] | None, assignments: Sequence[str] | None, **options: object) -> Settings:
    """Load and check the settings, from `--config`, `--set` and the options that stand for a setting."""
    import_nibabel()
    with usage():
        settings = load_settings(config, overrides(assignments, **options))
        check_settings(settings.output)
    return settings


def start_inflating(context: typer.Context, scan: Path) -> None:
    """Let a command's only scan inflate during the imports that come before its reading."""
    from ..volumes.inflating_ahead import inflating_ahead

    if not is_url(scan):
        with suppress(InputError):  # The command refuses that name in its turn.
            context.with_resource(inflating_ahead(values.location("SCAN", scan)))


def model(settings: Settings, server: str | None) -> "ModelLike":
    """The model in this process, or on the server. A server's model has that server's settings."""
    from ..connect import model_for

    with usage():
        return model_for(settings, server)


def joined(value: object) -> str:
    """An option's value as text. The values of a repeated option become one list, with commas."""
    if isinstance(value, list):
        return ",".join(str(item) for part in value for item in values.items(part))
    return str(value)
