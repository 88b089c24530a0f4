"""Keeps a table of this host's processes, and finds those that may be ranks.

Most processes cost one line of a directory listing per tick. Only Python processes are opened, and
the older a process is, the less often it is looked at.
"""

import functools
import heapq
import math
import os
import time
from collections import defaultdict
from collections.abc import Collection, Set
from dataclasses import dataclass

from gpuwatch.model.frames import duty_of
from gpuwatch.sensors.jobs import grouping
from gpuwatch.sensors.jobs.identity import Identity, has_backend_threads, identify
from gpuwatch.sensors.target import Target
from gpuwatch.system import procfs
from gpuwatch.system.deadlines import Guard

# Listing /proc is costly when it is long, so the pause between listings grows by so many seconds
# for each _CROWD entries. A new rank takes about as long as the pause to import torch.
_CROWD, _PAUSE_PER_CROWD, _LONGEST_PAUSE = 500, 0.75, 4.0
# /proc is listed again after this many seconds even if /proc/loadavg shows no change, as a
# container may fake that file.
_RELISTING = 2.0
# The time between looks at a process, as (a share of its age, the most seconds).
_PYTHON_PACE, _OTHER_PACE = (0.05, 4.0), (0.5, 60.0)


@dataclass(slots=True)
class Process:
    stat: procfs.Stat
    look_at: float = 0.0
    target: Target | None = None
    identity: Identity | None = None
    # It only inherited a rank's variables. This stays set, so that an orphaned worker is not taken
    # for a rank.
    inherited: bool = False
    busy_at: float | None = None  # when it was last seen to have used the CPU
    denied: bool = False  # it seems to be a rank, but gpuwatch has no permission to read it
    # It computes on a GPU, and is not below a process that is already followed.
    on_gpu: bool = False
    role: str | None = None  # its part in a server whose ranks are below it, such as "engine"
    groups: object = None  # the process groups that its identity was worked out from


class Discovery:
    def __init__(self) -> None:
        self.processes: dict[int, Process] = {}
        self._pythons: dict[int, Process] = {}  # the processes that are opened and read
        self._children: defaultdict[int, set[int]] = defaultdict(set)
        self._listed: set[str] = set()
        self._listed_at, self._census = -math.inf, b""
        self._agenda: list[tuple[float, int]] = []  # a heap of (time of next look, pid)
        self._on_gpus: Set[int] = frozenset()
        self._guard: Guard[int] = Guard()

    def scan(self, followed: Collection[int], on_gpus: Set[int], *, only_followed: bool) -> None:
        now, own = time.monotonic(), os.getpid()
        due = list(on_gpus - self._on_gpus)
        self._on_gpus = on_gpus
        pause = min(len(self._listed) // _CROWD * _PAUSE_PER_CROWD, _LONGEST_PAUSE)
        # The number of threads and the last pid show whether any process has come or gone.
        census = procfs.read("/proc/loadavg").partition(b"/")[2]
        pause = _RELISTING + 4 * pause if census == self._census else 0.0 if followed else pause
        if now - self._listed_at >= pause:
            self._census = census
            before, self._listed, self._listed_at = self._listed, set(os.listdir("/proc")), now
            for name in filter(str.isdigit, before - self._listed):
                self._forget(int(name))
            due += map(int, filter(str.isdigit, self._listed - before))
        while self._agenda and self._agenda[0][0] <= now:
            at, pid = heapq.heappop(self._agenda)
            due += [pid] * (pid in self.processes and self.processes[pid].look_at == at)
        reads = {}
        for pid in [pid for pid in sorted(set(due)) if self._restat(pid, now)]:
            process = self.processes[pid]
            lineage = {pid, *self.ancestors(pid)}
            # gpuwatch's own helpers, and trials that it has finished with, are not jobs.
            wanted = not lineage.isdisjoint(followed) or not (
                only_followed or own in lineage or process.stat.kernel_thread
            )
            process.on_gpu = (process.on_gpu or pid in on_gpus) and lineage.isdisjoint(followed)
            if wanted and (pid in followed or process.on_gpu or _is_python(process.stat)):
                self._plan(process, now + _pause(process.stat, *_PYTHON_PACE))
                reads[pid] = functools.partial(
                    _look, process, followed=pid in followed, has_children=pid in self._children
                )
                self._pythons[pid] = process
            else:
                # A descendant of a followed process is looked at often, even if it is not Python.
                close = not lineage.isdisjoint(followed)
                pace = _PYTHON_PACE if close else _OTHER_PACE
                self._plan(process, now + _pause(process.stat, *pace))
                process.identity = process.groups = None
        self._guard.run(reads)
        for pid in grouping.inheritors(self.candidates()):
            self.processes[pid].inherited = True

    def _plan(self, process: Process, at: float) -> None:
        process.look_at = at
        heapq.heappush(self._agenda, (at, process.stat.pid))

    @property
    def denied(self) -> list[int]:
        return [pid for pid, process in self._pythons.items() if process.denied]

    def _forget(self, pid: int) -> None:
        self._pythons.pop(pid, None)
        if (process := self.processes.pop(pid, None)) is not None:
            self._disown(process.stat)
            for child in self._children.get(pid, ()):
                self._plan(self.processes[child], 0.0)  # it has a new parent

    def _disown(self, stat: procfs.Stat) -> None:
        self._children[stat.parent].discard(stat.pid)
        if not self._children[stat.parent]:
            del self._children[stat.parent]

    @property
    def stuck(self) -> set[int]:
        return self._guard.stuck

    def _restat(self, pid: int, now: float) -> bool:
        """Refresh one entry, and say whether the process is still there."""
        try:
            stat = procfs.stat(pid)
        except OSError:
            self._forget(pid)
            self._listed.discard(str(pid))
            return False
        if (known := self.processes.get(pid)) is not None:
            self._disown(known.stat)
        self._children[stat.parent].add(pid)
        called_exec = known is not None and stat.stack_start not in (0, known.stat.stack_start)
        if known is None or known.stat.start != stat.start or called_exec:
            self.processes[pid] = Process(stat)
            self._pythons.pop(pid, None)
        else:
            known.busy_at = now if stat.cpu > known.stat.cpu + 0.015 else known.busy_at
            known.stat = stat
        return True

    def hurry(self, root: int) -> None:
        """Look at a process and all below it in the next scan."""
        for pid in (root, *self.below(root)):
            if process := self.processes.get(pid):
                self._plan(process, 0.0)

    def candidates(self) -> dict[int, grouping.Candidate]:
        return {
            pid: grouping.Candidate(process.identity, self.ancestors(pid))
            for pid, process in self._pythons.items()
            if process.identity and not process.inherited and process.stat.state != "Z"
        }

    def ancestors(self, pid: int) -> tuple[int, ...]:
        chain: list[int] = []
        while (process := self.processes.get(pid)) and process.stat.parent and len(chain) < 256:
            chain.append(pid := process.stat.parent)
        return tuple(chain)

    def spawning_at(self, ranks: Collection[int]) -> float | None:
        """When the mp.spawn parent of these ranks, or a non-rank below it, last used the CPU."""
        known = [self.processes[pid] for pid in ranks if pid in self.processes]
        parents = {p.stat.parent for p in known if p.identity and p.identity.spawned}
        others = (pid for parent in parents for pid in (parent, *self.below(parent, ranks)))
        times = (self.processes[pid].busy_at for pid in others if pid in self.processes)
        return max(filter(None, times), default=None)

    def below(self, pid: int, stop_at: Collection[int] = ()) -> list[int]:
        """The process's descendants, leaving out those in `stop_at` and their own descendants."""
        found = [pid]
        for parent in found:
            children = self._children.get(parent, ())
            found += sorted(c for c in children if c not in stop_at and c != pid)
        return found[1:]


def _pause(stat: procfs.Stat, share: float, slowest: float) -> float:
    # The pid varies the pause, so that processes which began together are not all due in one tick.
    return min(stat.age * share, slowest) * (1 - stat.pid % 16 / 64)


def _is_python(stat: procfs.Stat) -> bool:
    try:
        return "python" in os.path.basename(os.readlink(f"/proc/{stat.pid}/exe"))
    except PermissionError:
        return stat.threads > 2  # can't tell; a rank has several threads
    except OSError:
        return False


def _role_of(target: Target) -> str | None:
    main = (thread for thread in target.python_threads() if thread.tid == target.pid)
    duty = duty_of([each.frame for thread in main for each in thread.frames])
    return duty.loop.role if duty else None


def _look(process: Process, *, followed: bool, has_children: bool) -> None:
    pid = process.stat.pid
    try:
        try:
            if process.target is None:
                process.target = Target(pid)
            elif process.groups and process.target.groups(max_age=2) is process.groups:
                return  # while its groups are unchanged, so are a rank's number and libraries
            else:
                process.target.refresh_if_grown(process.stat.virtual_size)
            groups = process.target.groups()
            identity = identify(process.target, process.stat, on_gpu=process.on_gpu)
            if has_children and not groups and process.role is None:
                process.role = _role_of(process.target)
            process.groups = groups if identity and identity.certain else None
        except PermissionError:
            process.denied = process.stat.state != "Z" and (followed or has_backend_threads(pid))
            return
    except OSError:
        return  # it ended
    known = process.identity
    if known and known.certain and not (identity and identity.certain):
        return  # a rank that has destroyed its group can still hang on the way out
    if identity and known and (identity.certain or identity.marks != known.marks):
        process.inherited = False
    process.identity = identity
