"""Follows a job on many hosts. Its incidents keep their ids, and end only on evidence."""

import threading
import time

from msgspec.structs import replace

from gpuwatch.clusters.cluster import Cluster, JobEndedError
from gpuwatch.clusters.gathering import Gathering
from gpuwatch.clusters.verdict import members_of, report_on
from gpuwatch.config import Config
from gpuwatch.formats.snapshots.schema import Snapshot
from gpuwatch.model.errors import UserError
from gpuwatch.model.incidents import Ending, Incident
from gpuwatch.model.report import Report, Source, status_of, wall_time, worst_first

_FEW = 32  # in a job with more hosts or pods than this, each sends less often
_LOOK_AGAIN = 10.0  # seconds between questions to the scheduler
_STARTING = 15.0  # seconds for which the first view waits for hosts that are missing
_KEPT = 100  # how many resolved incidents are kept


class LiveJob:
    """Follows a job on a cluster. The constructor raises UserError if the job can't be found."""

    def __init__(self, cluster: Cluster, settings: Config) -> None:
        self.cluster, self._settings = cluster, settings
        size = len(members_of(cluster.look((), None)))
        self.period = settings.watch.interval * (1 if size <= _FEW else 3)
        self._flags = f"--stall-after={settings.watch.stall_after:f}", f"--every={self.period:f}"
        self._layout = cluster.look(self._flags, None)
        self._gathering = Gathering(cluster.environment)
        self._gathering.start(self._layout.senders)
        self._began, self._stop = time.monotonic(), threading.Event()
        self._over: str | None = None  # why the scheduler has no such job any more
        self._last: Report | None = None
        self._incidents: dict[str, Incident] = {}  # by id
        self.snapshots: list[Snapshot] = []
        threading.Thread(target=self._keep_looking, daemon=True).start()

    def _keep_looking(self) -> None:
        """Keeps asking the scheduler where the job is, and starts the senders that are missing.

        Pods come and go, and a sender may drop out.
        """
        while not self._stop.wait(1.0):
            self._gathering.wait(0 if self._over else _LOOK_AGAIN)
            try:
                self._layout, self._over = self.cluster.look(self._flags, None), None
                self._gathering.start(self._layout.senders)
            except JobEndedError as error:
                self._over = str(error)
            except UserError:
                pass  # if this error matters, it will show as hosts that send nothing
            self._stop.wait(_LOOK_AGAIN if self._over else 2.0)

    def report(self) -> Report | None:
        """A Report on the whole job, or None while the first snapshots are on their way."""
        layout = self._layout
        self.snapshots, heard = self._gathering.latest(3 * self.period + 4)
        complaints = self._gathering.complaints
        silent = {name: complaints.get(name, "") for name in members_of(layout) - heard}
        starting = time.monotonic() - self._began < _STARTING and not all(silent.values())
        if self._last is None and starting:
            return None
        if self._over and self._last is not None:
            ended = (
                replace(job, state="ended", collectives_per_second=None) for job in self._last.jobs
            )
            sources = (Source("jobs", "absent", self._over, "This is how it was last seen."),)
            report = replace(self._last, jobs=tuple(ended), sources=sources, incidents=())
        else:
            report = report_on(self.cluster, layout, self.snapshots, silent, self._settings)
            if not report.jobs and self._last is not None:
                unseen = (replace(job, state="unknown") for job in self._last.jobs)
                report = replace(report, jobs=tuple(unseen))
        # While hosts are silent no incident is resolved, as its finding may only be out of sight.
        ending: Ending | None = "ended" if self._over else None if silent else "recovered"
        if ending == "recovered" and not any(job.state == "running" for job in report.jobs):
            ending = "ended"
        incidents = self._carry_on(report, ending)
        self._last = replace(
            report,
            host=self.cluster.title,
            time=wall_time(),
            incidents=incidents,
            status=status_of(incidents, report.sources),
        )
        return self._last

    def _carry_on(self, report: Report, ending: Ending | None) -> tuple[Incident, ...]:
        opened = {each.key: each for each in self._incidents.values() if each.resolved_at is None}
        for incident in report.incidents:
            if known := opened.pop(incident.key, None):
                incident = replace(incident, id=known.id, opened_at=known.opened_at)
            self._incidents[incident.id] = incident
        for gone in opened.values() if ending else ():
            # The failure that ended the job stays open after the job has gone.
            if not (gone.event and self._over):
                self._incidents[gone.id] = replace(gone, resolved_at=wall_time(), ending=ending)
        for old in [each for each in self._incidents.values() if each.resolved_at][:-_KEPT]:
            del self._incidents[old.id]
        return worst_first(self._incidents.values())

    def close(self) -> None:
        self._stop.set()
        self._gathering.close()
