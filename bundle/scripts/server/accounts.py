"""Which account of this machine is at the other end of a connection, as Linux's socket diagnostics tell."""

import ipaddress
import os
import socket
import struct
import sys

Address = tuple[str, int]

# The names and layouts are those of `man 7 sock_diag` and <linux/inet_diag.h>.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_ANY = 0xFFFFFFFF
_HEADER = struct.Struct("=IHH8x")  # nlmsghdr: length, type, flags
_REQUEST = struct.Struct("=BB2xI36s4xII")  # inet_diag_req_v2: family, protocol, states, ends, cookie
_ENDS = struct.Struct("!HH16s16s")  # inet_diag_sockid: source and destination port, source and destination address
_REPLY = struct.Struct("=4x4s56xII")  # inet_diag_msg: ports, uid, inode


def is_own_account(client: Address, server: Address) -> bool:
    """Whether the client's end of this TCP connection belongs to the account that runs this process."""
    if sys.platform != "linux":
        return False
    try:
        return _owner(client, server) == os.geteuid()
    except (OSError, ValueError):
        return False


def can_tell_accounts() -> bool:
    """Whether `is_own_account` works on this system, as tried on a connection of this process to itself."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as client:
        return is_own_account(client.getsockname(), listener.getsockname())


def _owner(client: Address, server: Address) -> int | None:
    """The user id of the client's socket. None if it is closed, or on another machine."""
    source = ipaddress.ip_address(client[0])
    family = socket.AF_INET if source.version == 4 else socket.AF_INET6
    ends = _ENDS.pack(client[1], server[1], source.packed, ipaddress.ip_address(server[0]).packed)
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, _ANY, ends, _ANY, _ANY)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(_HEADER.pack(_HEADER.size + _REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST) + request)
        reply = kernel.recv(4096, socket.MSG_DONTWAIT)
    _, kind, _ = _HEADER.unpack_from(reply)
    if kind != _SOCK_DIAG_BY_FAMILY:
        return None
    ports, uid, inode = _REPLY.unpack_from(reply, _HEADER.size)
    # The kernel may answer with a socket that listens on that port. A closed one has no inode, and passes for root's.
    is_the_clients = ports == ends[:4] and inode != 0
    return int(uid) if is_the_clients else None
