"""Copies a process's registers and stacks, so that it need not stay stopped for the unwinding."""

import bisect
import contextlib
import os
import weakref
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
# In a process with over 64 threads, only 4 of the threads that wait at the same point are copied.
_CROWD, _ALIKE = 64, 4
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

    def __post_init__(self) -> None:
        # An image that is taken after its deadline is dropped unseen, and must close too.
        self.close = weakref.finalize(self, os.close, self.native.root)


def threads_of(pid: int) -> list[procfs.Stat]:
    return [thread for thread in procfs.thread_stats(pid) if thread.state != "Z"][:_MAX_THREADS]


def may_interrupt(pid: int, thread: procfs.Stat) -> bool:
    """Whether the thread can be stopped without harm.

    A ptrace stop makes epoll_wait and some socket calls fail with EINTR, so a thread that is in
    such a call is not stopped.
    """
    if ptrace.MACHINE is None or thread.state == "D":
        return False
    blocked = procfs.syscall(pid, thread.pid)
    return blocked is None or blocked.number in (-1, *ptrace.MACHINE.restartable)


def resting_registers(pid: int, tid: int) -> ptrace.Registers | None:
    """A blocked thread's stack pointer and pc, read without stopping it. None if it is running.

    The kernel shows only these two registers, which is often enough for unwinding.
    """
    blocked = procfs.syscall(pid, tid)
    if blocked is None or ptrace.MACHINE is None:
        return None
    return ptrace.Registers(blocked.program_counter, {ptrace.MACHINE.sp: blocked.stack_pointer})


class Regions:
    """The end addresses of a process's writable mappings.

    They bound the copy of a stack, which would otherwise run on into the next thread's stack.
    """

    def __init__(self, pid: int) -> None:
        self._ends = procfs.writable_region_ends(pid)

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
    """Copies a thread's stack, from the stack pointer in each set of registers upwards.

    The first set is the current one. A second is given when a signal handler may be running on a
    stack of its own, so that the stack it interrupted is copied too.
    """
    assert ptrace.MACHINE is not None
    pieces = []
    for state in registers:
        pointer = state.values[ptrace.MACHINE.sp]
        # After a stack overflow the pointer is below the stack, so higher pages are tried in turn.
        for _ in range(256):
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
    """Copies a live process, one thread at a time.

    `stop` pauses a thread and gives its full registers. Without it, no thread is paused.
    """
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
    """The threads to copy, with only a few from each set of threads that look alike.

    Threads look alike if they are blocked at the same instruction and stack depth with the same
    Python frames, as a pool's idle threads are.
    """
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
