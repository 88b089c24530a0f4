"""Adds to a quiet rank's state what it is blocked on, and the exception behind that."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Collection, Hashable, Sequence

from msgspec.structs import replace

from gpuwatch.model.jobs import JobState, RankState
from gpuwatch.model.obstacles import Blocker, Obstacle, Party, Thrown
from gpuwatch.model.secrets import without_values
from gpuwatch.model.stacks import user_frame
from gpuwatch.sensors import fsdp
from gpuwatch.sensors.blocking import chain
from gpuwatch.sensors.blocking.spins import SpinWatch
from gpuwatch.sensors.blocking.subjects import Host, Thread
from gpuwatch.sensors.cpython import exceptions
from gpuwatch.sensors.cpython.places import Unchanged
from gpuwatch.sensors.jobs.job import secrets_of
from gpuwatch.system import procfs
from gpuwatch.system.deadlines import Guard
from gpuwatch.system.memory import UnreadableError

_AGAIN_AFTER = 0.2, 5.0  # seconds: soon at first, then ever less often while nothing changes
_WORKING = 0.03  # of one core


class Inspector:
    def __init__(self) -> None:
        self._looks: dict[int, _Looks] = {}
        self._guard: Guard[int] = Guard(deadline=0.5)

    def keep(self, jobs: Sequence[JobState]) -> None:
        """Forgets the ranks that have moved on."""
        current = {rank.pid: _stall_of(rank) for job in jobs for rank in job.live if rank.activity}
        self._looks = {
            pid: looks for pid, looks in self._looks.items() if current.get(pid) == looks.stall
        }

    def annotate(self, job: JobState, wanted: Collection[int]) -> JobState:
        """Looks at the `wanted` pids that are due. A rank keeps what was last found."""
        reads: dict[int, Callable[[], None]] = {}
        pids = () if job.solo else [rank.pid for rank in job.live]
        hosts = functools.cache(lambda: Host(job.live[0].pid))
        for rank in job.live:
            if rank.pid in wanted and rank.activity and rank.readable:
                looks = self._looks.setdefault(rank.pid, _Looks(_stall_of(rank)))
                if looks.is_due(rank):
                    reads[rank.pid] = functools.partial(looks.take, hosts, rank, pids)
        if reads:
            self._guard.run(reads)
        if hosts.cache_info().currsize:
            hosts().let_go()
        if not any(rank.pid in self._looks for rank in job.live):
            return job
        ranks = (self._looks[r.pid].add_to(r) if r.pid in self._looks else r for r in job.ranks)
        return replace(job, ranks=tuple(ranks))


def _stall_of(rank: RankState) -> float:
    return newest.at if (newest := rank.last_collective) else 0.0


def _place_of(rank: RankState) -> Hashable:
    return user_frame(rank.frames), rank.call


class _Looks:
    """What has been found in one rank since its last collective."""

    def __init__(self, stall: float) -> None:
        self.stall = stall
        self._at = -math.inf
        self._place: Hashable = None
        self._obstacles: tuple[Obstacle, ...] = ()
        self._thrown: Thrown | None = None
        self._modules: fsdp.Modules | None = None
        self._spins, self._settled = SpinWatch(), Unchanged()
        self._cpu: dict[int, tuple[float, float]] = {}  # by pid: when it was read, and seconds

    def is_due(self, rank: RankState) -> bool:
        pause = min(max((self._at - self._settled.since) / 2, _AGAIN_AFTER[0]), _AGAIN_AFTER[1])
        spins = any(link.kind is Blocker.SPIN for link in self._obstacles)
        pause = min(pause, 1.0) if spins else pause  # the verdict waits for the spin's age
        return time.monotonic() > self._at + pause or _place_of(rank) != self._place

    def add_to(self, rank: RankState) -> RankState:
        if _place_of(rank) != self._place:
            return rank
        entries = fsdp.named(rank.collectives, self._modules or {})
        return replace(rank, obstacles=self._obstacles, thrown=self._thrown, collectives=entries)

    def take(self, hosts: Callable[[], Host], rank: RankState, ranks: Collection[int]) -> None:
        """A read that fails leaves nothing, so that the verdict rests on the other evidence."""
        obstacles, thrown, now = [], None, time.monotonic()
        if _place_of(rank) != self._place:
            self._obstacles, self._spins = (), SpinWatch()
        with contextlib.suppress(OSError, UnreadableError):
            process = hosts().process(rank.pid)
            lead = Thread(process, (rank.threads[0].tid if rank.threads else None) or rank.pid)
            with contextlib.suppress(UnreadableError):
                thrown = _thrown(lead, rank)
            if self._modules is None and process.target:
                self._modules = fsdp.modules_of(process.target, rank.collectives, lead.py_frames)
            if rank.call is None or rank.call.kind == "teardown":
                obstacles = self._follow(lead, rank, ranks, now)
        self._obstacles, self._thrown = tuple(obstacles), thrown
        self._settled.see((_place_of(rank), [(o.kind, o.target) for o in obstacles]), now)
        self._at, self._place = now, _place_of(rank)

    def _follow(
        self, lead: Thread, rank: RankState, ranks: Collection[int], now: float
    ) -> list[Obstacle]:
        if (holder := rank.gil_holder) is not None and holder.tid:
            lead = Thread(lead.process, holder.tid)  # no other thread can run until it does
        found = list(chain.follow(lead, ranks, self._spins.look(lead, now)))
        if not found and lead.syscall() is None:  # it may just be between two of its waits
            return [link for link in self._obstacles if self._obstacles[0].kind is not Blocker.SPIN]
        host = lead.process.host
        return [
            replace(o, holder=replace(o.holder, working=self._is_working(host, o.holder, now)))
            if o.holder and o.holder.pid != rank.pid and host.process(o.holder.pid).target
            else o
            for o in found
        ]

    def _is_working(self, host: Host, party: Party, now: float) -> bool:
        stats = [host.stats[pid] for pid in host.family(party.pid) if pid in host.stats]
        cpu = sum(stat.cpu + stat.reaped_cpu for stat in stats)
        at, before = self._cpu.get(party.pid, (now, cpu))
        if now > at or party.pid not in self._cpu:
            self._cpu[party.pid] = now, cpu
        runs = any(stat.state == "R" for stat in stats)
        return runs or cpu - before > max(_WORKING * (now - at), 2.5 / procfs.TICKS)


def _thrown(lead: Thread, rank: RankState) -> Thrown | None:
    target = lead.process.target
    if target is None or target.python is None:
        return None
    exiting = rank.call is not None and rank.call.is_exit
    found = exceptions.uncaught(target.python) if exiting else None
    found = found or (lead.python and exceptions.handled(target.python, target.pid, lead.python))
    return found and replace(found, message=without_values(found.message, secrets_of(target.pid)))
