"""What the pages show: the latest report, and what the UI remembers beside it."""

from collections import defaultdict

from gpuwatch.model.gpus import Gpu, GpuProcess
from gpuwatch.model.history import History
from gpuwatch.model.incidents import Incident
from gpuwatch.model.report import Job, Report
from gpuwatch.present.blame import is_marked

_JOB_ORDER = ("hung", "mismatched", "failed", "slow", "suspended", "running", "idle", "ended")


class Scene:
    def __init__(self, report: Report, history: History) -> None:
        self.report, self.history = report, history
        history.add(report)
        self.open = [incident for incident in report.incidents if incident.resolved_at is None]
        self._by_job = {incident.job: incident for incident in reversed(self.open)}
        self.jobs = sorted(report.jobs, key=self._urgency)
        self.on_gpus: dict[int | None, list[tuple[Gpu, GpuProcess]]] = defaultdict(list)
        for gpu in report.gpus:
            for process in gpu.processes or ():
                self.on_gpus[process.pid].append((gpu, process))

    def _urgency(self, job: Job) -> tuple[int, int]:
        incident = self.incident_of(job)
        state = _JOB_ORDER.index(job.state) if job.state in _JOB_ORDER else 0
        return self.open.index(incident) if incident else len(self.open), state

    def name_of(self, job: Job) -> str:
        """The job's name, followed by a pid if another job has the same name."""
        shared = sum(other.name == job.name for other in self.jobs) > 1
        return f"{job.name[:30]} {job.ranks[0].pid}" if shared and job.ranks else job.name[:30]

    def incident_of(self, job: Job) -> Incident | None:
        return self._by_job.get(job.id)

    def culprits(self, job: Job) -> set[int | None]:
        """The pids of the job's ranks that its open incident blames."""
        incident = self.incident_of(job)
        return {row.pid for row in job.ranks if incident and is_marked(row, incident.culprits)}

    def job(self, identifier: str | None) -> Job | None:
        return next((job for job in self.jobs if job.id == identifier), None)

    def job_of(self, pid: int) -> Job | None:
        return next((job for job in self.jobs if any(row.pid == pid for row in job.ranks)), None)

    @property
    def no_jobs(self) -> str:
        """The message to show in place of an empty list of jobs.

        A daemon leaves out other users' jobs, so the message allows for jobs that can't be seen.
        """
        blind = any(source.blind and source.name == "jobs" for source in self.report.sources)
        hidden = any(process.job for uses in self.on_gpus.values() for _, process in uses)
        return f"No job {'that you can see ' * (blind or hidden)}is running."
