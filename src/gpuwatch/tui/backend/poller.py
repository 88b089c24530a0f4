"""Polls a feed for reports, and tells the UI only when something has changed."""

import threading
import time
from collections.abc import Callable

from gpuwatch.model.errors import UserError
from gpuwatch.model.history import History
from gpuwatch.model.report import Report
from gpuwatch.tui.backend.feed import Feed

_FIRST_PAUSE = 0.02


class Poller:
    """Polls on a thread of its own, and calls `changed` there on a new `report` or `problem`."""

    def __init__(self, feed: Feed, changed: Callable[[], object]) -> None:
        self._feed, self._changed = feed, changed
        self._stop = threading.Event()
        self._error: str | None = None
        self._fresh_at = time.monotonic()
        self.report: Report | None = None
        self.history = History()

    @property
    def problem(self) -> str | None:
        """Why the report is out of date, or None if it is not.

        Either the feed has failed, or it still answers but has stopped taking new readings.
        """
        if self._error is None and time.monotonic() - self._fresh_at > self._feed.patience:
            return "no new reading has come"
        return self._error

    def start(self) -> None:
        threading.Thread(target=self._run, name="poller", daemon=True).start()

    def stop(self) -> None:
        self._stop.set()

    def _run(self) -> None:
        while True:
            before = self.report, self._error
            try:
                if self.report is None:
                    self.history = History(self._feed.history())
                report, self._error = self._feed.latest(), None
            except UserError as error:
                report, self._error = None, str(error)
            if report is not None and (self.report is None or report.time != self.report.time):
                self.report, self._fresh_at = report, time.monotonic()
            if self.report is not before[0] or self._error != before[1]:
                self._changed()
            if self._stop.wait(self._feed.pause if self.report or self._error else _FIRST_PAUSE):
                return
