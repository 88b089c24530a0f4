"""Keeps an engine ticking, with its stress schedule."""

import ctypes
import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from gpuwatch.config import Config
from gpuwatch.engine.loop import Engine
from gpuwatch.engine.view import View
from gpuwatch.model.errors import UserError
from gpuwatch.model.progress import Measures
from gpuwatch.model.report import Report, Source
from gpuwatch.model.text import duration
from gpuwatch.stress.schedule import Schedule

_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8
_STALE = 30.0  # seconds after which the last report is too old to serve as current
_LONGEST_PAUSE = 10.0  # between ticks, so that a long interval is not taken for a stuck loop


def _return_freed_memory() -> None:
    """Tunes glibc's malloc to give freed memory back to the system.

    Otherwise it would keep the megabytes of each copy of a job's stacks, in an arena per thread.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
        # This is the default, but unless it is set explicitly glibc raises it as blocks are freed.
        mallopt(_M_MMAP_THRESHOLD, 128 << 10)


class Watch:
    """Runs an engine and its stress schedule, and holds the latest Report for other threads.

    With `unprivileged`, workloads run without this process's capabilities.
    """

    def __init__(self, engine: Engine, *, unprivileged: bool = False) -> None:
        _return_freed_memory()
        self.engine, self._unprivileged = engine, unprivileged
        self._stop = threading.Event()
        self._schedule: Schedule | None = None
        # Whether the stress schedule has been set up. That waits for the driver, because the first
        # round needs to know which GPUs are idle.
        self._has_begun = False
        self._view = engine.view
        self.longest_pause = _LONGEST_PAUSE
        self.sources: tuple[Source, ...] = ()  # added to each report, for parts outside the engine
        self.report: Report | None = None  # replaced whole, so any thread may read it

    def run(self, ticked: Callable[[Report], None] = lambda _: None) -> None:
        """Runs the engine until `stop` is called, and then closes it.

        The loop calls `ticked` with the report after each tick that did not fail.
        """

        def stopped(view: View) -> bool:
            if not view.failed:
                self._view = view
                self.report = replace(view.report, sources=(*view.report.sources, *self.sources))
                ticked(self.report)
                if not self._has_begun and not view.driver_starting:
                    self._has_begun = True
                    self._reschedule()
            return self._stop.is_set()

        try:
            self.engine.run(stopped, pause=self.longest_pause)
        finally:
            if self._schedule is not None:
                self._schedule.stop()
            self.engine.close()

    def _reschedule(self) -> None:
        if self._schedule is not None:
            self._schedule.stop()
        self._schedule = None
        if (config := self.engine.config).stress.enabled:
            self._schedule = Schedule(
                self.engine.trials, config, repeat=True, unprivileged=self._unprivileged
            )
            self._schedule.start()

    def configure(self, config: Config) -> None:
        """Applies new settings. It must be called from the loop's own thread."""
        before = self.engine.config
        self.engine.configure(config)
        if (config.stress, config.watch.trace) != (before.stress, before.watch.trace):
            self._reschedule()

    def current(self) -> Report:
        """The latest Report.

        Raises UserError if that is out of date, as an old report would pass for good news.
        """
        age = time.monotonic() - self._view.at
        if self.report is None or age > _STALE:
            raise UserError(f"the daemon is stuck: its last reading is {duration(age)} old")
        return self.report

    def measures(self) -> Measures:
        return self._view.measures(self.current())

    def stop(self) -> None:
        self._stop.set()
        self.engine.wake()
