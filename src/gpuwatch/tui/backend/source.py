"""Source lines around a frame. The job chose the path, so the read is guarded and bounded."""

import os
import stat
from datetime import datetime
from typing import NamedTuple

from gpuwatch.model.secrets import without_secrets

_MAX_BYTES = 4 << 20
_AROUND, _LONGEST = 3, 400


class Place(NamedTuple):
    file: str
    line: int
    pid: int | None = None  # a live process whose root and working directory resolve `file`


class Excerpt(NamedTuple):
    lines: tuple[tuple[int, str], ...] = ()
    problem: str | None = None
    modified: float = 0.0

    def changed_since(self, when: datetime) -> bool:
        return self.modified > when.timestamp()


def read_excerpt(place: Place) -> Excerpt:
    absolute = os.path.isabs(place.file)
    paths = [place.file] if absolute else []
    if place.pid is not None:
        paths.insert(0, f"/proc/{place.pid}/{'root' if absolute else 'cwd/'}{place.file}")
    problem = "its folder is not known"
    for path in paths:
        try:
            return _read(path, place.line)
        except OSError as error:
            problem = (error.strerror or "it can't be read").lower()
        except ValueError as error:
            problem = str(error)
    return Excerpt(problem=problem)


def _require_regular(status: os.stat_result) -> os.stat_result:
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a regular file")
    return status


def _read(path: str, line: int) -> Excerpt:
    # Checked before opening, as opening a device can have side effects.
    _require_regular(os.stat(path))
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb", 0) as file:
        status = _require_regular(os.fstat(file.fileno()))
        # The kernel's endless files, such as /proc/kmsg, have a size of zero.
        lines = (file.read(min(status.st_size, _MAX_BYTES)) or b"").splitlines()
    if not 0 < line <= len(lines):
        raise ValueError(
            "it is too large" if status.st_size > _MAX_BYTES else "it has no such line"
        )
    first = max(1, line - _AROUND)
    texts = (raw[:_LONGEST].decode(errors="replace") for raw in lines[first - 1 : line + _AROUND])
    return Excerpt(tuple(enumerate(map(without_secrets, texts), first)), modified=status.st_mtime)
