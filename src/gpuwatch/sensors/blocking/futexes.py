"""Waits for another thread of the same process: the GIL, mutexes, joins, events and queues."""

import struct

from msgspec.structs import replace

from gpuwatch.model.obstacles import Blocker, Obstacle
from gpuwatch.sensors.blocking.subjects import Step, Thread
from gpuwatch.sensors.blocking.wakers import awaited_call
from gpuwatch.sensors.cpython.instances import is_true
from gpuwatch.system.procfs import Syscall

_PRIVATE = 128  # FUTEX_PRIVATE_FLAG: no other process can wake the futex
_CONTENDED = 2  # a glibc mutex's first word, once a thread waits for it
# The flags for a glibc mutex's type and for lock elision. Any other flag marks a robust or shared
# mutex, whose layout is different.
_MUTEX_FLAGS = 0x303
_MOST_THREADS = 256


def wait_for_gil(thread: Thread, call: Syscall) -> Step | None:
    holders = (other for other in thread.others() if other.python and other.python.holds_gil)
    return Step(Obstacle(Blocker.GIL), next(holders, None)) if wants_gil(thread, call) else None


def wait_on_futex(thread: Thread, call: Syscall) -> Step | None:
    if call.name != "futex":
        return None
    process = thread.process
    address, operation, expected, timeout, *_ = call.arguments
    timed, forked = bool(timeout), process.stat.forked
    word, _, owner, users, flags = struct.unpack("<5i", process.read(address, 20))
    if expected == word == _CONTENDED and owner > 0 and users > 0 and not flags & ~_MUTEX_FLAGS:
        tid = process.tids.get(owner)
        found = Obstacle(Blocker.MUTEX, f"{address:#x}", timed=timed, forked=forked)
        if tid is not None or operation & _PRIVATE:
            return Step(
                replace(found, holder_gone=tid is None), Thread(process, tid) if tid else None
            )
    if not operation & _PRIVATE and expected == word and word in process.tids:
        return Step(Obstacle(Blocker.THREAD, timed=timed), Thread(process, process.tids[word]))
    if joined := _joined(thread):
        return Step(Obstacle(Blocker.THREAD, timed=timed), joined)
    if awaited := awaited_call(thread):
        return Step(Obstacle(Blocker.SIGNAL, thread.method_name(awaited), timed=timed))
    gone = forked and _cannot_wake(call) and _all_cannot_wake(thread)
    return Step(Obstacle(Blocker.LOCK, timed=timed, holder_gone=gone, forked=forked))


def wants_gil(thread: Thread, call: Syscall | None) -> bool:
    python = thread.process.interpreter
    return bool(python and call and call.name == "futex" and call.arguments[0] in python.gil())


def _joined(thread: Thread) -> Thread | None:
    """The thread that this one waits for, in `Thread.join` or because Python is exiting."""
    python = thread.process.interpreter
    if joining := thread.frame_in("/threading.py", "join"):
        tid = thread.process.tids.get(
            int(thread.text(thread.self_of(joining).get("_native_id")) or 0)
        )
        return Thread(thread.process, tid) if tid else None
    if python and thread.frame_in("/threading.py", "_shutdown"):
        for other in thread.others():
            daemon = other.object.get("_daemonic")
            if daemon and not is_true(python.objects, daemon):
                return other
    return None


def _cannot_wake(call: Syscall | None) -> bool:
    """Whether the call is a futex wait that neither a timeout nor another process can end."""
    if call is None or call.name != "futex":
        return False
    return bool(call.arguments[1] & _PRIVATE) and not call.arguments[3]


def _all_cannot_wake(thread: Thread) -> bool:
    tids = list(thread.process.tids.values())
    threads = (Thread(thread.process, tid) for tid in tids)
    return len(tids) <= _MOST_THREADS and all(_cannot_wake(each.syscall()) for each in threads)
