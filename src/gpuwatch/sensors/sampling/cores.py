"""What the scheduler gives a process: its threads' waits for a core, and its cgroup's quota."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import NamedTuple

from gpuwatch.model.samples import Cores
from gpuwatch.system import procfs

_BUSY = 0.25  # a thread is busy if it runs or waits for a core for over this share of the time


class _Reading(NamedTuple):
    at: float
    threads: dict[int, tuple[float, float]]  # by tid: seconds on a core, and seconds queued
    throttled: float
    idle: float  # idle seconds, summed over the cores that the process may use


class CoreMeter:
    def __init__(self, pid: int, lead: int) -> None:
        self._pid, self._lead = pid, lead
        self._allowed = os.sched_getaffinity(lead)
        self._first = self._read()

    def since_the_start(self) -> Cores:
        first, last = self._first, self._read()
        seconds = max(last.at - first.at, 1e-3)
        shares = {
            tid: [(b - a) / seconds for a, b in zip(first.threads[tid], now, strict=True)]
            for tid, now in last.threads.items()
            if tid in first.threads
        }
        quota, free = min(self._quotas(), default=None), (last.idle - first.idle) / seconds
        used = sum(ran for ran, _ in shares.values())
        return Cores(
            round(shares.get(self._lead, (0.0, 0.0))[1], 3),
            round((last.throttled - first.throttled) / seconds, 3),
            len(self._allowed),
            quota,
            free if quota is None else max(0.0, min(free, quota - used)),
            sum(sum(each) > _BUSY for each in shares.values()),
        )

    def _read(self) -> _Reading:
        threads = {}
        for tid in procfs.tids(self._pid):
            with contextlib.suppress(OSError, ValueError):
                ran, queued, _ = procfs.read(f"/proc/{self._pid}/task/{tid}/schedstat").split()
                threads[tid] = int(ran) / 1e9, int(queued) / 1e9
        throttled = 0.0
        for cgroup in self._cgroups():
            with contextlib.suppress(OSError):
                stats = dict(map(bytes.split, procfs.read(f"{cgroup}/cpu.stat").splitlines()))
                throttled += int(stats.get(b"throttled_usec", 0)) / 1e6
                throttled += int(stats.get(b"throttled_time", 0)) / 1e9
        names = {f"cpu{core}".encode() for core in self._allowed}
        rows = map(bytes.split, procfs.read("/proc/stat", 1 << 18).splitlines())
        idle = sum(int(row[4]) + int(row[5]) for row in rows if row and row[0] in names)
        return _Reading(time.monotonic(), threads, throttled, idle / procfs.TICKS)

    def _cgroups(self) -> Iterator[str]:
        """The process's cgroup and those above it, any of which may set the CPU quota."""
        return procfs.cgroups_above(procfs.cgroup_directory(self._pid, "cpu"))

    def _quotas(self) -> Iterator[float]:
        for cgroup in self._cgroups():
            for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
                # "max", for no quota, raises ValueError.
                with contextlib.suppress(OSError, ValueError):
                    words = b" ".join(procfs.read(f"{cgroup}/{name}") for name in files).split()
                    quota, period = map(int, words)
                    if quota > 0:
                        yield quota / period
