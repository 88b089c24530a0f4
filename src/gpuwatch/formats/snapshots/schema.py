"""A host's evidence as a file. Users keep these, so a field may be added but never changed.

Times are ages in seconds, so no two hosts' clocks need to agree. Each frame, call and group is
stored once in a table, and is referred to elsewhere by its index in that table.
"""

from datetime import datetime
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from gpuwatch.model.errors import UserError
from gpuwatch.model.gpus import Gpu
from gpuwatch.model.incidents import Incident
from gpuwatch.model.jobs import Communicator, GpuMode
from gpuwatch.model.links import Port
from gpuwatch.model.obstacles import Obstacle, Thrown
from gpuwatch.model.pace import Pace
from gpuwatch.model.report import Source
from gpuwatch.model.secrets import Masked
from gpuwatch.model.stacks import Frame

VERSION = 1
MAX_RANKS = 1 << 20
Index = Annotated[int, Meta(ge=0, le=MAX_RANKS)]
Age = Annotated[float, Meta(ge=-1e9, le=1e9)]
Shapes = tuple[tuple[int, ...], ...]


class CallShape(Struct, frozen=True, omit_defaults=True):
    """What the repeats of one call have in common."""

    backend: str
    group: str
    op: str
    frames: tuple[Index, ...]
    timeout: float | None = None
    inputs: Shapes = ()
    outputs: Shapes = ()
    dtypes: tuple[str, ...] = ()
    p2p: bool = False
    piece: bool = False
    peer: Index | None = None
    overlaps: bool = False
    batched: bool = False
    started: bool | None = None
    module: str | None = None


class Group(Struct, frozen=True):
    name: str
    # Its ranks in order, as ranges of (first, count, step).
    runs: tuple[tuple[Index, Index, int], ...]


class Thread(Masked, frozen=True, omit_defaults=True, gc=False):
    tid: int | None
    frames: tuple[Index, ...]
    name: str | None = None
    holds_gil: bool = False


class Process(Masked, frozen=True, omit_defaults=True):
    pid: int | None
    threads: tuple[Thread, ...]
    note: str | None = None


class StackCall(Struct, frozen=True, omit_defaults=True):
    kind: Literal["collective", "p2p", "rendezvous", "teardown"]
    op: str
    peer: Index | None = None
    recorded: bool = False
    certain: bool = True
    group: str | None = None
    connecting: bool = False
    may_compute: bool = False
    makes: tuple[str, tuple[Index, ...]] | None = None


class Rank(Struct, frozen=True, omit_defaults=True):
    rank: Index | None
    pid: int
    state: Literal["running", "sleeping", "stopped", "disk-sleep"]
    recorder: Literal["on", "off", "unreadable"]
    readable: bool = True
    groups: tuple[Index, ...] = ()
    entries: tuple[tuple[int, Index, int, Age, bool], ...] = ()  # id, call, number, age, done
    completed: dict[str, Age] = {}
    # age, CPU seconds, I/O bytes, the transport's CPU seconds, wakeups, runnable, place
    activity: tuple[tuple[Age, float, int, float, int, bool, int], ...] = ()
    threads: tuple[Thread, ...] = ()  # Python frames only; the lead thread is first
    call: StackCall | None = None
    stacks: tuple[Process, ...] = ()  # with native frames: its own, and its children's
    rate: float | None = None
    # How long ago it ended, and its exit status or minus the signal.
    ended: tuple[Age, int | None] | None = None
    transfers: dict[str, int] | None = None
    # Each unfinished transfer's number on its connection, by its index in `entries`.
    ordinals: dict[Index, int] = {}
    sees_completions: bool = True
    on_gpu: bool = False
    frozen: Age | None = None
    awaits_gpu: bool | None = False
    obstacles: tuple[Obstacle, ...] = ()
    thrown: Thrown | None = None
    adapters: tuple[str, ...] = ()
    traffic: int | None = None
    gpu_mode: tuple[GpuMode, Age] | None = None
    gpu_worked: Age | None = None
    # The process waits for requests. Only earlier releases wrote this field, and
    # `Obstacle.for_requests` now says the same.
    rests: bool = False
    communicators: tuple[Communicator, ...] = ()
    role: str | None = None
    has_optimizer: bool = False
    stopped_alone: bool = False
    awaits_input: bool = False
    executable: str = ""
    served_ago: float | None = None
    pod: str | None = None


class JobPart(Masked, frozen=True, omit_defaults=True):
    id: str
    name: str
    command: str
    user: str | None
    world_size: Index | None
    ranks: tuple[Rank, ...]
    address: str | None = None
    run: str | None = None
    slurm_job: str | None = None
    slurm_nodes: str | None = None
    spawning: Age | None = None  # since mp.spawn was last busy starting more ranks
    pace: Pace = Pace()
    bare: bool = False
    serves: bool = False
    parents: tuple[Rank, ...] = ()


class Snapshot(Struct, frozen=True, kw_only=True):
    gpuwatch_snapshot: int = VERSION  # first, as that is how such a file is recognised
    host: str
    machine: str  # an id that tells apart hosts which have the same name
    time: datetime
    stall_after: Annotated[float, Meta(gt=0, le=1e9)]
    slurm_node: str | None = None
    sources: tuple[Source, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    incidents: tuple[Incident, ...] = ()
    frames: tuple[Frame, ...] = ()
    calls: tuple[CallShape, ...] = ()
    groups: tuple[Group, ...] = ()
    jobs: tuple[JobPart, ...] = ()
    ports: tuple[Port, ...] = ()


class _Version(Struct):
    gpuwatch_snapshot: int


def decode(raw: bytes, name: str = "it") -> Snapshot:
    try:
        version = msgspec.json.decode(raw, type=_Version).gpuwatch_snapshot
        if version != VERSION:
            raise UserError(
                f"{name} is a snapshot of format {version}; upgrade gpuwatch to read it"
            )
        snapshot = msgspec.json.decode(raw, type=Snapshot)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name} is a damaged snapshot: {error}") from None
    if not _is_sound(snapshot):
        raise UserError(f"{name} is a damaged snapshot: its tables do not fit together")
    return snapshot


def _is_sound(snapshot: Snapshot) -> bool:
    ranks = [rank for job in snapshot.jobs for rank in (*job.ranks, *job.parents)]
    users: list[Thread | CallShape] = [*snapshot.calls]
    for rank in ranks:
        users += (*rank.threads, *(thread for stack in rank.stacks for thread in stack.threads))
    runs = [run for group in snapshot.groups for run in group.runs]
    return (
        snapshot.time.tzinfo is not None
        and all(i.opened_at.tzinfo and not i.resolved_at for i in snapshot.incidents)
        and all(max(user.frames, default=-1) < len(snapshot.frames) for user in users)
        and all(max(rank.groups, default=-1) < len(snapshot.groups) for rank in ranks)
        and max((e[1] for rank in ranks for e in rank.entries), default=-1) < len(snapshot.calls)
        and all(step and 0 <= first + (n - 1) * step <= MAX_RANKS for first, n, step in runs)
        and sum(number for _, number, _ in runs) <= 16 * MAX_RANKS
    )
