"""Finds hangs in a job that was sampled, live or into snapshots, and keeps state between ticks."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from msgspec.structs import replace

from gpuwatch.diagnosis.hangs import activity, chains, ends, graph, policy, requests
from gpuwatch.diagnosis.hangs.activity import Clock
from gpuwatch.diagnosis.hangs.deadlocks import find_deadlock
from gpuwatch.diagnosis.hangs.edges.calls import SETTLED
from gpuwatch.diagnosis.hangs.graph import Graph
from gpuwatch.diagnosis.hangs.groups import Groups
from gpuwatch.diagnosis.hangs.habits import Habits
from gpuwatch.diagnosis.hangs.mismatch import find_mismatch, with_uneven_groups
from gpuwatch.diagnosis.hangs.stalls import find_stall
from gpuwatch.diagnosis.hangs.standstills import find_standstill
from gpuwatch.diagnosis.hangs.unfinished import with_evident_waits
from gpuwatch.model.frames import duty_of
from gpuwatch.model.hangs import Certainty, HangSettings, HangVerdict, Stall, Wait
from gpuwatch.model.jobs import JobState, RankState
from gpuwatch.model.stacks import Frame


@dataclass
class HangHistory:
    mismatch: HangVerdict | None = None
    alerting: bool = False
    warned: bool = False
    # The verdict on a timeout, and the pid and entry id of each call that timed out.
    timed_out: tuple[HangVerdict, set[tuple[int, int]]] | None = None
    habits: Habits = field(default_factory=Habits)
    suspended_at: float = -math.inf
    waits: Mapping[int, Wait] = field(default_factory=dict)  # the waits at the last tick

    def suspend(self, now: float) -> None:
        self.suspended_at = now
        self.habits.forget_wait()


def diagnose_hang(
    job: JobState, now: float, settings: HangSettings, history: HangHistory
) -> HangVerdict | None:
    if job.agrees and history.mismatch is None and all(_moves(rank, now) for rank in job.processes):
        history.habits.threshold(job, {}, now, settings.stall_after)
        history.alerting, history.warned, history.timed_out = False, False, None
        return None
    groups = Groups(job := with_evident_waits(job))
    # A mismatch spoils the results even if it causes no hang, so its verdict is kept for as long as
    # the job runs.
    history.mismatch = _earlier(history.mismatch, find_mismatch(groups, now))
    if history.mismatch is not None:
        return history.mismatch
    if is_suspended(job):
        history.suspend(now)
        return None
    if history.timed_out is not None and _is_still_in(job, history.timed_out[1]):
        return history.timed_out[0]  # what follows a timeout is torch's dumping and aborting
    history.timed_out = None
    found = graph.build(groups, now, wakeups=activity.OWN_WAKEUPS if history.alerting else 0)
    verdict = _verdict(found, now, settings, history)
    history.alerting = verdict is not None
    history.warned = verdict is not None and verdict.severity != "info"
    return verdict


def _moves(rank: RankState, now: float) -> bool:
    return rank.death is None and (activity.last_collective(rank) or -math.inf) > now - SETTLED


def is_suspended(job: JobState) -> bool:
    """Whether Ctrl-Z or the scheduler has stopped the whole job.

    A server or a notebook's kernel that is stopped on its own is stuck instead.
    """
    live = (*job.live, *job.parents)
    singled_out = all(each.stopped_alone and duty_of(each.frames) for each in live)
    return not singled_out and all(each.state == "stopped" for each in live)


def _verdict(
    found: Graph, now: float, settings: HangSettings, history: HangHistory
) -> HangVerdict | None:
    job, stall_after = found.groups.job, settings.stall_after
    seen = {i: w._replace(since=max(w.since, history.suspended_at)) for i, w in found.seen.items()}
    history.waits = {**found.inferred, **seen}
    threshold = history.habits.threshold(job, seen, now, stall_after)
    # Calls can be seen past their timeout, because NCCL's watchdog lets the rank live for up to a
    # minute longer, to write a dump.
    timed = policy.timed(seen).items()
    expired = {i: e for i, e in timed if e.on_gpu and now - e.at > (e.timeout or 0)}
    # If a call has timed out before the threshold has passed, the threshold is cut to half the
    # timeout, so that there is a verdict before the job ends.
    timeout = min((entry.timeout or 0.0 for entry in expired.values()), default=math.inf)
    clock = Clock(now, min(threshold, timeout / 2), min(stall_after, timeout / 2) / 2)
    if (stall := _find_stall(found._replace(seen=seen), clock, settings)) is None:
        return None
    reason = with_uneven_groups(ends.with_other_hosts(stall.reasons[0], job), job)
    # A job that has resumed from this place before may be a server whose leader takes requests in a
    # way that is not recognised.
    if history.habits.has_come_back and not requests.trains(job):
        takes_orders = all(requests.awaits_orders(job.ranks[index], job) for index in seen)
        reason = policy.lowered(reason) if takes_orders else reason
    stall = stall._replace(reasons=[reason, *stall.reasons[1:]])
    verdict = policy.verdict_on(job, stall, history.waits, clock, stall_after)
    if expired:
        verdict = policy.as_timeout(
            replace(verdict, timeout_in=0.0), timeout, warned=history.warned
        )
        history.timed_out = verdict, {(job.ranks[i].pid, e.id) for i, e in expired.items()}
    return verdict


def _find_stall(found: Graph, clock: Clock, settings: HangSettings) -> Stall | None:
    def by(clock: Clock) -> Stall | None:
        overdue = {
            index: wait for index, wait in found.seen.items() if wait.since <= clock.window_start
        }
        return find_stall(found.groups, found.seen, overdue, clock) or find_standstill(found, clock)

    job, deadlock = found.groups.job, find_deadlock(found.groups, found.seen)
    if deadlock is not None and deadlock.reasons[0].certainty is Certainty.PROVED:
        return deadlock
    # Muting a command does not hide the hangs of a job that has been recognised as a server. Its
    # idle waits raise no alert anyway, so any hang that it still shows is a real one.
    hushed = _is_muted_command(job, settings) and not job.was_idle
    if hushed or _is_at_muted_site(job, found.seen, settings):
        return None
    if any(map(chains.is_proved_stuck, (*job.live, *job.parents))):
        threshold = min(clock.threshold, policy.PROOF)
        stall = by(Clock(clock.now, threshold, min(clock.must_observe, threshold / 2)))
        if stall is not None and stall.reasons[0].certainty is Certainty.PROVED:
            return stall
    return by(clock)


def _is_still_in(job: JobState, entries: set[tuple[int, int]]) -> bool:
    return any(
        (rank.pid, entry.id) in entries
        for rank in job.ranks
        for entry in rank.collectives
        if entry.on_gpu and not entry.done
    )


def _earlier(known: HangVerdict | None, found: HangVerdict | None) -> HangVerdict | None:
    """The mismatch that was found first. `found` replaces `known` only if it is the same call.

    In that case the later reading may include more ranks.
    """
    if known is None or found is None:
        return known or found
    calls = (entry for verdict in (known, found) for entry in verdict.calls.values())
    return found if len({(entry.group, entry.seq) for entry in calls}) == 1 else known


def may_have_recovered(job: JobState, since: float, now: float, settings: HangSettings) -> bool:
    def has_stirred(rank: RankState) -> bool:
        before = max((sample.at for sample in rank.activity if sample.at <= since), default=since)
        finished = any(at > since for at in rank.completed_at.values())
        # Taking a thread's stack wakes it, and on a loaded machine it then waits for a core for a
        # while. So being ready to run does not show here that it has gone on.
        asleep = replace(rank, activity=tuple(replace(s, runnable=False) for s in rank.activity))
        return finished or not rank.activity or activity.working(asleep, before)

    fresh = [rank for rank in (*job.live, *job.parents) if rank.readable]
    # If no sample was missed or late, then finding no hang is evidence that there is none.
    seen = len(fresh) == len(job.live) + len(job.parents) and all(
        activity.is_well_sampled(r, now, settings.stall_after) for r in fresh
    )
    # A verdict may also lapse while the same wait gets another explanation, such as a spinning GPU.
    # That takes time to find, so finding no hang counts only after a delay.
    seen &= now - since > 2 * settings.stall_after
    return seen or any(map(has_stirred, fresh)) or is_muted(job, settings)


def has_run(job: JobState, since: float, now: float, settings: HangSettings) -> bool:
    """Whether the job is working, is muted, or has been watched for long enough to show any hang.

    `since` is when the watch began.
    """
    recent = now - settings.stall_after

    def works(rank: RankState) -> bool:
        return activity.working(rank, recent) and not activity.does_no_work(rank, recent)

    readable = all(rank.readable for rank in job.live)
    watched = readable and now - since > policy.longest_watch(settings.stall_after)
    return watched or all(map(works, job.live)) or is_muted(job, settings)


def is_muted(job: JobState, settings: HangSettings) -> bool:
    return _is_muted_command(job, settings) or _is_at_muted_site(job, {}, settings)


def _is_muted_command(job: JobState, settings: HangSettings) -> bool:
    return any(fnmatchcase(job.command, f"*{pattern}*") for pattern in settings.mute_commands)


def _is_at_muted_site(job: JobState, waits: Mapping[int, Wait], settings: HangSettings) -> bool:
    if not settings.mute_sites:
        return False
    frames = [
        frame for each in job.processes for frame in (*each.frames, *filter(None, [each.line()]))
    ]
    frames += [frame for wait in waits.values() if wait.entry for frame in wait.entry.frames]
    return any(_matches(frames, site) for site in settings.mute_sites)


def _matches(frames: Iterable[Frame], site: str) -> bool:
    """Whether any frame is at `site`: FILE:LINE or FILE:FUNCTION, with FILE the end of a path."""
    file, _, within = site.rpartition(":")
    return any(
        within in (str(frame.line), frame.function, "*")
        and (fnmatchcase(frame.file or "", file) or fnmatchcase(frame.file or "", f"*/{file}"))
        for frame in frames
    )
