"""Choose where the network runs: in this process, or on a server."""

import os

from .common.errors import InputError
from .config.settings import Settings
from .runtime.job import ModelLike


def model_for(settings: Settings, server: str | None = None, token: str | None = None) -> ModelLike:
    """The model at the URL `server`, by default that of VISTA3D_SERVER. If that is empty, a model in this process."""
    if not isinstance(server, str | None) or not isinstance(token, str | None):
        raise InputError('server and token must be text, such as server="http://localhost:8000".')
    url = os.environ.get("VISTA3D_SERVER", "") if server is None else server
    if url.strip():
        from .remote.model import RemoteModel

        return RemoteModel(settings, url, token)

    from .runtime.model import Model

    return Model(settings)
