"""Acts on the processes in a report: takes their stacks, signals them and reads their usage."""

import contextlib
import signal
import time
from collections.abc import Iterable
from typing import NamedTuple

import psutil
from msgspec.structs import replace

from gpuwatch.model.errors import UserError
from gpuwatch.model.report import Job, Report, wall_time
from gpuwatch.model.stacks import ProcessStack
from gpuwatch.system import procfs
from gpuwatch.system.kubernetes import host_name

_MAX_CHILDREN = 64


def claim(pid: int, report: Report) -> psutil.Process:
    """The process that had this pid when the report was made. Raises UserError if it is gone.

    psutil then refuses to signal any later process that reuses the pid.
    """
    if report.host != host_name():
        raise UserError(f"pid {pid} is on {report.host}; run gpuwatch there")
    try:
        process = psutil.Process(pid)
        stat = procfs.stat(pid)
    except (OSError, psutil.Error):
        raise UserError(f"pid {pid} has ended, or is not visible from here") from None
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - stat.start / procfs.TICKS
    if stat.state == "Z" or age < (wall_time() - report.time).total_seconds():
        raise UserError(f"pid {pid} has ended")
    return process


def send(process: psutil.Process, number: signal.Signals) -> None:
    try:
        process.send_signal(number)
    except psutil.AccessDenied:
        raise UserError(f"no permission to signal pid {process.pid}: it is not yours") from None
    except psutil.Error:
        raise UserError(f"pid {process.pid} has ended; nothing was sent") from None


def stacks(pid: int, job: Job | None, report: Report, *, pause: bool) -> tuple[ProcessStack, ...]:
    """The stacks of the job's live ranks, or of `pid` if there is no job, and their children's."""
    from gpuwatch.capture.live import take_stacks

    ranks = {row.pid: row.rank for row in job.ranks if row.pid} if job else {pid: None}
    live, problems = {}, []
    for member, rank in ranks.items():
        try:
            live[claim(member, report).pid] = rank
        except UserError as error:
            problems.append(error)
    if not live:
        raise problems[0]
    children = {
        child: live[parent]
        for child in procfs.pids()
        if child not in live and (parent := _parent(child)) in live
    }
    owners = live | dict(list(children.items())[:_MAX_CHILDREN])
    taken = take_stacks(list(owners), pause=pause)
    if not any(stack.threads for stack in taken):
        raise UserError(f"can't take the stacks of pid {pid}: {taken[0].note}")
    return tuple(
        replace(stack, rank=rank, host=report.host, child=member not in live)
        for stack, (member, rank) in zip(taken, owners.items(), strict=True)
    )


def _parent(pid: int) -> int:
    try:
        return procfs.stat(pid).parent
    except OSError:
        return 0


class Usage(NamedTuple):
    cpu_percent: float | None
    rss_bytes: int | None


class UsageMeter:
    """Reads the CPU and memory use of ranks that are on no GPU, as a report does not give it."""

    def __init__(self) -> None:
        self._known: dict[int, psutil.Process] = {}

    def read(self, pids: Iterable[int], report: Report) -> dict[int, Usage]:
        known, self._known, found = self._known, {}, {}
        for pid in pids:
            with contextlib.suppress(psutil.Error, UserError):
                self._known[pid] = process = known.get(pid) or claim(pid, report)
                percent = process.cpu_percent()
                found[pid] = Usage(percent if pid in known else None, process.memory_info().rss)
        return found
