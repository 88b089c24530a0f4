"""Jobs in which nothing moves, though no rank is seen to wait for another."""

from collections import Counter
from collections.abc import Sequence

from gpuwatch.diagnosis.hangs import activity
from gpuwatch.diagnosis.hangs.activity import OWN_WAKEUPS, Clock, watched_enough
from gpuwatch.diagnosis.hangs.elsewhere import works_elsewhere
from gpuwatch.diagnosis.hangs.obstacles import weighed
from gpuwatch.diagnosis.hangs.rest import is_inbox, resting
from gpuwatch.model.hangs import Cause, Certainty, HangVerdict, Reason, Stall
from gpuwatch.model.jobs import EXIT_HOOK, JobState, RankState
from gpuwatch.model.kinds import Kind
from gpuwatch.model.obstacles import Blocker

_LONGEST_PAUSE = 18  # times the threshold


def find_standstill(job: JobState, clock: Clock) -> Stall | None:
    """Hangs with no visible wait: in teardown, in a library we can't see into, or all alone."""
    live = job.live
    if not live or not all(rank.readable and watched_enough(rank, clock) for rank in live):
        return None
    if any(
        activity.may_be_spinning(r, clock) or activity.gpu_worked(r, clock.window) for r in live
    ):
        return None
    still = [activity.still_since(rank) for rank in live]
    if any(since is None or since > clock.window for since in still):
        return _all_still(job, clock)
    since = max(since or 0.0 for since in still)
    idle = [r for r in live if not r.awaits_gpu and not activity.busy(r, clock.window)]
    held = [r for r in live if r.awaits_gpu and not activity.working(r, clock.window)]
    leaving = [rank for rank in live if rank.call and rank.call.kind == "teardown"]
    reason = None
    if leaving and len(idle) == len(live):
        needs_peers = all(r.call and r.call.op == "destroy_process_group" for r in leaving)
        late = [rank for rank in live if rank not in leaving]
        reason = Reason(
            Kind.EXIT_HANG, Cause.CANNOT_EXIT, late if late and needs_peers else leaving
        )
        # Leaving waits for all that the GPU has been given, and a hook may wait for an upload.
        on_gpu = not late and any(rank.on_gpu for rank in live)
        hooked = not job.solo and all(rank.call == EXIT_HOOK for rank in leaving)
        # Ranks that leave together keep nobody waiting, and native threads can be slow to end.
        together = len(live) > 1 and all(r.call and r.call.is_exit and not r.frames for r in live)
        reason = weighed(reason.unless_work(on_gpu or hooked or together))
    elif job.solo and len(idle) == len(live):
        serves = any(r.gpu and r.gpu_mode != "spins" and is_inbox(r.frames) for r in live)
        if not serves and not any(rank.awaits_input for rank in live) and not works_elsewhere(job):
            reason = weighed(Reason(Kind.HANG, Cause.ALONE, [_blocked_process(live)]))
            if reason.certainty is not Certainty.PROVED and _pauses(live, since, clock):
                reason = reason._replace(certainty=Certainty.IS_WORK)
    elif not job.solo and (odd := _odd_stacks(live, idle, clock)):
        reason = weighed(Reason(Kind.STALLED_RANK, Cause.ODD_STACK, odd))
    elif held and len(held) + len(idle) == len(live):
        suspects = [] if job.solo else [rank for rank in idle if rank not in leaving]
        if suspects:
            reason = Reason(Kind.STALLED_RANK, Cause.IDLE_BESIDE_GPU_WAITS, suspects, others=held)
        else:
            blamed = held if len(held) == 1 else ()
            reason = Reason(Kind.HANG, Cause.UNRECORDED_GPU_WAIT, blamed, others=held)
        reason = weighed(reason.unless_work()) if suspects else reason.unless_work()
        since = max(since, *(activity.frozen_since(rank) or 0.0 for rank in held))
    else:
        return _all_still(job, clock)
    since = max(since, *(activity.spinning_since(rank) or since for rank in idle or live))
    return Stall([reason], since) if reason else None


def _pauses(processes: Sequence[RankState], since: float, clock: Clock) -> bool:
    """One of them is in a single sleep, and the whole standstill will be short when that ends."""
    return any(
        clock.now - since + end.ends_in < _LONGEST_PAUSE * clock.threshold
        and (activity.still_since(process, OWN_WAKEUPS) or 0.0) <= clock.window
        for process in processes
        if process.obstacles and (end := process.obstacles[-1]).ends_in is not None
        if all(link.kind is Blocker.CHILD for link in process.obstacles[:-1])
    )


def _all_still(job: JobState, clock: Clock) -> Stall | None:
    """Every rank is seen to wait outside any call, and none works, though its loop may go round."""
    live = job.live
    if job.solo or not could_all_stand_still(job):
        return None
    if not all(rank.obstacles and activity.only_loops(rank, clock.window) for rank in live):
        return None
    # Of the time before the watch began, all that is known is that no collective was made.
    called = (activity.last_collective(rank) or rank.activity[0].at for rank in live)
    finished = (at for rank in live for at in rank.completed_at.values())
    since = max(
        *called, *finished, *(activity.unworked_since(rank, clock.threshold) for rank in live)
    )
    # A rank with a reason of its own is to blame, and the rest may be waiting for it unseen.
    each = [weighed(Reason(Kind.HANG, Cause.ALL_STILL, [rank]).unless_work()) for rank in live]
    surest = min(each, key=lambda reason: reason.certainty)
    ranks = [reason.ranks[0] for reason in each if reason.certainty is surest.certainty]
    return Stall([surest._replace(ranks=ranks)], since) if since <= clock.window else None


def could_all_stand_still(job: JobState) -> bool:
    """Its ranks have met, and are now neither in a call nor waiting to be given work."""
    live = job.live
    quiet = all(rank.activity and rank.call is None and rank.state != "stopped" for rank in live)
    return quiet and any(rank.groups for rank in live) and not resting(job)


def out_of_time(job: JobState, limit: float, now: float) -> HangVerdict:
    """A trial that has reached its time limit with no other verdict."""
    working = any(activity.working(rank, now - 5) for rank in job.live)
    kind = Kind.SLOW_RANK if working else Kind.HANG
    blamed = [_blocked_process(job.live)] if job.solo and job.live else []
    certainty = Certainty.IS_WORK if working else Certainty.SUSPECTED
    reason = Reason(kind, Cause.OUT_OF_TIME, blamed, certainty=certainty)
    return HangVerdict(job, now, kind, [reason], timeout=limit)


def _blocked_process(processes: Sequence[RankState]) -> RankState:
    """Among a command's processes, the first that runs Python and is not awaiting a child."""

    def awaits_child(process: RankState) -> bool:
        file = process.frames[0].file or ""
        return bool(process.children) and ("/subprocess.py" in file or "/multiprocessing/" in file)

    return next((p for p in processes if p.frames and not awaits_child(p)), processes[0])


def _odd_stacks(
    live: Sequence[RankState], idle: Sequence[RankState], clock: Clock
) -> list[RankState]:
    common, votes = Counter(rank.frames for rank in live).most_common(1)[0]
    odd = [rank for rank in live if rank.frames != common]
    if not common or 2 * votes <= len(live) or any(rank not in idle for rank in odd):
        return []
    if any(rank.call and rank.call.kind == "teardown" and not rank.thrown for rank in odd):
        return []  # it has finished first
    # A quick loop can be caught in the same short sleep at every sample, but then it keeps waking.
    if any((activity.still_since(rank, OWN_WAKEUPS) or 0.0) > clock.window for rank in odd):
        return []
    # A recorder would have shown an idle wait. Only NCCL's spin, called directly, escapes it.
    if any(rank.recorder == "on" and rank in idle for rank in live if rank.frames == common):
        return []
    return odd
