"""Small readers for /proc. They raise OSError when the process is gone or off limits."""

import functools
import os
import signal
import time
from collections.abc import Iterator
from typing import NamedTuple

from gpuwatch.system import syscalls

TICKS = os.sysconf("SC_CLK_TCK")
STOP_SIGNALS = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_CGROUPS = "/sys/fs/cgroup"
_PF_EXITING, _PF_FORKNOEXEC, _PF_KTHREAD = 0x4, 0x40, 0x200000


class Stat(NamedTuple):
    pid: int
    name: str
    state: str
    parent: int
    terminal: int  # 0 if it has none
    flags: int
    faults: int
    cpu: float  # seconds
    reaped_cpu: float  # seconds, of children that it has waited for
    start: int  # ticks after boot
    threads: int
    virtual_size: int
    stack_start: int  # changes at exec
    exit_code: int  # as waitpid gives it; only meaningful for a zombie or a traced stop

    @property
    def age(self) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME) - self.start / TICKS

    @property
    def forked(self) -> bool:
        """Whether the process has not called exec, and so began with its parent's memory."""
        return bool(self.flags & _PF_FORKNOEXEC)

    @property
    def stopped(self) -> bool:
        """Whether the process is stopped by a signal.

        That shows for a traced process too, as gpuwatch's tracer does not consume a stop's status.
        """
        return self.state == "T" or (self.state == "t" and self.exit_code & 0xFF in STOP_SIGNALS)

    @property
    def exiting(self) -> bool:
        return bool(self.flags & _PF_EXITING)

    @property
    def kernel_thread(self) -> bool:
        return bool(self.flags & _PF_KTHREAD)


class Mapping(NamedTuple):
    start: int
    end: int
    offset: int
    path: str
    executable: bool


def read(path: str, limit: int = 1 << 16) -> bytes:
    fd = os.open(path, os.O_RDONLY | os.O_CLOEXEC)
    try:
        return os.read(fd, limit)
    finally:
        os.close(fd)


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def tids(pid: int) -> list[int]:
    return sorted(int(name) for name in os.listdir(f"/proc/{pid}/task"))


def stat(pid: int, tid: int | None = None) -> Stat:
    raw = read(f"/proc/{pid}/stat" if tid is None else f"/proc/{pid}/task/{tid}/stat", 2048)
    head, _, tail = raw.rpartition(b") ")
    fields = tail.split()
    if len(fields) < 50:
        raise ProcessLookupError(pid)
    return Stat(
        tid or pid,
        head.partition(b"(")[2].decode(errors="replace"),
        fields[0].decode(),
        int(fields[1]),
        int(fields[4]),
        int(fields[6]),
        int(fields[7]) + int(fields[9]),
        (int(fields[11]) + int(fields[12])) / TICKS,
        (int(fields[13]) + int(fields[14])) / TICKS,
        int(fields[19]),
        int(fields[17]),
        int(fields[20]),
        int(fields[25]),
        int(fields[49]),
    )


def thread_stats(pid: int) -> list[Stat]:
    found = []
    for tid in tids(pid):
        try:
            found.append(stat(pid, tid))
        except OSError:
            continue  # the thread ended meanwhile
    return found


def fields(path: str) -> dict[str, str]:
    """Parses a file of "name: value" lines, such as status or io."""
    lines = read(path).decode(errors="replace").split("\n")
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def ancestors(pid: int) -> tuple[int, ...]:
    chain: list[int] = []
    try:
        while (pid := stat(pid).parent) > 0 and len(chain) < 256:
            chain.append(pid)
    except OSError:
        pass
    return tuple(chain)


def descendants(pid: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for other in pids():
        try:
            children.setdefault(stat(other).parent, []).append(other)
        except OSError:
            continue
    found = children.pop(pid, [])
    for child in found:
        found += children.pop(child, [])
    return found


def arguments(pid: int) -> list[str]:
    return read(f"/proc/{pid}/cmdline").rstrip(b"\0").decode(errors="replace").split("\0")


def environment(pid: int) -> dict[str, str]:
    """The environment as it was at exec."""
    items = read(f"/proc/{pid}/environ", 1 << 20).decode(errors="replace").split("\0")
    return {name: value for name, _, value in (item.partition("=") for item in items)}


def mappings(pid: int) -> list[Mapping]:
    """File-backed mappings, and the vDSO."""
    with open(f"/proc/{pid}/maps", "rb") as file:
        lines = file.read(1 << 26).split(b"\n")
    found = []
    for line in lines:
        if b" /" in line or line.endswith(b"[vdso]"):
            span, rights, offset, _, _, path = line.split(None, 5)
            start, end = (int(number, 16) for number in span.split(b"-"))
            found.append(Mapping(start, end, int(offset, 16), os.fsdecode(path), b"x" in rights))
    return found


def region_start(pid: int, address: int) -> int | None:
    """Where the mapping that holds an address begins, whether it is of a file or not."""
    with open(f"/proc/{pid}/maps", "rb") as file:
        for line in file:
            start, end = (int(number, 16) for number in line.partition(b" ")[0].split(b"-"))
            if start <= address < end:
                return start
    return None


def writable_region_ends(pid: int) -> list[int]:
    """The end addresses of the process's writable mappings, in ascending order."""
    with open(f"/proc/{pid}/maps", "rb") as file:
        fields = (line.split(b" ", 2) for line in file)
        return [int(span.partition(b"-")[2], 16) for span, rights, _ in fields if b"w" in rights]


class Syscall(NamedTuple):
    number: int  # -1 when blocked outside a system call
    arguments: tuple[int, ...]
    stack_pointer: int
    program_counter: int

    @property
    def name(self) -> str | None:
        return syscalls.name_of(self.number, self.arguments)


def syscall(pid: int, tid: int) -> Syscall | None:
    """Where a blocked thread is, without stopping it. None while it runs."""
    parts = read(f"/proc/{pid}/task/{tid}/syscall", 512).split()
    if len(parts) < 3:
        return None
    *arguments, stack_pointer, program_counter = (int(part, 16) for part in parts[1:])
    return Syscall(int(parts[0]), tuple(arguments or [0] * 6), stack_pointer, program_counter)


def shm_bytes(pid: int) -> int | None:
    """The size of /dev/shm as the process sees it, or None."""
    try:
        found = os.statvfs(f"/proc/{pid}/root/dev/shm")
    except OSError:
        return None
    return found.f_blocks * found.f_frsize or None


def host_tids(pid: int) -> dict[int, int]:
    """Maps each thread's id as the process sees it to the id that gpuwatch sees.

    The two differ for a process in a container.
    """
    ours = tids(pid)
    if len(fields(f"/proc/{pid}/status").get("NSpid", "").split()) < 2:
        return {tid: tid for tid in ours}
    found = {}
    for tid in ours:
        try:
            found[int(fields(f"/proc/{pid}/task/{tid}/status")["NSpid"].split()[-1])] = tid
        except OSError:
            continue
    return found


def cgroup_directory(pid: int, controller: str) -> str:
    """The directory of the process's cgroup for one controller.

    It is in the controller's own hierarchy under cgroup v1, or else in the unified hierarchy.
    """
    hierarchy, own = _CGROUPS, ""
    for line in os.fsdecode(read(f"/proc/{pid}/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            hierarchy, own = f"{_CGROUPS}/{controllers}", path
            break
        if not controllers:
            own = path
    if "/.." not in own and os.path.isdir(hierarchy + own):
        return hierarchy + own
    # From inside one container, another container's cgroup is visible only through that container's
    # own mounts.
    return f"/proc/{pid}/root{hierarchy}"


def cgroups_above(directory: str) -> Iterator[str]:
    """Yields a cgroup's directory, and then that of each ancestor that is visible."""
    while _CGROUPS in directory:
        yield directory
        directory = os.path.dirname(directory)


@functools.cache
def in_host_pid_namespace() -> bool:
    return os.stat("/proc/self/ns/pid").st_ino == 0xEFFFFFFC  # fixed by the kernel


@functools.cache
def boot_id() -> str:
    return read("/proc/sys/kernel/random/boot_id").decode().strip()


def wakeups(pid: int, tid: int) -> int:
    """How often the thread has blocked, and so has been woken."""
    return int(fields(f"/proc/{pid}/task/{tid}/status")["voluntary_ctxt_switches"])
