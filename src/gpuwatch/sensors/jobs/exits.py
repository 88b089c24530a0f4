"""Notices the moment that a watched process ends, and how, without being its parent."""

import fcntl
import os
import queue
import select
import struct
import threading
import time
from collections.abc import Callable

from gpuwatch.model.jobs import Death
from gpuwatch.system import procfs

_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 1 << 3  # Linux 6.15


class ExitWatcher:
    """Collects the deaths of watched processes, and calls `wake` at each exit.

    The engine must look at once, as a launcher kills the surviving ranks within milliseconds.
    """

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._poll = select.epoll()
        self._watched: dict[int, procfs.Stat] = {}
        self._deaths: queue.SimpleQueue[Death] = queue.SimpleQueue()
        self._stop = os.eventfd(0)
        self._poll.register(self._stop, select.EPOLLIN)
        threading.Thread(target=self._run, name="exits", daemon=True).start()

    def watch(self, stat: procfs.Stat) -> None:
        try:
            fd = os.pidfd_open(stat.pid)
        except OSError:
            return  # gone, or a kernel before 5.3: the next scan notices its absence
        self._watched[fd] = stat
        self._poll.register(fd, select.EPOLLIN)

    def collect(self) -> list[Death]:
        return [self._deaths.get() for _ in range(self._deaths.qsize())]

    def close(self) -> None:
        os.eventfd_write(self._stop, 1)

    def _run(self) -> None:
        while self._stop not in (ready := [fd for fd, _ in self._poll.poll()]):
            now = time.monotonic()
            for fd in ready:
                stat = self._watched.pop(fd)
                self._deaths.put(Death(stat.pid, now, _exit_code(fd, stat)))
                self._poll.unregister(fd)
                os.close(fd)
            self._wake()
        for fd in (self._stop, *self._watched):
            os.close(fd)
        self._poll.close()


def _exit_code(pidfd: int, known: procfs.Stat) -> int | None:
    try:
        zombie = procfs.stat(known.pid)
        if zombie.start == known.start and zombie.state in "ZX":
            return os.waitstatus_to_exitcode(zombie.exit_code)
    except OSError:
        pass  # already reaped
    try:
        info = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, struct.pack("<Q56x", _PIDFD_INFO_EXIT))
    except OSError:
        return None
    mask, status = struct.unpack("<Q52xi", info)
    return os.waitstatus_to_exitcode(status) if mask & _PIDFD_INFO_EXIT else None
