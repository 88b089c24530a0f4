"""The file that a rank's stderr goes to, where a job that nobody traces says why it died."""

import contextlib
import os
import stat

from gpuwatch.sensors.pods import as_printed

_TAIL = 1 << 16


def tail(fd: int, start: int = 0) -> str:
    end = os.fstat(fd).st_size
    start = max(start if start <= end else 0, end - _TAIL)
    return os.pread(fd, end - start, start).decode(errors="replace")


class LogFile:
    """One rank's log file. Its methods can block, as a log is often on a network file system."""

    def __init__(self, pid: int, kubelet_log: str | None = None) -> None:
        """`kubelet_log` is the path of the kubelet's log for the process's container, if any.

        If the process's stderr is a pipe, the output most likely ends up in that log.
        """
        self._pid, self._kubelets = pid, kubelet_log
        self._fd: int | None = None
        # The file's size when it was opened. Text before that may be from an earlier run.
        self._start = 0
        self.identity: tuple[int, int] | None = None
        self.looked = False

    def __del__(self) -> None:
        if self._fd is not None:
            os.close(self._fd)

    def open(self) -> None:
        """Opens the process's stderr if that is a file of its own user, or else the kubelet's log.

        The file must be that user's, as the user gets to see what is read. A pipe is never read, as
        that would take data from its real reader.
        """
        self.looked = True
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            handle = os.open(f"/proc/{self._pid}/fd/2", os.O_PATH)
            stack.callback(os.close, handle)
            found, owner = os.fstat(handle), os.stat(f"/proc/{self._pid}").st_uid
            if stat.S_ISREG(found.st_mode) and found.st_uid == owner:
                self._fd = os.open(f"/proc/self/fd/{handle}", os.O_RDONLY)
                self._start, self.identity = found.st_size, (found.st_dev, found.st_ino)
                self._kubelets = None
            elif self._kubelets is not None:
                self._fd = os.open(self._kubelets, os.O_RDONLY)
                found = os.fstat(self._fd)
                self.identity = found.st_dev, found.st_ino

    def read(self, *, from_before: bool = False) -> str:
        """The log's tail. `from_before` also allows text from before the rank was found."""
        with contextlib.suppress(OSError):
            if self._fd is not None and self._kubelets is not None:
                # The kubelet rotates the log, and deletes it with its pod.
                with contextlib.suppress(OSError), open(self._kubelets, "rb") as current:
                    os.dup2(current.fileno(), self._fd, inheritable=False)
                return as_printed(tail(self._fd))
            return "" if self._fd is None else tail(self._fd, 0 if from_before else self._start)
        return ""
