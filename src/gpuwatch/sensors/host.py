"""The host's own CPU and memory."""

from gpuwatch.model.machine import HostUsage
from gpuwatch.system import procfs

_ENOUGH = 20  # the fewest clock ticks, over all cores, that give a meaningful CPU percentage


def _ticks() -> tuple[int, int]:
    """The clock ticks of all cores since boot: in total, and spent idle or waiting for I/O."""
    counts = [int(word) for word in procfs.read("/proc/stat", 256).split()[1:9]]
    return sum(counts), counts[3] + counts[4]


def memory() -> tuple[int, int]:
    """The host's total and available memory, in bytes."""
    words = procfs.read("/proc/meminfo", 256).split()
    total, available = (words[words.index(name) + 1] for name in (b"MemTotal:", b"MemAvailable:"))
    return int(total) << 10, int(available) << 10


class HostSensor:
    def __init__(self) -> None:
        self._ticks = _ticks()
        self._percent: float | None = None

    def read(self) -> HostUsage:
        ticks, (total, available) = _ticks(), memory()
        if (passed := ticks[0] - self._ticks[0]) >= _ENOUGH:
            idle, self._ticks = ticks[1] - self._ticks[1], ticks
            self._percent = round(100 * min(1.0, max(0.0, 1 - idle / passed)), 1)
        return HostUsage(self._percent, total - available, total)
