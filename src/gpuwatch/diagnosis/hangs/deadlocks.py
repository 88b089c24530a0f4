"""Ranks that wait for each other, and how sure it is that none of them can get out."""

import functools
from collections import Counter
from collections.abc import Iterable, Mapping

from gpuwatch.diagnosis.hangs import activity
from gpuwatch.diagnosis.hangs.graph import ends
from gpuwatch.diagnosis.hangs.groups import Groups
from gpuwatch.diagnosis.hangs.needs import Need, collective_needs, transfer_needs
from gpuwatch.model import streams
from gpuwatch.model.collectives import GroupKey
from gpuwatch.model.hangs import Cause, Certainty, Reason, Stall, Wait
from gpuwatch.model.jobs import JobState, RankState
from gpuwatch.model.kinds import Kind
from gpuwatch.model.obstacles import Blocker
from gpuwatch.model.stacks import is_stdlib


def find_deadlock(groups: Groups, waits: Mapping[int, Wait]) -> Stall | None:
    """The deadlock among the waits, if any. Of several cycles, the most certain are blamed."""
    job, found = groups.job, []
    for cycle in _cycles(job, waits):
        since = max(waits[index].since for index in cycle)
        standing = all(
            activity.watched_with_no_transfer(job.ranks[index], since) for index in cycle
        )
        if standing or not job.evidence.is_sampled:
            certainty = max(_certainty(groups, waits, cycle), _of_locks(job, waits, cycle))
            if job.evidence.is_sampled:
                certainty = max(certainty, *(_of_host(job.ranks[i], waits[i]) for i in cycle))
            found.append((certainty, since, cycle))
    if not found:
        return None
    surest, since, _ = min(found, key=lambda each: each[:2])
    members = {index for certainty, _, cycle in found if certainty is surest for index in cycle}
    # The rank that most others wait for is likeliest to be the one out of step.
    demand: Counter[int] = Counter()
    for awaited, waiters in Counter(waits[member].on for member in members).items():
        demand.update(dict.fromkeys(awaited, waiters))
    ranks = [job.ranks[i] for i in sorted(members, key=lambda i: (-demand[i], i))]
    wait = max((waits[index] for index in members), key=lambda w: (bool(w.obstacle), w.is_transfer))
    return Stall([Reason(Kind.DEADLOCK, Cause.CYCLE, ranks, wait, surest)], since)


def _cycles(job: JobState, waits: Mapping[int, Wait]) -> list[set[int]]:
    found = [cycle for cycle in ends(waits) if len(cycle) > 1]
    if not found and _all_blocked_in_transfers(job, waits):
        return [{index for index, wait in waits.items() if not wait.exact}]
    return found


def _all_blocked_in_transfers(job: JobState, waits: Mapping[int, Wait]) -> bool:
    """Whether every rank is blocked in a transfer.

    If so, no rank is left to answer any of them. That is a deadlock even if the peers are unknown,
    as the peer of an irecv is.
    """
    unknown = [wait for wait in waits.values() if not wait.exact]
    return (
        len(waits) == len(job.ranks) == job.world_size
        and len(unknown) > 1
        and all(wait.on or not wait.exact for wait in waits.values())
        and len({wait.call and wait.call.op for wait in unknown}) == 1
        and all(wait.is_transfer and wait.launch is None for wait in unknown)
    )


def _certainty(groups: Groups, waits: Mapping[int, Wait], cycle: set[int]) -> Certainty:
    """How sure it is that a cycle of waits is a deadlock.

    A GPU may just be busy with earlier work, unless the order of the launches forbids any progress.
    """
    if all(waits[index].launch is None for index in cycle):
        return Certainty.PROVED

    def held_back(needs: Iterable[Need]) -> frozenset[int]:
        return frozenset(n.peer for n in needs if n.peer in cycle and _holds(groups, waits, n))

    @functools.cache
    def in_collective(key: GroupKey, seq: int) -> frozenset[int]:
        return held_back(collective_needs(groups, key, seq))

    # For each rank, `firm` has the peers in the cycle that hold it back. `sure` has those of them
    # that would hold it back even if NCCL buffered its sends.
    firm, sure = {}, {}
    for index in cycle:
        if (launch := waits[index].launch) is None:
            firm[index] = sure[index] = held_back(map(Need, waits[index].on))
        elif (entry := launch.entry).p2p:
            needs = list(transfer_needs(groups, index, launch))
            firm[index], sure[index] = held_back(needs), held_back(n for n in needs if n.sure)
        else:
            firm[index] = in_collective((entry.backend, entry.group), entry.seq)
            sure[index] = frozenset() if streams.may_finish_alone(entry) else firm[index]
    if _has_cycle(sure):
        return Certainty.PROVED
    return Certainty.SUSPECTED if _has_cycle(firm) else Certainty.COULD_BE_WORK


def _of_host(rank: RankState, wait: Wait) -> Certainty:
    """How sure it is that the rank's own code is blocked in the call that it has in flight.

    An asynchronous gloo call holds a rank back only while the rank waits for it.
    """
    if wait.entry is None or wait.launch:
        return Certainty.PROVED
    if rank.state == "disk-sleep" or (rank.call and rank.activity and rank.activity[-1].runnable):
        # It may still be making the call, and be held up by a page fault or a busy core.
        return Certainty.COULD_BE_WORK
    if rank.call or activity.sleeps_in_backward(rank):
        return Certainty.PROVED
    if rank.obstacle is None:
        return Certainty.SUSPECTED if rank.state == "sleeping" else Certainty.COULD_BE_WORK
    # From outside the process, a wait for a call's future looks like a lock with no timeout.
    on_future = rank.obstacle.kind is Blocker.LOCK and not rank.obstacle.timed
    return Certainty.PROVED if on_future else Certainty.COULD_BE_WORK


def _of_locks(job: JobState, waits: Mapping[int, Wait], cycle: set[int]) -> Certainty:
    """How sure it is that a cycle which passes through locks is a deadlock.

    A lock belongs to a whole process, so another of its threads may yet release it.
    """
    for wait in (waits[index] for index in cycle):
        if wait.obstacle is not None:
            others = (thread for index in wait.on for thread in job.ranks[index].threads[1:])
            if any(not is_stdlib(frame.file or "") for thread in others for frame in thread.frames):
                return Certainty.COULD_BE_WORK if _any_busy(job, wait) else Certainty.SUSPECTED
            if wait.obstacle.timed:
                return Certainty.SUSPECTED
    return Certainty.PROVED


def _any_busy(job: JobState, wait: Wait) -> bool:
    return any(activity.busy(job.ranks[index], wait.since) for index in wait.on)


def _holds(groups: Groups, waits: Mapping[int, Wait], need: Need) -> bool:
    """Whether the peer's own wait has to end before it can do what is needed of it."""
    peer, theirs = groups.job.ranks[need.peer], waits[need.peer].launch
    if theirs is None:
        return need.position is None  # a host that waits does not hold up what it has enqueued
    if need.lane is None:
        return theirs.blocking and (peer.awaits_gpu is True or peer.call is not None)
    earlier = groups.queue(need.peer)[: need.position]
    comes_first = any(other.entry is theirs.entry for other in earlier)
    return comes_first and (theirs.blocking or theirs.lane == need.lane)


def _has_cycle(edges: Mapping[int, frozenset[int]]) -> bool:
    left = set(edges)
    while free := {index for index in left if edges[index].isdisjoint(left)}:
        left -= free
    return bool(left)
