"""Reads files that a process names, with only that process's permissions.

The daemon may be able to read any file, so the permissions are checked here.
"""

import contextlib
import os
import stat
from collections.abc import Iterator

from gpuwatch.system import procfs

_SEARCH, _READ = 1, 4
_LARGEST = 1 << 20


def absolute(pid: int, path: str) -> str:
    return os.path.normpath(os.path.join(os.readlink(f"/proc/{pid}/cwd"), path))


def status(pid: int, path: str) -> os.stat_result:
    with _folder(pid, path) as folder:
        return os.stat(os.path.basename(path), dir_fd=folder, follow_symlinks=False)


def read(pid: int, path: str) -> bytes:
    with _folder(pid, path) as folder, contextlib.ExitStack() as stack:
        handle = os.open(os.path.basename(path), os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
        stack.callback(os.close, handle)
        found = os.fstat(handle)
        if not stat.S_ISREG(found.st_mode) or not _allows(found, pid, _READ):
            raise PermissionError(path)
        with open(f"/proc/self/fd/{handle}", "rb") as file:
            return file.read(min(found.st_size, _LARGEST))


@contextlib.contextmanager
def _folder(pid: int, path: str) -> Iterator[int]:
    """Opens the folder that holds `path`, if the process may search it and the folders above it.

    Those folders are found by following ".." upwards, so that a symbolic link can't bypass one.
    """
    with contextlib.ExitStack() as stack:
        root = f"/proc/{pid}/root"
        folder = above = os.open(root + os.path.dirname(absolute(pid, path)), os.O_PATH)
        stack.callback(os.close, folder)
        last = os.stat(root)
        while not os.path.samestat(found := os.fstat(above), last):
            if not _allows(last := found, pid, _SEARCH):
                raise PermissionError(path)
            above = os.open("..", os.O_PATH, dir_fd=above)
            stack.callback(os.close, above)
        yield folder


def _allows(found: os.stat_result, pid: int, right: int) -> bool:
    fields = procfs.fields(f"/proc/{pid}/status")
    uid = int(fields["Uid"].split()[0])
    groups = {int(fields["Gid"].split()[0]), *map(int, fields["Groups"].split())}
    shift = 6 if found.st_uid == uid else 3 if found.st_gid in groups else 0
    return uid in (0, os.geteuid()) or bool(found.st_mode >> shift & right)
