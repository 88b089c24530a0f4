"""Waits in a collective, a transfer or a rendezvous, from the recorder or else the stack."""

import itertools
import math

from gpuwatch.diagnosis.hangs import activity
from gpuwatch.diagnosis.hangs.edges import holders
from gpuwatch.diagnosis.hangs.groups import Groups
from gpuwatch.diagnosis.hangs.needs import (
    Need,
    collective_needs,
    out_of_action,
    peer_of,
    transfer_needs,
    unanswering,
)
from gpuwatch.model import streams
from gpuwatch.model.collectives import COUNTERPART, Collective, GroupKey
from gpuwatch.model.hangs import Wait
from gpuwatch.model.jobs import Call, RankState
from gpuwatch.model.streams import Launch

SETTLED = 1.0  # seconds. Ranks are read one after another, so a younger wait proves nothing.


# By group and sequence number, the part of a wait that is shared by all ranks in that collective.
_Meetings = dict[tuple[GroupKey, int], Wait]


def find_waits(groups: Groups, now: float, *, wakeups: int = 0) -> dict[int, Wait]:
    """The wait of each rank that has been waiting for about SETTLED seconds or more, by index."""
    ranks = groups.job.ranks
    waits = {}
    meetings: _Meetings = {}
    for index, rank in enumerate(ranks):
        if rank.death is None and rank.readable and rank.state != "stopped":
            wait = _recorded(groups, index, now, meetings) or _from_stack(groups, index, wakeups)
            wait = wait or holders.wait_of(groups.job, rank)
            if wait is not None and now - wait.since >= SETTLED * 0.9:
                waits[index] = wait
    free = frozenset(range(len(ranks))).difference(waits)
    # A wait whose peers are unknown is taken to be for the ranks that are not waiting. Ranks that
    # have ended count among those only if none of the others is alive.
    free = frozenset(i for i in free if ranks[i].death is None) or free
    return {index: wait if wait.exact else wait._replace(on=free) for index, wait in waits.items()}


def heads(rank: RankState) -> list[Collective]:
    """The unfinished calls that the rank may be waiting in: those at the front of its queues.

    With NCCL, a rank may have enqueued many more calls behind these.
    """
    return [*_host_heads(rank), *(launch.entry for launch in streams.fronts(streams.queue(rank)))]


def _host_heads(rank: RankState) -> list[Collective]:
    """The rank's oldest unfinished gloo collective in each group, as each has its own queue."""
    oldest: dict[str, Collective] = {}
    for entry in rank.collectives:
        if not (entry.done or entry.on_gpu or entry.p2p):
            oldest.setdefault(entry.group, entry)
    return list(oldest.values())


def _recorded(groups: Groups, index: int, now: float, meetings: _Meetings) -> Wait | None:
    rank = groups.job.ranks[index]
    waits = [
        _meeting(groups, index, head, since, meetings)
        for head in _host_heads(rank)
        if (since := _waiting_since(rank, head, now)) is not None
    ]
    if transfer := _host_transfer(groups, index, now):
        waits.append(transfer)
    for launch in streams.fronts(groups.queue(index)):
        since = _waiting_since(rank, launch.entry, now, passed=launch.passed)
        if since is None or not (launch.blocking or _may_await(rank, launch, max(since, now - 3))):
            continue
        if launch.entry.p2p:
            wait = _point_to_point(groups, index, launch, since)
        else:
            wait = _meeting(groups, index, launch.entry, since, meetings)
        # If no rank is missing and later work has finished, the call was most likely captured into
        # a CUDA graph and never run.
        if not launch.passed or wait.on or wait.remote:
            waits.append(wait._replace(launch=launch))
        if launch.blocking and wait.incomplete:
            break  # the rank can't go on until the missing ranks come, whatever else is in flight
    if len(waits) < 2:
        return waits[0] if waits else None
    # A synchronous call blocks on the newest entry, but with several in flight any may be the one
    # that holds the rank. So the rank is taken to wait for the peers of them all.
    first = max(waits, key=lambda wait: (bool(wait.on), -wait.since))
    return first._replace(on=frozenset().union(*(wait.on for wait in waits)) - {index})


def _host_transfer(groups: Groups, index: int, now: float) -> Wait | None:
    """The rank's wait in a gloo send or receive, if the recorder shows one.

    From torch 2.16 on, gloo records a transfer, and marks it done once it has been waited for.
    """
    rank = groups.job.ranks[index]
    if not any(entry.p2p for entry in rank.collectives if not entry.done):
        return None
    own = [entry for entry in rank.collectives if not entry.on_gpu]
    posted = list(itertools.takewhile(lambda entry: entry.p2p and not entry.done, reversed(own)))
    if rank.call is not None and rank.call.kind == "p2p":
        op = rank.call.op.removeprefix("i")
        posted = [e for e in posted or reversed(own) if e.op == op and not e.done]
    elif rank.activity:
        return None
    peers = [peer_of(groups, entry) for entry in posted]
    if not posted or None in peers or (since := _waiting_since(rank, posted[0], now)) is None:
        return None
    remote = tuple(peer for peer in peers if peer is not None and peer not in groups.index_of)
    on = frozenset(
        peer for entry in posted if (peer := unanswering(groups, index, entry)) is not None
    )
    if not on and not remote and rank.call is None and all(entry.overlaps for entry in posted):
        return None
    return Wait(since, on, remote, posted[0])


def _waiting_since(
    rank: RankState, head: Collective, now: float, *, passed: bool = False
) -> float | None:
    """When the rank began to wait for `head`, or None if it is doing other things meanwhile."""
    if head.on_gpu:
        moved_on = activity.last_collective(rank) if passed else None
        since = max([moved_on or head.at, *rank.completed_at.values()])
    else:
        since = max(head.at, rank.completed_at.get(head.group, head.at))
    if rank.call is None:
        lately = max(since, now - 3)
        if len({sample.place for sample in activity.window(rank, lately)}) > 1:
            return None
        # A rank that waits for NCCL spins, so its CPU use is no sign of other work.
        if not (head.on_gpu or activity.sleeps_in_backward(rank)) and activity.busy(rank, lately):
            return None
    # The rank moved on before it began to wait.
    if len({sample.place for sample in rank.activity}) > 1:
        since = max(since, activity.still_since(rank) or since)
    return since


def _may_await(rank: RankState, launch: Launch, lately: float) -> bool:
    """Whether the rank can be waiting for an asynchronous launch, and is not held elsewhere."""
    if rank.call is not None:
        return rank.call.op == "wait" or (rank.call.kind == "teardown" and not launch.passed)
    if rank.awaits_gpu is not False or not rank.activity:
        return True
    return not launch.passed and (rank.state == "running" or activity.busy(rank, lately))


def _meeting(
    groups: Groups, index: int, head: Collective, since: float, meetings: _Meetings
) -> Wait:
    key = head.backend, head.group
    if (shared := meetings.get((key, head.seq))) is None:
        shared = meetings[key, head.seq] = _collective(groups, head)
    on = shared.on
    if index in shared.unstarted or on == {index}:
        on = on - shared.unstarted - {index}
    return shared._replace(since=max(since, shared.since), entry=head, on=on)


def _collective(groups: Groups, head: Collective) -> Wait:
    ranks, key, seq = groups.job.ranks, (head.backend, head.group), head.seq
    local, remote = groups.members(key)
    if absent := frozenset(i for i in local if groups.enqueued(key, i) < seq):
        return Wait(-math.inf, absent, remote, incomplete=True)
    # Everyone has come, so the wait is only as old as the last arrival or completion.
    calls = {
        i: e for i in local for e in groups.entries[key].get(i, ()) if e.seq == seq and not e.p2p
    }
    completions = (ranks[i].completed_at.get(head.group, -math.inf) for i in local)
    since = max([-math.inf, *(entry.at for entry in calls.values()), *completions])
    if any(ranks[i].sees_completions and groups.completed(key, i, seq) for i in local):
        return Wait(since, frozenset(), remote, lagging=True)
    needs = collective_needs(groups, key, seq) if head.on_gpu else ()
    behind = {need.peer for need in needs if _is_unmet(groups, need)}
    stopped = {i for i in local if out_of_action(ranks[i])}
    started = {i for i, entry in calls.items() if entry.started}
    # A recorder marks every call that has started, but a log may lack a rank's line that says so.
    timed = {
        i for i, e in calls.items() if e.started is not None or groups.job.evidence.medium != "logs"
    }
    unstarted = frozenset(timed - started - behind - stopped if started else ())
    return Wait(since, unstarted.union(behind, stopped), remote, unstarted=unstarted)


def _is_unmet(groups: Groups, need: Need) -> bool:
    if need.position is None or out_of_action(groups.job.ranks[need.peer]):
        return True
    return streams.is_behind(groups.queue(need.peer), need.position)


def _point_to_point(groups: Groups, index: int, launch: Launch, since: float) -> Wait:
    peers = [peer_of(groups, transfer) for transfer in launch.transfers]
    if None in peers:
        return Wait(since, remote=groups.elsewhere(), entry=launch.entry, exact=False)
    needs = list(transfer_needs(groups, index, launch))
    on = frozenset(need.peer for need in needs if need.peer != index and _is_unmet(groups, need))
    remote = tuple(peer for peer in peers if peer is not None and peer not in groups.index_of)
    incomplete = any(need.position is None for need in needs)
    return Wait(since, on, remote, launch.entry, incomplete=incomplete)


def _from_stack(groups: Groups, index: int, wakeups: int) -> Wait | None:
    """The wait that the rank's stack shows, for calls that the recorder leaves out.

    Those are gloo's send and recv, set-up, and the calls of other libraries.
    """
    rank = groups.job.ranks[index]
    if (call := rank.call) is None or call.kind == "teardown":
        return None
    # Wakeups usually mean that the rank is looping, but some calls poll while they wait. NCCL does
    # so while it sets up a communicator, which leaves no entry. Had a recorded call returned there
    # would be an entry, so in such a call the wakeups can be ignored.
    polls = (
        call.kind == "rendezvous" or not call.certain or (call.recorded and rank.recorder == "on")
    )
    if (since := activity.still_since(rank, None if polls else wakeups)) is None:
        return None
    if call.may_compute and not rank.on_gpu and activity.busy(rank, rank.activity[-1].at - 3):
        return None
    if call.group is not None and rank.on_gpu and rank.recorder == "on":
        return _setting_up(groups, index, call, since)
    if call.peer is None:
        return Wait(since, remote=groups.elsewhere(), call=call, exact=False)
    if (peer := groups.index_of.get(call.peer)) is None:
        unnumbered = any(other.rank is None for other in groups.job.ranks)
        return Wait(since, remote=(call.peer,), call=call, exact=not unnumbered)
    theirs = groups.job.ranks[peer].call
    answered = theirs is not None and (theirs.op, theirs.peer) == (COUNTERPART[call.op], rank.rank)
    matched = answered and not out_of_action(groups.job.ranks[peer])
    return Wait(since, frozenset() if matched else frozenset({peer}), call=call)


def _setting_up(groups: Groups, index: int, call: Call, since: float) -> Wait:
    """The wait of a rank that is in its first call on a group.

    That call makes the communicator, so every member has to be in such a call too.
    """
    keys = [key for key in groups.entries if key[1] == call.group]
    members = groups.ranks_of(call.group or "")
    if members is None or any(index in groups.entries[key] for key in keys):
        return Wait(since, remote=groups.elsewhere(), call=call, exact=False)

    def has_come(member: int) -> bool:
        theirs = groups.job.ranks[member].call
        inside = theirs is not None and theirs.group == call.group
        return inside or any(member in groups.entries[key] for key in keys)

    local, remote = groups.members(("nccl", call.group or ""))
    absent = (i for i in local if not has_come(i) or out_of_action(groups.job.ranks[i]))
    return Wait(since, frozenset(absent), remote, call=call)
