"""The options of `vista3d serve`, checked."""

import ipaddress
from dataclasses import dataclass
from pathlib import Path

from ..common.errors import InputError

GB = 10**9


@dataclass(frozen=True)
class ServerOptions:
    """What the operator decides. Without `token` and `no_token`, only the account that runs the server gets in."""

    data_dir: Path
    host: str = "127.0.0.1"
    port: int = 8000
    token: str | None = None
    no_token: bool = False
    """Lets anybody who can reach `host` use the server."""
    public_names: tuple[str, ...] = ()
    """Host names, beside this machine's own, under which browsers and proxies reach it."""
    allowed_hosts: tuple[str, ...] = ()
    """Where the URL in a NIM request may lead."""
    allowed_folders: tuple[Path, ...] = ()
    """Where the path in a NIM request may lie."""
    upload_bytes: int = 4 * GB
    memory_bytes: int = 4 * GB
    """The memory limit for all open scans together, and so for any one of them."""
    queue: int = 16
    """How many scans may run or wait at once, and how many clicks."""
    keep_days: float = 7
    demo: bool = False

    def __post_init__(self) -> None:
        if self.token is not None and (len(self.token) < 8 or not all("!" <= letter <= "~" for letter in self.token)):
            raise InputError("The token must be 8 or more ASCII letters, digits or signs, without spaces.")
        if self.token and self.no_token:
            raise InputError("A token is given, and --no-token too. Drop one of them.")
        local = self.host == "localhost" or (is_address(self.host) and ipaddress.ip_address(self.host).is_loopback)
        if not (self.token or self.no_token or (local and not self.public_names)):
            raise InputError(
                "Other machines could reach this server and its scans. Set VISTA3D_TOKEN or give --token, "
                "or give --no-token if something else keeps them out."
            )
        for name in (*self.public_names, *self.allowed_hosts):
            if not name or set(name) & set("/*@ "):
                raise InputError(f"{name!r} is no host name. Give one like pacs.example.org, with no scheme or path.")
        for folder in self.allowed_folders:
            if not folder.is_dir():
                raise InputError(f"--allow-folder {folder} is not a folder. Check the path.")


def is_address(host: str) -> bool:
    """Whether `host` is an IP address, and not a name."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
