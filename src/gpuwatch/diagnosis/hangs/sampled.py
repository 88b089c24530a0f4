"""Hangs in a job that was sampled, live or into snapshots, and what its earlier ticks taught."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

from msgspec.structs import replace

from gpuwatch.diagnosis.hangs import activity, counters, pace, rest, wedges
from gpuwatch.diagnosis.hangs.activity import Clock
from gpuwatch.diagnosis.hangs.deadlocks import find_deadlock
from gpuwatch.diagnosis.hangs.groups import Groups
from gpuwatch.diagnosis.hangs.mismatch import find_mismatch
from gpuwatch.diagnosis.hangs.obstacles import is_proved_stuck, spin_of
from gpuwatch.diagnosis.hangs.stalls import find_stall
from gpuwatch.diagnosis.hangs.standstills import could_all_stand_still, find_standstill
from gpuwatch.diagnosis.hangs.unfinished import with_evident_waits
from gpuwatch.diagnosis.hangs.waits import find_waits, heads
from gpuwatch.model.hangs import Cause, Certainty, HangSettings, HangVerdict, Stall, Wait
from gpuwatch.model.jobs import JobState, RankState
from gpuwatch.model.kinds import Kind
from gpuwatch.model.stacks import Frame

_SLACK = 0.5  # seconds between a sample and its diagnosis
_PROOF = 2.0  # seconds for which a rank that is proved stuck must also be seen to be idle


class _TimedOut(NamedTuple):
    verdict: HangVerdict
    entries: set[tuple[int, int]]  # pid and entry id


class _Waiting(NamedTuple):
    """A job's oldest wait, as it was last seen."""

    pid: int
    place: object
    since: float
    seen_at: float


@dataclass
class HangHistory:
    mismatch: HangVerdict | None = None
    alerting: bool = False
    warned: bool = False
    timed_out: _TimedOut | None = None
    resumed: dict[object, float] = field(default_factory=dict)
    waiting: _Waiting | None = None
    suspended_at: float | None = None


def diagnose_hang(
    job: JobState, now: float, settings: HangSettings, history: HangHistory
) -> HangVerdict | None:
    job = with_evident_waits(job)
    groups = Groups(job)
    # A mismatch that did not hang has spoilt the results, so it stands while the job runs.
    history.mismatch = _earlier(history.mismatch, find_mismatch(groups, now))
    if history.mismatch is not None:
        return history.mismatch
    if job.live and all(rank.state == "stopped" for rank in job.live):
        history.suspended_at, history.waiting = now, None  # Ctrl-Z, or the scheduler
        return None
    if history.timed_out is not None and _is_still_in(job, history.timed_out.entries):
        return history.timed_out.verdict  # what follows a timeout is torch's dumping and aborting
    waits = find_waits(groups, now, wakeups=activity.OWN_WAKEUPS if history.alerting else 0)
    if history.suspended_at is not None:
        waits = {i: w._replace(since=max(w.since, history.suspended_at)) for i, w in waits.items()}
    threshold = _threshold(job, waits, now, settings.stall_after, history)
    # NCCL's watchdog lets a rank live for up to a minute after its timeout, to write a dump.
    timed = pace.timed(waits).items()
    expired = {i: e for i, e in timed if e.on_gpu and now - e.at > (e.timeout or 0)}
    # A timeout that is shorter than the threshold leaves no time to wait for that.
    timeout = min((entry.timeout or 0.0 for entry in expired.values()), default=math.inf)
    clock = Clock(now, min(threshold, timeout / 2), min(settings.stall_after, timeout / 2) / 2)
    stall = _find_stall(groups, waits, clock, settings)
    verdict = pace.verdict_on(job, stall, waits, clock, settings.stall_after) if stall else None
    history.timed_out = None
    if verdict and expired:
        verdict = pace.as_timeout(replace(verdict, timeout_in=0.0), timeout, warned=history.warned)
        entries = {(job.ranks[index].pid, entry.id) for index, entry in expired.items()}
        history.timed_out = _TimedOut(verdict, entries)
    history.alerting = verdict is not None
    history.warned = verdict is not None and verdict.severity != "info"
    return verdict


def _find_stall(
    groups: Groups, waits: Mapping[int, Wait], clock: Clock, settings: HangSettings
) -> Stall | None:
    deadlock = find_deadlock(groups, waits)
    if deadlock is not None and deadlock.reasons[0].certainty is Certainty.PROVED:
        return deadlock
    job = groups.job
    # A server's idleness needs no muting, so what its muted command still shows is a real hang.
    hushed = _is_muted_command(job, settings) and not job.serves
    if hushed or _is_at_muted_site(job, waits, settings):
        return None
    if rest.is_idle(job) and not any(map(is_proved_stuck, job.live)):
        return None
    if any(map(is_proved_stuck, groups.job.live)):
        brief = Clock(clock.now, min(clock.threshold, _PROOF), min(clock.must_observe, _PROOF / 2))
        stall = _stall_by(groups, waits, brief)
        if stall is not None and stall.reasons[0].certainty is Certainty.PROVED:
            return stall
    return _stall_by(groups, waits, clock)


def _stall_by(groups: Groups, waits: Mapping[int, Wait], clock: Clock) -> Stall | None:
    overdue = {index: wait for index, wait in waits.items() if wait.since <= clock.window}
    job = groups.job
    if job.bare:
        return wedges.find_wedge(job, clock) or wedges.find_blocked(job, clock)
    stall = find_stall(groups, waits, overdue, clock)
    if not any(wait.entry for wait in waits.values()) and not (stall and stall.reasons[0].ranks):
        stall = wedges.find_wedge(job, clock) or stall or wedges.find_stray(job, clock)
    return _with_counters(job, stall or find_standstill(job, clock))


def _with_counters(job: JobState, stall: Stall | None) -> Stall | None:
    """They name a culprit where nothing else does."""
    if stall is None or (reason := stall.reasons[0]).ranks or reason.certainty is Certainty.IS_WORK:
        return stall
    if (reason.wait and reason.wait.entry) or not (behind := counters.behind(job)):
        return stall
    named = reason._replace(kind=Kind.STALLED_RANK, cause=Cause.BEHIND_IN_NCCL, ranks=behind)
    return stall._replace(reasons=[named])


def _is_still_in(job: JobState, entries: set[tuple[int, int]]) -> bool:
    return any(
        (rank.pid, entry.id) in entries
        for rank in job.ranks
        for entry in rank.collectives
        if entry.on_gpu and not entry.done
    )


def _earlier(known: HangVerdict | None, found: HangVerdict | None) -> HangVerdict | None:
    """A later look refines the same mismatch; it does not swap it for a later one."""
    if known is None or found is None:
        return known or found
    calls = (entry for verdict in (known, found) for entry in verdict.calls.values())
    return found if len({(entry.group, entry.seq) for entry in calls}) == 1 else known


def _threshold(
    job: JobState, waits: Mapping[int, Wait], now: float, stall_after: float, history: HangHistory
) -> float:
    began = {job.ranks[index].pid: wait.since for index, wait in waits.items()}
    # A wait's start is an estimate, which can shift while it lasts.
    if (last := history.waiting) and began.get(last.pid, math.inf) > last.seen_at - _SLACK:
        # A wait that was merely lost from view has not ended.
        went_on = not any(map(heads, job.live)) or any(
            activity.moved(r, last.seen_at - _SLACK) for r in job.live
        )
        lasted = last.seen_at - last.since
        if went_on and lasted > stall_after / pace.RESUMED_MARGIN and len(history.resumed) < 1024:
            history.resumed[last.place] = max(lasted, history.resumed.get(last.place, 0.0))
    history.waiting = None
    if not began:
        return stall_after
    if any(rank.state == "stopped" for rank in job.ranks):
        return stall_after  # no step of a healthy job looks like this
    place = frozenset(rank.line() for rank in job.ranks)
    oldest = min(began, key=began.__getitem__)
    history.waiting = _Waiting(oldest, place, began[oldest], now)
    # A server's long pauses are its rests, which excuse no wait in the middle of a request.
    pause = 0.0 if job.serves else max(map(activity.usual_gap, job.ranks))
    calls = (wait.entry for wait in waits.values())
    resumed_after = history.resumed.get(place, 0.0)
    return max(stall_after, pace.earned_wait(pause, resumed_after, filter(None, calls)))


def may_have_recovered(job: JobState, since: float, now: float, settings: HangSettings) -> bool:
    def has_stirred(rank: RankState) -> bool:
        before = max((sample.at for sample in rank.activity if sample.at <= since), default=since)
        finished = any(at > since for at in rank.completed_at.values())
        return finished or not rank.activity or activity.working(rank, before)

    fresh = [rank for rank in job.live if rank.readable]
    # With a full set of timely samples, the rules' silence is itself the evidence.
    seen = len(fresh) == len(job.live) and all(
        activity.is_well_sampled(r, now, settings.stall_after) for r in fresh
    )
    return seen or any(map(has_stirred, fresh)) or is_muted(job, settings)


def has_run(job: JobState, since: float, now: float, settings: HangSettings) -> bool:
    """It works, or it has been watched `since` for long enough that any hang would have shown."""
    recent = now - settings.stall_after

    def works(rank: RankState) -> bool:
        return activity.working(rank, recent) and not activity.only_loops(rank, recent)

    readable = all(rank.readable for rank in job.live)
    watched = readable and now - since > pace.longest_watch(settings.stall_after)
    return watched or all(map(works, job.live)) or is_muted(job, settings)


def is_undersampled(job: JobState, now: float, stall_after: float) -> bool:
    """A rank waits, and there have been too few samples of late to tell for whom."""
    waits = any(rank.call or heads(rank) for rank in job.live)
    sparse = any(
        not r.readable or not activity.is_well_sampled(r, now, stall_after) for r in job.live
    )
    return waits and sparse and not job.bare


def is_muted(job: JobState, settings: HangSettings) -> bool:
    return _is_muted_command(job, settings) or _is_at_muted_site(job, {}, settings)


def _is_muted_command(job: JobState, settings: HangSettings) -> bool:
    return any(fnmatchcase(job.command, f"*{pattern}*") for pattern in settings.mute_commands)


def _is_at_muted_site(job: JobState, waits: Mapping[int, Wait], settings: HangSettings) -> bool:
    if not settings.mute_sites:
        return False
    frames = [frame for rank in job.ranks for frame in rank.frames]
    frames += [frame for wait in waits.values() if wait.entry for frame in wait.entry.frames]
    return any(_matches(frames, site) for site in settings.mute_sites)


def _matches(frames: Iterable[Frame], site: str) -> bool:
    """`site` is FILE:LINE or FILE:FUNCTION, where FILE is the end of a path."""
    file, _, within = site.rpartition(":")
    return any(
        within in (str(frame.line), frame.function, "*")
        and (fnmatchcase(frame.file or "", file) or fnmatchcase(frame.file or "", f"*/{file}"))
        for frame in frames
    )


def _may_await_gpu(rank: RankState) -> bool:
    return rank.awaits_gpu is not False or (rank.on_gpu and rank.state == "running")


def undecided_waits(job: JobState) -> set[object]:
    """A token for each wait that could turn out to be a hang. It goes when its rank moves."""
    spinning = (rank for rank in job.live if rank.gpu_mode == "spins" and rank.activity)
    tokens: set[object] = {(rank.pid, rank.activity[-1].place) for rank in spinning}
    tokens |= {(rank.pid, "unread") for rank in job.live if not rank.readable}
    if job.bare or rest.is_idle(job):
        return tokens if job.bare else set()
    # The last rank at work may be about to call a collective, or be spinning.
    resting = could_all_stand_still(job) and all(
        rank.state != "running" or spin_of(rank) for rank in job.live
    )
    for rank in job.ranks:
        if rank.death is None and resting:
            tokens.add((rank.pid, rank.line(), activity.last_collective(rank)))
        if rank.death is None:
            tokens |= {(rank.pid, head.backend, head.id) for head in heads(rank)}
            unseen = rank.call is not None or rank.recorder != "on" or _may_await_gpu(rank)
            if rank.activity and unseen:
                tokens.add((rank.pid, rank.activity[-1].place, activity.last_collective(rank)))
    return tokens
