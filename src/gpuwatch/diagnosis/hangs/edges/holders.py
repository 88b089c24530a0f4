"""A rank waits for a lock or a named pipe that another rank holds."""

from gpuwatch.diagnosis.hangs import activity, chains
from gpuwatch.model.hangs import Via, Wait
from gpuwatch.model.jobs import JobState, RankState
from gpuwatch.model.obstacles import Blocker

_LOCKS = (Blocker.FILE_LOCK, Blocker.LOCK_FILE, Blocker.LOCK)


def wait_of(job: JobState, rank: RankState) -> Wait | None:
    """The rank's wait for another rank that holds a lock, or has a named pipe's other end.

    Other kinds of wait do not prove which rank is awaited: forked ranks all have both ends of an
    unnamed pipe, and any thread may answer on a socket.
    """
    end, since = next(reversed(chains.firm(rank)), None), activity.still_since(rank)
    if end is None or end.holder is None or since is None or job.solo:
        return None
    if end.kind in _LOCKS or (end.kind is Blocker.PIPE and (end.target or "").startswith("/")):
        for index, other in enumerate(job.ranks):
            holds = (other.pid, other.host) == (end.holder.pid, rank.host)
            if holds and other is not rank and other.death is None:
                return Wait(since, frozenset({index}), obstacle=end, via=Via.HOLDER)
    return None
