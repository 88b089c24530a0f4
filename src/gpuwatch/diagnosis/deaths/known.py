"""Matches log lines from the table of known failures with the failures that they explain."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from gpuwatch.diagnosis.deaths.aftermath import Aftermath
from gpuwatch.model.deaths import DeathCause, DeathVerdict, Failure
from gpuwatch.model.jobs import CRASH_SIGNALS, HARDWARE_SIGNALS
from gpuwatch.model.kinds import Kind
from gpuwatch.model.known import recognise
from gpuwatch.model.logs import Log, Noted, Raised

_PREFERRED = {"cause": 0, "hint": 1, "consequence": 2, "wait": 3}
_DETAILS = 3  # how many lines after an error may give its details
_LASTING = (Kind.NETWORK_ERROR, Kind.CUDA_ERROR)
_PROVED = (Kind.COLLECTIVE_MISMATCH, Kind.DEADLOCK)


def with_known(verdicts: Sequence[DeathVerdict], aftermath: Aftermath) -> list[DeathVerdict]:
    """Adds what the table of known failures says.

    Each verdict may match by its own error, and the first verdict also by a line elsewhere in the
    log.
    """
    standing = [
        noted
        for log in aftermath.logs
        for noted in log.of(Noted)
        if not (noted.known.fallback and _is_in_a_traceback(noted, log))
    ]
    if not verdicts:
        proofs = [noted for noted in standing if _proves_failure(noted, aftermath)]
        if not proofs:
            return []
        first = _best(proofs)
        if first.known.role == "consequence":
            first = _best(
                [first, *(noted for noted in standing if _explains(noted, first.message))]
            )
        return [_explained(DeathVerdict(Kind.EXCEPTION, DeathCause.KNOWN, first), first)]
    return [
        _explained(verdict, noted)
        if (noted := _entry_for(verdict, () if at else standing))
        else verdict
        for at, verdict in enumerate(verdicts)
    ]


def _is_in_a_traceback(noted: Noted, log: Log) -> bool:
    """Whether the line is part of a traceback. If so, the rules for tracebacks have judged it."""
    return any(isinstance(s, Raised) and s.end == noted.line for s in log.signs[-512:])


def _proves_failure(noted: Noted, aftermath: Aftermath) -> bool:
    if noted.known.alone == "always":
        return True
    excused = aftermath.cancelled and not aftermath.came_before_the_cancellation(noted)
    return noted.known.alone == "last" and not noted.quiet and not excused


def _best(candidates: Sequence[Noted]) -> Noted:
    return min(candidates, key=lambda noted: _PREFERRED[noted.known.role])


def _entry_for(verdict: DeathVerdict, standing: Sequence[Noted]) -> Noted | None:
    if verdict.kind in _PROVED or (
        verdict.hang and verdict.hang.job.evidence.medium != "logs" and verdict.hang.blamed
    ):
        return None
    lead = verdict.fate.failure if verdict.fate else next(iter(verdict.failures), None)
    own = _own_entry(lead, standing) if lead else None
    if own is not None and own.known.role == "cause":
        said = f"{lead and lead.error}: {lead and lead.message}"
        deeper = (n for n in standing if n.known is not own.known and _explains(n, said))
        return next((n for n in deeper if n.known.role == "cause" and n.line < own.line), own)
    vague = _is_vague(verdict, lead) or (own is not None and own.known.role == "consequence")
    said = f"{lead.error}: {lead.message}" if lead else "NCCL" * bool(verdict.hang)
    candidates = [
        noted for noted in standing if _explains(noted, said) or (vague and _could_end_a_job(noted))
    ]
    if verdict.cause is DeathCause.ENDED_BY_SLURM:
        # A job does not get over a broken transfer or GPU, and may hang until its time is up.
        candidates += (n for n in standing if n.known.kind in _LASTING and _could_end_a_job(n))
    if verdict.hang is not None or verdict.cause is DeathCause.NOT_ALL_JOINED:
        # A timeout says more than a stray warning does, so only a known cause may override it.
        candidates = [noted for noted in candidates if noted.known.role == "cause"]
    if lead is not None and "Last error" in lead.message:
        candidates = [noted for noted in candidates if noted.known.role != "hint"]
    return _best(found) if (found := [*([own] if own else []), *candidates]) else None


def _could_end_a_job(noted: Noted) -> bool:
    entry = noted.known
    grave = entry.alone != "never" or (entry.role == "cause" and entry.explains is not None)
    return grave and entry.role != "wait" and (entry.alone == "always" or not noted.quiet)


def _own_entry(failure: Failure, standing: Sequence[Noted]) -> Noted | None:
    """The table's entry for the error's message, or for a line of detail that follows it."""
    sign = failure.sign
    end = sign.end if isinstance(sign, Raised) else sign.line
    if failure.message and (found := recognise(f"{failure.error}: {failure.message}")):
        own = Noted(known=found[0], facts=found[1], file=sign.file, line=end, own=True)
        return None if own.known.fallback else own
    for noted in standing if failure.raised else ():
        if (noted.file, noted.speaker) == (
            sign.file,
            sign.speaker,
        ) and 0 < noted.line - end <= _DETAILS:
            return (
                replace(noted, own=True)
                if noted.known.role == "cause" and not noted.known.fallback
                else None
            )
    return None


def _explains(noted: Noted, error: str) -> bool:
    return noted.known.explains is not None and re.search(noted.known.explains, error) is not None


def _is_vague(verdict: DeathVerdict, lead: Failure | None) -> bool:
    """Whether the verdict says so little that any cause could be behind it."""
    if verdict.cause is DeathCause.FAILED_TEST or verdict.severity != "critical":
        return False
    if verdict.cause is not DeathCause.OWN_FAILURE or lead is None or lead.role != "own":
        return True
    if lead.raised or lead.oom_kill:
        return False
    code = lead.code or 0
    return code > 0 or (code < 0 and -code not in HARDWARE_SIGNALS and not lead.message)


def _explained(verdict: DeathVerdict, noted: Noted) -> DeathVerdict:
    entry = noted.known
    fate = verdict.fate if entry.role == "consequence" else None
    # Keep the kind if the signal is known, as that says more than the launcher's message does.
    kind = verdict.kind if (fate and fate.signal) or entry.kind is None else entry.kind
    if not (fate and fate.signal) and (code := int(noted.facts.get("code", 0))) < 0:
        kind = Kind.CRASH if -code in CRASH_SIGNALS else Kind.KILLED
    severity = "critical" if kind in _LASTING else verdict.severity
    verdict = replace(verdict, severity=entry.severity or severity)
    if fate and fate.failure.death and (fate.signal or fate.failure.silent):
        return verdict  # the line only repeats that a process died, and the watch saw which and how
    keeps_culprit = verdict.fate is not None and not entry.innocent
    if keeps_culprit and (noted.own or noted.rank in (None, *(f.rank for f in verdict.failures))):
        return replace(verdict, kind=kind, known=noted)
    return replace(
        verdict,
        kind=kind,
        cause=DeathCause.KNOWN,
        known=noted,
        sign=verdict.sign if noted.own else noted,
        fate=None,
        culprits=(),
        hang=None,
        leavers=(),
    )
