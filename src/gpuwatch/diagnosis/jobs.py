"""Diagnoses the watched jobs once a tick, so that one cause makes one finding."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuwatch.diagnosis.deaths import observed
from gpuwatch.diagnosis.deaths.aftermath import Aftermath
from gpuwatch.diagnosis.deaths.causes import diagnose_deaths
from gpuwatch.diagnosis.deaths.commands import command_failures
from gpuwatch.diagnosis.hangs import activity, requests
from gpuwatch.diagnosis.hangs.sampled import HangHistory, diagnose_hang, has_run, may_have_recovered
from gpuwatch.diagnosis.wording.deaths import death_finding
from gpuwatch.diagnosis.wording.hangs import hang_finding
from gpuwatch.model.deaths import DeathCause, DeathVerdict
from gpuwatch.model.hangs import Certainty, HangSettings, HangVerdict, Wait
from gpuwatch.model.incidents import Finding
from gpuwatch.model.jobs import HARDWARE_SIGNALS, JobState
from gpuwatch.model.kinds import Kind

_EASING = 3.0  # seconds for which a wait must look like work before its warning is taken back


@dataclass
class _History:
    hangs: HangHistory = field(default_factory=HangHistory)
    alert: Finding | None = None  # the last hang finding of warning or worse, while it lasts
    latest: Finding | None = None  # the same, of any severity
    found_at: float = 0.0  # when a hang was last found
    before_leaving: Finding | None = None  # the alert that stood when the job began to exit
    failed: bool = False  # the job's failure has been reported, so later ones are consequences
    reported: set[int] = field(default_factory=set)
    watched_from: float = math.inf
    suspected: bool = False  # the last tick found a wait that is not known to be work


class JobDiagnosis:
    """Turns the state of each watched job into findings, remembering what earlier ticks found.

    A condition is returned on every tick that it holds; an event is returned once.
    """

    def __init__(self, settings: HangSettings) -> None:
        self.settings = settings
        self._jobs: Sequence[JobState] = ()
        self._histories: dict[str, _History] = {}
        # The pids of followed commands whose ranks have had a finding.
        self._explained: set[int] = set()

    def thaw(self, now: float) -> None:
        """Restarts the timing of waits after gpuwatch was frozen, as jobs may have been too.

        A job that already has an alert keeps its timing.
        """
        for history in self._histories.values():
            if not history.hangs.alerting:
                history.hangs.suspend(now)

    def begin(self, jobs: Sequence[JobState]) -> list[JobState]:
        """Takes a tick's jobs, and gives the order in which to diagnose them."""
        self._histories = {job.id: self._histories.get(job.id) or _History() for job in jobs}
        self._jobs = jobs
        self._explained &= {job.root for job in jobs}
        # Solo jobs go last, as a launcher's failure is a consequence of its ranks' failures.
        return sorted(jobs, key=lambda job: job.solo)

    def with_habits(self, job: JobState, now: float) -> JobState:
        """Returns the job with `was_idle` set if it has recently waited for requests.

        Call this once a tick, before the job is diagnosed.
        """
        history = self._histories[job.id]
        history.watched_from = min(history.watched_from, now)
        idle, stuck = requests.is_idle(job), history.alert is not None
        was_idle = history.hangs.habits.was_idle(
            now, self.settings.stall_after, idle=idle, stuck=stuck
        )
        return replace(job, was_idle=was_idle) if was_idle != job.was_idle else job

    def waits(self, job: JobState) -> Mapping[int, Wait]:
        """Who waits for whom in the job, as of its last diagnosis."""
        return self._histories[job.id].hangs.waits

    def is_seen_to_run(self, job: JobState, now: float) -> bool:
        """Whether this watch has evidence against a hang that an earlier watch found."""
        history = self._histories[job.id]
        return not history.suspected and has_run(job, history.watched_from, now, self.settings)

    def diagnose(self, job: JobState, now: float) -> list[Finding]:
        history = self._histories[job.id]
        history.hangs.waits = {}
        if job.solo:
            return self._followed(job, now, history)
        hung, findings = history.alert is not None, self._distributed(job, now, history)
        if job.root is not None and (history.failed or history.alert):
            self._explained.add(job.root)
        elif hung and job.live:
            self._explained.discard(job.root or 0)  # it has recovered
        return findings

    def standing_alert(self, job: JobState) -> list[Finding]:
        """The job's current alert, if any, to repeat on a tick that can't judge the job afresh."""
        history = self._histories[job.id]
        return [history.alert] if history.alert and not history.failed else []

    def _distributed(self, job: JobState, now: float, history: _History) -> list[Finding]:
        if history.failed or observed.unsettled(job, now):
            return self.standing_alert(job)
        aftermath = (
            Aftermath.of(job, deaths, now) if (deaths := observed.rank_deaths(job)) else None
        )
        failure = next(iter(diagnose_deaths(aftermath)), None) if aftermath else None
        if failure and history.alert and not _died_of_hardware_signal(failure):
            # The timeout or the kill that ends a hang is part of it, not a second incident.
            history.failed = not job.live
            ended_by_hand = not job.live and failure.kind is Kind.KILLED
            return [] if ended_by_hand else [replace(history.alert, event=not job.live)]
        hang = diagnose_hang(job, now, self.settings, history.hangs)
        mismatch = hang if hang and hang.kind is Kind.COLLECTIVE_MISMATCH else None
        if failure and aftermath:
            history.failed = True
            if mismatch and not _died_of_hardware_signal(failure):
                failure = failure.explained_by(mismatch)
            return [death_finding(failure, aftermath)]
        if not job.live:
            # A silent mismatch may first be seen in the last reading of a job that has ended.
            unseen = mismatch if history.alert is None else None
            history.failed, history.alert = bool(unseen or history.alert), None
            return [replace(hang_finding(unseen), event=True)] if unseen else []
        if not job.bare and any(rank.death and rank.death.code for rank in job.ranks):
            return self.standing_alert(job)  # a rank has failed, so the job is being taken down
        return self._hang(job, hang, now, history)

    def _hang(
        self, job: JobState, hang: HangVerdict | None, now: float, history: _History
    ) -> list[Finding]:
        history.suspected = hang is not None and hang.reasons[0].certainty is not Certainty.IS_WORK
        if hang and hang.severity == "info" and history.alert and now - history.found_at < _EASING:
            # A rank that has just started moving again looks merely slow for a moment.
            return [history.alert]
        finding = hang_finding(hang) if hang else self._unless_disproved(job, now, history)
        if self._is_at_work(job, hang, now, history):
            history.before_leaving = None
        finding = _before_an_interrupt(job, finding, now, history)
        history.latest = finding
        history.alert = finding if finding and finding.severity != "info" else None
        history.found_at = now if hang else history.found_at
        return [finding] if finding else []

    def _is_at_work(
        self, job: JobState, hang: HangVerdict | None, now: float, history: _History
    ) -> bool:
        """Whether the job has been working for longer than an interpreter takes to shut down."""
        if hang is not None:
            return not history.suspected
        calm = now - history.found_at > max(self.settings.stall_after, 2 * _EASING)
        return calm and any(activity.busy(each, now - _EASING) for each in job.live)

    def _unless_disproved(self, job: JobState, now: float, history: _History) -> Finding | None:
        """Returns the last alert, unless the job may have recovered since.

        A missed or late sample shows nothing, so a hang ends only when its job is seen to move.
        """
        stands = history.alert and not may_have_recovered(job, history.found_at, now, self.settings)
        return history.alert if stands else None

    def _followed(self, job: JobState, now: float, history: _History) -> list[Finding]:
        beneath = [other for other in self._jobs if other.root == job.root and not other.solo]
        if any(observed.unsettled(other, now) for other in (job, *beneath)):
            # The death of a helper does not end a hang, so that stands until it is judged again.
            lives = not beneath and any(each.pid == job.root for each in job.live)
            return [history.latest] if history.latest and lives else []
        findings = []
        if job.root in self._explained:
            # The ranks' deaths have been reported with their own job. Mark them here too, as under
            # srun the followed command is itself a rank.
            history.reported |= {
                rank.pid for other in beneath for rank in other.ranks if rank.death
            }
        for pid, verdict, aftermath in command_failures(job, now, history.reported):
            if _died_of_hardware_signal(verdict) or not (
                job.root in self._explained or history.alert
            ):
                findings.append(death_finding(verdict, aftermath))
            history.reported.add(pid)
        if not beneath and job.live:
            hang = diagnose_hang(job, now, self.settings, history.hangs)
            findings += self._hang(job, hang, now, history)
        return findings


def _before_an_interrupt(
    job: JobState, finding: Finding | None, now: float, history: _History
) -> Finding | None:
    """The finding, or the earlier alert if somebody has since pressed Ctrl-C on the hung job.

    Such a job often can't exit either. That follows from the hang, and must not replace its cause.
    """
    earlier = history.before_leaving
    if any(each.thrown and each.thrown.is_interrupt for each in job.processes):
        if earlier and finding and finding.severity == "critical":
            return replace(earlier, severity="critical", proved=earlier.proved or finding.proved)
        return earlier or finding
    if not any(each.call and each.call.is_exit for each in job.processes):
        if finding and finding.severity != "info":
            history.before_leaving = finding
        elif now - history.found_at > _EASING:
            history.before_leaving = None
    return finding


def _died_of_hardware_signal(verdict: DeathVerdict) -> bool:
    """Whether the process was seen to die of a hardware signal, such as SIGSEGV.

    Neither a hang nor a peer's death causes such a signal, and a launcher only repeats its child's.
    """
    if verdict.cause is not DeathCause.OWN_FAILURE or (fate := verdict.fate) is None:
        return False
    return fate.signal in HARDWARE_SIGNALS and fate.failure.death is not None
