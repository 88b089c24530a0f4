"""The internet sockets in a process's network namespace."""

import contextlib
import ipaddress
import socket
import struct
from typing import NamedTuple

CONNECTING, LISTENING = 2, 10  # the kernel's TCP states
# From linux/sock_diag.h, inet_diag.h and tcp.h.
_SOCK_DIAG, _BY_FAMILY, _IS_A_REQUEST, _TCP_INFO = 4, 20, 1, 2
_INODE_AT, _ATTRIBUTES_AT = 84, 88  # offsets in a reply
_COUNTS = struct.Struct("=120xQQ")  # bytes_acked and bytes_received, in a tcp_info


class Endpoint(NamedTuple):
    address: ipaddress.IPv4Address | ipaddress.IPv6Address
    port: int

    def __str__(self) -> str:
        host = f"[{self.address}]" if self.address.version == 6 else self.address
        return f"{host}:{self.port}"


class Socket(NamedTuple):
    local: Endpoint
    remote: Endpoint
    state: int
    inode: int  # 0 for a connection that nobody has accepted yet
    unsent: int  # bytes that the peer has not acknowledged
    unread: int  # bytes that have arrived, and that the program has not read


def sockets(pid: int) -> list[Socket]:
    found = []
    for table in ("tcp", "tcp6", "udp", "udp6"):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/{pid}/net/{table}") as file:
            for line in file.readlines(1 << 23)[1:]:
                _, local, remote, state, queues, *rest = line.split()
                ends = _endpoint(local), _endpoint(remote)
                unsent, unread = (int(each, 16) for each in queues.split(":"))
                found.append(Socket(*ends, int(state, 16), int(rest[4]), unsent, unread))
    return found


def bytes_moved(connection: Socket) -> int | None:
    """How many bytes a TCP connection has carried, both ways. /proc has no such count.

    It is None for a connection in another network namespace, or if the kernel will not say.
    """
    local, remote = connection.local, connection.remote
    family = socket.AF_INET if local.address.version == 4 else socket.AF_INET6
    request = struct.pack("=BBBxI", family, socket.IPPROTO_TCP, 1 << (_TCP_INFO - 1), 0xFFFFFFFF)
    request += struct.pack("!HH", local.port, remote.port)
    request += struct.pack("16s16s", local.address.packed, remote.address.packed)
    request += struct.pack("=Iq", 0, -1)  # on any interface, and with no cookie
    header = struct.pack("=IHHII", 16 + len(request), _BY_FAMILY, _IS_A_REQUEST, 0, 0)
    with (
        contextlib.suppress(OSError, struct.error),
        socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _SOCK_DIAG) as kernel,
    ):
        kernel.send(header + request)
        reply, at = kernel.recv(8192, socket.MSG_DONTWAIT), _ATTRIBUTES_AT
        while struct.unpack_from("=I", reply, _INODE_AT)[0] == connection.inode:
            length, kind = struct.unpack_from("=HH", reply, at)
            if kind == _TCP_INFO:
                return int(sum(_COUNTS.unpack_from(reply, at + 4)))
            at += max(4, (length + 3) & ~3)
    return None


def _endpoint(text: str) -> Endpoint:
    """The kernel prints an address as 32-bit words in the machine's own byte order."""
    host, _, port = text.partition(":")
    words = [int(host[at : at + 8], 16) for at in range(0, len(host), 8)]
    address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    return Endpoint(getattr(address, "ipv4_mapped", None) or address, int(port, 16))
