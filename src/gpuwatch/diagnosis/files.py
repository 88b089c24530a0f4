"""Diagnoses what jobs left in logs and dumps, with one finding for each cause."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuwatch.diagnosis.deaths.aftermath import Aftermath
from gpuwatch.diagnosis.deaths.causes import diagnose_deaths
from gpuwatch.diagnosis.deaths.doubts import unexplained
from gpuwatch.diagnosis.hangs.recorded import diagnose_dumps
from gpuwatch.diagnosis.machine.bearing import likely_cause
from gpuwatch.diagnosis.machine.hardware import judge_events
from gpuwatch.diagnosis.wording.deaths import death_finding
from gpuwatch.diagnosis.wording.hangs import hang_finding
from gpuwatch.diagnosis.wording.machine import caused_by, machine_finding
from gpuwatch.model.deaths import DeathVerdict
from gpuwatch.model.hangs import HangVerdict, NoVerdict
from gpuwatch.model.incidents import SEVERITY_ORDER, Finding
from gpuwatch.model.jobs import JobState
from gpuwatch.model.kinds import Kind
from gpuwatch.model.logs import GpuError, Log, Suspect

_WAITING = (Kind.COLLECTIVE_TIMEOUT, Kind.COLLECTIVE_MISMATCH, Kind.HANG, Kind.STARTUP_HANG)


class LoggedJob(NamedTuple):
    logs: Sequence[Log]
    name: str | None = None


class Diagnosis(NamedTuple):
    findings: list[Finding]  # a `likely_cause` is another's key
    dumps: list[HangVerdict | NoVerdict]  # for each dumped job
    unexplained: list[Suspect]  # of the jobs that have no finding


def diagnose_files(logged: Sequence[LoggedJob], dumped: Sequence[JobState] = ()) -> Diagnosis:
    """A fault of a GPU itself comes before what it did to jobs."""
    aftermaths = [Aftermath(job.logs, job.name) for job in logged]
    told = [(v, each, not n) for each in aftermaths for n, v in enumerate(diagnose_deaths(each))]
    # Logs can be tied to the dumps only where there is one job to tie them to.
    lead = told[0][0] if told and len(dumped) == 1 else None
    timed_out = lead is not None and lead.kind is Kind.COLLECTIVE_TIMEOUT
    outcomes = [diagnose_dumps(job, timed_out=timed_out) for job in dumped]
    hangs = [outcome for outcome in outcomes if isinstance(outcome, HangVerdict)]
    if lead and hangs and (joined := _joined(lead, hangs[0])):
        told[0], hangs = (joined, *told[0][1:]), []
    by_key: dict[str, Finding] = {}
    for verdict, aftermath, root in told:
        finding = death_finding(verdict, aftermath, root=root)
        by_key.setdefault(finding.key, finding)
    judged = {id(aftermath) for _, aftermath, _ in told}
    doubts = [line for each in aftermaths if id(each) not in judged for line in unexplained(each)]
    faults = _gpu_faults(log for job in logged for log in job.logs)
    grave = [fault for fault in faults if fault.severity == "critical"]
    failures = [_after(each, grave) for each in (*by_key.values(), *map(hang_finding, hangs))]
    return Diagnosis([*grave, *failures, *faults[len(grave) :]], outcomes, doubts)


def _joined(told: DeathVerdict, dumped: HangVerdict) -> DeathVerdict | None:
    """A log knows how a rank died, and dumps whom the others waited for. None for two causes."""
    died = told.hang.blamed if told.hang else {fate.failure.rank for fate in told.culprits}
    follows = dumped.kind in (Kind.STALLED_RANK, Kind.HANG)
    # A cause such as the network's has no culprit, yet it explains a wait for those that it ended.
    caused = told.known is not None and told.known.known.role == "cause"
    ended = {failure.rank for failure in told.failures}
    if caused and follows and told.kind not in _WAITING and dumped.blamed <= ended:
        return told
    if told.kind in _WAITING or not died:
        knows_better = died and not dumped.blamed and dumped.reasons[0].kind is Kind.HANG
        return told if knows_better else told.explained_by(dumped)
    return told if follows and (dumped.blamed <= died or died == {None}) else None


def _after(failure: Finding, faults: Sequence[Finding]) -> Finding:
    found = likely_cause(failure, ((fault, None) for fault in faults))
    return caused_by(failure, found[0], found[0].key, sure=False) if found else failure


def _gpu_faults(logs: Iterable[Log]) -> list[Finding]:
    by_gpu: dict[str, list[GpuError]] = defaultdict(list)
    for log in logs:
        for sign in log.of(GpuError):
            by_gpu[f"gpu:{sign.host or log.name}:{sign.address}"].append(sign)
    found = []
    for key, signs in by_gpu.items():
        events = [sign.event() for sign in signs]
        if (verdict := judge_events(key, events)) and verdict.severity != "info":
            lead = signs[events.index(verdict.events[0].event)]
            finding = machine_finding(verdict, lead.host, None)
            found.append(replace(finding, evidence=f"{lead.file}:{lead.line}"))
    return sorted(found, key=lambda finding: SEVERITY_ORDER[finding.severity])
