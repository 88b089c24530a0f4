"""Tells a process that waits for requests from one that is stuck."""

from gpuwatch.diagnosis.hangs import chains, counters
from gpuwatch.diagnosis.hangs.edges.calls import heads
from gpuwatch.model import frames
from gpuwatch.model.jobs import JobState, RankState
from gpuwatch.model.obstacles import Blocker

_HANDING_OUT = ("broadcast", "scatter", "recv", "irecv")
# A process that is blocked on one of these can't be waiting for a request.
_CLOSED = (Blocker.MUTEX, Blocker.GIL, Blocker.FILE, Blocker.FILE_LOCK, Blocker.DATABASE)


def trains(job: JobState) -> bool:
    """Whether the job trains, and so takes no requests.

    A collective with no frames is a sign of training, as DDP reduces its gradients from C++.
    """
    stacks = {entry.frames for rank in job.ranks for entry in rank.collectives[-64:]}
    return any(not stack or frames.shows("runs_backward", stack) for stack in stacks) or any(
        rank.has_optimizer or frames.shows("trains", rank.frames) for rank in job.ranks
    )


def idle(job: JobState) -> frozenset[int]:
    """The indexes of the processes that wait for a request, or for a leader to hand one out."""
    live = {index: each for index, each in enumerate(job.processes) if each.death is None}
    resting = {index for index, each in live.items() if _rests(each, job)}
    ranks = live.keys() & range(len(job.ranks))
    leaders = resting | {index for index in ranks if _reads_a_queue(live[index])}
    followers = {index for index in ranks - leaders if leaders and awaits_orders(live[index], job)}
    if followers and followers < ranks <= leaders | followers and not trains(job):
        return frozenset(leaders | followers)
    polling = all(_polls_for_requests(live[index]) for index in ranks)
    return frozenset(resting | ranks if polling else resting)


def is_idle(job: JobState) -> bool:
    """Whether every process of the job is waiting for a request."""
    return len(idle(job)) == len(job.live) + len(job.parents) > 0


def may_serve(job: JobState, resting: frozenset[int]) -> bool:
    """Whether the job may be a server that waits for requests in a way that is not recognised.

    A job with no process group may be any program that holds a GPU and waits, so it counts.
    """
    return (job.bare or bool(resting) or any(map(_reads_a_queue, job.live))) and not trains(job)


def _is_free(process: RankState) -> bool:
    busy = process.call or process.awaits_gpu or process.gpu_mode in ("works", "spins")
    stuck = process.state == "stopped" or chains.is_proved_stuck(process)
    return bool(process.activity) and not busy and not stuck


def _rests(process: RankState, job: JobState) -> bool:
    if not _is_free(process) or frames.waits_for_requests(process.frames):
        return _is_free(process)
    duty = frames.duty_of(process.frames)
    listens = any(link.for_requests for link in chains.own(process)) and request_could_wake(process)
    # The user is waiting for a command to end, and no client can reach a queue that is closed.
    listens &= not (job.solo and chains.waits_in_vain(process))
    return listens and (duty is None or duty.loop.may_listen) and not trains(job)


def _reads_a_queue(process: RankState) -> bool:
    """Whether the process waits on a queue whose feeder is neither dead nor blocked for good."""
    links = process.obstacles
    broken = any(link.ended for link in links) or (len(links) > 1 and not links[-1].timed)
    reads = frames.shows("reads_a_queue", frames.on_top(process.frames))
    return reads and _is_free(process) and not broken and not frames.duty_of(process.frames)


def _polls_for_requests(rank: RankState) -> bool:
    polls = (frames.shows("polls_for_requests", entry.frames) for entry in rank.collectives[-8:])
    return bool(rank.collectives) and not rank.activity and rank.gpu_mode != "works" and all(polls)


def awaits_orders(rank: RankState, job: JobState) -> bool:
    """Whether the rank is in a call, such as a broadcast, by which a leader hands out requests."""
    ops = [entry.op for entry in heads(rank)] or ([rank.call.op] if rank.call else [])
    ops = ops or counters.ahead_in(rank, job)
    return bool(ops) and rank.state != "stopped" and all(op.startswith(_HANDING_OUT) for op in ops)


def request_could_wake(process: RankState) -> bool:
    """Whether, for all that is known, a request could end the process's wait."""
    return not any(
        link.kind in _CLOSED or (link.kind is Blocker.LOCK and link.holder and not link.presumed)
        for link in chains.own(process)
    )


def is_parked(process: RankState) -> bool:
    """Whether it is in Event.wait, which is the usual way to keep a process alive on purpose."""
    return process.obstacle is not None and process.obstacle.target == "Event.wait"
