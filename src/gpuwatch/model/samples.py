"""Sampled stacks of a process and its workers, and the profiles and verdicts made from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct

from gpuwatch.model.frames import Phase
from gpuwatch.model.stacks import Frame

MOST_RANKS = 8  # no more of a job's ranks than this are sampled
BACKWARD_PASSES = "backward passes"  # the name of autograd's own counter, among a job's variables


class Call(Enum):
    """What the text of a stack's innermost line shows it to call."""

    PEERS = auto()  # a wait for other ranks
    GPU = auto()  # a wait for the GPU to finish all its queued work
    MATH = auto()  # an operation on tensors


class Thread(Enum):
    RUNS = auto()
    SLEEPS = auto()
    READS = auto()  # it is blocked in a call that reads, or on a page from the disk
    DISK_WAIT = auto()  # it is in an uninterruptible sleep (D state)


@dataclass(frozen=True, eq=False)
class Stack:
    """A sampled stack. All its samples share one object, so that it is analysed only once."""

    frames: tuple[Frame, ...]  # innermost first
    call: Call | None = None


class Sample(NamedTuple):
    stack: Stack
    thread: Thread = Thread.RUNS
    collecting: bool = False  # Python's garbage collector is at work


class Counted(NamedTuple):
    """The variables that may count a job's steps, at one moment."""

    at: float
    values: Mapping[str, int]


class Cores(NamedTuple):
    """The CPU time that a process could get. `queued` and `throttled` are shares of the time."""

    queued: float = 0.0  # its lead thread was runnable but had no core
    throttled: float = 0.0  # its cgroup had used up its CPU quota
    allowed: float = 0.0  # how many cores its CPU affinity allows
    quota: float | None = None  # how many cores its cgroup's quota allows
    free: float = 0.0  # how many idle cores it could have used as well
    busy_threads: int = 0


class Recording(NamedTuple):
    pid: int
    rank: int | None
    on_gpu: bool
    seconds: float
    samples: Sequence[Sample]  # of its lead thread, in order
    cores: Cores = Cores()
    helpers: Mapping[str, Sequence[Sample]] = {}  # its workers and its other threads, by name
    workers: int = 0  # the child processes that it has at a time
    recompiles: int = 0  # the most times that torch.compile has recompiled any one function
    counted: Sequence[Counted] = ()


class HotLine(Struct, frozen=True):
    phase: Phase
    frame: Frame
    share: float


class TimeProfile(Struct, frozen=True):
    """Where a job's time went, over all its ranks on this host."""

    seconds: float
    samples: int
    shares: dict[Phase, float]
    lines: tuple[HotLine, ...]  # the costliest first
    # The workers' costliest lines, with shares of the workers' own time.
    worker_lines: tuple[HotLine, ...] = ()
    step_seconds: float | None = None


class Waste(Enum):
    NO_LOADER = auto()  # it reads its data in the loop, with no DataLoader
    NO_WORKERS = auto()
    SLOW_WORKERS = auto()
    RESTARTED_WORKERS = auto()
    SLOW_HANDOVER = auto()  # it waits for workers that are mostly idle
    SLOW_STORAGE = auto()
    CHECKPOINTS = auto()
    EVALUATION = auto()
    RECOMPILATION = auto()
    GARBAGE_COLLECTOR = auto()
    HOST_CODE = auto()
    QUOTA = auto()
    TOO_MANY_THREADS = auto()


class Underuse(NamedTuple):
    waste: Waste
    lost_share: float
    recording: Recording  # the recording of the rank that loses the most time
    frame: Frame | None = None  # the hottest line of the function at fault
    # That frame's share of the time of the thread, or of the workers, that it runs in.
    frame_share: float = 0.0
    in_helpers: bool = False
    # The threads or workers that load the data mostly sleep, and so need no core.
    mostly_asleep: bool = False
