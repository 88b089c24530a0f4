"""Reads /dev/kmsg without blocking."""

import os
import time

from gpuwatch.formats.logs.kernel import KernelStream
from gpuwatch.model.logs import Sign
from gpuwatch.model.report import Source

_MAX_RECORDS = 1 << 17  # the most in one read, so that a flood can't hold up a tick


class KernelLog:
    def __init__(self, path: str = "/dev/kmsg", *, backlog: bool) -> None:
        """With `backlog`, the first read starts at this boot's oldest record."""
        self._fd: int | None = None
        self._in_backlog, self._stream = backlog, KernelStream()
        self.source = Source("kernel-log", "ok")
        try:
            self._fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC)
            if not backlog:
                os.lseek(self._fd, 0, os.SEEK_END)
        except PermissionError:
            detail = "the kernel log may not be read, so OOM kills and earlier Xids go unseen"
            self.source = Source("kernel-log", "denied", detail, "Run as root, or with CAP_SYSLOG.")
        except OSError as error:
            self.source = Source("kernel-log", "absent", f"{path}: {error.strerror}")

    def read(self) -> list[tuple[float, Sign]]:
        """What the new lines report, each with its time on the monotonic clock."""
        return self._stream.signs(self._lines())

    def _lines(self) -> list[tuple[float, str]]:
        now, lines = time.monotonic(), []
        for record in self._drain().decode(errors="replace").split("\n"):
            head, _, text = record.partition(";")
            fields = head.split(",")
            # Facility 0 is the kernel itself; anything else was written by a program.
            if (
                len(fields) > 2
                and fields[0].isdigit()
                and int(fields[0]) < 8
                and fields[2].isdigit()
            ):
                # The log's own clock drifts from ours, so it is used only for old records.
                lines.append((min(now, int(fields[2]) / 1e6) if self._in_backlog else now, text))
        self._in_backlog = False
        return lines

    def _drain(self) -> bytes:
        records: list[bytes] = []
        while self._fd is not None and len(records) < _MAX_RECORDS:
            try:
                if not (record := os.read(self._fd, 8192)):
                    break
                records.append(record)
            except BrokenPipeError:
                continue  # records were overwritten before we read them
            except OSError:
                break
        return b"".join(records)

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
