"""Diagnoses what jobs left in logs and dumps, with one finding for each cause."""

import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuwatch.diagnosis.deaths.aftermath import Aftermath
from gpuwatch.diagnosis.deaths.causes import diagnose_deaths
from gpuwatch.diagnosis.deaths.doubts import unexplained
from gpuwatch.diagnosis.hangs.recorded import diagnose_dumps
from gpuwatch.diagnosis.machine.bearing import likely_cause
from gpuwatch.diagnosis.machine.hardware import judge_events
from gpuwatch.diagnosis.story.life import Life
from gpuwatch.diagnosis.story.outcome import Outcome, outcome_of
from gpuwatch.diagnosis.story.runs import Run, runs_of
from gpuwatch.diagnosis.wording.deaths import death_finding
from gpuwatch.diagnosis.wording.hangs import hang_finding
from gpuwatch.diagnosis.wording.machine import caused_by, machine_finding
from gpuwatch.diagnosis.wording.outcomes import OUTCOMES, progress_of
from gpuwatch.model.deaths import DeathCause, DeathVerdict
from gpuwatch.model.hangs import HangVerdict, NoVerdict
from gpuwatch.model.incidents import SEVERITY_ORDER, Finding
from gpuwatch.model.jobs import JobState
from gpuwatch.model.kinds import Kind
from gpuwatch.model.logs import GpuError, Log, Suspect
from gpuwatch.model.messages import gist

_WAITING = (Kind.COLLECTIVE_TIMEOUT, Kind.COLLECTIVE_MISMATCH, Kind.HANG, Kind.STARTUP_HANG)
_EARLIER_RUNS = 10


class LoggedJob(NamedTuple):
    logs: Sequence[Log]
    name: str | None = None


class Told(NamedTuple):
    """What one job's logs show: how its last run ended, and a summary of its earlier runs."""

    job: LoggedJob
    name: str
    world_size: int | None
    finding: Finding | None  # the root cause, if its last run failed
    outcome: Outcome
    # Unexplained errors that keep the job from being called healthy. Empty if there is a finding.
    doubts: list[Suspect]
    progress: str | None
    earlier_runs: list[str]


class Diagnosis(NamedTuple):
    findings: list[Finding]  # a finding's `likely_cause` is the key of another in this list
    dumps: list[HangVerdict | NoVerdict]  # for each dumped job
    jobs: list[Told]
    counts: Counter[str]  # by a finding's key, how many jobs have it


def diagnose_files(logged: Sequence[LoggedJob], dumped: Sequence[JobState] = ()) -> Diagnosis:
    """Diagnoses the logged and the dumped jobs together.

    A GPU's critical faults come first among the findings, before the failures that they may have
    caused.
    """
    runs = [[runs_of(log) for log in job.logs] for job in logged]
    aftermaths = [
        Aftermath([each[-1].log for each in own], job.name)
        for job, own in zip(logged, runs, strict=True)
    ]
    verdicts = list(map(diagnose_deaths, aftermaths))
    # Logs are matched with dumps only if exactly one logged job failed and one job was dumped.
    failed = [own for own in verdicts if own]
    lead = failed[0][0] if len(failed) == len(dumped) == 1 else None
    timed_out = lead is not None and lead.kind is Kind.COLLECTIVE_TIMEOUT
    outcomes = [diagnose_dumps(job, timed_out=timed_out) for job in dumped]
    hangs = [outcome for outcome in outcomes if isinstance(outcome, HangVerdict)]
    if lead and hangs and (joined := _joined(lead, hangs[0])):
        failed[0][0], hangs = joined, []
    by_key: dict[str, Finding] = {}
    counts, jobs = Counter[str](), []
    for job, own_runs, aftermath, own in zip(logged, runs, aftermaths, verdicts, strict=True):
        progress = progress_of(aftermath.logs)
        found = [death_finding(each, aftermath, root=not n) for n, each in enumerate(own)]
        counts.update({finding.key for finding in found})
        for finding in found:
            by_key.setdefault(finding.key, replace(finding, progress=progress))
        jobs.append(_told(job, own_runs, aftermath, next(iter(found), None), progress))
    faults = _gpu_faults(log for job in logged for log in job.logs)
    grave = [fault for fault in faults if fault.severity == "critical"]
    failures = [_after(each, grave) for each in (*by_key.values(), *map(hang_finding, hangs))]
    return Diagnosis([*grave, *failures, *faults[len(grave) :]], outcomes, jobs, counts)


def _told(
    job: LoggedJob,
    runs: Sequence[Sequence[Run]],
    aftermath: Aftermath,
    finding: Finding | None,
    progress: str | None,
) -> Told:
    doubts = [] if finding else unexplained(aftermath)
    longest = max(runs, key=len)[-_EARLIER_RUNS - 1 :]
    earlier = []
    for run, following in itertools.pairwise(longest):
        file = f" of {os.path.basename(run.log.name)}" if len(runs) > 1 else ""
        lines = f"lines {run.log.first_line}-{run.log.lines}{file}"
        before = Aftermath([run.log], lines)
        verdict = next(iter(diagnose_deaths(before)), None)
        unsure = [] if verdict else unexplained(before)
        if verdict:
            said, line = death_finding(verdict, before).summary, verdict.sign.line
        elif unsure:
            said, line = f"{lines}: {gist(unsure[-1].text)}", unsure[-1].line
        else:
            outcome = outcome_of(before.logs, cancelled=before.cancelled)
            said, line = f"{lines}: {OUTCOMES[outcome]}", 0
        earlier.append(said)
        # If a run failed and only later work suggests that a new run began, the two may be commands
        # of one script. The failure then keeps the job from being called healthy.
        broke_off = line and following.guessed and Life(run.log).went_on(0)
        if broke_off and following is longest[-1] and not finding:
            text = f"{said}. The job went on to other work"
            doubts.append(Suspect(gravity=3, text=text, file=run.log.name, line=line))
    name = aftermath.name or os.path.basename(job.logs[0].name)
    ended = outcome_of(aftermath.logs, cancelled=aftermath.cancelled)
    return Told(job, name, aftermath.world_size, finding, ended, doubts, progress, earlier)


def _joined(told: DeathVerdict, dumped: HangVerdict) -> DeathVerdict | None:
    """Merges the verdict from a log with that from the dumps. None if they show separate causes.

    A log shows how a rank died, and the dumps show which rank the others waited for.
    """
    died = told.hang.blamed if told.hang else {fate.failure.rank for fate in told.culprits}
    follows = dumped.kind in (Kind.STALLED_RANK, Kind.HANG, Kind.COLLECTIVE_TIMEOUT)
    # A cause such as the network's or the disk's has no culprit, yet it explains the ranks' waits.
    caused = told.known is not None and told.known.known.role == "cause"
    if (caused or told.cause is DeathCause.ENDED_BY_SLURM) and told.kind not in _WAITING:
        # If the dumps blame a rank that is not among the log's failures, both are reported.
        explained = dumped.blamed <= {failure.rank for failure in told.failures}
        return told if follows and explained and told.severity == "critical" else None
    if told.kind in _WAITING or (not died and told.cause is not DeathCause.FAILED_TEST):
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
