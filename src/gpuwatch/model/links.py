"""The links that carry a job's data: ports, NVLinks, the NVSwitch fabric and PCIe."""

from enum import Enum, auto
from typing import Literal, NamedTuple

from msgspec import Struct


class Port(Struct, frozen=True, omit_defaults=True):
    """A port of an InfiniBand or RoCE adapter. Its counters start when the driver is loaded."""

    device: str
    number: int
    up: bool
    state: str = ""  # the kernel's words for the logical and the physical state
    roce: bool = False
    gbps: float | None = None
    downs: int | None = None
    moved_bytes: int | None = None  # sent plus received
    bytes_per_second: int | None = None
    errors: dict[str, int] = {}

    @property
    def name(self) -> str:
        return f"{self.device}:{self.number}"

    @property
    def has_link(self) -> bool:
        return self.state.endswith("LinkUp")


class GpuLinks(Struct, frozen=True, omit_defaults=True):
    nvlinks_up: tuple[int, ...] = ()  # a link that is asleep to save power counts as up
    nvlinks_down: tuple[int, ...] = ()
    fabric: Literal["not started", "in progress", "failed", "registered"] | None = None
    width: int | None = None  # PCIe lanes now
    full_width: int | None = None
    # The lanes of the upstream PCIe port, which a virtual machine hides.
    slot_width: int | None = None
    at_full_speed: bool = False  # PCIe is at its top generation, so it is not saving power
    errors: dict[str, int] = {}


class Limit(NamedTuple):
    """The threshold of an error counter: `errors` errors within `seconds` are a fault."""

    errors: int
    seconds: float
    noun: str
    stops_traffic: bool = True
    on_pcie: bool = False


# The ports' limits are those of NVSentinel's NIC monitor, and NVLink's those of DCGM's health
# watch. The kernel's AER counters have no published limit.
LIMITS = {
    "aer_dev_fatal": Limit(1, 600, "fatal PCIe error", on_pcie=True),
    "aer_dev_nonfatal": Limit(1, 600, "uncorrected PCIe error", on_pcie=True),
    "aer_dev_correctable": Limit(
        100, 60, "corrected PCIe error", stops_traffic=False, on_pcie=True
    ),
    "excessive_buffer_overrun_errors": Limit(1, 600, "buffer overrun"),
    "local_link_integrity_errors": Limit(1, 600, "link integrity error"),
    "link_error_recovery": Limit(6, 60, "link recovery attempt"),
    "port_rcv_errors": Limit(600, 60, "damaged packet"),
    "symbol_error": Limit(121, 3600, "symbol error"),
    "nvlink_recovery": Limit(1, 600, "NVLink recovery error"),
    "nvlink_replay": Limit(100, 60, "NVLink replay", stops_traffic=False),
    "nvlink_crc": Limit(6000, 60, "NVLink CRC error", stops_traffic=False),
}


class Flaw(Enum):
    PORT_DOWN = auto()
    PORT_FLAPS = auto()
    PORT_BOUNCED = auto()
    PORT_SLOWER = auto()
    NVLINK_DOWN = auto()
    UNREGISTERED = auto()
    NARROWED = auto()
    ERRORS = auto()


class LinkFault(NamedTuple):
    flaw: Flaw
    severity: Literal["info", "warning", "critical"] = "warning"
    amount: float = 0  # how many downs, errors, lanes or Gb/s
    usual: float = 0
    limit: Limit | None = None
    nvlinks: tuple[int, ...] = ()

    @property
    def stops_traffic(self) -> bool:
        slows = self.flaw in (Flaw.PORT_SLOWER, Flaw.NARROWED)
        return self.limit.stops_traffic if self.limit else not slows
