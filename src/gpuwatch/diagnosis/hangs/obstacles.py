"""What a rank's obstacles say of how sure its standstill is, and whom it waits for."""

import itertools
from collections.abc import Iterable

from gpuwatch.model.hangs import Certainty, Reason
from gpuwatch.model.jobs import JobState, RankState
from gpuwatch.model.obstacles import Blocker, Obstacle

_LONGEST_BUILD = 3600.0  # seconds. A younger lock may be that of a build on another host.
_OWN_HELPERS = (Blocker.WORKER, Blocker.CHILD, Blocker.THREAD)
_AMONG_THREADS = (Blocker.MUTEX, Blocker.GIL, Blocker.THREAD)
_FILE_LOCKS = (Blocker.FILE_LOCK, Blocker.LOCK_FILE)


def _firm(rank: RankState) -> list[Obstacle]:
    """The links that must all give way before the rank can go on, and the one that ends them."""
    links = rank.obstacles

    def leads_on(link: Obstacle) -> bool:
        return link.kind in (*_OWN_HELPERS, *_AMONG_THREADS) and not link.timed

    return list(links[: len(list(itertools.takewhile(leads_on, links))) + 1])


def is_proved_stuck(rank: RankState) -> bool:
    if rank.thrown and rank.thrown.uncaught and rank.obstacle:
        return rank.obstacle.kind in _OWN_HELPERS
    if not (links := _firm(rank)):
        return False
    end = links[-1]
    match end.kind:
        case Blocker.LOCK_FILE:
            return end.holder_gone and (end.age or 0) > _LONGEST_BUILD
        case Blocker.LOCK:
            # Another process may wait for ever on purpose, until a signal comes.
            return end.holder_gone and any(link.kind is Blocker.WORKER for link in links)
        case kind:
            return (
                kind in _AMONG_THREADS and not end.timed and (end.holder_gone or end.closes_cycle)
            )


def spin_of(rank: RankState) -> Obstacle | None:
    """A call that only stirs its stack counts where it keeps a thread, or the exit, waiting."""
    spin = rank.obstacle
    if spin is None or spin.kind is not Blocker.SPIN or rank.awaits_gpu is not False:
        return None
    exiting = rank.call is not None and rank.call.is_exit
    if rank.call is not None and not exiting:
        return None  # NCCL spins in destroy_process_group until its peers have left too
    return spin if not spin.stirs or spin.holder or exiting else None


def _certainty(rank: RankState, usual: Certainty) -> Certainty:
    if is_proved_stuck(rank):
        return Certainty.PROVED
    if spin := spin_of(rank):
        sure = not spin.stirs and (spin.holder is not None or (rank.call and not rank.on_gpu))
        return Certainty.SUSPECTED if sure else Certainty.COULD_BE_WORK
    if any(link.holder and link.holder.working for link in rank.obstacles):
        return Certainty.COULD_BE_WORK
    failed = rank.thrown is not None and (rank.thrown.uncaught or rank.thrown.in_cleanup)
    stale = any(link.kind is Blocker.LOCK_FILE and link.predates for link in rank.obstacles)
    at_prompt = any(link.kind is Blocker.DEBUGGER for link in rank.obstacles)
    abandoned = rank.obstacle is not None and rank.obstacle.nobody_left
    return Certainty.SUSPECTED if (failed or stale or abandoned) and not at_prompt else usual


def weighed(reason: Reason) -> Reason:
    """With its culprits' obstacles taken into account. The surest culprit comes first."""
    ranks = sorted(reason.ranks, key=lambda rank: _certainty(rank, reason.certainty))
    if not ranks:
        return reason
    return reason._replace(ranks=ranks, certainty=_certainty(ranks[0], reason.certainty))


def held_by_rank(job: JobState, rank: RankState) -> tuple[int, Obstacle] | None:
    """The index of the other rank that it waits for by way of a lock or a named pipe.

    Forked ranks all hold both ends of a nameless pipe, and any thread may answer on a socket.
    """
    end = next(reversed(_firm(rank)), None)
    if end is None or end.holder is None:
        return None
    if end.kind in _FILE_LOCKS or (end.kind is Blocker.PIPE and (end.target or "").startswith("/")):
        for index, other in enumerate(job.ranks):
            if (other.pid, other.host) == (end.holder.pid, rank.host) and other is not rank:
                return None if job.solo or other.death else (index, end)
    return None


def may_wake(job: JobState, among: Iterable[RankState] | None = None) -> bool:
    """Whether a timer or another machine could end the wait of any of its processes."""

    def is_shut(rank: RankState) -> bool:
        if not rank.obstacles or is_proved_stuck(rank):
            return bool(rank.obstacles)
        end = rank.obstacles[-1]
        timer = any(link.timed for link in rank.obstacles)
        # A chain that ends at a holder does not show what that holder is doing.
        inside = end.holder is None or (end.kind is Blocker.PIPE and end.holder.pid in job.pids)
        open_ended = not inside and not end.closes_cycle
        return not timer and not open_ended and end.kind not in (Blocker.SOCKET, Blocker.FILE)

    return not all(map(is_shut, job.live if among is None else among))
