"""Finds hangs in which no rank is held in a call, but a user or a client is kept waiting."""

from gpuwatch.diagnosis.hangs import activity, chains, counters, ends, graph, policy, requests
from gpuwatch.diagnosis.hangs.activity import OWN_WAKEUPS, Clock
from gpuwatch.diagnosis.hangs.graph import Graph
from gpuwatch.diagnosis.hangs.groups import Groups
from gpuwatch.model import frames
from gpuwatch.model.hangs import Cause, Certainty, HangVerdict, Reason, Stall, Via
from gpuwatch.model.jobs import EXIT_HOOK, JobState, RankState
from gpuwatch.model.kinds import Kind
from gpuwatch.model.obstacles import Blocker

_LONGEST_PAUSE = 18  # a single sleep of up to this many times the threshold is only a pause
_PROMPTS = (Blocker.TERMINAL, Blocker.DEBUGGER)


def find_standstill(found: Graph, clock: Clock) -> Stall | None:
    job, indexes = found.groups.job, found.last() - found.idle
    last = [job.processes[index] for index in sorted(indexes)]
    if any(_is_excused(each) and each.state != "stopped" for each in last):
        return None
    waiters = {i: w for i, w in found.inferred.items() if w.on & indexes and w.via is not Via.CHILD}
    wait = min(waiters.values(), key=lambda each: each.certainty, default=None)
    reason = ends.judge(last, wait, clock)
    if reason is None or reason.cause is Cause.WORKING:
        return None
    # A shell's CPU and I/O counters include all that it has started, even programs that are not in
    # the graph. So if a waiting shell is busy, some part of the job is working.
    shells = (job.processes[i] for i, each in found.inferred.items() if each.via is Via.CHILD)
    if reason.cause is Cause.BLOCKED and any(
        activity.busy(each, clock.window_start) for each in shells
    ):
        return None
    culprit, others = reason.ranks[0], [job.processes[index] for index in waiters]
    awaited = job.solo or wait is not None or frames.has_a_request(culprit.frames)
    evident = ends.shows_a_fault(reason) or reason.cause is Cause.AWAITS_OWN_GPU
    if job.bare and not awaited and not requests.trains(job) and requests.is_parked(culprit):
        evident = reason.cause is Cause.AWAITS_OWN_GPU or reason.certainty is Certainty.PROVED
    if not evident and not _counts(reason, found, awaited=awaited):
        return None
    since = _since(reason, found, clock, watched=awaited or evident)
    if since > clock.window_start:
        return None
    reason = _placed(reason._replace(others=others), found)
    if not evident and (not awaited or _may_be_meant(culprit)):
        reason = policy.lowered(reason)
    # A single sleep is excused only outside a server, as a server's clients give up long before a
    # person at a terminal or a notebook does.
    if awaited and not (evident or job.parents) and _pauses(culprit, since, clock):
        reason = reason.at_most(Certainty.IS_WORK)
    return Stall([reason.at_most(wait.certainty) if wait and not evident else reason], since)


def _is_excused(process: RankState) -> bool:
    """Whether the process waits for its user, or is in a call that is too recent to judge."""
    prompts = any(link.kind in _PROMPTS and not link.writing for link in chains.own(process))
    in_call = process.call is not None and process.call.kind != "teardown"
    return prompts or process.awaits_input or in_call


def _may_be_meant(process: RankState) -> bool:
    """Whether the wait may be on purpose.

    People run notebook cells that poll, or that wait for a slow service. A server that has a
    thread or a task for each request may hold one of them until another arrives.
    """
    if frames.in_a_handler(process.frames):
        return True
    duty, links = frames.duty_of(process.frames), process.obstacles
    open_ended = any(
        link.timed or link.kind in (Blocker.SOCKET, Blocker.CHILD) for link in links[:1]
    )
    return duty is not None and duty.loop.may_listen and open_ended


def _counts(reason: Reason, found: Graph, *, awaited: bool) -> bool:
    """Whether to report a standstill whose culprit shows no fault in itself."""
    job, culprit = found.groups.job, reason.ranks[0]
    if reason.certainty is Certainty.IS_WORK or any(map(ends.works_elsewhere, reason.ranks)):
        return False
    if awaited:
        return reason.cause is Cause.BLOCKED
    if not all(each.obstacles for each in reason.ranks):
        return False
    if requests.may_serve(job, found.idle):
        return reason.cause is Cause.BLOCKED and not requests.request_could_wake(culprit)
    have_met = any(rank.groups for rank in job.live)
    return have_met or (job.bare and reason.cause is Cause.BLOCKED)


def _since(reason: Reason, found: Graph, clock: Clock, *, watched: bool) -> float:
    """When the standstill began.

    If it may have begun before sampling did, it is dated from the last collective, as nothing else
    is known of that time. With `watched`, only the time that was sampled counts.
    """
    job, times = found.groups.job, [ends.quiet_since(reason, clock)]
    times += (wait.since for wait in found.inferred.values())
    # The culprit may have been waiting for a process that is idle now, but has only just finished
    # its work.
    if not ends.shows_a_fault(reason):
        times += (activity.unworked_since(job.processes[i], clock.threshold) for i in found.idle)
    times += (at for rank in job.live for at in rank.completed_at.values())
    for each in reason.ranks:
        first = each.activity[0].at if each.activity else 0.0
        still = activity.still_since(each) or first
        dated = not watched and (still == first or reason.cause is not Cause.BLOCKED)
        times += [activity.last_collective(each) or first] if dated else [still]
    return max(times)


def _placed(reason: Reason, found: Graph) -> Reason:
    """The reason, with its kind, cause and culprits refined by where the ranks now wait."""
    job, ranks, via = found.groups.job, reason.ranks, reason.wait and reason.wait.via
    if via is Via.GPU and ranks[0].pid in {rank.pid for rank in counters.behind(job)}:
        return reason._replace(cause=Cause.BEHIND_IN_NCCL)
    if reason.cause is Cause.AWAITS_OWN_GPU and via is None:
        alone = len(ranks) == 1 and not job.spans_hosts
        return reason._replace(kind=Kind.HANG, ranks=ranks if alone else (), others=ranks)
    if via is Via.TEARDOWN or (ranks[0].call and via is None):
        leaving = [rank for rank in job.live if rank.call]
        # Exiting waits for all work on the GPU, and an exit hook may wait for an upload, so both
        # may be slow and healthy.
        on_gpu = leaving == job.live and any(rank.on_gpu for rank in leaving)
        hooked = not job.solo and all(rank.call == EXIT_HOOK for rank in leaving)
        # Ranks that leave together keep nobody waiting, and native threads can be slow to end.
        together = len(job.live) > 1 and all(r.call and not r.frames for r in job.live)
        excused = not chains.shows_a_fault(ranks[0]) and not chains.spin_of(ranks[0])
        reason = reason._replace(kind=Kind.EXIT_HANG)
        return policy.lowered(reason) if excused and (on_gpu or hooked or together) else reason
    among_ranks = ranks[0].role is None and not job.solo and bool(via or found.idle)
    kind = Kind.STALLED_RANK if among_ranks else Kind.HANG
    return reason._replace(kind=kind, ranks=ranks[:1] if job.solo else ranks)


def _pauses(process: RankState, since: float, clock: Clock) -> bool:
    """Whether the process is in a single sleep that will end while the standstill is short."""
    left = next((link.ends_in for link in chains.firm(process)[-1:]), None)
    once = (activity.still_since(process, OWN_WAKEUPS) or 0.0) <= clock.window_start
    return left is not None and once and clock.now - since + left < _LONGEST_PAUSE * clock.threshold


def out_of_time(job: JobState, limit: float, now: float) -> HangVerdict:
    """The verdict on a trial that has reached its time limit with no other verdict."""
    working = any(activity.working(rank, now - 5) for rank in job.live)
    kind = Kind.SLOW_RANK if working else Kind.HANG
    last = sorted(graph.build(Groups(job), now).last()) if job.solo else []
    certainty = Certainty.IS_WORK if working else Certainty.SUSPECTED
    reason = Reason(kind, Cause.OUT_OF_TIME, [job.ranks[i] for i in last[:1]], certainty=certainty)
    return HangVerdict(job, now, kind, [reason], timeout=limit)
