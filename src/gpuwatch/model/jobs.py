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
    recorded: bool = False  # the Flight Recorder, if it is on, has an entry for each such call
    certain: bool = True  # False for an event loop that may or may not be waiting for peers
    group: str | None = None
    connecting: bool = False  # the rendezvous is over, and the call is setting up a backend
    # The call runs a whole compiled program, as JAX's calls do, so the rank need not be waiting.
    may_compute: bool = False
    # The name and ranks of the group that the call is creating.
    makes: tuple[str, tuple[int, ...]] | None = None

    @property
    def is_exit(self) -> bool:
        """Whether the rank is exiting: its script has ended, normally or not."""
        return self.kind == "teardown" and self.op != "destroy_process_group"


EXIT_HOOK = Call("teardown", "an exit hook")


_EXITING = ("Py_Exit", "Py_FinalizeEx", "PyThread_exit_thread")
# Seconds. This is more than the unwinder is given, and less than `run` waits after its job ends.
_LONGEST_CAPTURE = 22.0
SHUTDOWN = 10.0  # seconds that a program may take to exit, once it has killed its own workers
KEPT_SAMPLES = 600  # the most Activity samples that are kept for a rank


class Activity(Struct, frozen=True, gc=False):
    """One sample of a rank's counters, taken while it records no collectives."""

    at: float
    cpu: float = 0.0  # CPU seconds used by the rank's own threads and by its children
    io: int = 0  # bytes read and written by those threads and children
    transport_cpu: float = 0.0  # CPU seconds of the threads that move data for collectives
    wakeups: int = 0  # how often the lead thread has blocked
    runnable: bool = False
    place: int = 0  # changes when the user's frames or variables change


class Communicator(Struct, frozen=True):
    """A communicator, as NCCL itself records it.

    Its counts leave out sends, receives and replays of CUDA graphs.
    """

    hash: int  # the same on all of its ranks
    rank: int
    size: int
    launches: dict[str, int]  # by operation


class MappedFile(Struct, frozen=True):
    """The file behind the address of a bus error."""

    path: str
    offset: int  # the position in the file at which the fault happened
    size: int | None = None  # the file's present size, if the file can still be found


class Death(Struct, frozen=True):
    pid: int
    at: float
    code: int | None  # the exit status, or minus the signal; None if the kernel did not say
    rank: int | None = None
    ancestors: tuple[int, ...] = ()  # parent first
    command: str | None = None
    fault_address: int | None = None
    fault_file: MappedFile | None = None
    shm_bytes: int | None = None  # the size of the /dev/shm that the process saw
    stack: ProcessStack | None = None
    capturing: bool = False  # native frames, or its pod's status, are still on their way
    collectives: tuple[Collective, ...] = ()
    libraries: dict[str, str] = {}
    traced: bool = False  # this is the tracer's record, and not just the exit status
    stderr: str | None = None  # what the process wrote to stderr, if that was a file of its own
    kernel_line: str | None = None
    out_of_memory: bool = False  # the kernel or the cgroup shows that it ran out of memory
    # The user's line at which the process exited abruptly, as with os._exit; known only if it was
    # traced.
    left_at: Frame | None = None
    # The process was killed while the job still needed it, or it is a part of a server and failed.
    missed: bool = False
    evicted: str | None = None  # why Kubernetes ended its pod

    def is_incomplete(self, now: float) -> bool:
        """Whether more of this record is worth waiting for."""
        return self.capturing and now - self.at < _LONGEST_CAPTURE

    @property
    def is_crash(self) -> bool:
        return -(self.code or 0) in CRASH_SIGNALS

    @property
    def aborted_at_exit(self) -> bool:
        """Whether it aborted while the interpreter shut down, after its script had ended.

        That happens when one of gloo's threads asks for the GIL too late. If the script ended with
        an exception, that exception is the cause and the abort is not.
        """
        threads = self.stack.threads if self.stack and self.code == -signal.SIGABRT else ()
        return any(frame.function in _EXITING for thread in threads for frame in thread.frames)


class RankState(Struct, frozen=True):
    rank: int | None
    pid: int  # 0 if a dump or a log does not give it; `host` is then ""
    host: str
    state: RunState = "running"
    readable: bool = True  # False when this reading is missing or out of date
    recorder: Literal["on", "off", "unreadable"] = "off"
    collectives: tuple[Collective, ...] = ()
    groups: dict[str, tuple[int, ...]] = {}  # group name -> global ranks, in group order
    completed_at: dict[str, float] = {}  # group name -> when a completion was last seen
    threads: tuple[ThreadStack, ...] = ()  # Python frames only; the lead thread is first
    call: Call | None = None
    activity: tuple[Activity, ...] = ()
    awaits_input: bool = False  # it, or a child, is reading a terminal or its standard input
    children: tuple[int, ...] = ()
    rate: float | None = None  # collectives per second
    death: Death | None = None
    # How many sends or receives the rank has posted on each connection; None unless all were seen.
    transfers: dict[str, int] | None = None
    # False where the backend never marks entries as finished, so that all are counted as done.
    sees_completions: bool = True
    on_gpu: bool = False  # a GPU's driver is loaded
    # For a rank that uses a GPU: the time since which no frame of its lead thread has changed.
    frozen_since: float | None = None
    # Whether the lead thread is waiting inside the GPU's driver; None until that is known.
    awaits_gpu: bool | None = False
    written_at: float | None = None  # its dump's modification time, which copying may make later
    # The chain of waits: what the rank is blocked on, then what the holder of that is blocked on,
    # and so on. It is read only once the rank has been quiet for a while.
    obstacles: tuple[Obstacle, ...] = ()
    # Seconds since a helper or an outside process that the rank waited for was last seen at work.
    served_ago: float | None = None
    thrown: Thrown | None = None
    shm_bytes: int | None = None
    adapters: tuple[str, ...] = ()  # the InfiniBand or RoCE devices that it has open
    traffic: int | None = None  # bytes a second on those of `adapters` that no other job uses
    arrivals: tuple[Arrivals, ...] = ()
    gpu_seconds: float | None = None  # its GPU's total time in collectives, if NCCL's timing is on
    gpu: Gpu | None = None  # the GPU on which it holds the most memory
    # None if its GPU is shared, was not read, or gives a reading that fits no mode.
    gpu_mode: GpuMode | None = None
    gpu_mode_since: float | None = None
    gpu_worked_at: float | None = None
    role: str | None = None  # what a server's process that is not a rank does, such as "engine"
    has_served: bool = False  # it has been seen in a loop that takes requests
    executable: str = ""  # the process's name, as the kernel gives it
    # An optimizer is among its variables; this is looked for only once the rank is quiet.
    has_optimizer: bool = False
    # It is stopped while its parent runs on, so it is not part of a suspended session.
    stopped_alone: bool = False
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
            return entries[-1]  # the entries of one backend are in order
        return max(reversed(entries), key=attrgetter("at"), default=None)

    @property
    def has_finished(self) -> bool:
        """Whether the rank exited with 0, or was exiting with no exception when last seen."""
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
    # The job runs in a Kubernetes pod. There, rank 0 often gives the rendezvous address as
    # localhost while the other ranks don't.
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
    # The job used gloo's send or recv, which older torch does not record.
    hides_transfers: bool = False
    damaged: frozenset[int] = frozenset()  # ranks that wrote a dump which can't be read
    # The usual pause between collectives, in seconds. It is held here because most of the dumps'
    # entries are not kept.
    usual_pause: float = 0.0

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
    cancelled: bool = False  # the job was asked to end, or its launcher ended along with its ranks
    stderr: str | None = None  # the tail of the job's stderr, once something has failed
    logs: tuple[Log, ...] = ()  # what was parsed from `stderr` and from the failed ranks' own files
    complaint: str | None = None  # a recent line of its output that tells of a skipped step
    origin: Origin = Origin()
    evidence: Evidence = Evidence()
    directory: str | None = None
    bare: bool = False  # it was found on a GPU, and has no process group
    parents: tuple[RankState, ...] = ()  # a server's engine and front end, which feed its ranks
    agrees: bool = False  # its ranks' calls have been compared as they were read, and are alike
    was_idle: bool = False  # it has waited for requests of late
    under_run: bool = False  # a `gpuwatch run` in another process started it
    shares_store: bool = False  # that `gpuwatch run` writes to the same store as this process
    memory_past: MemoryPast | None = None  # set once one of the job's processes has ended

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
        """The deaths of the job's ranks and of its other processes, the earliest first."""
        own = (replace(r.death, rank=r.rank) for r in self.ranks if r.death is not None)
        return sorted([*own, *self.deaths], key=attrgetter("at"))
