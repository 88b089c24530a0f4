"""Looks closer at sampled jobs, diagnoses them, and adds their stacks."""

import logging
import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from gpuwatch.capture.collector import Collector, job_stacks
from gpuwatch.capture.gpu_waits import GpuWaits
from gpuwatch.capture.supervision import Supervision
from gpuwatch.config import WatchConfig
from gpuwatch.diagnosis.deaths.observed import ending_of, unsettled
from gpuwatch.diagnosis.hangs.chains import may_wake
from gpuwatch.diagnosis.jobs import JobDiagnosis
from gpuwatch.diagnosis.overview import overview
from gpuwatch.diagnosis.wording.pods import with_pods
from gpuwatch.engine.devices import RankDevices
from gpuwatch.engine.diagnosed import REPORT_IT, Diagnosed
from gpuwatch.engine.pace import PaceWatch
from gpuwatch.engine.patience import is_undersampled, needs_a_look, undecided_waits
from gpuwatch.engine.usage import UsageWatch
from gpuwatch.model.incidents import Finding
from gpuwatch.model.jobs import JobState
from gpuwatch.model.kinds import Kind
from gpuwatch.model.machine import MachineState
from gpuwatch.model.report import Job, Source
from gpuwatch.model.stacks import ProcessStack
from gpuwatch.sensors.blocking.inspector import Inspector
from gpuwatch.sensors.jobs.tracker import JobTracker

log = logging.getLogger(__name__)
# The kinds that are disproved when a job is seen to run. A mismatch is not among them, as it has
# already spoilt the job's results.
_WAITS = set(Kind) - {Kind.STRAGGLER, Kind.COLLECTIVE_MISMATCH}


class Examiner:
    def __init__(
        self,
        tracker: JobTracker,
        config: WatchConfig,
        wake: Callable[[], None],
        *,
        tracer: Callable[[JobState], Supervision | None],
        is_trial: Callable[[JobState], bool],
        brisk: bool,
    ) -> None:
        self._tracker, self._config = tracker, config
        self._tracer, self._is_trial, self._brisk = tracer, is_trial, brisk
        self._diagnosis = JobDiagnosis(config.for_hangs)
        self._collector, self._gpu_waits = Collector(wake), GpuWaits(wake)
        self._inspector, self._devices = Inspector(), RankDevices()
        self._paces = PaceWatch(tracker.target, brisk=brisk)
        self._usage = UsageWatch(tracker.target)
        self._jobs: Sequence[JobState] = ()
        self._sampled_at = 0.0
        self.undiagnosed: dict[str, Source] = {}  # by job

    def configure(self, config: WatchConfig) -> None:
        self._config, self._diagnosis.settings = config, config.for_hangs

    def look_into(
        self, jobs: Sequence[JobState], began: float, *, thawed: bool
    ) -> tuple[Sequence[JobState], float]:
        """Adds to the sampled jobs what their quiet ranks are waiting for.

        Returns the jobs and the present time. `began` is when the sampling began, and `thawed` says
        that gpuwatch itself has just been suspended.
        """
        jobs = self._gpu_waits.annotate(jobs, began)
        self._inspector.keep(jobs)
        self._jobs = [self._inspected(job, self._quiet_ranks(job)) for job in jobs]
        self._sampled_at = time.monotonic()
        if thawed:
            self._diagnosis.thaw(self._sampled_at)
        return self._jobs, self._sampled_at

    def _inspected(self, job: JobState, pids: set[int]) -> JobState:
        return self._inspector.annotate(job, pids, lambda: self._tracker.output_of(job.id))

    def _quiet_ranks(self, job: JobState) -> set[int]:
        if job.solo and any(not j.solo and j.root == job.root for j in self._jobs):
            return set()
        now, stall_after = time.monotonic(), self._config.stall_after
        return {rank.pid for rank in job.processes if needs_a_look(rank, now, stall_after)}

    def _findings(self, job: JobState) -> tuple[JobState, list[Finding]]:
        """The job's findings, and the state that they were drawn from.

        If the job turns out to be stuck, all its processes are inspected at once, and it is
        diagnosed again.
        """
        findings = self._diagnosis.diagnose(job, self._sampled_at)
        if not findings or any(f.event or f.severity == "info" for f in findings):
            return job, findings
        job = self._inspected(job, {each.pid for each in job.processes})
        if findings[0].kind is Kind.COLLECTIVE_MISMATCH:
            job = self._tracker.with_output(job)
        return job, self._diagnosis.diagnose(job, self._sampled_at)

    def diagnose(self, jobs: Sequence[JobState], machine: MachineState) -> list[Diagnosed]:
        """Diagnoses the jobs of the last sample. An error in one job does not affect the others."""
        self._jobs = self._devices.annotate(jobs, machine, self._sampled_at)
        found, known, self.undiagnosed = {}, self.undiagnosed, {}
        for job in self._diagnosis.begin(self._jobs):
            try:
                job = self._diagnosis.with_habits(job, self._sampled_at)
                found[job.id] = self._diagnose(job)
            except Exception as error:
                if job.id not in known:
                    log.exception("can't diagnose job %s", job.id)
                # Every user can see the sources, so this text must not describe the job.
                detail = f"job {job.id} can't be diagnosed ({type(error).__name__})"
                self.undiagnosed[job.id] = Source("jobs", "failed", detail, REPORT_IT)
                listed = Job(job.id, job.name, job.command, job.user, job.world_size, "unknown", ())
                found[job.id] = self._as_diagnosed(
                    job, self._diagnosis.standing_alert(job), True, listed
                )
        self._paces.keep(found)
        self._usage.keep(found)
        self._collector.keep({_capture_key(f) for each in found.values() for f in each.findings})
        return [found[job.id] for job in self._jobs]

    def _diagnose(self, job: JobState) -> Diagnosed:
        now, findings = self._sampled_at, []
        settled = not unsettled(job, now)
        job, found = self._findings(job)
        for finding in found:
            if not finding.event:
                patient = finding.severity == "info" or (job.solo and may_wake(job))
                if self._is_trial(job) and patient:
                    continue  # a trial with no ranks may be quiet until its timeout
                # A job that is only slow is healthy, and is not paused even briefly.
                pause = self._config.trace and finding.severity != "info"
                taken = self._collector.get(
                    _capture_key(finding), job, self._tracer(job), pause=pause
                )
                finding = replace(finding, stacks=taken or finding.stacks)
                settled &= taken is not None
            findings.append(finding)
        findings = [_of_job(finding, job) for finding in findings]
        listed = overview(
            job,
            next(reversed(findings), None),
            now,
            self._diagnosis.settings,
            self._diagnosis.waits(job),
        )
        ruled_out = _WAITS if self._diagnosis.is_seen_to_run(job, now) else set()
        calm = job.bare and all(r.activity for r in job.live) and not undecided_waits(job)
        calm &= not any(each.growing for rank in job.live for each in rank.memory)
        placed = self._as_diagnosed(job, findings, settled, listed)
        placed = placed._replace(ruled_out=ruled_out, unhurried=calm)
        return placed if placed.listed is None else self._with_pace(placed, listed)

    def _with_pace(self, placed: Diagnosed, listed: Job) -> Diagnosed:
        job, now, straggler = placed.job, self._sampled_at, None
        if not (job.solo or job.bare):
            pace, straggler = self._paces.follow(job, now, self._config)
            listed = replace(listed, step_seconds=pace.step_seconds, pace=pace)
            if pace.step_seconds is not None and not pace.pending:
                placed = placed._replace(ruled_out={*placed.ruled_out, Kind.STRAGGLER})
        listed, underused = self._usage.follow(job, listed, now, self._config.stall_after)
        worse = any(finding.severity != "info" for finding in placed.findings)
        loss = None if worse or job.was_idle or listed.state == "idle" else straggler or underused
        return placed._replace(listed=listed, loss=loss and _of_job(loss, job))

    def _as_diagnosed(
        self, job: JobState, findings: Sequence[Finding], settled: bool, listed: Job
    ) -> Diagnosed:
        launcher = job.solo and any(not j.solo and j.root == job.root for j in self._jobs)
        trial = self._is_trial(job)
        shown = None if trial or launcher else listed
        placed = Diagnosed(job, findings, settled, shown, trial, ending=ending_of(job))
        if not self._brisk:
            return placed
        sparse = is_undersampled(job, self._sampled_at, self._config.stall_after)
        return placed._replace(undecided=undecided_waits(job), undersampled=sparse)

    def stacks(self, job: JobState) -> tuple[ProcessStack, ...]:
        return job_stacks(job, self._tracer(job), pause=self._config.trace)

    def close(self) -> None:
        self._paces.keep(())
        self._usage.keep(())


def _of_job(finding: Finding, job: JobState) -> Finding:
    meeting = job.origin.meeting(job.world_size)
    finding = with_pods(finding, job)
    return replace(finding, command=job.command or None, directory=job.directory, meeting=meeting)


def _capture_key(finding: Finding) -> tuple[object, ...]:
    """A key that changes when stacks should be taken again: with a new verdict or a new rank."""
    ranks = sum(row.rank is not None for row in finding.ranks)
    return finding.key, finding.kind, tuple(culprit.pid for culprit in finding.culprits), ranks
