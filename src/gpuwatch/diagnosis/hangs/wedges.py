"""Standstills that a GPU's readings show, and servers that have stopped away from their rest."""

from msgspec.structs import replace

from gpuwatch.diagnosis.hangs import activity, counters, rest
from gpuwatch.diagnosis.hangs.activity import Clock, watched_enough
from gpuwatch.diagnosis.hangs.habits import draws_much
from gpuwatch.diagnosis.hangs.obstacles import is_proved_stuck, may_wake, weighed
from gpuwatch.model.hangs import Cause, Reason, Stall
from gpuwatch.model.jobs import JobState, RankState
from gpuwatch.model.kinds import Kind
from gpuwatch.model.stacks import is_user_frame


def _stands(rank: RankState, clock: Clock) -> bool:
    since = activity.still_since(rank)
    return since is not None and since <= clock.window and rank.state != "stopped"


def find_wedge(job: JobState, clock: Clock) -> Stall | None:
    """A GPU spins without work, and no rank is doing anything that it could be waiting for."""
    spinning = [rank for rank in job.live if rank.gpu_mode == "spins"]
    if not spinning or not all(_stands(rank, clock) and rank.readable for rank in spinning):
        return None
    since = max(max(r.gpu_mode_since or 0.0, activity.still_since(r) or 0.0) for r in spinning)
    at_rest = rest.resting(job)
    others = [rank for rank in job.live if rank.gpu_mode != "spins" and rank not in at_rest]
    if since > clock.window or any(_may_work(rank, clock) for rank in others):
        return None
    absent = [] if job.solo or job.bare else [r for r in others if not r.call and not r.awaits_gpu]
    if behind := counters.behind(job):
        reason = Reason(Kind.STALLED_RANK, Cause.BEHIND_IN_NCCL, behind, others=spinning)
    elif absent:
        reason = Reason(Kind.STALLED_RANK, Cause.IDLE_BESIDE_GPU_WAITS, absent, others=spinning)
    else:
        alone = [_at_work(spinning[0])] if len(spinning) == 1 and not job.spans_hosts else []
        reason = Reason(Kind.HANG, Cause.GPU_SPINS, alone, others=spinning)
    # Its peer on another host may be at work, and a program with no Python shows no place.
    unseen = (job.spans_hosts and not reason.ranks) or not all(rank.frames for rank in spinning)
    computes = any(draws_much(rank.gpu) for rank in spinning)
    return Stall([reason.unless_work(unseen or computes)], since)


def _may_work(rank: RankState, clock: Clock) -> bool:
    if not watched_enough(rank, clock):
        return True
    return activity.busy(rank, clock.window) or activity.gpu_worked(rank, clock.window)


def _at_work(rank: RankState) -> RankState:
    """A server's main thread goes on listening while another is stuck."""
    threads = sorted(
        rank.threads, key=lambda t: rest.is_inbox(t.frames) or not any(map(is_user_frame, t.frames))
    )
    return replace(rank, threads=tuple(threads))


def find_stray(job: JobState, clock: Clock) -> Stall | None:
    """A server's ranks that are blocked in the middle of a request, with nobody seen to wait."""
    at_rest = rest.resting(job) if job.serves else []
    strays = [rank for rank in job.live if rank not in at_rest]
    if not job.serves or job.bare or job.solo or not strays or may_wake(job, strays):
        return None
    if any(r.call or not _stands(r, clock) or _may_work(r, clock) for r in strays):
        return None
    since = max(activity.still_since(rank) or 0.0 for rank in strays)
    kind = Kind.STALLED_RANK if at_rest else Kind.HANG
    return Stall([weighed(Reason(kind, Cause.LEFT_ITS_REST, strays))], since)


def find_blocked(job: JobState, clock: Clock) -> Stall | None:
    """Anything may hold a GPU and sleep, so only a wait that can't be a rest counts."""
    live = job.live
    if any(activity.gpu_worked(rank, clock.window) for rank in live):
        return None
    suspects = [rank for rank in live if is_proved_stuck(rank) or rest.loads_data(rank)]
    if not suspects or any(not _stands(r, clock) or _may_work(r, clock) for r in suspects):
        return None
    since = max(activity.still_since(rank) or 0.0 for rank in suspects)
    return Stall([weighed(Reason(Kind.HANG, Cause.ALONE, suspects).unless_work())], since)
