"""A model that a running `vista3d serve` holds."""

import os
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from ..common.errors import ResourceError
from ..common.logs import log
from ..common.paths import DEMO_CHECKPOINT
from ..config.settings import Settings
from ..runtime.reading import ScanInput, read_scan
from .connection import Connection
from .description import adopt_settings
from .scan import RemoteScan
from .wire import PROTOCOL


class RemoteModel:
    """Runs the same jobs as `Model`, with the network on a server. Its settings for the model are the server's.

    It connects at once, so a server that is down or that cannot honour `settings` is an error before any work.
    """

    has_weights = True

    def __init__(self, settings: Settings, url: str, token: str | None = None) -> None:
        self._connection = Connection(url, token or os.environ.get("VISTA3D_TOKEN"))
        self.url = self._connection.url
        self._server = self._connection.get_json("/model")
        if not isinstance(self._server, dict) or self._server.get("protocol") != PROTOCOL:
            raise ResourceError(f"{self.url} is no `vista3d serve` of this release. Update it, or this installation.")
        self.settings = adopt_settings(settings, self._server, self.url)
        log.info("The network runs on %s.", self.url)
        model = self.settings.model
        if model.architecture == "vista3d_demo" and model.checkpoint.name == DEMO_CHECKPOINT.name:
            log.warning("%s serves the demo model, which knows only phantoms and is of no use on a patient.", self.url)

    @property
    def backend(self) -> str:
        """What runs the network on the server, with its device and precision."""
        return str(self._server["backend"])

    def check(self) -> None:
        """Nothing is left to check: the server's weights are loaded."""

    def load(self) -> None:
        """Nothing is left to do: the server's weights are loaded."""

    def sha256(self) -> Future[str]:
        """The hash of the server's weights."""
        known: Future[str] = Future()
        known.set_result(self._server["weights_sha256"])
        return known

    def open(self, image: Any, **options: Any) -> RemoteScan:
        """Read a scan, with the `options` of `ScanInput`. Nothing is sent yet."""
        volume, origin, seconds = read_scan(ScanInput(image, **options), self.settings)
        server = {"url": self.url, "versions": self._server["versions"]}
        origin = replace(origin, weights_sha256=self.sha256().result, server=server)
        return RemoteScan(volume, origin, {"read": seconds}, self._connection, self._server["fingerprint"])
