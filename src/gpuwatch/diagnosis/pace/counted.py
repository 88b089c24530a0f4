"""The step time of a job that makes no collectives, from its own counters."""

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import pairwise

from gpuwatch.model.pace import Pace
from gpuwatch.model.samples import BACKWARD_PASSES, Counted

# The window's length as a multiple of stall_after, and the fewest readings that are kept.
_WINDOW, _LEAST_LOOKS = 4, 8
_SLOWER = 1.2
_CHART = 60  # the most points in the chart of step times
_Series = Sequence[tuple[float, int]]


def step_time(readings: Sequence[Counted]) -> float | None:
    """The seconds per step.

    A variable with "step" in its name is preferred to autograd's count of backward passes, which is
    too high under gradient accumulation.
    """
    series: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for at, values in readings:
        for name, value in values.items():
            series[name].append((at, value))
    backward = _seconds_per_count(series.pop(BACKWARD_PASSES, ()))
    for name in sorted(series, key=lambda name: "step" not in name):
        own = series[name]
        falls = sum(b < a for (_, a), (_, b) in pairwise(own))
        # A counter that is seen only now and then, or keeps starting again, belongs to a helper's
        # loop and is passed over.
        steady = len(own) >= 0.8 * len(readings) and falls <= (0 if backward else len(own) // 8)
        seconds = _seconds_per_count(own) if steady else None
        if seconds and (not backward or ("step" in name and seconds > 0.9 * backward)):
            return seconds
    return backward


def _seconds_per_count(series: _Series) -> float | None:
    """The seconds per increment, from the counter's first change to its last.

    Intervals in which it started again are left out.
    """
    changes = [at for at, pair in enumerate(pairwise(series), 1) if pair[0][1] != pair[1][1]]
    if len(changes) < 3:
        return None
    pairs = pairwise(series[changes[0] : changes[-1] + 1])
    rises = [(end - start, b - a) for (start, a), (end, b) in pairs if b >= a]
    seconds, counts = sum(each for each, _ in rises), sum(each for _, each in rises)
    has_stopped = counts and series[-1][0] - series[changes[-1]][0] > max(
        seconds, 3 * seconds / counts
    )
    return seconds / counts if counts and not has_stopped else None


class CountedPace:
    """The step time of one process, over its life."""

    def __init__(self) -> None:
        self.pace = Pace()
        self._readings: deque[Counted] = deque()
        self._recent: deque[float] = deque(maxlen=3)
        self._best: float | None = None  # the shortest step time that has held for three estimates
        self._chart: list[float] = []
        self._every, self._judged, self._due = 1, 0, 0.0

    def update(self, reading: Counted, stall_after: float) -> None:
        readings = self._readings
        if readings and readings[-1].at == reading.at:
            return
        readings.append(reading)
        window = max(_WINDOW * stall_after, 6 * (self.pace.step_seconds or 0))
        while len(readings) > _LEAST_LOOKS and reading.at - readings[0].at > window:
            readings.popleft()
        if reading.at < self._due:
            return
        if (seconds := step_time(readings)) is None:
            self._due = reading.at + stall_after / 5
            self.pace = Pace(steps=self.pace.steps)
            return
        self._due = reading.at + stall_after
        self._recent.append(seconds := round(seconds, 4))
        if len(self._recent) == self._recent.maxlen:
            self._best = min(max(self._recent), self._best or max(self._recent))
        slower = self._best is not None and min(self._recent) > _SLOWER * self._best
        self._chart += [seconds] * (self._judged % self._every == 0)
        self._judged += 1
        if len(self._chart) > _CHART:
            self._chart, self._every = self._chart[::2], 2 * self._every
        self.pace = Pace(seconds, self._best if slower else None, tuple(self._chart))
