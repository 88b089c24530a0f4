"""The internet sockets in a process's network namespace."""

import contextlib
import ipaddress
import struct
from typing import NamedTuple

CONNECTING, LISTENING = 2, 10  # the kernel's TCP states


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


def _endpoint(text: str) -> Endpoint:
    """The kernel prints an address as 32-bit words in the machine's own byte order."""
    host, _, port = text.partition(":")
    words = [int(host[at : at + 8], 16) for at in range(0, len(host), 8)]
    address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    return Endpoint(getattr(address, "ipv4_mapped", None) or address, int(port, 16))
