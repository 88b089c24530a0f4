"""A copy of what unwinding needs, so that the process can be let go before it starts."""

import bisect
import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from msgspec import Struct

from gpuwatch.capture import ptrace
from gpuwatch.sensors.cpython.interpreter import PyThread
from gpuwatch.sensors.target import Target
from gpuwatch.system import procfs
from gpuwatch.system.memory import Memory

_SHALLOW, _DEEP = 1 << 16, 1 << 19  # bytes of stack; threads that run Python nest deeply
_MAX_THREADS = 4096
_CROWD, _ALIKE = 64, 4  # in a process with over 64 threads, only 4 of those at one place are copied
_NO_STOP = contextlib.nullcontext(None)

Stopper = Callable[[int], contextlib.AbstractContextManager[ptrace.Registers | None]]


class Module(Struct):
    path: str
    start: int
    end: int


class ThreadImage(Struct):
    tid: int
    pc: int
    registers: dict[int, int]
    memory: list[tuple[int, bytes]]


class NativeImage(Struct):
    root: int  # a descriptor of the process's root directory, which outlives the process
    modules: list[Module]
    threads: list[ThreadImage]


@dataclass
class Image:
    pid: int
    native: NativeImage
    names: dict[int, str]
    python: list[PyThread]
    python_library: str | None
    notes: list[str] = field(default_factory=list)

    def close(self) -> None:
        os.close(self.native.root)


def threads_of(pid: int) -> list[procfs.Stat]:
    return [thread for thread in procfs.thread_stats(pid) if thread.state != "Z"][:_MAX_THREADS]


def may_interrupt(pid: int, thread: procfs.Stat) -> bool:
    """A ptrace stop makes epoll_wait and some socket calls fail with EINTR, so those are spared."""
    if ptrace.MACHINE is None or thread.state == "D":
        return False
    blocked = procfs.syscall(pid, thread.pid)
    return blocked is None or blocked.number in (-1, *ptrace.MACHINE.restartable)


def resting_registers(pid: int, tid: int) -> ptrace.Registers | None:
    """The kernel shows a blocked thread's stack pointer and pc, which is often enough."""
    blocked = procfs.syscall(pid, tid)
    if blocked is None or ptrace.MACHINE is None:
        return None
    return ptrace.Registers(blocked.program_counter, {ptrace.MACHINE.sp: blocked.stack_pointer})


class Regions:
    """Where a process's usable mappings end. A read would run on from one stack into the next."""

    def __init__(self, pid: int) -> None:
        self._ends = procfs.region_ends(pid)

    def above(self, address: int) -> int:
        index = bisect.bisect_right(self._ends, address)
        return self._ends[index] - address if index < len(self._ends) else _DEEP


def copy_thread(
    memory: Memory,
    tid: int,
    *registers: ptrace.Registers,
    deep: bool,
    regions: Regions | None = None,
) -> ThreadImage:
    """More than one set of registers is for a signal handler that runs on another stack."""
    assert ptrace.MACHINE is not None
    pieces = []
    for state in registers:
        pointer = state.values[ptrace.MACHINE.sp]
        for _ in range(256):  # after an overflow the pointer is below the stack
            reach = regions.above(pointer) if regions else _DEEP
            if data := memory.read_some(pointer, min(reach, _DEEP if deep else _SHALLOW)):
                pieces.append((pointer, data))
                break
            pointer = (pointer | 0xFFF) + 1
    return ThreadImage(tid, registers[0].pc, registers[0].values, pieces)


def assemble(
    target: Target, names: Mapping[int, str], threads: Iterable[ThreadImage], python: list[PyThread]
) -> Image:
    root = os.open(f"/proc/{target.pid}/root", os.O_PATH | os.O_DIRECTORY | os.O_CLOEXEC)
    native = NativeImage(root, list(_modules(target.maps)), list(threads))
    library = target.python.library if target.python else None
    return Image(target.pid, native, dict(names), python, library)


def _modules(maps: Iterable[procfs.Mapping]) -> Iterator[Module]:
    module, executable = None, False
    for mapping in maps:
        if (
            module is not None
            and mapping.path == module.path
            and (mapping.offset or not executable)
        ):
            module.end = mapping.end
            executable |= mapping.executable
            continue
        if module is not None and executable:
            yield module
        module, executable = Module(mapping.path, mapping.start, mapping.end), mapping.executable
    if module is not None and executable:
        yield module


def take(target: Target, stop: Stopper | None) -> Image:
    """Copy a live process, one thread at a time. `stop` gives a thread's full registers."""
    pid = target.pid
    python = target.python_threads()
    deep = {pid, *(thread.tid for thread in python)}
    everyone, regions, copies = threads_of(pid), Regions(pid), []
    threads = _distinct(pid, everyone, python, regions) if len(everyone) > _CROWD else everyone
    for thread in threads:
        tid = thread.pid
        with (
            contextlib.suppress(OSError),  # the thread ended
            stop(tid) if stop and may_interrupt(pid, thread) else _NO_STOP as registers,
        ):
            if state := registers or resting_registers(pid, tid):
                copies.append(
                    copy_thread(target.memory, tid, state, deep=tid in deep, regions=regions)
                )
    image = assemble(target, {thread.pid: thread.name for thread in threads}, copies, python)
    if left_out := len(everyone) - len(threads):
        image.notes.append(
            f"{left_out} threads are left out, as each waits where one of these does"
        )
    return image


def _distinct(
    pid: int, threads: list[procfs.Stat], python: list[PyThread], regions: Regions
) -> list[procfs.Stat]:
    """A pool's idle threads are at one instruction and depth, with the same Python frames."""
    frames = {thread.tid: tuple(each.frame for each in thread.frames) for thread in python}
    seen: Counter[object] = Counter()
    kept = []
    for thread in threads:
        place: object = thread.pid
        with contextlib.suppress(OSError):
            if blocked := procfs.syscall(pid, thread.pid):
                depth = regions.above(blocked.stack_pointer)
                place = blocked.program_counter, depth, frames.get(thread.pid)
        seen[place] += 1
        kept += [thread] * (seen[place] <= _ALIKE)
    return kept
