"""The owner and command of each process on a GPU or in a job, and its use of the host."""

import contextlib
import functools
import math
import mmap
import os
import re
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from gpuwatch.model.gpus import GpuProcess
from gpuwatch.model.machine import ProcessUse, SharedMemory
from gpuwatch.model.secrets import masked
from gpuwatch.sensors import host
from gpuwatch.sensors.jobs import commands
from gpuwatch.sensors.jobs.job import user_name
from gpuwatch.sensors.orphans import is_orphan
from gpuwatch.sensors.pods import placement_of
from gpuwatch.system import procfs
from gpuwatch.system.deadlines import Guard

_CONTAINER = re.compile(r"[/:-]([0-9a-f]{12})[0-9a-f]{52}\b")
_SLURM_JOB = re.compile(r"slurm.*/job_(\d+)")
_PAUSE = 3.0  # seconds between readings of a process, as only the slow trend of its usage matters
_LISTING_PAUSE = 30.0  # seconds between listings of the files that a rank has open


class Membership(NamedTuple):
    job: str | None = None
    rank: int | None = None
    collectives: int | None = None


@dataclass
class _Known:
    use: ProcessUse
    details: GpuProcess
    first_parent: procfs.Stat | None
    cgroup: str
    lineage: tuple[int, ...] | None = None  # its ancestors at the last check for being an orphan
    cpu: tuple[float, float] | None = None  # a time, and the CPU seconds used by then
    read_at: float = 0.0
    walked_at: float = 0.0
    listed_at: float = -math.inf
    shared: SharedMemory | None = None


class ProcessSensor:
    def __init__(self, adapters_of: Callable[[int], tuple[str, ...]]) -> None:
        self._adapters_of = adapters_of
        self._known: dict[int, _Known] = {}
        self._guard: Guard[int] = Guard()

    def sample(self, on_gpus: set[int], members: Mapping[int, Membership], pause: float) -> None:
        """Reads the processes that are due. `pause` caps the seconds between readings of each."""
        now, pids = time.monotonic(), on_gpus | members.keys()
        self._known = {pid: known for pid, known in self._known.items() if pid in pids}
        room = functools.cache(_room)
        self._guard.run(
            {
                pid: functools.partial(self._read, pid, pid in on_gpus, members.get(pid), room)
                for pid in pids
                if (known := self._known.get(pid)) is None
                or now - known.read_at > min(pause, _PAUSE)
                or (known.use.job, known.use.rank) != members.get(pid, Membership())[:2]
                or (pid in on_gpus and (known.lineage is None or known.details.cpu_percent is None))
            }
        )

    @property
    def uses(self) -> tuple[ProcessUse, ...]:
        return tuple(known.use for known in self._known.copy().values())

    @property
    def shared_memory(self) -> tuple[SharedMemory, ...]:
        seen = sorted(self._known.copy().values(), key=lambda k: k.read_at)
        return tuple({k.shared.device: k.shared for k in seen if k.shared}.values())

    def describe(self, process: GpuProcess) -> GpuProcess:
        known = self._known.get(process.pid)
        if known is None:
            return process
        return replace(
            known.details,
            memory_bytes=process.memory_bytes,
            utilization_percent=process.utilization_percent,
            graphics=process.graphics,
        )

    def _read(
        self, pid: int, on_gpu: bool, member: Membership | None, room: Callable[[str], int]
    ) -> None:
        try:
            stat = procfs.stat(pid)
            known = self._known.get(pid)
            if known is None or known.use.start != stat.start:
                if member is None and not _is_the_gpus_process(pid):
                    return
                known = _introduce(stat)
            left = min(room(known.cgroup), _address_space_left(stat))
            _measure(known, stat, member or Membership(), left)
            if on_gpu:
                _check_lineage(known, stat)
            if member and known.read_at - known.listed_at > min(_LISTING_PAUSE, stat.age / 4):
                known.listed_at = known.read_at
                with contextlib.suppress(OSError):
                    known.use = replace(known.use, adapters=self._adapters_of(pid))
            self._known[pid] = known
        except OSError:
            self._known.pop(pid, None)


def _check_lineage(known: _Known, stat: procfs.Stat) -> None:
    """Checks again whether the process is an orphan, if its ancestors have changed.

    A new parent is noticed at once. A change further up takes a walk through all the ancestors,
    which is made less often.
    """
    same_parent = known.lineage is not None and known.lineage[:1] == (stat.parent,)
    if same_parent and known.read_at - known.walked_at < _PAUSE:
        return
    known.walked_at = known.read_at
    if (lineage := procfs.ancestors(stat.pid)) != known.lineage:
        known.lineage = lineage
        with contextlib.suppress(PermissionError):
            known.use = replace(known.use, orphaned=is_orphan(stat, known.first_parent))


def _is_the_gpus_process(pid: int) -> bool:
    """Whether a pid that the driver listed means the same process here.

    NVML gives the host's pids. In a container the same number may be an unrelated process.
    """
    if procfs.in_host_pid_namespace():
        return True
    return any(re.search(r"/dev/(nvidia|kfd|dri/)|libcuda\.", m.path) for m in procfs.mappings(pid))


def _introduce(stat: procfs.Stat) -> _Known:
    pid = stat.pid
    arguments = [word for word in procfs.arguments(pid) if word] or [stat.name]
    cgroups = os.fsdecode(procfs.read(f"/proc/{pid}/cgroup"))
    containers, slurm = _CONTAINER.findall(cgroups), _SLURM_JOB.search(cgroups)
    slurm_job = slurm[1] if slurm else None
    with contextlib.suppress(PermissionError):
        slurm_job = slurm_job or procfs.environment(pid).get("SLURM_JOB_ID")
    user = user_name(int(procfs.fields(f"/proc/{pid}/status")["Uid"].split()[0]))
    details = GpuProcess(
        pid,
        user=user,
        command=masked(arguments),
        container=containers[-1] if containers else None,
        slurm_job=slurm_job,
        pod=placement.pod if (placement := placement_of(pid)) else None,
    )
    parent = None
    with contextlib.suppress(OSError):
        parent = procfs.stat(stat.parent)
    use = ProcessUse(pid, stat.start, commands.short_name(arguments), user, pod=details.pod)
    return _Known(use, details, parent, procfs.cgroup_directory(pid, "memory"))


def _measure(known: _Known, stat: procfs.Stat, member: Membership, room: int) -> None:
    now, (job, rank, collectives) = time.monotonic(), member
    pages = procfs.read(f"/proc/{stat.pid}/statm").split()[1:3]
    resident, shared = (int(count) * mmap.PAGESIZE for count in pages)
    percent = known.details.cpu_percent
    if known.cpu is None or now - known.cpu[0] > 0.4:
        percent = known.cpu and round(100 * (stat.cpu - known.cpu[1]) / (now - known.cpu[0]), 1)
        known.cpu = now, stat.cpu
    known.read_at = now
    known.details = replace(
        known.details, cpu_percent=percent, rss_bytes=resident, job=job, rank=rank
    )
    known.use = replace(
        known.use,
        job=job,
        rank=rank,
        private_bytes=resident - shared,
        room_bytes=room,
        collectives=collectives,
        age=stat.age,
    )
    with contextlib.suppress(OSError):
        io = procfs.fields(f"/proc/{stat.pid}/io")
        known.use = replace(known.use, read_bytes=int(io["rchar"]) + int(io["read_bytes"]))
    with contextlib.suppress(OSError):
        path = f"/proc/{stat.pid}/root/dev/shm"
        space = os.statvfs(path)
        used, total = (
            (space.f_blocks - space.f_bfree) * space.f_frsize,
            space.f_blocks * space.f_frsize,
        )
        known.shared = SharedMemory(os.stat(path).st_dev, used, total, known.use)


def _address_space_left(stat: procfs.Stat) -> int:
    """The bytes of address space that `ulimit -v` still allows the process.

    Some schedulers limit a job's memory in that way.
    """
    limit = re.search(rb"Max address space +(\d+)", procfs.read(f"/proc/{stat.pid}/limits"))
    return max(0, int(limit[1]) - stat.virtual_size) if limit else sys.maxsize


def _room(own: str) -> int:
    """The bytes of memory still available to the cgroup whose directory is `own`.

    That is the least that is left on the host, in that cgroup or in any cgroup above it.
    """
    _, room = host.memory()
    for cgroup in procfs.cgroups_above(own):
        for name, anonymous in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
            with contextlib.suppress(OSError, ValueError, KeyError):
                if (limit := int(procfs.read(f"{cgroup}/{name}"))) < 1 << 60:
                    lines = procfs.read(f"{cgroup}/memory.stat").decode().splitlines()
                    room = min(room, limit - int(dict(map(str.split, lines))[anonymous]))
    return max(room, 0)
