"""The subcommand that runs the server."""

import importlib.util
from pathlib import Path
from typing import Annotated

import typer
from platformdirs import user_data_path

from ..common.errors import ResourceError
from ..common.logs import log
from ..config.load import load_settings
from ..demo.settings import demo_settings
from ..server.options import GB, ServerOptions
from . import options
from .options import Config, Device, Fast, Set, Weights

_NEEDED_PACKAGES = ("fastapi", "httpx", "prometheus-client", "python-multipart", "uvicorn")
_Names = list[str] | None


def default_data_dir(demo: bool) -> Path:
    return user_data_path("vista3d-trt", appauthor=False) / ("demo" if demo else "server")


def serve(
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but this machine's own needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 8000,
    data_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For uploads and labels; by default in the user's data folder.")
    ] = None,
    demo: Annotated[
        bool, typer.Option("--demo", help="Serve the demo model and its phantom. Downloads nothing.")
    ] = False,
    token: Annotated[
        str | None, typer.Option(envvar="VISTA3D_TOKEN", metavar="TEXT", help="What every client must send.")
    ] = None,
    no_token: Annotated[
        bool, typer.Option("--no-token", help="Let in anybody who can reach --host, and any account.")
    ] = False,
    public_name: Annotated[
        _Names, typer.Option(metavar="NAME", help="A host name that clients or a proxy use.")
    ] = None,
    allow_host: Annotated[
        _Names, typer.Option(metavar="HOST[:PORT]", help="Where the NIM's image URLs may lead.")
    ] = None,
    allow_folder: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", help="Where the NIM's image paths may lie.")
    ] = None,
    max_upload: Annotated[float, typer.Option(min=0, max=1e6, metavar="GB", help="For one request.")] = 4,
    memory: Annotated[
        float, typer.Option(min=0, max=1e6, metavar="GB", help="For open scans. A larger scan is refused.")
    ] = 4,
    queue: Annotated[int, typer.Option(min=1, metavar="N", help="Scans that may run or wait at once.")] = 16,
    keep_days: Annotated[
        float, typer.Option(min=0, max=1e6, metavar="DAYS", help="For unused, uncorrected scans, and for the trash.")
    ] = 7,
    weights: Weights = None,
    fast: Fast = False,
    device: Device = None,
    config: Config = None,
    assignments: Set = None,
) -> None:
    """Keep the model loaded, for a web page, 3D Slicer, NIM clients and curl."""
    with options.usage():
        given = ServerOptions(
            data_dir=(data_dir or default_data_dir(demo)).absolute(),
            host=host,
            port=port,
            token=token,
            no_token=no_token,
            public_names=tuple(public_name or ()),
            allowed_hosts=tuple(allow_host or ()),
            allowed_folders=tuple(allow_folder or ()),
            upload_bytes=int(max_upload * GB),
            memory_bytes=int(memory * GB),
            queue=queue,
            keep_days=keep_days,
            demo=demo,
        )
        configs = options.config_files(config, fast)
        read = demo_settings if demo else load_settings
        settings = read(configs, options.overrides(assignments, weights=weights, device=device))
    missing = [name for name in _NEEDED_PACKAGES if importlib.util.find_spec(name.replace("-", "_")) is None]
    if missing:
        raise ResourceError(f"The server needs more packages. Run: pip install {' '.join(missing)}")

    from ..runtime.model import Model
    from ..server.app import Server

    def ready() -> None:
        log.info("Backend: %s\nData folder: %s", server.service.model.backend, given.data_dir)
        log.info("Serving on %s (Ctrl-C stops it)", server.url)

    server = Server(Model(settings), given)
    server.run_until_stopped(ready)
