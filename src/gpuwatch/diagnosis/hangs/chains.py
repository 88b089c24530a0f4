"""Reads a process's chain of obstacles, which leads through its threads, tasks and children."""

import itertools
from collections.abc import Callable, Sequence

from gpuwatch.model.jobs import JobState, RankState
from gpuwatch.model.obstacles import WITHIN_PROGRAM, Blocker, Obstacle

# Seconds. A lock file that is younger than this may belong to a build running on another host.
_LONGEST_BUILD = 3600.0
_HELPERS = (Blocker.WORKER, Blocker.CHILD, Blocker.THREAD)
_AMONG_THREADS = (Blocker.MUTEX, Blocker.GIL, Blocker.THREAD)


def _up_to(process: RankState, leads_on: Callable[[Obstacle], bool]) -> Sequence[Obstacle]:
    links = process.obstacles
    return links[: len(list(itertools.takewhile(leads_on, links))) + 1]


def firm(process: RankState) -> Sequence[Obstacle]:
    """The start of the chain that surely holds the process up.

    That is each link within its own program that has no timeout and whose holder is not a guess,
    and then the first link that is not such a link.
    """
    return _up_to(process, lambda x: x.kind in WITHIN_PROGRAM and not (x.timed or x.presumed))


def own(process: RankState) -> Sequence[Obstacle]:
    """The links in which the waiter is the process, or one of its threads, tasks or children."""
    return _up_to(process, lambda x: x.kind in WITHIN_PROGRAM or x.kind is Blocker.SIGNAL)


def is_proved_stuck(process: RankState) -> bool:
    if process.thrown and process.thrown.uncaught and process.obstacle:
        return process.obstacle.kind in _HELPERS
    if not (links := firm(process)):
        return False
    if (end := links[-1]).kind is Blocker.LOCK_FILE:
        return end.holder_gone and (end.age or 0) > _LONGEST_BUILD
    if end.timed or end.presumed:
        return False
    if end.kind is Blocker.LOCK and end.holder_gone:
        # A process may wait on such a lock on purpose, until a signal comes. So the wait is proof
        # only if it holds up the worker of a pool or a DataLoader.
        return any(link.kind is Blocker.WORKER for link in links)
    among_threads = end.kind in (*_AMONG_THREADS, Blocker.LOCK)
    return (end.nobody_left and (end.ended is not None or end.kind is Blocker.WORKER)) or (
        among_threads and (end.holder_gone or end.closes_cycle)
    )


def waits_in_vain(process: RankState) -> bool:
    """Whether nothing that the process's other threads and children do could end its wait."""
    failed = process.thrown is not None and process.thrown.uncaught
    sure = itertools.takewhile(lambda link: not link.presumed, own(process))
    return (is_proved_stuck(process) and not failed) or any(link.in_vain for link in sure)


def shows_a_fault(process: RankState) -> bool:
    """Whether the process's chain or exception shows a fault, even if nobody is kept waiting."""
    thrown = process.thrown
    return (
        is_proved_stuck(process)
        or bool(thrown and (thrown.uncaught or thrown.in_cleanup))
        or any(link.kind is Blocker.LOCK_FILE and link.predates for link in process.obstacles)
        or any(
            link.nobody_left
            or (link.ended and not link.for_requests)
            or (link.holder and link.holder.stopped)
            for link in own(process)
            if not link.presumed and (link is process.obstacle or link.target != "Event.wait")
        )
    ) and not any(link.kind is Blocker.DEBUGGER for link in process.obstacles)


def spin_of(process: RankState) -> Obstacle | None:
    """The link that shows the process to be in a busy wait, if there is one.

    A native call whose stack keeps changing may be work, so it counts only if it keeps another
    thread, or the exit, waiting.
    """
    spin = next(reversed(own(process)), None) if process.obstacles else None
    if spin is None or spin.kind is not Blocker.SPIN or process.awaits_gpu is not False:
        return None
    exiting = process.call is not None and process.call.is_exit
    if process.call is not None and not exiting:
        return None  # NCCL spins in destroy_process_group until its peers have left too
    return spin if not spin.stirs or spin.holder or exiting else None


def holder_worked_ago(process: RankState) -> float | None:
    """Seconds since an outside program that the process waits for, such as a server, worked."""
    holders = (x.holder for x in process.obstacles if x.holder and x.kind not in WITHIN_PROGRAM)
    ago = (process.served_ago, *(0.0 if each.working else each.worked_ago for each in holders))
    return min((seconds for seconds in ago if seconds is not None), default=None)


def helpers_stir(process: RankState, seconds: float) -> bool:
    """Whether a thread, task or child that might end the wait has moved in the last `seconds`."""
    ago = process.obstacle.stirred_ago if process.obstacle else None
    return ago is not None and ago < seconds


def may_wake(job: JobState) -> bool:
    """Whether a timer or another machine could end the wait of any of the job's processes."""

    def is_shut(process: RankState) -> bool:
        if not process.obstacles or is_proved_stuck(process):
            return bool(process.obstacles)
        end = process.obstacles[-1]
        timer = any(link.timed for link in process.obstacles)
        # A chain that ends at a holder does not show what that holder is doing.
        inside = end.holder is None or (end.kind is Blocker.PIPE and end.holder.pid in job.pids)
        open_ended = not inside and not end.closes_cycle and not end.nobody_left
        return not timer and not open_ended and end.kind not in (Blocker.SOCKET, Blocker.FILE)

    return not all(map(is_shut, job.live))
