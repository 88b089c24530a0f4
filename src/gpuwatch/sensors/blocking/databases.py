"""Waits for a locked SQLite file.

SQLite polls for its lock in native code, so there is no Python loop for polling.py to read.
"""

import os

from gpuwatch.model.obstacles import Blocker, Obstacle
from gpuwatch.sensors.blocking.sleeps import is_asleep
from gpuwatch.sensors.blocking.subjects import Step, Thread
from gpuwatch.sensors.cpython import source
from gpuwatch.system import descriptors
from gpuwatch.system.procfs import Syscall

_LOCKED_BYTES = range(1 << 30, (1 << 30) + 512)
_WRITERS_BYTE = 120  # the byte that a writer locks in the index of a write-ahead log


def wait_for_database(thread: Thread, call: Syscall) -> Step | None:
    process = thread.process
    if not is_asleep(call) or not thread.frames:
        return None
    locks = [
        lock
        for lock in descriptors.locks()
        if lock.pid != process.pid and (lock.start in _LOCKED_BYTES or lock.start == _WRITERS_BYTE)
    ]
    if not locks or "sleep" in source.line_at(process.pid, thread.frames[0]):
        return None
    files = (each for each in descriptors.descriptors(process.pid) if each.link.startswith("/"))
    paths = {os.stat(each.path).st_ino: each.link for each in files}
    held = (lock for lock in locks if lock.inode in paths)
    if (lock := max(held, key=lambda lock: lock.exclusive, default=None)) is None:
        return None
    link = Obstacle(Blocker.DATABASE, paths[lock.inode].removesuffix("-shm"), timed=True)
    return Step(link, process.host.first_of([lock.pid]))
