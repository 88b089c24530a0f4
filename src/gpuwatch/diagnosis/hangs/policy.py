"""Decides a wait's severity, and how soon it rises. No other module sets either."""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from gpuwatch.diagnosis.hangs.activity import Clock
from gpuwatch.model.collectives import Collective
from gpuwatch.model.hangs import PATIENCE, Cause, Certainty, HangVerdict, Reason, Stall, Wait
from gpuwatch.model.incidents import Severity
from gpuwatch.model.jobs import JobState
from gpuwatch.model.kinds import Kind

PROOF = 2.0  # seconds for which a process that is proved stuck must also be seen to be idle
# For each certainty, two numbers. The first is when a wait turns from info to a warning, in units
# of `stall_after`. The second is when it turns critical, in units of the time to that warning.
_LADDER = {
    Certainty.PROVED: (0, 0),
    Certainty.SUSPECTED: (1, PATIENCE),
    Certainty.COULD_BE_WORK: (PATIENCE, PATIENCE),
    Certainty.UNSEEN: (PATIENCE, math.inf),
    Certainty.IS_WORK: (math.inf, math.inf),
}
_NEAR_TIMEOUT = 0.1  # any wait is critical once less than this share of its timeout is left


def lowered(reason: Reason) -> Reason:
    """Lowers SUSPECTED to COULD_BE_WORK, and leaves any other certainty alone.

    This is the most that a guess about a job may do to a verdict.
    """
    return reason.unless_work(reason.certainty is Certainty.SUSPECTED)


def timed(waits: Mapping[int, Wait]) -> dict[int, Collective]:
    """The calls whose waits a timeout will end, by the index of the waiting rank.

    A call is left out if a later launch has finished, as it may not be in flight at all.
    """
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
    warn, escalate = _LADDER[reason.certainty]
    warn_after = max(clock.threshold, warn * stall_after) if warn > 1 else clock.threshold
    lasted = max(waited, clock.threshold)  # no wait is found before the threshold has passed
    severity: Severity = "warning" if lasted >= warn_after else "info"
    if lasted >= escalate * warn_after or (left is not None and left < _NEAR_TIMEOUT * timeout):
        severity = "critical"
    will_warn = severity == "info" and warn_after < math.inf
    return HangVerdict(
        *(job, clock.now, Kind.SLOW_RANK if severity == "info" else reason.kind),
        *(stall.reasons, severity, waits),
        waited=waited,
        warning_in=warn_after - waited if will_warn else None,
        timeout_in=left,
        unseen=reason.certainty is Certainty.UNSEEN or reason.cause is Cause.MISSING_ELSEWHERE,
    )


def as_timeout(verdict: HangVerdict, timeout: float | None, *, warned: bool = False) -> HangVerdict:
    """The verdict, marked as that on a job which has timed out.

    Its kind becomes COLLECTIVE_TIMEOUT, unless it is a deadlock or was already `warned` of.
    """
    keeps_kind = warned or verdict.kind is Kind.DEADLOCK
    kind = verdict.kind if keeps_kind else Kind.COLLECTIVE_TIMEOUT
    return replace(verdict, kind=kind, timed_out=True, timeout=timeout, unseen=False)


def longest_watch(stall_after: float) -> float:
    """The seconds after which any wait has had its verdict, with a tenth added as a margin."""
    return 1.1 * PATIENCE * stall_after
