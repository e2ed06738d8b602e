"""Short-lived keys to one image each, because 3D Slicer's "Next Sample" downloads without the server's token.

The plugin puts nothing but the sample's id into that request, so the key travels as the end of the id.
"""

import re
import secrets
import time

LIFETIME_SECONDS = 300
_KEY = re.compile(r"~[0-9a-f]{32}\Z")


class Tickets:
    """The ids with a key that were handed out lately."""

    def __init__(self) -> None:
        self._issued: dict[str, float] = {}

    def issue(self, image_id: str) -> str:
        """Return `image_id` with a new key at its end."""
        ticket = f"{image_id}~{secrets.token_hex(16)}"
        self._issued = self.current() | {ticket: time.monotonic()}
        return ticket

    def current(self) -> dict[str, float]:
        """The tickets that are still valid, each with the time of its issue."""
        oldest = time.monotonic() - LIFETIME_SECONDS
        return {ticket: issued for ticket, issued in self._issued.items() if issued > oldest}


def without_key(image_id: str) -> str:
    """The id that a ticket stands for, however old it is. A plain id is returned as it is."""
    return _KEY.sub("", image_id)
