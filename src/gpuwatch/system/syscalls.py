"""The names of the system calls that a thread can be found blocked in."""

import os
from collections.abc import Sequence

# The numbers on x86-64 and on aarch64, which lacks the oldest calls.
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "read": (0, 63), "readv": (19, 65), "pread": (17, 67), "preadv": (295, 69),
    "write": (1, 64), "writev": (20, 66), "pwrite": (18, 68), "pwritev": (296, 70),
    "recvfrom": (45, 207), "recvmsg": (47, 212), "sendto": (44, 206), "sendmsg": (46, 211),
    "sendfile": (40, 71), "connect": (42, 203), "accept": (43, 202), "accept4": (288, 242),
    "fsync": (74, 82), "fdatasync": (75, 83), "fstat": (5, 80), "getdents": (217, 61),
    "ftruncate": (77, 46), "fallocate": (285, 47), "flock": (73, 32), "fcntl": (72, 25),
    "open": (2, None), "stat": (4, None), "lstat": (6, None), "access": (21, None),
    "mkdir": (83, None), "rename": (82, None), "unlink": (87, None), "statfs": (137, 43),
    "openat": (257, 56), "fstatat": (262, 79), "statx": (332, 291), "faccessat": (269, 48),
    "mkdirat": (258, 34), "renameat": (264, 38), "unlinkat": (263, 35),
    "poll": (7, None), "ppoll": (271, 73), "select": (23, None), "pselect": (270, 72),
    "epoll_wait": (232, None), "epoll_pwait": (281, 22),
    "wait4": (61, 260), "waitid": (247, 95), "futex": (202, 98),
    "nanosleep": (35, 101), "clock_nanosleep": (230, 115),
    "pause": (34, None), "restart": (219, 128),
}  # fmt: skip
_NAMES = {both[os.uname().machine == "aarch64"]: name for name, both in _NUMBERS.items()}
# The futex operations that wait: with or without a bitset, private or shared, on either clock.
_FUTEX_WAITS = (9, 128, 137, 265, 393)


def name_of(number: int, arguments: Sequence[int]) -> str | None:
    """The name of a system call, or None if it is not in the table.

    After a thread has been stopped, its timed wait goes on as restart_syscall with the old
    arguments. The original call is then guessed from those arguments.
    """
    if (name := _NAMES.get(number)) != "restart":
        return name
    first, second = arguments[0], arguments[1] & 0xFFFFFFFF
    if first < 16:
        return "clock_nanosleep"
    return "futex" if second in _FUTEX_WAITS else "poll" if 0 < second < 1024 else "nanosleep"
