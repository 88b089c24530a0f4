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
_MEASURE_EVERY = 200  # rounds between the slower measurements


class Plan(NamedTuple):
    pause: float  # seconds between rounds, on average
    # The most of one core that sampling may use. Rounds are spaced out to stay within it.
    share: float
    rounds: int | None = None  # how many to take; None goes on until the profiler is stopped
    helpers: bool = True
    kept: int = 4096  # how many samples of each thread are kept
    # What happens beyond `kept` samples: True thins them out evenly, and False drops the oldest.
    whole_life: bool = True


class Profiler:
    def __init__(self, ranks: Sequence[tuple[Target, RankState]], plan: Plan) -> None:
        self._plan, self._stopped = plan, False
        self._samplers: list[RankSampler] = []
        self.finished = threading.Event()
        threading.Thread(target=self._run, args=(ranks,), name="profiler", daemon=True).start()

    def stop(self) -> None:
        self._stopped = True

    def recordings(self) -> list[Recording]:
        """What has been recorded of each rank so far. Any thread may call this."""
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
            # The pause depends on the mean cost of a round, not on the last round's. A new stack is
            # costly to decode, and a longer pause after it would under-sample the code that
            # follows.
            cost += (spent - before - cost) / min(number, 50)
            # Uneven pauses, so that the samples don't keep time with the job's steps.
            due += max(pause, min(1.0, cost / plan.share)) * random.uniform(0.5, 1.5)
            due = max(due, time.monotonic())
            while (left := due - time.monotonic()) > 0 and not self._stopped:
                time.sleep(min(left, 0.5))
