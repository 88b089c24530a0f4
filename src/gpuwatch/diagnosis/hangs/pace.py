"""How long a wait may last, and how grave it is: the evidence sets the pace."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from gpuwatch.diagnosis.hangs import elsewhere
from gpuwatch.diagnosis.hangs.activity import Clock
from gpuwatch.model.collectives import Collective
from gpuwatch.model.hangs import Certainty, HangVerdict, Stall, Wait
from gpuwatch.model.incidents import Severity
from gpuwatch.model.jobs import JobState
from gpuwatch.model.kinds import Kind

PATIENCE = 6  # times stall_after, for a wait that could be work
RESUMED_MARGIN = 1.5  # times the longest wait that ended at the same place
_STEP_MARGIN = 2.0  # times the job's own slow steps
_CRITICAL_FACTOR = 6
_NEAR_TIMEOUT = 0.1  # of the timeout


def earned_wait(usual_pause: float, resumed_after: float, calls: Iterable[Collective]) -> float:
    """What the job's own past excuses, up to half of the calls' timeout."""
    learnt = max(_STEP_MARGIN * usual_pause, RESUMED_MARGIN * resumed_after)
    return min([learnt, *(call.timeout / 2 for call in calls if call.timeout)])


def timed(waits: Mapping[int, Wait]) -> dict[int, Collective]:
    """The waits that a timeout will end. One that later work got past may not be in flight."""
    return {
        index: wait.entry
        for index, wait in waits.items()
        if wait.entry and wait.entry.timeout and not (wait.launch and wait.launch.passed)
    }


def verdict_on(
    job: JobState, stall: Stall, waits: Mapping[int, Wait], clock: Clock, stall_after: float
) -> HangVerdict:
    reason, waited = stall.reasons[0], clock.now - stall.since
    ends = [(entry.at, entry.timeout or 0.0) for entry in timed(waits).values()]
    left, timeout = min(((at + t - clock.now, t) for at, t in ends), default=(None, 0.0))
    near_timeout = left is not None and left < _NEAR_TIMEOUT * timeout
    unseen = elsewhere.is_unseen(job, reason)
    excused = unseen and elsewhere.may_be_at_work(job, reason)
    reason = reason.unless_work(excused and (job.solo or not reason.ranks))
    could_be_work = reason.certainty is Certainty.COULD_BE_WORK
    warn_after = max(clock.threshold, PATIENCE * stall_after * could_be_work)
    # A stall has lasted for the threshold by the time it is found.
    lasted = max(waited, clock.threshold)
    severity = _severity(reason.certainty, lasted, warn_after)
    if near_timeout:
        severity = "critical"
    elif excused and severity == "critical":
        severity = "warning"  # however long it lasts, it shows nothing about the other hosts
    return HangVerdict(
        job,
        clock.now,
        Kind.SLOW_RANK if severity == "info" else reason.kind,
        [reason, *stall.reasons[1:]],
        severity,
        waits,
        waited=waited,
        warning_in=warn_after - waited if could_be_work and severity == "info" else None,
        timeout_in=left,
        unseen=unseen,
    )


def _severity(certainty: Certainty, waited: float, warn_after: float) -> Severity:
    if certainty is Certainty.PROVED:
        return "critical"
    if certainty is Certainty.IS_WORK or waited < warn_after:
        return "info"
    return "critical" if waited >= _CRITICAL_FACTOR * warn_after else "warning"


def as_timeout(verdict: HangVerdict, timeout: float | None, *, warned: bool = False) -> HangVerdict:
    """A deadlock, and a hang that was known before, keep their kinds."""
    keeps_kind = warned or verdict.kind is Kind.DEADLOCK
    kind = verdict.kind if keeps_kind else Kind.COLLECTIVE_TIMEOUT
    return replace(verdict, kind=kind, timed_out=True, timeout=timeout, unseen=False)


def longest_watch(stall_after: float) -> float:
    """After this long, with a tenth to spare, any wait has had its verdict."""
    return 1.1 * PATIENCE * stall_after
