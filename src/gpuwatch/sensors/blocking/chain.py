"""Follows a thread's wait from holder to holder."""

import contextlib
import struct
import time
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from gpuwatch.model.obstacles import Blocker, Obstacle
from gpuwatch.model.stacks import is_stdlib
from gpuwatch.sensors.blocking.children import wait_for_child, wait_for_worker
from gpuwatch.sensors.blocking.files import wait_on_file
from gpuwatch.sensors.blocking.futexes import wait_on_futex, wants_gil
from gpuwatch.sensors.blocking.polling import polled_file
from gpuwatch.sensors.blocking.subjects import Step, Thread
from gpuwatch.system.memory import UnreadableError
from gpuwatch.system.procfs import Syscall

_LONGEST, _MOST_THREADS = 8, 64
_DEBUGGERS = ("/bdb.py", "/pdb.py", "/pydevd.py", "/debugpy/")
_SLEEPS = ("nanosleep", "clock_nanosleep")
_UNTIL = 1  # TIMER_ABSTIME
_OWNERLESS = (Blocker.LOCK, Blocker.SIGNAL, Blocker.SPIN)
_HELD_BY_THREADS = (Blocker.GIL, Blocker.MUTEX, Blocker.THREAD, *_OWNERLESS)


def follow(thread: Thread, ranks: Collection[int], spin: Obstacle | None) -> Iterator[Obstacle]:
    """It ends at another of the `ranks`, whose own wait is known, and at another user's process."""
    origin, seen = thread.process.pid, {thread.tid}
    step = Step(spin) if spin else next_step(thread)
    while step is not None and len(seen) <= _LONGEST:
        obstacle, holder = step
        if holder is None and obstacle.kind in _OWNERLESS and not obstacle.holder_gone:
            holder = _likeliest_holder(thread, obstacle, seen)
            obstacle = replace(obstacle, presumed=holder is not None)
        if obstacle.kind is Blocker.SIGNAL and not obstacle.timed and not thread.others():
            in_threading = thread.py_frames[0].code.file.endswith("/threading.py")
            obstacle = replace(obstacle, nobody_left=in_threading)
        own_pipe = obstacle.kind is Blocker.PIPE and holder == thread.process.main
        if own_pipe or (holder is None and obstacle.kind is Blocker.SIGNAL):
            obstacle = replace(obstacle, timed=obstacle.timed or _another_may_wake(thread))
        if holder is None:
            yield obstacle
            return
        by_thread = obstacle.kind in _HELD_BY_THREADS
        cycle = holder.tid in seen and (by_thread or holder.process is not thread.process)
        yield replace(obstacle, holder=holder.party(as_thread=by_thread), closes_cycle=cycle)
        process = holder.process
        if holder.tid in seen or not process.target or process.pid in set(ranks) - {origin}:
            return
        seen.add(holder.tid)
        thread, step = holder, next_step(holder)


def next_step(thread: Thread) -> Step | None:
    """None if it runs, or if what it waits for can't be read."""
    with contextlib.suppress(OSError, UnreadableError):
        if (call := thread.syscall()) is None:
            return None
        if wants_gil(thread, call):
            return wait_on_futex(thread, call)
        if any(part in (frame.file or "") for frame in thread.frames for part in _DEBUGGERS):
            return Step(Obstacle(Blocker.DEBUGGER))
        step = wait_for_worker(thread) or wait_for_child(thread, call) or wait_on_file(thread, call)
        if step is None and call.name == "futex":
            return wait_on_futex(thread, call)
        if step is None and call.name in _SLEEPS:
            step = Step(Obstacle(Blocker.SLEEP, timed=True, ends_in=_time_left(thread, call)))
        if step is not None and step.obstacle.kind is Blocker.SLEEP:
            with contextlib.suppress(OSError, UnreadableError):
                return polled_file(thread) or step
        unknown = "a page fault" if call.number < 0 else f"system call {call.name or call.number}"
        return step or Step(Obstacle(Blocker.OTHER, unknown, timed=True))
    return None


def _time_left(thread: Thread, call: Syscall) -> float | None:
    """A sleep is given as a length or, as Python does, as the time at which it ends."""
    clock, flags, address = call.arguments[:3]
    if call.name == "nanosleep":
        flags, address = 0, call.arguments[0]
    with contextlib.suppress(OSError, OverflowError, UnreadableError):
        (seconds,) = struct.unpack("<q", thread.process.read(address, 8))
        return float(seconds + 1 - (time.clock_gettime(clock) if flags & _UNTIL else 0))
    return None


def _another_may_wake(thread: Thread) -> bool:
    """Another of its threads runs, has a timer, or listens to the world outside."""
    steps = map(next_step, thread.others()[:_MOST_THREADS])
    return any(not s or s.obstacle.timed or s.obstacle.kind is Blocker.SOCKET for s in steps)


def _likeliest_holder(thread: Thread, obstacle: Obstacle, seen: Collection[int]) -> Thread | None:
    """Of the threads that do the job's work, the one whose own wait says the most."""
    process = thread.process
    if thread.python and thread.python.holds_gil:
        others = thread.others()[:_MOST_THREADS]
        waiters = [other for other in others if wants_gil(other, other.syscall())]
        return min(waiters, key=lambda other: not _runs_own_code(other), default=None)
    if obstacle.kind is Blocker.SPIN:
        return None
    if process.python:
        candidates = [other for other in thread.others() if _runs_own_code(other)]
    else:
        candidates = [Thread(process, tid) for tid in process.tids.values()]

    def promise(other: Thread) -> tuple[bool, bool, bool]:
        step = next_step(other)
        kind = step.obstacle.kind if step else None
        alike = obstacle.kind is Blocker.LOCK and kind is Blocker.LOCK and bool(process.python)
        return alike, kind not in (*_OWNERLESS, Blocker.OTHER), kind is not Blocker.SLEEP

    fresh = [other for other in candidates if other.tid not in seen][:_MOST_THREADS]
    return max(fresh, key=promise, default=None)


def _runs_own_code(thread: Thread) -> bool:
    """The threads that libraries keep for their own ends wait all the time, and say nothing."""
    frames = thread.frames
    has_task = thread.frame_in("/futures/thread.py", "run") or (
        (running := thread.frame_in("/threading.py", "run"))
        and "interval" in thread.self_of(running)
    )
    own = (f for f in frames if not is_stdlib(f.file or "") and "-packages/" not in (f.file or ""))
    return bool(has_task or any(own))
