"""Starts the windows of a `--server` client's scan while the rest of its voxels are still on their way."""

import asyncio
from contextlib import suppress

from ..common.errors import InputError
from ..common.memory_limit import memory_limit
from ..remote.wire import Decoder, Message
from ..volumes.geometry import RawVolume
from .remote_tasks import ClassesTask, parse_request, volume_in
from .service import Service

_STEP_BYTES = 4 << 20
"""How much of a scan arrives between two looks at it."""


class HeadStart:
    """Follows one request as it is decoded. Results, and the refusal of bad input, wait for the whole request."""

    def __init__(self, decoder: Decoder, service: Service) -> None:
        self._decoder = decoder
        self._memory_bytes = service.options.memory_bytes
        self._on_planes = service.model.early_start()
        self._seen = 0

    async def advance(self) -> None:
        """Look at the voxels so far, unless few are new.

        The upload pauses meanwhile. If it went on, each of PyTorch's calls would have to wait for the GIL.
        """
        if self._on_planes is None or self._on_planes.is_over or self._decoder.nbytes < self._seen + _STEP_BYTES:
            return
        self._seen = self._decoder.nbytes
        await asyncio.to_thread(self._look, *self._decoder.peek())

    def _look(self, message: Message, bytes_set: int) -> None:
        with suppress(InputError), memory_limit(self._memory_bytes):
            request = parse_request(message)
            volume = volume_in(request, list(message.arrays))
            if self._on_planes and volume and isinstance(request.task, ClassesTask):
                planes = bytes_set // volume.voxels[..., 0].nbytes
                self._on_planes(RawVolume(volume.voxels, volume.affine), planes)
