"""What one tick saw.

Each tick makes a new View, so any thread may use a View without holding up the next tick.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence, Set
from typing import TYPE_CHECKING

from msgspec import Struct

from gpuwatch.engine.progress import job_progress
from gpuwatch.model.jobs import JobState
from gpuwatch.model.kinds import Kind
from gpuwatch.model.progress import Measures
from gpuwatch.model.report import Report
from gpuwatch.model.stacks import ProcessStack

if TYPE_CHECKING:
    from gpuwatch.formats.snapshots.schema import Snapshot

_BESIDE_A_HANG = (Kind.STRAGGLER, Kind.UNDERUSED, Kind.IDLE_GPU, Kind.MEMORY_LEAK)


class View(Struct, frozen=True):
    report: Report
    stall_after: float
    at: float = 0.0  # when the jobs were sampled, on the monotonic clock
    jobs: Sequence[JobState] = ()
    settled: bool = True  # every related death has been seen, and no stacks are still being taken
    failed: bool = False  # the last tick raised an error, so this view is from an earlier one
    driver_starting: bool = False
    expects_jobs: bool = False  # processes have come onto GPUs, and are yet to be looked at
    undecided_machine: frozenset[Hashable] = frozenset()
    undecided: Mapping[str, Set[object]] = {}  # by job, a token for each wait that could be a hang
    undersampled: frozenset[str] = frozenset()  # waiting jobs with too few samples to judge
    source_seconds: dict[str, float] = {}
    trials: dict[str, dict[str, int]] = {}  # by workload and outcome

    def undecided_waits(self, among: Collection[str] | None = None) -> set[object]:
        """A token for each wait that could turn out to be a hang, in jobs with no verdict yet."""
        opened = (i for i in self.report.incidents if not i.resolved_at)
        judged = {i.job for i in opened if i.kind not in _BESIDE_A_HANG} - self.not_yet_due()
        listed = {job.id for job in self.report.jobs if among is None or job.id in among} - judged
        waits = {token for job in listed for token in self.undecided.get(job, ())}
        return waits | {job.id for job in self.report.jobs if job.id in listed and job.pace.pending}

    def not_yet_due(self) -> set[str | None]:
        """The ids of the jobs that it is too early to judge.

        Each has a wait that could still be work, or that is still being looked into.
        """
        unknown = {job.id for job in self.jobs if any(r.awaits_gpu is None for r in job.ranks)}
        unknown |= self.undersampled
        unknown |= {job.id for job in self.report.jobs if job.pace.pending}
        patient = (i for i in self.report.incidents if i.warning_in_seconds is not None)
        return {incident.job for incident in patient if not incident.resolved_at} | unknown

    def measures(self, report: Report) -> Measures:
        """The measures of the jobs in `report`, which may be only one user's part of the Report."""
        listed = {job.id for job in report.jobs}
        jobs = {job.id: job_progress(job, self.at) for job in self.jobs if job.id in listed}
        return Measures(report, jobs, self.source_seconds, self.trials)

    def snapshot(
        self, report: Report, stacks: Mapping[str, Sequence[ProcessStack]] | None = None
    ) -> "Snapshot":
        """A snapshot of what is in `report`, which may be only one user's part of the Report."""
        from gpuwatch.engine.snapshots import take  # imported late, as `--once` does not need it

        return take(report, self.jobs, self.at, self.stall_after, stacks or {})
