"""A thread that sleeps, and for how much longer."""

import contextlib
import struct
import time

from gpuwatch.model.obstacles import Blocker, Obstacle
from gpuwatch.sensors.blocking.subjects import Step, Thread
from gpuwatch.system.memory import UnreadableError
from gpuwatch.system.procfs import Syscall

_SLEEPS = ("nanosleep", "clock_nanosleep")
_UNTIL = 1  # TIMER_ABSTIME


def is_asleep(call: Syscall) -> bool:
    """Whether the system call is a sleep. Python up to 3.10 sleeps in an empty `select`."""
    return call.name in _SLEEPS or (call.name in ("select", "pselect") and not call.arguments[0])


def wait_in_sleep(thread: Thread, call: Syscall) -> Step | None:
    if not is_asleep(call):
        return None
    left = _time_left(thread, call) if call.name in _SLEEPS else None
    return Step(Obstacle(Blocker.SLEEP, timed=True, ends_in=left))


def _time_left(thread: Thread, call: Syscall) -> float | None:
    """An upper bound on the seconds that are left of a sleep, if it can be read.

    The system call is given either a length or, as Python does, the time at which the sleep ends.
    """
    clock, flags, address = call.arguments[:3]
    if call.name == "nanosleep":
        flags, address = 0, call.arguments[0]
    with contextlib.suppress(OSError, OverflowError, UnreadableError):
        (seconds,) = struct.unpack("<q", thread.process.read(address, 8))
        return float(seconds + 1 - (time.clock_gettime(clock) if flags & _UNTIL else 0))
    return None
