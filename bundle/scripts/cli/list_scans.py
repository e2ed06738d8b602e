"""The subcommand with which a server's owner finds any stored scan."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from ..common.errors import InputError, ResourceError
from .console import Answer
from .serve import default_data_dir


def list_scans(
    data_dir: Annotated[Path | None, typer.Option(metavar="DIR", help="As for serve.")] = None,
    demo: Annotated[bool, typer.Option("--demo", help="List those of serve --demo.")] = False,
    url: Annotated[str, typer.Option(metavar="ADDRESS", help="The server's own.")] = "http://127.0.0.1:8000",
) -> Answer:
    """List every scan of a server's data folder with its address, the last used first. The server may be running."""
    from ..server import data_folder
    from ..server.migration import index_of

    root = data_dir or default_data_dir(demo)
    if not (root / "format.json").is_file():
        raise InputError(f"{root} is not a server's data folder. Give the --data-dir that serve was started with.")
    lines = ["address\tlast used\tstate\tname\tseries"]
    for scan in data_folder.list_scans(root):
        states = ["deleted"] if scan.deleted else []
        try:
            if index_of(root / ("trash" if scan.deleted else "scans") / scan.id).corrected:
                states.append("corrected")
            name = scan.facts["name"]
        except (ResourceError, KeyError):
            states.append("damaged")
            name = ""
        series = scan.facts.get("about") or {}
        cells = [
            f"{url.rstrip('/')}/#{scan.id}",
            datetime.fromtimestamp(scan.last_used).astimezone().strftime("%Y-%m-%d %H:%M"),
            ", ".join(states),
            name,
            ", ".join(str(series[key]) for key in ("patient", "date", "number", "description") if series.get(key)),
        ]
        lines.append("\t".join("".join(filter(str.isprintable, cell)) for cell in cells))
    return Answer(lines)
