"""Diagnoses ranks that died of a timeout.

The first rank to fail was then only waiting, and the hang rules say which rank it waited for.
"""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from gpuwatch.diagnosis.deaths.aftermath import Aftermath
from gpuwatch.diagnosis.hangs import policy, unfinished
from gpuwatch.diagnosis.hangs.activity import Clock
from gpuwatch.diagnosis.hangs.edges.calls import find_waits
from gpuwatch.diagnosis.hangs.groups import Groups
from gpuwatch.diagnosis.hangs.mismatch import find_mismatch
from gpuwatch.diagnosis.hangs.recorded import long_after
from gpuwatch.diagnosis.hangs.stalls import find_stall
from gpuwatch.model.collectives import UNNAMED, Collective
from gpuwatch.model.deaths import DeathCause, DeathVerdict, Failure
from gpuwatch.model.hangs import Cause, HangVerdict, Reason, Wait
from gpuwatch.model.jobs import Evidence, JobState, RankState
from gpuwatch.model.kinds import Kind
from gpuwatch.model.logs import Sign, Watchdog

_GAP_FROM = 3  # with fewer waiting ranks than this, a missing rank may only be a line that was lost
_COMPARED = 64
_EVEN = ("ALLREDUCE", "BROADCAST", "REDUCE", "ALLGATHER", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE")
_TRANSFERS = ("SEND", "RECV", "RECVANYSOURCE", "COALESCED")
_MILLISECONDS = re.compile(r"(?:waiting |after |monitoredBarrier in )(\d{1,12}) ?ms")
_BROKEN = re.compile(r"\[Rank( \d+\]?)?( Watch\w*( caught.*)?)?$")
_BARRIER = re.compile(r"Ranks? ([\d, ]{1,2000}) failed to pass monitoredBarrier")


def expired_calls(aftermath: Aftermath) -> list[Watchdog]:
    return [sign for sign in aftermath.watchdogs if sign.seq is not None or sign.form == "expired"]


def find_timeout(aftermath: Aftermath) -> DeathVerdict | None:
    works = expired_calls(aftermath)
    errors = [f for f in aftermath.in_role("timeout") if "got stuck" not in f.message]
    if not works and not errors and not aftermath.outlasted:
        return None
    failures = errors or aftermath.failures
    signs: Sequence[Sign] = works or [failure.sign for failure in failures]
    first = aftermath.first_of(signs, [w.rank for w in works] or [f.rank for f in failures])
    lead = next((work for work in works if work.rank == first), works[0]) if works else None
    hang = _by_recorders(aftermath)
    if hang is None or not hang.blamed:
        logged = _by_log(aftermath, works, errors, lead)
        hang = logged if hang is None or (logged.blamed and works) else hang
    sign = lead or signs[0]
    return DeathVerdict(
        hang.kind, DeathCause.HANG, sign, errors, hang=hang, first_failed_rank=first
    )


def _judged(job: JobState) -> HangVerdict | None:
    """Applies the hang rules to `job`, taking every wait in it to have lasted too long."""
    groups, now = Groups(job), long_after(job)
    waits = find_waits(groups, now)
    stall = find_stall(groups, waits, waits, Clock(now))
    return stall and HangVerdict(job, now, stall.reasons[0].kind, stall.reasons, waits=waits)


def _by_recorders(aftermath: Aftermath) -> HangVerdict | None:
    if not (calls := list(aftermath.outlasted.values())):
        return None
    ranks = (
        replace(r, state="sleeping", readable=True, call=None, activity=(), death=None)
        for r in aftermath.job.ranks
    )
    job = replace(aftermath.job, ranks=tuple(ranks), evidence=Evidence("last samples"))
    retired = sorted((call for call in calls if call.done and not call.p2p), key=lambda c: -c.seq)
    verdict = _judged(unfinished.reopened(job, {call.group_key: call.seq for call in retired}))
    return verdict and policy.as_timeout(verdict, calls[0].timeout)


def _by_log(
    aftermath: Aftermath,
    works: Sequence[Watchdog],
    errors: Sequence[Failure],
    lead: Watchdog | None,
) -> HangVerdict:
    waiters = {each.rank for each in (*errors, *aftermath.in_role("peer"))} | {
        w.rank for w in works
    }
    job = _logged_state(aftermath, works, waiters)
    if mismatch := find_mismatch(Groups(job), long_after(job)):
        return replace(mismatch, waited=None, timed_out=True)
    timeout = lead.timeout if lead else None
    if timeout is None and errors and (match := _MILLISECONDS.search(errors[0].message)):
        timeout = int(match[1]) / 1e3
    wait = Wait(0.0, entry=_entry(lead) if lead and lead.seq is not None else None)
    judged = _judged(job)
    reason, suspects = _late_rank(aftermath, judged.reasons if judged else (), errors, waiters)
    verdict = HangVerdict(
        job, 0.0, reason.kind, [reason._replace(wait=wait)], not_ruled_out=suspects
    )
    return policy.as_timeout(verdict, timeout)


def _entry(sign: Watchdog) -> Collective:
    """Converts a watchdog's log line into a Flight Recorder entry, which holds the same facts."""
    seq = (sign.enqueued or 0) if sign.seq is None else sign.seq
    shape = ((sign.sizes[0],),) if sign.sizes and sign.op in _EVEN else ()
    return Collective(
        *(0, "nccl", sign.group or "?", seq, sign.op or UNNAMED, 0.0, False),
        inputs=shape,
        dtypes=("elements",) * len(shape),
        frames=tuple(sign.frames),
        started=None if sign.started is None or sign.seq is None else sign.started >= seq,
    )


def _logged_state(
    aftermath: Aftermath, works: Sequence[Watchdog], waiters: set[int | None]
) -> JobState:
    """Builds a job's state from its watchdogs' lines, for the hang rules to judge.

    It has the ranks that timed out in a collective, and those whose counters show them to be
    behind.
    """
    calls: dict[int, list[Collective]] = defaultdict(list)
    for work in works:
        # If the line names no group, the call can be compared with other ranks' calls only if the
        # rank's number in the group equals its global rank.
        comparable = work.group is not None or work.rank == work.group_rank
        if work.rank is not None and work.seq is not None and work.op not in _TRANSFERS:
            calls[work.rank] += [_entry(work)] if comparable else []
    awaited: dict[str, int] = {}
    for entry in (entry for entries in calls.values() for entry in entries):
        awaited[entry.group] = min(entry.seq, awaited.get(entry.group, entry.seq))
    for sign in aftermath.watchdogs:
        counts = sign.rank is not None and sign.rank not in waiters and sign.enqueued is not None
        # A counter may count transfers instead of collectives, so it is used only to show that a
        # rank is behind.
        if counts and (entry := _entry(sign)).seq < awaited.get(sign.group or "", -1):
            calls[sign.rank or 0].append(replace(entry, done=True))
    ranks = (RankState(n, 0, "", collectives=tuple(calls[n])) for n in sorted(calls) if calls[n])
    return JobState("", "", "", None, None, tuple(ranks), evidence=Evidence("logs"))


def _late_rank(
    aftermath: Aftermath,
    judged: Sequence[Reason],
    errors: Sequence[Failure],
    waiters: set[int | None],
) -> tuple[Reason, list[int]]:
    """Returns the reason for the timeout and, if that blames no rank, the ranks not ruled out."""

    def blaming(cause: Cause, ranks: Sequence[int] = ()) -> tuple[Reason, list[int]]:
        return Reason(Kind.STALLED_RANK, cause, unseen=sorted(ranks)), []

    for failure in errors:
        if match := _BARRIER.search(failure.message):
            return blaming(Cause.NEVER_CAME, [*{int(n) for n in re.findall(r"\d{1,7}", match[1])}])
    works, by_cause = expired_calls(aftermath), {reason.cause: reason for reason in judged}
    counted = _counted_ranks(aftermath, works)
    if absent := by_cause.get(Cause.NEVER_CALLED):
        most = 2 * len(absent.ranks) > len(waiters | counted)
        return blaming(Cause.CALL_TOO_MANY) if most else (absent, [])
    stuck = {sign.rank for sign in aftermath.standstills if sign.form == "heartbeat"} - waiters
    if late := [rank for rank in stuck if rank is not None]:
        return blaming(Cause.HUNG_IN_CUDA, late)
    heard = {rank for rank in waiters | counted if rank is not None}
    known = _known_ranks(aftermath, heard)
    # A watchdog's line may be too broken to parse, as when it was wrapped, and still name its rank.
    # Such a rank does not count as silent.
    broken = (each for log in aftermath.logs for each in log.suspects if _BROKEN.search(each.text))
    silent = sorted(known.difference(heard, (each.speaker.rank for each in broken)))
    # Ranks outside a subgroup have no reason to time out with it.
    subgroup = any(w.default_group is False and w.rank != w.group_rank for w in works)
    spoke = {sign.rank for sign in aftermath.watchdogs}.issuperset(silent)
    whole = spoke or _is_in_full(aftermath, known, heard)
    if len(silent) == 1 and None not in waiters and whole and not subgroup:
        return blaming(Cause.NEVER_CAME, silent)
    if unstarted := by_cause.get(Cause.GPU_NOT_THERE_YET):
        return unstarted, []
    everyone = not silent and aftermath.world_size == len(heard)
    return blaming(Cause.ALL_TIMED_OUT if everyone else Cause.LATE_RANK_UNKNOWN)[0], silent


def _counted_ranks(aftermath: Aftermath, works: Sequence[Watchdog]) -> set[int | None]:
    """The ranks that logged their counters for a process group that timed out.

    If no line names the group, these are the ranks whose counter has reached the call that timed
    out.
    """
    counters = [(sign, sign.enqueued) for sign in aftermath.watchdogs if sign.enqueued is not None]
    if groups := {w.group for w in works if w.op not in _TRANSFERS and w.seq is not None} - {None}:
        return {sign.rank for sign, _ in counters if sign.group in groups}
    awaited = min((w.seq for w in works[:_COMPARED] if w.seq is not None), default=math.inf)
    return {sign.rank for sign, enqueued in counters if enqueued >= awaited}


def _is_in_full(aftermath: Aftermath, known: set[int], heard: set[int]) -> bool:
    """Whether the log can be assumed to include the output of every rank that timed out."""
    if aftermath.covered or aftermath.world_size:
        return (aftermath.world_size or 0) <= len(known) or len(heard) >= _GAP_FROM
    # An excerpt may leave out ranks, so a gap in the rank numbers does not mean that a rank is
    # missing.
    return False


def _known_ranks(aftermath: Aftermath, heard: set[int]) -> set[int]:
    """The ranks whose timeout would show in the log, if they had timed out."""
    known = aftermath.covered | {s.rank for s in aftermath.watchdogs if s.rank is not None}
    if aftermath.covered:
        return known
    if aftermath.world_size:
        return known | set(range(aftermath.world_size))
    dense = len(heard) >= _GAP_FROM and max(heard) - min(heard) <= len(heard)
    return known | set(range(min(heard), max(heard))) if dense else known
