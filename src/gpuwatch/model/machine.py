"""What is known about the machine at one moment, beside its jobs, and the verdicts on it."""

from collections.abc import Sequence
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from gpuwatch.model.gpu_faults import Meaning
from gpuwatch.model.gpus import Gpu, GpuEvent
from gpuwatch.model.incidents import Scope, Severity
from gpuwatch.model.kinds import Kind
from gpuwatch.model.links import LinkFault, Port
from gpuwatch.model.memory import Container, TorchMemory
from gpuwatch.model.report import Source


class ProcessUse(Struct, frozen=True):
    """A process that is on a GPU, or is part of a job."""

    pid: int
    start: int  # tells it from a later process with the same pid
    name: str
    user: str | None = None
    job: str | None = None
    rank: int | None = None
    private_bytes: int | None = None  # its RSS less mapped files, which the kernel can drop
    room_bytes: int | None = None  # how much more host memory the process could take
    read_bytes: int = 0  # how much it has read from files and pipes in all
    collectives: int | None = None  # how many its job has made, if a recorder counts them
    orphaned: bool = False  # it is a rank or worker, and its launcher has gone
    adapters: tuple[str, ...] = ()  # the InfiniBand or RoCE devices that it has open
    age: float | None = None  # seconds
    pod: str | None = None


class SharedMemory(Struct, frozen=True):
    """One /dev/shm, and a process that sees it."""

    device: int
    used_bytes: int
    total_bytes: int
    process: ProcessUse


class HostUsage(NamedTuple):
    cpu_percent: float | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None


class MachineSettings(NamedTuple):
    sustained: float = 10.0
    expected_gpus: int = 0
    hold: float = 600.0
    ignored_links: tuple[str, ...] = ()
    timeout: float = 5.0
    start_timeout: float = 90.0
    release_paths: tuple[Path, ...] = ()

    @property
    def slow_period(self) -> float:
        """Seconds between readings that are costly, such as a link's counters."""
        return min(5.0, self.sustained / 2)


class MachineState(Struct, frozen=True):
    host: str
    boot: str
    source: Source
    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None
    driver_broken: bool = False  # there is a driver or a GPU, and the driver won't initialise
    sees_all_processes: bool = True  # False inside a container
    events: tuple[GpuEvent, ...] = ()
    processes: tuple[ProcessUse, ...] = ()
    shared_memory: tuple[SharedMemory, ...] = ()
    driver_starting: bool = False
    ports: tuple[Port, ...] = ()
    usage: HostUsage = HostUsage()
    sees_kernel_log: bool = False
    driver_released: bool = False  # gpuwatch has let go of the driver, for a reset or an upgrade
    allocators: dict[int, tuple[TorchMemory, ...]] = {}  # by pid
    # The growing containers of each process whose memory is rising, by pid.
    growing: dict[int, tuple[Container, ...]] = {}


class Trouble(Enum):
    GPU_EVENT = auto()
    GPU_CONDITION = auto()
    DRIVER_HANGS = auto()
    DRIVER_BROKEN = auto()
    TOO_FEW_GPUS = auto()
    OVERHEATED = auto()
    SLOWED_BY_HARDWARE = auto()
    LINK = auto()
    LEAK = auto()
    MEMORY_NEARLY_GONE = auto()
    MEMORY_UNACCOUNTED = auto()
    ORPHANED = auto()
    SHM_FULL = auto()
    IDLE = auto()


class Signalled(NamedTuple):
    event: GpuEvent
    meaning: Meaning


class MachineVerdict(Struct, frozen=True):
    trouble: Trouble
    kind: Kind
    key: str
    severity: Severity = "warning"
    scope: Scope = "job"
    gpu: Gpu | None = None  # the GPU that the verdict is about, as it is now
    gpus: tuple[Gpu, ...] = ()  # the readings to keep as evidence
    processes: Sequence[ProcessUse] = ()  # the first is the process that the finding names
    events: Sequence[Signalled] = ()  # the event that the verdict is based on comes first
    condition: Meaning | None = None
    amount: int = 0  # bytes, or the number of GPUs that were expected
    total: int = 0
    bytes_per_second: float = 0.0
    seconds_left: float = 0.0
    lasted: float = 0.0  # seconds
    container: Container | None = None  # the container that holds the leaked objects
    outside_torch: bool = False
    port: Port | None = None
    link_faults: Sequence[LinkFault] = ()  # the worst is first
    window: float = 0.0  # the seconds of readings that it takes to find this condition
    baseline: dict[str, float] = {}  # a link's readings from when it was healthy
    awaits_repair: bool = False
    # The event is from before the watch began, and its GPU now reads as healthy.
    bygone: bool = False
