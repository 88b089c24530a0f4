"""Reports on one job, from all of its hosts."""

from gpuwatch import config
from gpuwatch.clusters.live import LiveJob
from gpuwatch.formats.snapshots.packing import Unpacker
from gpuwatch.model.errors import UserError
from gpuwatch.model.incidents import Incident
from gpuwatch.model.report import Job, Report
from gpuwatch.model.stacks import ProcessStack
from gpuwatch.tui.backend.feed import Feed


class ClusterFeed(Feed):
    origin, is_local = "all hosts", False

    def __init__(self, settings: config.Config, job: LiveJob) -> None:
        super().__init__(settings, config.state_directory())
        self._job, self.pause, self.patience = job, job.period / 2, 20 + 3 * job.period
        self._report: Report | None = None

    def latest(self) -> Report | None:
        self._report = self._job.report()
        return self._report

    def recent(self, limit: int) -> list[Incident]:
        return list(self._report.incidents[:limit]) if self._report else []

    def find(self, identifier: str) -> Incident:
        for incident in self._report.incidents if self._report else ():
            if incident.id == identifier:
                return incident
        raise UserError("that incident is no longer kept")

    def acknowledge(self, identifier: str) -> Incident:
        raise UserError("this view stores nothing. Acknowledge it on its host")

    def stacks(self, pid: int, job: Job | None, report: Report) -> tuple[ProcessStack, ...]:
        """The stacks that the hosts last sent. The hosts take stacks only of quiet ranks."""
        found: list[ProcessStack] = []
        for snapshot in self._job.snapshots:
            unpacker = Unpacker(snapshot)
            ranks = (rank for part in snapshot.jobs for rank in (*part.ranks, *part.parents))
            found += (stack for rank in ranks for stack in unpacker.stacks(rank))
        if not found:
            raise UserError("the hosts send stacks only of ranks that have stopped making calls")
        return tuple(found)

    def close(self) -> None:
        self._job.close()
