"""Where the UI gets its reports and stored incidents."""

from abc import ABC, abstractmethod
from pathlib import Path

from gpuwatch import config
from gpuwatch.model.errors import UserError
from gpuwatch.model.history import Series
from gpuwatch.model.incidents import Incident
from gpuwatch.model.report import Job, Report
from gpuwatch.model.stacks import ProcessStack
from gpuwatch.service import archive
from gpuwatch.service.client import ask, fetch
from gpuwatch.service.protocol import Request
from gpuwatch.tui.backend import processes


class Feed(ABC):
    """A source of reports and incidents. Any method may block, and may raise UserError."""

    origin: str
    # The reports are of this machine, so their pids are local and workloads can be run.
    is_local = True
    pause = 0.5  # seconds between two calls of `latest`

    def __init__(self, settings: config.Config, state: Path) -> None:
        self.settings, self.state = settings, state
        self.patience = 5 + 3 * settings.watch.interval  # seconds until a report is stale

    @abstractmethod
    def latest(self) -> Report | None:
        """The newest report, or None until there is a first report."""

    def history(self) -> list[Series]:
        """The readings from before the UI was opened, for its charts."""
        return []

    def recent(self, limit: int) -> list[Incident]:
        return archive.recent(limit)

    def find(self, identifier: str) -> Incident:
        return archive.find(identifier)

    def acknowledge(self, identifier: str) -> Incident:
        return archive.acknowledge(identifier)

    def stacks(self, pid: int, job: Job | None, report: Report) -> tuple[ProcessStack, ...]:
        return processes.stacks(pid, job, report, pause=self.settings.watch.trace)

    def stop_schedule(self) -> None:
        raise UserError("that is the daemon's own round, which ends by itself")

    @abstractmethod
    def close(self) -> None: ...


class DaemonFeed(Feed):
    origin = "daemon"

    def latest(self) -> Report:
        if (report := fetch(config.socket_paths())) is None:
            raise UserError("the daemon is gone")
        return report

    def history(self) -> list[Series]:
        return ask(config.socket_paths(), Request("history"), list[Series]) or []

    def close(self) -> None:
        """There is nothing to close, as each request has a connection of its own."""
