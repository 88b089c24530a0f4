"""Short rounds of workloads on idle devices."""

import logging
import threading
import time

from gpuwatch.config import Config
from gpuwatch.stress import catalogue, devices
from gpuwatch.stress.runner import Options, Session
from gpuwatch.stress.watcher import Watcher

log = logging.getLogger(__name__)


class Schedule:
    """Runs a round at once and, with `repeat`, one every `stress.every` after that."""

    def __init__(
        self, watcher: Watcher, config: Config, *, repeat: bool, unprivileged: bool = False
    ) -> None:
        self._unprivileged = unprivileged
        self._watcher, self._config, self._repeat = watcher, config, repeat
        self._workloads = catalogue.select(config.stress.workloads, config.stress)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="schedule", daemon=True)

    def start(self) -> None:
        self._thread.start()

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def stop(self) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(20)

    def _run(self) -> None:
        while True:
            try:
                self._round()
            except Exception:
                log.exception("a stress round failed")
            if not self._repeat or self._stop.wait(self._config.stress.every):
                return

    def _round(self) -> None:
        stress, watcher = self._config.stress, self._watcher
        idle = devices.idle(watcher.machine, stress.exclusive_gpus, unattended=self._repeat)
        options = Options(
            stress.trials,
            min(stress.timeout, stress.budget / 2),
            scheduled=True,
            unprivileged=self._unprivileged,
            deadline=time.monotonic() + stress.budget,
        )
        Session(watcher, self._config, idle, options, self._stop).run(self._workloads)
