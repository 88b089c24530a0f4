"""Tells a thread that spins from one that works, without pausing it to see where it runs."""

from gpuwatch.model.obstacles import Blocker, Obstacle
from gpuwatch.sensors.blocking.subjects import Thread
from gpuwatch.sensors.cpython.places import Unchanged
from gpuwatch.system import procfs

_STACK = 1 << 20
_LOOKS = 3  # Looks in a row that must agree to show a spin, once the thread has been seen to change


class SpinWatch:
    """Compares successive looks at one thread, to tell a busy wait from work.

    Work changes a thread's native stack, and most work also faults pages in or does I/O.
    """

    def __init__(self) -> None:
        self._counters, self._everything = Unchanged(), Unchanged()
        self._looks = 0

    def look(self, thread: Thread, now: float) -> Obstacle | None:
        """The thread's spin, or None if it is blocked or at work."""
        pid, self._looks = thread.process.pid, self._looks + 1
        stat = procfs.stat(pid, thread.tid)
        stack = _stack_of(thread) if stat.state == "R" else None
        if stack is None:
            self._counters, self._everything = Unchanged(), Unchanged()
            return None
        counters = thread.tid, stat.faults, procfs.read(f"/proc/{pid}/task/{thread.tid}/io")
        self._counters.see(counters, now)
        self._everything.see((counters, hash(stack), thread.frames), now)
        for seen in (self._everything, self._counters):
            if seen.samples >= min(self._looks, _LOOKS):
                return Obstacle(Blocker.SPIN, age=now - seen.since, stirs=seen is self._counters)
        return None


def _stack_of(thread: Thread) -> bytes | None:
    process = thread.process
    main = thread.tid == process.pid
    top = process.stat.stack_start if main else thread.python and thread.python.pthread
    if not top or (start := procfs.region_start(process.pid, top)) is None:
        return None
    bottom = max(start, top - _STACK)
    return process.read(bottom, top - bottom)
