"""What is known about a job at one moment, from whichever source: the input of diagnosis.

Times are seconds on a monotonic clock, so a clock change or a suspend ages nothing.
"""

import re
import signal
from collections.abc import Callable
from operator import attrgetter
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from gpuwatch.model.collectives import Collective
from gpuwatch.model.gpus import Gpu
from gpuwatch.model.logs import Log
from gpuwatch.model.memory import MemoryPast, TorchMemory
from gpuwatch.model.obstacles import Blocker, Obstacle, Thrown
from gpuwatch.model.pace import Arrivals
from gpuwatch.model.samples import Counted
from gpuwatch.model.stacks import Frame, ProcessStack, ThreadStack, user_frame
from gpuwatch.model.text import digest

HARDWARE_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
CRASH_SIGNALS = (*HARDWARE_SIGNALS, signal.SIGABRT, signal.SIGSYS, signal.SIGTRAP)
LOOPBACK = re.compile(r"127\.|localhost|\[?::1?\]?(:\d+)?$|0\.0\.0\.0")
RunState = Literal["running", "sleeping", "stopped", "disk-sleep"]
GpuMode = Literal["works", "spins", "rests"]
CallKind = Literal["collective", "p2p", "rendezvous", "teardown"]


class Call(Struct, frozen=True):
    """A communication call that a rank's stack shows it to be inside."""

    kind: CallKind
    op: str
    peer: int | None = None  # global rank
    recorded: bool = False  # a recorder that is on has an entry for each such call
    certain: bool = True  # False for an event loop that may or may not be waiting for peers
    group: str | None = None
    connecting: bool = False  # the ranks have met, and it is setting up a backend
    may_compute: bool = False  # it runs a whole program, as JAX's calls do, and need not be waiting
    makes: tuple[str, tuple[int, ...]] | None = None  # the name and ranks of a new group

    @property
    def is_exit(self) -> bool:
        """The script has ended, one way or another."""
        return self.kind == "teardown" and self.op != "destroy_process_group"


EXIT_HOOK = Call("teardown", "an exit hook")


SHUTDOWN = 10.0  # seconds that a program may take to exit, once it has killed its own workers
KEPT_SAMPLES = 600  # of a rank's activity


class Activity(Struct, frozen=True, gc=False):
    """One sample of a rank's counters, taken while it records no collectives."""

    at: float
    cpu: float = 0.0  # seconds, of the rank's own threads and of its children
    io: int = 0  # bytes read and written by the same
    transport_cpu: float = 0.0  # seconds, of the threads that move data for collectives
    wakeups: int = 0  # how often the lead thread has blocked
    runnable: bool = False
    place: int = 0  # changes when the user's frames or variables change


class Communicator(Struct, frozen=True):
    """NCCL's own record. Its counts leave out sends, receives and replays of CUDA graphs."""

    hash: int  # the same on all of its ranks
    rank: int
    size: int
    launches: dict[str, int]  # by operation


class MappedFile(Struct, frozen=True):
    """The file behind the address of a bus error."""

    path: str
    offset: int  # of the fault, in the file
    size: int | None = None  # the file's now, if it can still be found


class Death(Struct, frozen=True):
    pid: int
    at: float
    code: int | None  # the exit status, or minus the signal; None if the kernel did not say
    rank: int | None = None
    ancestors: tuple[int, ...] = ()  # parent first
    command: str | None = None
    fault_address: int | None = None
    fault_file: MappedFile | None = None
    shm_bytes: int | None = None  # the size of /dev/shm, as it saw it
    stack: ProcessStack | None = None
    capturing: bool = False  # native frames, or its pod's status, are still on their way
    collectives: tuple[Collective, ...] = ()
    libraries: dict[str, str] = {}
    traced: bool = False  # this is the tracer's record, and not just the exit status
    stderr: str | None = None  # if it had a file of its own
    kernel_line: str | None = None
    out_of_memory: bool = False  # on the kernel's or the cgroup's evidence
    left_at: Frame | None = None  # where it exited in mid-call, as os._exit does; only if traced
    missed: bool = False  # it was killed while it was needed, or is a server's part that failed
    evicted: str | None = None  # why Kubernetes ended its pod

    @property
    def is_crash(self) -> bool:
        return -(self.code or 0) in CRASH_SIGNALS


class RankState(Struct, frozen=True):
    rank: int | None
    pid: int  # 0, and the host "", where a dump or a log does not say
    host: str
    state: RunState = "running"
    readable: bool = True  # False when this reading is missing or out of date
    recorder: Literal["on", "off", "unreadable"] = "off"
    collectives: tuple[Collective, ...] = ()
    groups: dict[str, tuple[int, ...]] = {}  # name -> global ranks, in group order
    completed_at: dict[str, float] = {}  # name -> when a completion was last seen
    threads: tuple[ThreadStack, ...] = ()  # Python frames only; the lead thread is first
    call: Call | None = None
    activity: tuple[Activity, ...] = ()
    awaits_input: bool = False  # it, or a child, is reading a terminal or its standard input
    children: tuple[int, ...] = ()
    rate: float | None = None  # collectives per second
    death: Death | None = None
    # How many it has posted on each connection, if all were seen.
    transfers: dict[str, int] | None = None
    sees_completions: bool = True  # False where nothing retires entries, so all count as done
    on_gpu: bool = False  # a GPU's driver is loaded
    # With a GPU: since when no frame of the lead thread has moved.
    frozen_since: float | None = None
    # The lead thread is held in the driver; None until that is known.
    awaits_gpu: bool | None = False
    written_at: float | None = None  # its dump's file time, which a copy makes later
    # Once it has been quiet for a while: what it waits for, then what that one waits for.
    obstacles: tuple[Obstacle, ...] = ()
    served_ago: float | None = None  # since a process that it waited for here was last at work
    thrown: Thrown | None = None
    shm_bytes: int | None = None
    adapters: tuple[str, ...] = ()  # the InfiniBand or RoCE devices that it has open
    traffic: int | None = None  # bytes a second on those of them that no other job uses
    arrivals: tuple[Arrivals, ...] = ()
    gpu_seconds: float | None = None  # spent in collectives so far, where NCCL's timing is on
    gpu: Gpu | None = None  # the one on which it holds the most memory
    gpu_mode: GpuMode | None = None  # None where its GPU is shared or unread, or in between
    gpu_mode_since: float | None = None
    gpu_worked_at: float | None = None
    role: str | None = None  # of a server's process that is no rank, such as "engine"
    has_served: bool = False  # it has been seen in a loop that takes requests
    executable: str = ""  # the kernel's name for it
    has_optimizer: bool = False  # among its variables; looked for only once it is quiet
    stopped_alone: bool = False  # its parent runs on, so it is not part of a suspended session
    communicators: tuple[Communicator, ...] = ()
    memory: tuple[TorchMemory, ...] = ()
    counted: Counted | None = None
    pod: str | None = None  # as namespace/name

    @property
    def frames(self) -> tuple[Frame, ...]:
        return self.threads[0].frames if self.threads else ()

    @property
    def gil_holder(self) -> ThreadStack | None:
        return next((thread for thread in self.threads if thread.holds_gil), None)

    @property
    def last_collective(self) -> Collective | None:
        entries = self.collectives
        if entries and entries[0].backend == entries[-1].backend:
            return entries[-1]  # each backend's are in order
        return max(reversed(entries), key=attrgetter("at"), default=None)

    @property
    def has_finished(self) -> bool:
        """It exited with 0, or was on its way out with no exception when it was last seen."""
        code = self.death.code if self.death else None
        leaving = self.call is not None and self.call.is_exit and self.thrown is None
        return code == 0 or (leaving and code in (None, -signal.SIGTERM))

    @property
    def obstacle(self) -> Obstacle | None:
        return self.obstacles[0] if self.obstacles else None

    def line(self, entry: Collective | None = None) -> Frame | None:
        """Where a collective was called, or else where the rank is now."""
        if entry is not None and (site := user_frame(entry.frames)):
            return site
        if (first := self.obstacle) and first.kind is Blocker.TASK and first.holder:
            return first.holder.frame
        # A thread that sleeps with the GIL stops all the others, wherever they are.
        holder = self.gil_holder if self.state != "running" else None
        return (user_frame(holder.frames) if holder else None) or user_frame(self.frames)


class Origin(Struct, frozen=True):
    """What every rank of a job agrees on, whichever host it is on."""

    address: str | None = None  # of the rendezvous
    run: str | None = None  # torchelastic's or MPI's id for the launch
    slurm_job: str | None = None
    slurm_nodes: str | None = None
    # There rank 0 often calls the rendezvous localhost, and the other ranks don't.
    in_a_pod: bool = False

    def meeting(self, world_size: int | None) -> str | None:
        """An id that tells the job from others on its host, whichever of its ranks are in view."""
        if not (place := self.address or self.run or self.slurm_job):
            return None
        return digest(f"{place} {self.slurm_job} {world_size}", 6)

    @property
    def is_loopback(self) -> bool:
        """Whether the rendezvous is on loopback, and so can't be reached from another host."""
        return self.address is not None and LOOPBACK.match(self.address) is not None


class Evidence(Struct, frozen=True):
    """Where a job's state comes from, and so what it can't show."""

    medium: Literal["live", "snapshots", "last samples", "dumps", "logs"] = "live"
    hides_transfers: bool = False  # it used gloo's send or recv, which older torch does not record
    damaged: frozenset[int] = frozenset()  # ranks that wrote a dump which can't be read
    usual_pause: float = 0.0  # between collectives, in the parts of its dumps that were not kept

    @property
    def is_sampled(self) -> bool:
        """Whether it comes from a live watch, and so has stacks and counters.

        Dumps and logs have only the calls.
        """
        return self.medium in ("live", "snapshots")


class JobState(Struct, frozen=True):
    id: str
    name: str
    command: str
    user: str | None
    world_size: int | None
    ranks: tuple[RankState, ...]
    root: int | None = None  # the followed process that this job runs under
    solo: bool = False  # a followed process that has no ranks
    deaths: tuple[Death, ...] = ()  # of its processes that are not ranks
    traced: bool = False
    spawning_at: float | None = None  # when mp.spawn was last busy starting more ranks
    cancelled: bool = False  # its launcher went down with it
    stderr: str | None = None  # the tail, once something has failed
    logs: tuple[Log, ...] = ()  # what that, and the failed ranks' own files, say
    complaint: str | None = None  # a recent line of its output that tells of a skipped step
    origin: Origin = Origin()
    evidence: Evidence = Evidence()
    directory: str | None = None
    bare: bool = False  # it was found on a GPU, and has no process group
    parents: tuple[RankState, ...] = ()  # a server's engine and front end, which feed its ranks
    agrees: bool = False  # its ranks' calls have been compared as they were read, and are alike
    was_idle: bool = False  # it has waited for requests of late
    under_run: bool = False  # a `gpuwatch run` in another process started it
    shares_store: bool = False  # and that one writes to our store
    memory_past: MemoryPast | None = None  # once one of its processes has ended

    @property
    def pids(self) -> set[int]:
        return {pid for each in self.processes for pid in (each.pid, *each.children)}

    @property
    def processes(self) -> tuple[RankState, ...]:
        """The nodes of the wait-for graph. A rank has the same index here as in `ranks`."""
        return self.ranks + self.parents

    def changed(self, change: Callable[[RankState], RankState]) -> "JobState":
        ranks, parents = tuple(map(change, self.ranks)), tuple(map(change, self.parents))
        return replace(self, ranks=ranks, parents=parents)

    @property
    def spans_hosts(self) -> bool:
        return (self.world_size or 0) > len(self.ranks) or len({r.host for r in self.ranks}) > 1

    @property
    def live(self) -> list[RankState]:
        return [rank for rank in self.ranks if rank.death is None]

    @property
    def all_deaths(self) -> list[Death]:
        """Its ranks' and its other processes', the earliest first."""
        own = (replace(r.death, rank=r.rank) for r in self.ranks if r.death is not None)
        return sorted([*own, *self.deaths], key=attrgetter("at"))
