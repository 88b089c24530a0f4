"""What a process's descriptors lead to, and who else has the same thing open or locked."""

import contextlib
import os
import re
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from gpuwatch.system import procfs

_MAX_DESCRIPTORS = 4096  # the most that are listed for one process


class Descriptor(NamedTuple):
    pid: int
    fd: int
    link: str  # a path, or a name such as "pipe:[4711]"

    @property
    def path(self) -> str:
        return f"/proc/{self.pid}/fd/{self.fd}"

    def is_open_for(self, *, writing: bool) -> bool:
        return bool(os.lstat(self.path).st_mode & (stat.S_IWUSR if writing else stat.S_IRUSR))

    def info(self) -> str:
        return procfs.read(f"/proc/{self.pid}/fdinfo/{self.fd}").decode(errors="replace")


def descriptor(pid: int, fd: int) -> Descriptor:
    return Descriptor(pid, fd, os.readlink(f"/proc/{pid}/fd/{fd}"))


def descriptors(pid: int) -> Iterator[Descriptor]:
    """A process's open descriptors. Yields nothing if the process is gone or may not be read."""
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd")[:_MAX_DESCRIPTORS]:
            with contextlib.suppress(OSError):
                yield descriptor(pid, int(name))


def openers(link: str, pids: Iterable[int]) -> Iterator[Descriptor]:
    """The descriptors of these processes that lead to `link`.

    They are matched by name, because a stat of every open file would hang on any dead mount.
    """
    return (each for pid in pids for each in descriptors(pid) if each.link == link)


class Lock(NamedTuple):
    # The process that took the lock, which may have ended since. It is -1 for a lock that belongs
    # to an open file description rather than to a process.
    pid: int
    inode: int
    start: int
    exclusive: bool


def locks() -> list[Lock]:
    """The file locks that are currently held, on any file."""
    held = r"^\d+: (?:FLOCK|POSIX|OFDLCK) +\S+ +(\S+) +(-?\d+) [0-9a-f]+:[0-9a-f]+:(\d+) (\d+)"
    found = re.findall(held, Path("/proc/locks").read_text(), re.M)
    return [Lock(int(pid), int(inode), int(at), mode == "WRITE") for mode, pid, inode, at in found]


class Mount(NamedTuple):
    point: str
    type: str
    source: str

    def __str__(self) -> str:
        return f"{self.point} ({self.type}, {self.source})"

    @property
    def is_remote(self) -> bool:
        """Whether another machine or program serves the mount, so that even a stat may hang."""
        remote = ("nfs", "fuse", "lustre", "gpfs", "ceph", "cifs", "smb", "beegfs", "weka", "9p")
        return self.type.startswith(remote)


def mount_of(pid: int, path: str) -> Mount | None:
    """The mount that holds `path`, as the process sees it.

    It is found from the path's text alone, with no call to a file system that may be hanging.
    """
    found = None
    for line in os.fsdecode(Path(f"/proc/{pid}/mountinfo").read_bytes()).splitlines():
        own, _, shared = line.partition(" - ")
        point = re.sub(r"\\(\d{3})", lambda match: chr(int(match[1], 8)), own.split(" ")[4])
        inside = f"{path}/".startswith(point.rstrip("/") + "/")
        if inside and (found is None or len(point) >= len(found.point)):
            found = Mount(point, *shared.split(" ")[:2])
    return found
