"""InfiniBand and RoCE ports, from sysfs, and which adapters a process has open."""

import contextlib
import glob
import math
import os
import time

from msgspec.structs import replace

from gpuwatch.model.links import LIMITS, Port
from gpuwatch.system import pci, procfs
from gpuwatch.system.deadlines import Guard

_LOOK_AGAIN = 30.0  # seconds between checks on a machine with no adapter
_ERRORS = [name for name in LIMITS if not name.startswith(("aer_", "nvlink_"))]
_TRAFFIC = (
    (4, "counters", ("port_xmit_data", "port_rcv_data")),
    (1, "hw_counters", ("tx_bytes", "rx_bytes")),
)
_UP = ("ACTIVE", "ACTIVE_DEFER")


def _text(path: str) -> str:
    try:
        return procfs.read(path).decode(errors="replace").strip()
    except OSError:
        return ""


def _counter(port: str, name: str, folder: str = "counters") -> int | None:
    text = _text(f"{port}/{folder}/{name}")
    return int(text) if text.isdecimal() else None  # some adapters write "N/A (no PMA)"


def _moved_bytes(port: str) -> int | None:
    """The bytes that a port has sent and received in all, or None if it has no such counters.

    InfiniBand's counters count words of four bytes. EFA has only its own counters, in bytes.
    """
    for unit, folder, names in _TRAFFIC:
        sent, received = (_counter(port, name, folder) for name in names)
        if sent is not None and received is not None:
            return unit * (sent + received)
    return None


class PortSensor:
    """Reads the state and the counters of each port.

    Each counter is a query to the adapter's firmware, which can be slow, so the reading is made on
    another thread and a tick waits for it only briefly.
    """

    def __init__(self, sysfs: str = "/sys") -> None:
        self._classes = f"{sysfs}/class"
        self._guard: Guard[str] = Guard(patience=0.05, deadline=0.05)
        self._due = self._read_at = -math.inf
        self._devices: dict[str, str] = {}  # /dev/infiniband/uverbsN -> its physical adapter
        self.ports: tuple[Port, ...] = ()

    def sample(self, period: float) -> None:
        if (now := time.monotonic()) >= self._due:
            present = os.path.isdir(f"{self._classes}/infiniband")
            self._due = now + (period if present else _LOOK_AGAIN)
            if present or self.ports:
                self._guard.run({"ports": self._refresh})

    def adapters_of(self, pid: int) -> tuple[str, ...]:
        found = set()
        for entry in os.scandir(f"/proc/{pid}/fd") if self._devices else ():
            with contextlib.suppress(OSError, KeyError):
                found.add(self._devices[os.readlink(entry)])
        return tuple(sorted(found))

    def _refresh(self) -> None:
        before, now = {port.name: port for port in self.ports}, time.monotonic()
        ports: list[Port] = []
        physical = {}
        for path in sorted(glob.glob(f"{self._classes}/infiniband/*")):
            # A virtual function is counted as its physical adapter, which has the cable. The
            # virtual function itself comes and goes with its pod.
            parents = glob.glob(f"{path}/device/physfn/infiniband/*")
            physical[os.path.basename(path)] = os.path.basename(parents[0] if parents else path)
            if not os.path.exists(f"{path}/device/physfn"):
                ports += filter(None, map(_port, sorted(glob.glob(f"{path}/ports/[0-9]*"))))
        self._devices = {
            f"/dev/infiniband/{os.path.basename(path)}": physical[name]
            for path in glob.glob(f"{self._classes}/infiniband_verbs/uverbs*")
            if (name := _text(f"{path}/ibdev")) in physical
        }
        self.ports = tuple(_with_rate(p, before.get(p.name), now - self._read_at) for p in ports)
        self._read_at = now


def _port(path: str) -> Port | None:
    logical, physical = (
        _text(f"{path}/{name}").rpartition(" ")[2] for name in ("state", "phys_state")
    )
    if not logical:
        return None
    adapter, rate = os.path.dirname(os.path.dirname(path)), _text(f"{path}/rate").partition(" ")[0]
    errors = {name: _counter(path, name) for name in (_ERRORS if logical in _UP else ())}
    return Port(
        os.path.basename(adapter),
        int(os.path.basename(path)),
        logical in _UP,
        ", ".join(filter(None, (logical, physical))),
        roce=_text(f"{path}/link_layer") == "Ethernet",
        gbps=float(rate) if rate.replace(".", "", 1).isdecimal() else None,
        downs=_counter(path, "link_downed"),
        moved_bytes=_moved_bytes(path),
        errors={name: n for name, n in errors.items() if n is not None}
        | pci.error_counts(f"{adapter}/device"),
    )


def _with_rate(port: Port, before: Port | None, seconds: float) -> Port:
    old, new = before.moved_bytes if before else None, port.moved_bytes
    if old is None or new is None or new < old:
        return port
    return replace(port, bytes_per_second=round((new - old) / seconds))
