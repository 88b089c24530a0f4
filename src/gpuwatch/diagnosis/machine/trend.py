"""Tells a leak from the other ways in which memory grows.

A window is cut into parts, and only each part's lowest value is kept, so a sawtooth is flat. It is
a leak if every part is higher than the one before (an allocator's steps are few), the growth is
not slowing (a warm-up's does), and it has passed the highest level before the window.
"""

from collections import deque
from itertools import pairwise
from typing import NamedTuple

PARTS = 8
SCALES = (1, 5, 25)  # windows, as multiples of the shortest: a slow leak needs a long one
_LEAST_GROWTH = 32 << 20
_HORIZON = 60  # windows. A trend says nothing about a time much further off than this.


class Growth(NamedTuple):
    rate: float  # bytes per second
    seconds_left: float
    window: float  # the seconds over which it was seen


class _Scale:
    def __init__(self, window: float) -> None:
        self.window = window
        self._parts: deque[tuple[float, int, int]] = deque()  # its start, lowest and highest
        self._earlier_peak = 0
        self._leaking = False

    def add(self, now: float, value: int) -> None:
        if self._parts and now - self._parts[-1][0] < self.window / PARTS:
            start, low, high = self._parts[-1]
            self._parts[-1] = start, min(low, value), max(high, value)
            return
        self._parts.append((now, value, value))
        if len(self._parts) > PARTS + 1:
            self._earlier_peak = max(self._earlier_peak, self._parts.popleft()[2])

    def growth(self, room: int) -> Growth | None:
        parts = list(self._parts)[:-1]  # the last is unfinished
        if len(parts) < PARTS:
            return None
        steps = [later[1] - earlier[1] for earlier, later in pairwise(parts)]
        total, early, late = sum(steps), sum(steps[:3]), sum(steps[-3:])
        rate = total / (parts[-1][0] - parts[0][0])
        if self._leaking:  # harder to leave than to enter, so that it does not flap
            self._leaking = total > _LEAST_GROWTH / 2 and late > total / 8
        else:
            self._leaking = (
                total > _LEAST_GROWTH
                and min(steps) > total / len(steps) / 5
                and late > 0.8 * early
                and parts[-1][1] > self._earlier_peak
                and room / rate < _HORIZON * self.window
            )
        return Growth(rate, room / rate, self.window) if self._leaking else None


class Trend:
    def __init__(self, window: float, now: float) -> None:
        self._scales = [_Scale(window * scale) for scale in SCALES]
        self._warm_at = now + window / 2  # any program grows steadily as it starts
        self._last = self._loaded = 0

    def update(self, now: float, value: int, room: int, *, loading: bool = False) -> Growth | None:
        """What changes while the process is `loading` is left out of the trend."""
        self._loaded += value - self._last if loading and self._last else 0
        self._last = value
        if now < self._warm_at:
            return None
        for scale in self._scales:
            scale.add(now, value - self._loaded)
        return next(filter(None, [scale.growth(room) for scale in self._scales]), None)
