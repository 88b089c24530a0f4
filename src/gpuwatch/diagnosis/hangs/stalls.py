"""Follows the waits that have lasted too long, to absent ranks or to a call that all have made."""

from collections import Counter
from collections.abc import Mapping, Sequence, Set

from gpuwatch.diagnosis.hangs import absence, activity, counters, ends, graph, patterns
from gpuwatch.diagnosis.hangs.activity import Clock
from gpuwatch.diagnosis.hangs.deadlocks import find_deadlock
from gpuwatch.diagnosis.hangs.groups import Groups
from gpuwatch.model import streams
from gpuwatch.model.hangs import Cause, Certainty, Reason, Stall, Wait
from gpuwatch.model.jobs import JobState, RankState
from gpuwatch.model.kinds import Kind

_BULK = 10e6  # bytes a second on a port that show a transfer; management traffic is far less


def find_stall(
    groups: Groups,
    waits: Mapping[int, Wait],
    overdue: Mapping[int, Wait],
    clock: Clock,
    stale: Set[int] = frozenset(),
) -> Stall | None:
    """What holds up the `overdue` waits, which are those that have lasted too long.

    `stale` are the ranks that have moved on since they were read, and so are not blamed as absent.
    """
    if not overdue:
        return None
    job, sampled = groups.job, groups.job.evidence.is_sampled
    # If the ranks were read at different moments, a short wait may be about to end, so it is not
    # followed.
    followed = graph.reachable(waits, overdue) if sampled else overdue
    roots = {index for end in graph.ends(followed) for index in end}
    present = {index: overdue[index] for index in sorted(roots & overdue.keys())}
    settled = not sampled or _have_settled(job, roots & waits.keys(), overdue, clock)
    behind = _held_back(job, present, waits) if settled else None
    deadlock = find_deadlock(groups, followed)
    absent = roots - waits.keys() - stale
    if not (sampled or absent or behind or deadlock):
        absent = absence.expected_later(groups, overdue) - waits.keys() - stale
    first = _first_wait(overdue if absent else present or overdue, absent)
    since = min(wait.since for wait in overdue.values())

    reasons = [behind] if behind else []
    if absent:
        missing = [job.ranks[i] for i in sorted(absent)]
        reason = _call_too_many(groups, missing, overdue, first)
        if not (reason := reason or _absent(missing, job, first, clock)):
            return None
        # A live job is looked at again, so a reason that is still weak can wait for more evidence.
        reasons = [reason, *(r for r in reasons if not sampled or r.certainty <= reason.certainty)]
    reasons += absence.without_dumps(groups, overdue, first, others=bool(reasons or deadlock))
    if deadlock and not absent and not behind:
        return deadlock if deadlock.since <= clock.window_start else None
    if not reasons and settled and not stale and (sampled or _all_stuck(waits, overdue)):
        reasons = [reason] if (reason := _all_present(job, present, waits, first, clock)) else []
    if not reasons:
        return None
    if absent and sampled:
        since = max(since, min(ends.quiet_since(reasons[0], clock), clock.window_start))
    elif reasons[0].certainty is Certainty.COULD_BE_WORK:
        since = max((wait.since for wait in present.values()), default=since)
    return Stall(reasons, since)


def _absent(ranks: Sequence[RankState], job: JobState, wait: Wait, clock: Clock) -> Reason | None:
    if not job.evidence.is_sampled:
        return Reason(Kind.STALLED_RANK, Cause.NEVER_CALLED, ranks, wait)
    if wait.call is not None and not wait.call.certain:
        # An event loop may just be idle, and its peers may be free to end or to work.
        ranks = [rank for rank in ranks if rank.death is None]
        if any(activity.working(rank, clock.window_start) for rank in ranks):
            return None
    return ends.judge(ranks, wait, clock)


def _call_too_many(
    groups: Groups, absent: Sequence[RankState], waits: Mapping[int, Wait], first: Wait
) -> Reason | None:
    if first.entry is None or not patterns.is_a_call_too_many(groups, absent, first.entry):
        return None
    callers = [groups.job.ranks[index] for index in waits]
    return Reason(Kind.COLLECTIVE_MISMATCH, Cause.CALL_AFTER_THE_END, callers, first, others=absent)


def _first_wait(waits: Mapping[int, Wait], on: Set[int]) -> Wait:
    """The wait to name in the verdict.

    The best is a collective that the ranks in `on` hold up directly.
    """
    direct = {awaited for awaited in {wait.on for wait in waits.values()} if awaited & on}
    return min(
        waits.values(),
        key=lambda w: (
            w.on not in direct,
            bool(w.on) and not on,
            bool(w.obstacle),
            w.is_transfer,
            w.since,
        ),
    )


def _have_settled(
    job: JobState, roots: Set[int], overdue: Mapping[int, Wait], clock: Clock
) -> bool:
    """Whether the `roots`, at which the waits end, have been stuck for long enough to be judged.

    Their waits must be overdue, and be neither idle event loops nor long transfers.
    """
    if not roots <= overdue.keys():
        return False
    ranks, calls = [job.ranks[i] for i in roots], [overdue[i].call for i in roots]
    return any(call is None or call.certain for call in calls) and all(
        activity.watched_enough(rank, clock)
        and activity.watched_with_no_transfer(rank, clock.window_start)
        for rank in ranks
    )


def _all_stuck(waits: Mapping[int, Wait], overdue: Mapping[int, Wait]) -> bool:
    return len(overdue) == len(waits) and not any(wait.lagging for wait in waits.values())


def _held_back(
    job: JobState, present: Mapping[int, Wait], waits: Mapping[int, Wait]
) -> Reason | None:
    """Ranks whose own GPUs are behind the others' in a collective that all have enqueued."""
    lagging = {index: wait for index, wait in present.items() if wait.lagging}
    # Dumps of a healthy job that are written at different moments also show many ranks lagging.
    if lagging and (job.evidence.is_sampled or 2 * len(lagging) < len(waits)):
        wait = next(iter(lagging.values()))
        reason = Reason(Kind.HANG, Cause.LAGGING, [job.ranks[i] for i in lagging], wait)
        return reason.unless_work(wait.launch is not None and streams.is_rooted(wait.launch.entry))
    if late := {index: wait for index, wait in present.items() if index in wait.unstarted}:
        ranks, wait = [job.ranks[index] for index in late], next(iter(late.values()))
        return Reason(Kind.STALLED_RANK, Cause.GPU_NOT_THERE_YET, ranks, wait).unless_work()
    return None


def _all_present(
    job: JobState, roots: Mapping[int, Wait], waits: Mapping[int, Wait], first: Wait, clock: Clock
) -> Reason | None:
    """The reason for a stall in which every wait ends at a rank that is itself in a call.

    Those ranks, the `roots`, wait for no rank that is in view.
    """
    # On a GPU, a call that every rank has made may still be connecting, or be queued behind a long
    # kernel, so the wait could be work.
    on_gpu = any(_may_be_on_gpu(job.ranks[i], wait, clock) for i, wait in roots.items())
    carrying = [job.ranks[i] for i in roots if (job.ranks[i].traffic or 0) > _BULK]
    if carrying and job.spans_hosts and not first.is_starting:
        return Reason(Kind.HANG, Cause.TRANSFERRING, (), first, Certainty.IS_WORK, others=carrying)
    computing = [
        job.ranks[i] for i in roots if activity.gpu_worked(job.ranks[i], clock.window_start)
    ]
    if computing and not first.is_starting:
        return Reason(Kind.SLOW_RANK, Cause.WORKING, computing, first, Certainty.IS_WORK)
    if missing := tuple(sorted({rank for wait in roots.values() for rank in wait.remote})):
        wait = first._replace(remote=missing)
        if not first.is_starting:
            started = first.entry is not None and bool(first.entry.started)
            reason = Reason(Kind.HANG, Cause.MISSING_ELSEWHERE, wait=wait)
            return reason.unless_work(on_gpu and not started)
        if (job.spawning_at or clock.window_start) > clock.window_start:
            return None  # mp.spawn is still starting the missing ranks on this host
        return Reason(Kind.STARTUP_HANG, Cause.MISSING_ELSEWHERE, wait=wait).unless_work(on_gpu)
    if joining := {index for index, wait in waits.items() if wait.is_starting}:
        sides = sorted((joining, waits.keys() - joining), key=len)
        odd = [job.ranks[i] for i in sorted(sides[0]) if len(sides[0]) < len(sides[1])]
        unfinished = Cause.CONNECTING if on_gpu else Cause.START_DOES_NOT_FINISH
        cause = Cause.OUT_OF_STEP_AT_START if odd else unfinished
        return Reason(Kind.STARTUP_HANG, cause, odd, waits[min(joining)]).unless_work(on_gpu)
    if odd := _odd_call(job, waits):
        kind, cause = Kind.COLLECTIVE_MISMATCH, Cause.DIFFERENT_CALL_ON_STACK
        # A rank's code runs ahead of its GPU, so on a GPU different calls prove no mismatch.
        return Reason(kind, cause, odd, first, Certainty.PROVED).unless_work(on_gpu)
    if crossed := _crossed_calls(job, waits):
        return crossed.unless_work(on_gpu)
    if first.entry is None and (behind := counters.behind(job)):
        return Reason(Kind.STALLED_RANK, Cause.BEHIND_IN_NCCL, behind, first).unless_work(on_gpu)
    if on_gpu and first.call is not None and first.exact:
        return Reason(Kind.STARTUP_HANG, Cause.CONNECTING, wait=first).unless_work()
    enqueued = first.entry is not None and first.entry.on_gpu and not first.entry.started
    cause = Cause.ALL_ENQUEUED if enqueued else Cause.ALL_PRESENT
    return Reason(Kind.HANG, cause, wait=first).unless_work(on_gpu)


def _crossed_calls(job: JobState, waits: Mapping[int, Wait]) -> Reason | None:
    """A deadlock in which some ranks wait in a collective, and all the rest in transfers.

    No cycle shows this in the wait-for graph, as the peers of the transfers are not known.
    """
    meeting = [index for index, wait in waits.items() if wait.incomplete and not wait.is_transfer]
    sending = [index for index, wait in waits.items() if wait.is_transfer]
    if not meeting or not sending or len(meeting) + len(sending) != job.world_size:
        return None
    fewer, more = sorted((meeting, sending), key=len)
    odd = fewer if len(fewer) < len(more) else sorted(waits)
    ranks, others = ([job.ranks[index] for index in side] for side in (odd, more))
    return Reason(Kind.DEADLOCK, Cause.CROSSED_CALLS, ranks, waits[meeting[0]], others=others)


def _may_be_on_gpu(rank: RankState, wait: Wait, clock: Clock) -> bool:
    if wait.entry is not None:
        return wait.entry.on_gpu
    since, certainty = activity.held_by_gpu(rank)
    if certainty is Certainty.SUSPECTED and since <= clock.window_start:
        return False  # the GPU's readings show that it only spins
    return rank.on_gpu and (not wait.is_starting or bool(wait.call and wait.call.connecting))


def _odd_call(job: JobState, waits: Mapping[int, Wait]) -> list[RankState]:
    """The ranks whose stacks show a different call from that of the majority.

    This can show a mismatch where there is no recorder.
    """
    ops = {i: wait.call.op for i, wait in waits.items() if wait.call and not wait.exact}
    if len(ops) != len(job.ranks) or {"wait", "ucxx"} & set(ops.values()):
        return []
    common, votes = Counter(ops.values()).most_common(1)[0]
    return [job.ranks[i] for i, op in ops.items() if op != common and 2 * votes > len(ops)]
