"""A request that every gpuwatch on the machine should close the GPU driver.

The request lasts for as long as a lock on a file is held. It is a write lock, so a user who can
only read the file can't make the request.
"""

import contextlib
import fcntl
import functools
import os
import struct
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

_FLOCK = struct.Struct("hhqqi4x")


def is_requested(paths: Iterable[Path]) -> bool:
    for path in paths:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            held = fcntl.fcntl(file, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_RDLCK, 0, 0, 0, 0))
            if _FLOCK.unpack(held)[0] == fcntl.F_WRLCK:
                return True
    return False


@contextlib.contextmanager
def requested(path: Path) -> Iterator[None]:
    """Holds the request for the length of the block.

    Raises BlockingIOError if another process holds it. Requesters take turns by a second file,
    which only its owner can open: any user could put a read lock on the request's own file, and so
    keep everyone from locking it. For the same reason, that file is locked under a temporary name.
    """
    if not path.parent.is_dir():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.parent.chmod(0o755)
    with open(f"{path}.turn", "wb", opener=functools.partial(os.open, mode=0o600)) as turn:
        fcntl.flock(turn, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fd, draft = tempfile.mkstemp(dir=path.parent)
        try:
            fcntl.lockf(fd, fcntl.LOCK_EX)
            os.fchmod(fd, 0o644)
            os.replace(draft, path)
            yield
        finally:
            path.unlink(missing_ok=True)
            os.close(fd)
