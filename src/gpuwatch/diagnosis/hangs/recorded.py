"""Finds hangs from dumps, which have only calls: no counters, live stacks or common moment.

A dump does not say when it was taken, and a healthy job's ranks differ too if they are dumped at
different times. So a rank is blamed only where no dump shows that the job went on.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from gpuwatch.diagnosis.hangs import habits, policy, staleness, unfinished
from gpuwatch.diagnosis.hangs.activity import Clock
from gpuwatch.diagnosis.hangs.edges.calls import find_waits
from gpuwatch.diagnosis.hangs.groups import Groups
from gpuwatch.diagnosis.hangs.mismatch import find_mismatch
from gpuwatch.diagnosis.hangs.stalls import find_stall
from gpuwatch.model.collectives import Collective, GroupKey
from gpuwatch.model.hangs import Certainty, Doubt, HangVerdict, NoVerdict, Wait
from gpuwatch.model.jobs import JobState, RankState
from gpuwatch.model.kinds import Kind

_YOUNG = 0.4  # seconds. A wait that was younger when it was dumped proves nothing.
_AFTER_TIMEOUT = 60.0  # seconds in which a watchdog or an error handler writes its dump


def long_after(job: JobState) -> float:
    """A time by which every wait in the record is old."""
    return max((e.at for rank in job.ranks for e in rank.collectives), default=0.0) + 86400


def diagnose_dumps(job: JobState, *, timed_out: bool = False) -> HangVerdict | NoVerdict:
    """The verdict on a job's dumps. `timed_out` says that a log shows a timeout."""
    now, groups = long_after(job), Groups(job)
    if mismatch := find_mismatch(groups, now):
        return mismatch

    def expired(rank: RankState, entry: Collective | None) -> bool:
        if entry is None or not entry.timeout:
            return False
        return timed_out or 0 <= _age(rank, entry) - entry.timeout < _AFTER_TIMEOUT

    ended = [i for i, r in enumerate(job.ranks) if r.collectives and expired(r, r.collectives[-1])]
    if failed := _failed_calls(groups, ended):
        groups = Groups(job := unfinished.reopened(job, failed))
    waits = find_waits(groups, now)
    stale = staleness.dumped_too_early(groups, waits)
    waits = {index: wait for index, wait in waits.items() if index not in stale}
    overdue = {i: wait for i, wait in waits.items() if _is_old(job, job.ranks[i], wait.entry)}
    if stale and 2 * len(waits) <= len(job.ranks):
        return NoVerdict(Doubt.TAKEN_APART)
    if not overdue:
        return NoVerdict(Doubt.WAITS_TOO_YOUNG) if waits else _nobody_waits(groups)
    if doubt := _innocent_explanation(groups, waits, overdue, stale):
        return doubt
    if (stall := find_stall(groups, waits, overdue, Clock(now), stale)) is None:
        return NoVerdict(Doubt.TAKEN_APART)
    reason = stall.reasons[0]
    too_late = bool(failed) or any(expired(job.ranks[i], w.entry) for i, w in overdue.items())
    if (
        reason.kind is Kind.DEADLOCK
        and reason.certainty is Certainty.COULD_BE_WORK
        and not too_late
    ):
        return NoVerdict(Doubt.CYCLE_OR_BUSY_GPUS, [rank.rank for rank in reason.ranks])
    blamed = {number for each in stall.reasons for number in each.unseen}
    verdict = HangVerdict(
        *(job, now, reason.kind, stall.reasons),
        waits=waits,
        not_ruled_out=[number for number in groups.elsewhere() if number not in blamed],
        stale=frozenset(stale),
    )
    timeout = max(wait.entry.timeout or 0 for wait in waits.values() if wait.entry)
    return policy.as_timeout(verdict, timeout) if too_late else verdict


def _age(rank: RankState, entry: Collective) -> float:
    """An upper bound on the entry's age, in seconds, when its rank's dump was written."""
    written = math.inf if rank.written_at is None else rank.written_at
    return written - entry.at if written > rank.collectives[-1].at - 0.05 else math.inf


def _is_old(job: JobState, rank: RankState, entry: Collective | None) -> bool:
    if entry is None:
        return True
    earned = habits.earned_wait(job.evidence.usual_pause, 0.0, [entry])
    return _age(rank, entry) >= max(_YOUNG, earned)


def _failed_calls(groups: Groups, ended: Iterable[int]) -> dict[GroupKey, int]:
    """By gloo group, the sequence number of the first call that timed out in an `ended` rank."""
    last: dict[GroupKey, set[int]] = {}
    for entry in (groups.job.ranks[index].collectives[-1] for index in ended):
        if entry.done and not entry.on_gpu:
            last.setdefault(entry.group_key, set()).add(entry.seq)
    failed = {}
    for key, numbers in last.items():
        local, remote = groups.members(key)
        reached = Counter(groups.enqueued(key, i) for i in local)
        newest, oldest = max(reached, default=0), min(reached, default=0)
        if newest in numbers and (remote or oldest < newest) and 2 * reached[newest] >= len(local):
            failed[key] = min(oldest + 1, newest)
    return failed


def _nobody_waits(groups: Groups) -> NoVerdict:
    job = groups.job
    ranks = [rank for rank in job.ranks if rank.collectives]
    if missing := groups.elsewhere():
        return NoVerdict(Doubt.DUMPS_MISSING, missing)
    if job.evidence.hides_transfers and all(_is_old(job, r, r.collectives[-1]) for r in ranks):
        return NoVerdict(Doubt.MAY_BE_DEADLOCKED_UNSEEN, [rank.rank for rank in ranks])
    return NoVerdict(Doubt.NOTHING_UNFINISHED)


def _innocent_explanation(
    groups: Groups, waits: Mapping[int, Wait], overdue: Mapping[int, Wait], stale: set[int]
) -> NoVerdict | None:
    """The doubt to report, if a healthy job could have left these waits in its dumps."""
    job = groups.job

    def doubt(why: Doubt, indexes: Iterable[int]) -> NoVerdict:
        return NoVerdict(why, [job.ranks[index].rank for index in sorted(indexes)])

    awaited = frozenset[int]().union(*{wait.on for wait in overdue.values()})
    if (free := awaited.difference(overdue)) and _went_on(groups, free, overdue):
        still = all(_is_old(job, job.ranks[i], job.ranks[i].collectives[-1]) for i in free)
        return doubt(Doubt.MAY_HAVE_STOPPED_SINCE if still else Doubt.WENT_ON_ELSEWHERE, free)
    if job.evidence.hides_transfers and len(absent := awaited.difference(waits)) > 1:
        return doubt(Doubt.MAY_WORK_TOGETHER_UNSEEN, absent)
    lagging = {index for index, wait in overdue.items() if wait.lagging}
    if not stale and 2 * len(lagging) >= len(waits) and awaited & lagging:
        return doubt(Doubt.STUCK_OR_DUMPED_EARLIER, lagging)
    return None


def _went_on(groups: Groups, awaited: Iterable[int], waits: Mapping[int, Wait]) -> bool:
    """Whether the awaited ranks all kept making calls among themselves after the waits began."""
    ranks = groups.job.ranks
    began = max(ranks[index].collectives[-1].at for index in waits)
    return all(
        bool(own)
        and own[-1].at >= began + staleness.SKEW
        and groups.members(own[-1].group_key)[0].isdisjoint(waits)
        for own in (ranks[index].collectives for index in awaited)
    )
