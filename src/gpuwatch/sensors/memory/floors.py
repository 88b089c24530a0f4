"""Tracks the low point of a process's allocated GPU memory between two ticks.

Allocated memory rises and falls with each step, and only its low point shows a leak. One reading a
tick rarely catches that point, so a process whose peak is rising is read more often.
"""

import random
import threading
import time
from collections.abc import Mapping

from msgspec.structs import replace

from gpuwatch.model.memory import TorchMemory
from gpuwatch.sensors.allocator import Allocator
from gpuwatch.system import procfs
from gpuwatch.system.memory import UnreadableError

_PAUSE = 0.02  # seconds between readings, on average
_FOLLOWED_FOR = 30.0  # seconds after the last new peak
_lock = threading.Lock()
# The floors that are being read often, each with the time at which that stops. One thread reads
# them all, and ends when there are none.
_followed: "dict[Floor, float]" = {}


class Floor:
    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        # The highest peak seen on each device. It is kept here, as a job may reset torch's own.
        self._highest: dict[int, int] = {}
        self._lowest: dict[int, int] = {}

    def read(self, libraries: Mapping[str, procfs.Mapping]) -> tuple[TorchMemory, ...]:
        if not (readings := self._allocator.read(libraries)):
            return ()
        lowest, self._lowest = self._lowest, {each.device: 1 << 62 for each in readings}
        for each in readings:
            peak = each.peak_allocated_bytes
            if peak > self._highest.setdefault(each.device, peak):
                self._highest[each.device] = peak
                _follow(self)
        if self not in _followed:
            return readings
        return tuple(
            replace(
                each,
                lowest_bytes=min(each.lowest_bytes, lowest.get(each.device, 1 << 62)),
                growing=True,
            )
            for each in readings
        )

    def look(self) -> None:
        lowest = self._lowest
        for device, least in lowest.items():
            lowest[device] = min(least, self._allocator.allocated(device))


def _follow(floor: Floor) -> None:
    with _lock:
        if not _followed:
            threading.Thread(target=_look_often, name="floors", daemon=True).start()
        _followed[floor] = time.monotonic() + _FOLLOWED_FOR


def _look_often() -> None:
    while True:
        # Uneven pauses, so that the readings don't keep time with the job's steps.
        time.sleep(_PAUSE * random.uniform(0.5, 1.5))
        ended = set()
        for floor in list(_followed):
            try:
                floor.look()
            except UnreadableError:
                ended.add(floor)
        with _lock:
            now = time.monotonic()
            for floor in [
                each for each, until in _followed.items() if until < now or each in ended
            ]:
                del _followed[floor]
            if not _followed:
                return
