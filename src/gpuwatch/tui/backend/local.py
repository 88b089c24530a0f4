"""Reports from an engine in this process."""

import contextlib
import threading
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from gpuwatch.config import Config
from gpuwatch.engine.loop import Engine
from gpuwatch.incidents.store import Store
from gpuwatch.model.incidents import Incident
from gpuwatch.model.report import Job, Report
from gpuwatch.model.stacks import ProcessStack
from gpuwatch.service.watch import Watch
from gpuwatch.stress.schedule import Schedule
from gpuwatch.tui.backend.feed import DaemonFeed, Feed
from gpuwatch.tui.backend.threads import in_background

_CLOSE_DEADLINE = 10.0


class LocalFeed(Feed):
    origin = "no daemon"

    def __init__(self, settings: Config, state: Path, **engine_options: Any) -> None:
        super().__init__(settings, state)
        # The schedule is kept here rather than in the watch, so that the user can stop it.
        unscheduled = replace(settings, stress=replace(settings.stress, enabled=False))
        self.engine = Engine(unscheduled, state, **engine_options)
        self._schedule = Schedule(self.engine.trials, settings, repeat=True)
        self._schedule_due = settings.stress.enabled
        self._watch = Watch(self.engine)
        self._thread = threading.Thread(target=self._watch.run, name="engine", daemon=True)
        self._thread.start()

    def latest(self) -> Report | None:
        report = self._watch.report
        knows_idle_gpus = report is not None and not self.engine.view.driver_starting
        if knows_idle_gpus and self._schedule_due:
            self._schedule_due = False
            self._schedule.start()
        return report

    def acknowledge(self, identifier: str) -> Incident:
        incident = super().acknowledge(identifier)
        self.engine.wake()
        return incident

    def stacks(self, pid: int, job: Job | None, report: Report) -> tuple[ProcessStack, ...]:
        """Takes the stacks through the engine, if it is watching the job.

        The engine may be tracing the job, and then nothing else can pause the job's threads.
        """
        watched = (state for state in self.engine.view.jobs if job and state.id == job.id)
        state = next(watched, None)
        return (state and self.engine.stacks(state)) or super().stacks(pid, job, report)

    def stop_schedule(self) -> None:
        self._schedule_due = False
        self._schedule.stop()

    def close(self) -> None:
        LocalFeed.stop_schedule(self)
        self._watch.stop()
        self._thread.join(_CLOSE_DEADLINE)


class JoiningFeed(LocalFeed):
    """Watches by itself until a daemon starts, and shows the daemon's reports from then on."""

    def __init__(self, settings: Config, state: Path, **engine_options: Any) -> None:
        super().__init__(settings, state, **engine_options)
        self._daemon, self._joined = DaemonFeed(settings, state), False
        self._answer = in_background(self._daemon.latest)

    def latest(self) -> Report | None:
        # The daemon is asked in the background, so that a hung daemon can't delay a report.
        if not self._joined and self._answer.done():
            if self._answer.exception() is None:
                self._joined, self.origin = True, self._daemon.origin
                in_background(self.close)
            else:
                self._answer = in_background(self._daemon.latest)
        return self._daemon.latest() if self._joined else super().latest()

    def stacks(self, pid: int, job: Job | None, report: Report) -> tuple[ProcessStack, ...]:
        return (self._daemon.stacks if self._joined else super().stacks)(pid, job, report)

    def stop_schedule(self) -> None:
        if self._joined:
            self._daemon.stop_schedule()
        super().stop_schedule()


class PrivateFeed(LocalFeed):
    """Sees only the processes that it is told to follow, and only the store in `state`."""

    origin = "demo"

    def __init__(self, settings: Config, state: Path) -> None:
        super().__init__(settings, state, only_followed=True)
        self._ranked: dict[str, Job] = {}

    def latest(self) -> Report | None:
        """The newest report, with each failed job shown as it was when it last had ranks.

        Once the ranks have died, the engine lists only the job's launcher.
        """
        if (report := super().latest()) is None:
            return None
        self._ranked |= {job.name: job for job in report.jobs if job.world_size}
        jobs = (
            replace(self._ranked[job.name], seconds_since_progress=None)
            if job.state == "failed" and not job.world_size and job.name in self._ranked
            else job
            for job in report.jobs
        )
        return replace(report, jobs=tuple(jobs))

    def _store(self) -> contextlib.closing[Store]:
        return contextlib.closing(Store(self.state))

    def recent(self, limit: int) -> list[Incident]:
        with self._store() as store:
            return store.recent(limit)

    def find(self, identifier: str) -> Incident:
        with self._store() as store:
            return store.find(identifier)

    def acknowledge(self, identifier: str) -> Incident:
        with self._store() as store:
            return store.acknowledge(identifier)
