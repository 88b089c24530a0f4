"""Adds to a quiet rank's state what it is blocked on, and the exception behind that."""

import contextlib
import functools
import itertools
import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence

from msgspec.structs import replace

from gpuwatch.model.frames import in_a_handler
from gpuwatch.model.jobs import JobState, RankState
from gpuwatch.model.obstacles import WITHIN_PROGRAM, Blocker, Obstacle, Party, Thrown
from gpuwatch.model.secrets import without_values
from gpuwatch.model.stacks import user_frame
from gpuwatch.sensors import fsdp
from gpuwatch.sensors.blocking import chain
from gpuwatch.sensors.blocking.helpers import Helpers, Movement
from gpuwatch.sensors.blocking.spins import SpinWatch
from gpuwatch.sensors.blocking.subjects import Host, Thread
from gpuwatch.sensors.blocking.traffic import Traffic
from gpuwatch.sensors.cpython import exceptions
from gpuwatch.sensors.cpython.instances import attributes
from gpuwatch.sensors.cpython.places import Unchanged
from gpuwatch.sensors.jobs.job import secrets_of
from gpuwatch.system import procfs
from gpuwatch.system.deadlines import Guard
from gpuwatch.system.memory import UnreadableError

# The least and the most seconds between looks at a rank. The pause grows while nothing changes.
_AGAIN_AFTER = 0.2, 5.0
_OPTIMIZER = re.compile("Optim|Adam|SGD|RMSprop|Ada[a-z]|Lion|Lamb|LAMB|Muon|LBFGS")
_WORKING = 0.03  # the share of one core above which another process counts as working


class Inspector:
    def __init__(self) -> None:
        self._looks: dict[int, _Looks] = {}
        self._guard: Guard[int] = Guard(deadline=0.5)

    def keep(self, jobs: Sequence[JobState]) -> None:
        """Forgets the ranks that have moved on."""
        current = {
            rank.pid: _stall_of(rank)
            for job in jobs
            for rank in job.processes
            if rank.activity and not rank.death
        }
        self._looks = {
            pid: looks for pid, looks in self._looks.items() if current.get(pid) == looks.stall
        }

    def annotate(
        self, job: JobState, wanted: Collection[int], output: Callable[[], str]
    ) -> JobState:
        """The job, with the obstacles and exception of each quiet process added.

        Those of the `wanted` pids that are due are inspected afresh. The other processes keep what
        was last found.
        """
        reads: dict[int, Callable[[], None]] = {}
        live = [*job.live, *job.parents]
        pids = () if job.solo else [rank.pid for rank in live]
        hosts = functools.cache(lambda: Host(live[0].pid, output))
        for rank in live:
            if rank.pid in wanted and rank.activity and rank.readable:
                looks = self._looks.setdefault(rank.pid, _Looks(_stall_of(rank)))
                if looks.is_due(rank):
                    reads[rank.pid] = functools.partial(looks.take, hosts, rank, pids)
        if reads:
            self._guard.run(reads)
        if hosts.cache_info().currsize:
            hosts().let_go()
        if not any(rank.pid in self._looks for rank in live):
            return job
        return job.changed(lambda r: self._looks[r.pid].add_to(r) if r.pid in self._looks else r)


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
        self._modules: fsdp.Modules = {}
        self._spins: dict[int, SpinWatch] = defaultdict(SpinWatch)  # by thread
        self._settled, self._has_optimizer = Unchanged(), False
        self._cpu: dict[int, tuple[float, float]] = {}  # by pid: the time read, and CPU seconds
        self._worked_at: dict[int, float] = {}
        self._served_at: float | None = None
        self._traffic, self._helpers = Traffic(), Helpers()
        self._stirred_at: float | None = None

    def is_due(self, rank: RankState) -> bool:
        pause = min(max((self._at - self._settled.since) / 2, _AGAIN_AFTER[0]), _AGAIN_AFTER[1])
        spins = any(link.kind is Blocker.SPIN for link in self._obstacles)
        # A spinning rank is read at least once a second, as the verdict depends on the spin's age.
        pause = min(pause, 1.0) if spins else pause
        return time.monotonic() > self._at + pause or _place_of(rank) != self._place

    def add_to(self, rank: RankState) -> RankState:
        if _place_of(rank) != self._place:
            return rank
        entries = fsdp.named(rank.collectives, self._modules)
        return replace(
            rank,
            obstacles=self._obstacles,
            served_ago=self._served_at and time.monotonic() - self._served_at,
            thrown=self._thrown,
            collectives=entries,
            has_optimizer=self._has_optimizer,
        )

    def take(self, hosts: Callable[[], Host], rank: RankState, ranks: Collection[int]) -> None:
        """Inspects the rank, and stores what it is blocked on and the exception that it has.

        If a read fails, no obstacles are kept, so that the verdict rests on the other evidence.
        """
        obstacles, thrown, movement, now = [], None, Movement(), time.monotonic()
        if moved := _place_of(rank) != self._place:
            self._obstacles, self._spins = (), defaultdict(SpinWatch)
        with contextlib.suppress(OSError, UnreadableError):
            process = hosts().process(rank.pid)
            lead = Thread(process, (rank.threads[0].tid if rank.threads else None) or rank.pid)
            with contextlib.suppress(UnreadableError):
                thrown = _thrown(lead, rank)
            # FSDP's modules are read at every look, as the first may come before the rank has
            # settled in its call.
            if process.target:
                self._modules |= fsdp.modules_of(process.target, rank.collectives, lead.py_frames)
            if rank.call is None or rank.call.kind == "teardown":
                obstacles = self._follow(lead, rank, ranks, now)
                # The wait just read is not the one at the sampled line, so keep the earlier chain.
                if _has_gone_on(lead, rank):
                    obstacles = list(self._obstacles)
                else:
                    with contextlib.suppress(OSError, UnreadableError):
                        movement = self._helpers.movement(lead, obstacles)
            if moved and not self._has_optimizer:
                self._has_optimizer = _has_optimizer(lead)
        self._stirred_at = now if movement.stirred else None if moved else self._stirred_at
        if obstacles and self._stirred_at is not None:
            obstacles[0] = replace(obstacles[0], stirred_ago=now - self._stirred_at)
        self._obstacles, self._thrown = tuple(obstacles), thrown
        # Note when a helper or an outside program last worked for the rank. Once that is done, the
        # rank waits for other things, and those waits are timed from then.
        sure = itertools.takewhile(lambda link: not link.presumed, obstacles)
        others = (link for link in sure if link.kind not in WITHIN_PROGRAM)
        flows = self._traffic.flows(obstacles) or movement.progressed
        if flows or any(each.holder and each.holder.working for each in others):
            self._served_at = now
        waits = [(link.kind, link.target, link.unread) for link in obstacles]
        self._settled.see((_place_of(rank), waits, movement.progressed and now), now)
        self._at, self._place = now, _place_of(rank)

    def _follow(
        self, lead: Thread, rank: RankState, ranks: Collection[int], now: float
    ) -> list[Obstacle]:
        if (holder := rank.gil_holder) is not None and holder.tid:
            lead = Thread(lead.process, holder.tid)  # no other thread can run without the GIL
        found = list(chain.follow(lead, ranks, lambda each: self._spins[each.tid].look(each, now)))
        # The thread is running, perhaps just between two waits, so keep the earlier chain.
        if not found and lead.syscall() is None:
            return [link for link in self._obstacles if self._obstacles[0].kind is not Blocker.SPIN]
        # A thread that waits for the GIL wakes every 5 ms, and so is missed at some looks. If an
        # earlier look found one held up by this spin, it is kept in the chain.
        before = self._obstacles[0] if self._obstacles else None
        if found and before and found[0].kind is before.kind is Blocker.SPIN and before.holder:
            kept = [replace(found[0], holder=before.holder, presumed=before.presumed)]
            found = found if found[0].holder else [*kept, *self._obstacles[1:]]
        # A handler already has its request, even if another thread listens for more.
        if in_a_handler(rank.frames):
            found = [replace(link, for_requests=False) for link in found]
        host, own = lead.process.host, {rank.pid, *ranks}
        return [
            replace(o, holder=self._with_work(host, o.holder, own, now))
            if o.holder and o.holder.pid not in own
            else o
            for o in found
        ]

    def _with_work(self, host: Host, party: Party, own: set[int], now: float) -> Party:
        """The holder `party`, marked with whether it or its descendants use the CPU, and when.

        The job's `own` processes do not count as the work of a holder that is their ancestor, such
        as the job's shell.
        """
        stats = [host.stats[pid] for pid in host.family(party.pid, own) if pid in host.stats]
        cpu = sum(stat.cpu + stat.reaped_cpu for stat in stats)
        at, before = self._cpu.get(party.pid, (now, cpu))
        if now > at or party.pid not in self._cpu:
            self._cpu[party.pid] = now, cpu
        runs = any(stat.state == "R" for stat in stats)
        if runs or cpu - before > max(_WORKING * (now - at), 2.5 / procfs.TICKS):
            self._worked_at[party.pid] = now
        ago = now - self._worked_at[party.pid] if party.pid in self._worked_at else None
        return replace(party, working=ago == 0, worked_ago=ago)


def _has_gone_on(lead: Thread, rank: RankState) -> bool:
    """Whether the thread has left the line at which `rank` was sampled."""
    if (python := lead.process.interpreter) is None or lead.python is None:
        return False
    here = user_frame(each.frame for each in python.frames(lead.python.state))
    return here not in (user_frame(rank.frames), *rank.frames)


def _has_optimizer(lead: Thread) -> bool:
    python = lead.process.interpreter
    return python is not None and any(
        "param_groups" in attributes(python.objects, address)
        for address, kind in lead.nearby(lead.py_frames)
        if _OPTIMIZER.search(kind)
    )


def _thrown(lead: Thread, rank: RankState) -> Thrown | None:
    target = lead.process.target
    if target is None or target.python is None:
        return None
    exiting = rank.call is not None and rank.call.is_exit
    found = exceptions.uncaught(target.python) if exiting else None
    found = found or (lead.python and exceptions.handled(target.python, lead.python))
    return found and replace(found, message=without_values(found.message, secrets_of(target.pid)))
