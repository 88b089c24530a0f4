"""Tells a leak from the other ways in which memory grows.

A window of time is cut into parts, and only each part's lowest value is kept, which flattens a
sawtooth. Growth is a leak if every part is higher than the one before (an allocator grows in only a
few jumps), the growth is not slowing (a warm-up slows), and it has passed the highest level from
before the window.
"""

from collections import deque
from itertools import combinations, pairwise
from statistics import median
from typing import NamedTuple

PARTS = 8
# The windows' lengths, as multiples of the usual one. A slow leak needs a long window, and a fast
# leak a short one.
SCALES = (1, 5, 25, 1 / 3, 1 / 12)
_RISING = 3  # how many parts in a row must rise to count as growth that is not yet steady
_LEAST_GROWTH = 32 << 20
# Growth is ignored if memory would last for more than this many windows, as a trend says nothing
# about a time so far off.
_HORIZON = 60


class Growth(NamedTuple):
    rate: float  # bytes per second
    seconds_left: float
    window: float  # the seconds over which it was seen
    lasted: float  # the seconds since it began to rise
    steady: bool  # it has risen over a whole window, and so has the shape of a leak
    brief: bool  # the window is so short that loading a model can look the same
    turnover: float  # the bytes that the process has freed, for each byte that it has kept

    @property
    def grown(self) -> float:
        return self.rate * self.lasted


class _Part(NamedTuple):
    start: float
    lowest: int
    freed: int


class _Scale:
    def __init__(self, window: float, begins: float, *, brief: bool) -> None:
        self._window, self._begins, self._brief = window, begins, brief
        self._parts: deque[_Part] = deque(maxlen=PARTS)
        self._open: _Part | None = None
        self._earlier_peak, self._rising_since = 0, begins
        self._growth: Growth | None = None

    def update(self, now: float, reading: _Part, room: int) -> Growth | None:
        if now < self._begins:
            return None
        if (part := self._open) is not None and now - part.start < self._window / PARTS:
            if reading.lowest < part.lowest:
                self._open = part._replace(lowest=reading.lowest)
        else:
            self._open = reading
            if part is not None:
                self._close(part)
                self._growth = self._judge(room)
        growth = self._growth
        return growth and growth._replace(
            seconds_left=room / growth.rate, lasted=now - self._rising_since
        )

    def _close(self, part: _Part) -> None:
        leaking = self._growth is not None and self._growth.steady
        before = min((each.lowest for each in list(self._parts)[-2:]), default=part.lowest)
        if part.lowest <= before and not leaking:
            self._rising_since = part.start
        if len(self._parts) == PARTS:
            self._earlier_peak = max(self._earlier_peak, self._parts[0].lowest)
        self._parts.append(part)

    def _judge(self, room: int) -> Growth | None:
        steady = self._is_steady(room)
        parts = list(self._parts)[0 if steady else -_RISING - 1 :]
        first, last = parts[0], parts[-1]
        if not steady and (len(parts) <= _RISING or not _rises_evenly(_steps(parts))):
            return None
        lasted = last.start - self._rising_since
        rate = _slope(parts)
        if not steady and (rate * lasted < _LEAST_GROWTH / 4 or not self._is_near(room, rate)):
            return None
        # Turnover is measured only up to the highest part, as a process frees everything as it
        # exits.
        top = max(parts, key=lambda part: part.lowest)
        turnover = (top.freed - first.freed) / max(top.lowest - first.lowest, 1)
        return Growth(rate, room / rate, self._window, lasted, steady, self._brief, turnover)

    def _is_steady(self, room: int) -> bool:
        if len(parts := list(self._parts)) < PARTS:
            return False
        steps = _steps(parts)
        total, early, late = sum(steps), sum(steps[:3]), sum(steps[-3:])
        if self._growth is not None and self._growth.steady:
            # Growth that is already reported has to meet a lower bar, so that its incident does not
            # come and go.
            rate = _slope(parts)
            return rate * self._window > _LEAST_GROWTH / 2 and _slope(parts[-5:]) > 0.3 * rate
        return (
            total > _LEAST_GROWTH
            and _rises_evenly(steps)
            and late > 0.8 * early
            and parts[-1].lowest - late > self._earlier_peak
            and self._is_near(room, _slope(parts))
        )

    def _is_near(self, room: int, rate: float) -> bool:
        return room / rate < _HORIZON * self._window


def _steps(parts: list[_Part]) -> list[int]:
    return [later.lowest - earlier.lowest for earlier, later in pairwise(parts)]


def _slope(parts: list[_Part]) -> float:
    """The median slope over all pairs of parts.

    One part's readings may have missed its low point, which would skew a mean.
    """
    pairs = combinations(parts, 2)
    return median((b.lowest - a.lowest) / (b.start - a.start) for a, b in pairs)


def _rises_evenly(steps: list[int]) -> bool:
    return min(steps) > max(0, sum(steps) / len(steps) / 5)


def _sureness(growth: Growth) -> tuple[bool, bool, float]:
    return growth.steady, not growth.brief, growth.grown if growth.brief else -growth.window


class Trend:
    def __init__(self, window: float, now: float) -> None:
        # Any program grows steadily as it starts, so the longer windows leave out that time.
        warm_at = now + window / 2
        self._scales = [
            _Scale(window * scale, now if scale < 1 else warm_at, brief=scale < 1)
            for scale in SCALES
        ]
        self._last = self._loaded = 0

    def update(
        self, now: float, value: int, room: int, *, freed: int = 0, loading: bool = False
    ) -> Growth | None:
        """Records a reading, and returns the most certain growth that any window shows.

        Changes that happen while `loading` is true are left out.
        """
        self._loaded += value - self._last if loading and self._last else 0
        self._last = value
        reading = _Part(now, value - self._loaded, freed)
        found = filter(None, [scale.update(now, reading, room) for scale in self._scales])
        return max(found, key=_sureness, default=None)
