"""Runs the workloads that the user starts, as `gpuwatch stress` would."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from gpuwatch.config import Config
from gpuwatch.model.incidents import Incident
from gpuwatch.model.machine import MachineState
from gpuwatch.model.report import Report, wall_time
from gpuwatch.model.runs import Run
from gpuwatch.stress import catalogue
from gpuwatch.tui.backend.threads import in_background

_CLOSE_DEADLINE = 20.0


class Order(NamedTuple):
    trials: int | None = 20  # None: until stopped
    device: str | None = None  # None: the idle GPUs, or the CPU if there is no GPU
    provoke: bool = False


def workloads(settings: Config) -> dict[str, str]:
    """The description of each available workload, by name."""
    return {name: w.description for name, w in catalogue.available(settings.stress).items()}


class Bench:
    """Runs workloads in the background, and holds their results.

    `runs` and `incidents` are replaced and never changed in place, so any thread may read them.
    """

    def __init__(self, settings: Config, state: Path, changed: Callable[[], object]) -> None:
        self._settings = settings
        self._state, self._changed = state, changed
        self._stop = threading.Event()
        self._work: Future[None] | None = None
        # The workloads that were asked for, until all have ended.
        self.ordered: tuple[str, ...] = ()
        self.runs: dict[str, Run] = {}
        self._replaced: dict[str, Run | None] = {}
        self.incidents: dict[str, Incident] = {}

    @property
    def stopping(self) -> bool:
        return bool(self.ordered) and self._stop.is_set()

    def start(self, names: Sequence[str], order: Order) -> Future[None]:
        self._stop.clear()
        self.ordered = tuple(names)
        self._replaced = {name: run for name, run in self._replaced.items() if name not in names}
        self.runs = {name: run for name, run in self.runs.items() if name not in names}
        self._work = in_background(lambda: self._run(names, order))
        return self._work

    def latest_runs(self, report: Report) -> dict[str, Run]:
        """The run to show for each workload.

        A run that the user started is shown in place of the scheduled run, until the schedule has a
        newer run.
        """
        scheduled = {run.workload: run for run in report.runs}
        for name in self.runs:
            if name in self.ordered or name not in self._replaced:
                self._replaced[name] = scheduled.get(name)
        own = {n: run for n, run in self.runs.items() if scheduled.get(n) == self._replaced.get(n)}
        return scheduled | own

    def stop(self) -> None:
        self._stop.set()

    def close(self) -> None:
        self.stop()
        if self._work is not None:
            with contextlib.suppress(TimeoutError):
                self._work.exception(_CLOSE_DEADLINE)

    def _run(self, names: Sequence[str], order: Order) -> None:
        try:
            self._watch_session(names, order)
        finally:
            self._stop.set()
            now = wall_time()
            self.incidents = {
                key: replace(incident, resolved_at=incident.resolved_at or now)
                for key, incident in self.incidents.items()
            }
            self.runs = {name: replace(run, running=False) for name, run in self.runs.items()}
            self.ordered = ()
            self._changed()

    def _watch_session(self, names: Sequence[str], order: Order) -> None:
        # Imported late: a viewer that is attached to a daemon seldom needs an engine.
        from gpuwatch.engine.workloads import run_workloads
        from gpuwatch.stress import devices
        from gpuwatch.stress.runner import Options

        def choose(state: MachineState) -> devices.Devices:
            if order.device is not None:
                return devices.chosen(order.device, state.gpus)
            return devices.idle(state, stress.exclusive_gpus)

        settings, stress = self._settings, self._settings.stress
        chosen = catalogue.select(names, stress)
        options = Options(order.trials, stress.timeout, provoke=order.provoke)
        self._show(
            run_workloads(settings, self._state, chosen, choose, options, self._stop, self._show)
        )

    def _show(self, report: Report) -> None:
        self.incidents = self.incidents | {incident.id: incident for incident in report.incidents}
        self.runs = self.runs | {run.workload: run for run in report.runs}
        self._changed()
