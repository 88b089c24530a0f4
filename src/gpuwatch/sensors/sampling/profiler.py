"""Samples a job's ranks in rounds, on a thread of its own."""

import contextlib
import itertools
import logging
import random
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from gpuwatch.model.jobs import RankState
from gpuwatch.model.samples import Recording
from gpuwatch.sensors.sampling.ranks import RankSampler
from gpuwatch.sensors.target import Target
from gpuwatch.system.memory import UnreadableError

log = logging.getLogger(__name__)
_MEASURE_EVERY = 200  # rounds


class Plan(NamedTuple):
    pause: float  # seconds between rounds, on average
    share: float  # of a core. Rounds are further apart if they would take more.
    rounds: int | None = None  # or until it is stopped
    helpers: bool = True
    kept: int = 4096  # samples of each thread
    whole_life: bool = True  # past that number they are thinned out, or else the oldest are dropped


class Profiler:
    def __init__(self, ranks: Sequence[tuple[Target, RankState]], plan: Plan) -> None:
        self._plan, self._stopped = plan, False
        self._samplers: list[RankSampler] = []
        self.finished = threading.Event()
        threading.Thread(target=self._run, args=(ranks,), name="profiler", daemon=True).start()

    def stop(self) -> None:
        self._stopped = True

    def recordings(self) -> list[Recording]:
        """So far. Any thread may ask."""
        return [each for sampler in self._samplers if (each := sampler.recording()).samples]

    def _run(self, ranks: Sequence[tuple[Target, RankState]]) -> None:
        try:
            for target, rank in ranks:
                with contextlib.suppress(OSError, UnreadableError):
                    self._samplers.append(RankSampler(target, rank, helpers=self._plan.helpers))
            self._sample(list(self._samplers))
        except Exception:
            log.exception("sampling stacks failed")
        finally:
            self.finished.set()

    def _sample(self, live: list[RankSampler]) -> None:
        plan, pause, held = self._plan, self._plan.pause, 0
        spent, due, cost = time.thread_time(), time.monotonic(), 0.0
        for number in itertools.count(1):
            last = self._stopped or number == plan.rounds
            for sampler in list(live):
                try:
                    sampler.take()
                    if last or number % _MEASURE_EVERY == 0:
                        sampler.measure()
                except (OSError, UnreadableError):
                    live.remove(sampler)
            if last or not live:
                return
            if (held := held + 1) >= plan.kept * (1 if plan.whole_life else 1.25):
                for sampler in self._samplers:
                    sampler.thin(plan.kept, evenly=plan.whole_life)
                pause, held = (2 * pause, held // 2) if plan.whole_life else (pause, plan.kept)
            before, spent = spent, time.thread_time()
            # The pause goes by the mean cost of a round. A longer one after each costly new stack
            # would bias the samples against what follows it.
            cost += (spent - before - cost) / min(number, 50)
            # Uneven pauses, so that the samples don't keep time with the job's steps.
            due += max(pause, min(1.0, cost / plan.share)) * random.uniform(0.5, 1.5)
            due = max(due, time.monotonic())
            while (left := due - time.monotonic()) > 0 and not self._stopped:
                time.sleep(min(left, 0.5))
