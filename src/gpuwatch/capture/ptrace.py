"""The ptrace calls that gpuwatch makes. It only ever reads; it writes no memory or register."""

import ctypes
import os
import struct
import time
from typing import NamedTuple

CONT, DETACH, GETEVENTMSG, GETSIGINFO, GETREGSET = 7, 17, 0x4201, 0x4202, 0x4204
SEIZE, INTERRUPT, LISTEN = 0x4206, 0x4207, 0x4208
EVENT_EXEC, EVENT_EXIT, EVENT_STOP = 4, 6, 128
FOLLOW_ALL = 0x2 | 0x4 | 0x8 | 0x10 | 0x40  # fork, vfork, clone, exec and exit
EXIT_KILL = 1 << 20
_ALL_THREADS, _OWN_CHILDREN_ONLY = 0x40000000, 0x20000000
# A stop is looked at but never consumed. If the tracer then dies, the kernel still delivers the
# signal behind it; after an ordinary waitpid that signal would be lost.
PEEK = os.WEXITED | os.WSTOPPED | os.WNOWAIT | os.WNOHANG | _ALL_THREADS | _OWN_CHILDREN_ONLY
REAP = _ALL_THREADS

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p]
_libc.ptrace.restype = ctypes.c_long


class Machine(NamedTuple):
    dwarf_order: tuple[int, ...]  # for each DWARF register, its index in the kernel's set
    pc: int  # the program counter's index in the kernel's set
    sp: int  # the stack pointer's DWARF number
    fp: int  # the frame pointer's DWARF number
    restartable: frozenset[int]  # blocking system calls that resume unharmed after a ptrace stop


MACHINES = {
    # poll, select, pause, nanosleep, wait4, futex, restart_syscall, clock_nanosleep, waitid,
    # pselect6, ppoll
    "x86_64": Machine(
        (10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0, 16),
        16,
        7,
        6,
        frozenset({7, 23, 34, 35, 61, 202, 219, 230, 247, 270, 271}),
    ),
    "aarch64": Machine(
        tuple(range(32)), 32, 31, 29, frozenset({72, 73, 95, 98, 101, 115, 128, 260})
    ),
}
MACHINE = MACHINES.get(os.uname().machine)


class Registers(NamedTuple):
    pc: int
    values: dict[int, int]  # by DWARF number


class Fault(NamedTuple):
    signal: int
    address: int | None
    registers: Registers | None


def request(kind: int, tid: int, address: int = 0, data: int = 0) -> bool:
    return bool(_libc.ptrace(kind, tid, address, data) == 0)


def last_error() -> str:
    return os.strerror(ctypes.get_errno())


def become_subreaper() -> None:
    _libc.prctl(36, 1, 0, 0, 0)


def decode_registers(raw: bytes, machine: Machine) -> Registers | None:
    if len(raw) < 8 * (max(machine.pc, *machine.dwarf_order) + 1):
        return None  # a 32-bit program
    words = struct.unpack_from(f"<{len(raw) // 8}Q", raw)
    return Registers(words[machine.pc], {n: words[i] for n, i in enumerate(machine.dwarf_order)})


def registers(tid: int) -> Registers | None:
    buffer = ctypes.create_string_buffer(512)
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(buffer), len(buffer))
    if MACHINE is None or not request(GETREGSET, tid, 1, ctypes.addressof(vector)):
        return None
    return decode_registers(buffer.raw[: vector[1]], MACHINE)


def fault(tid: int, number: int) -> Fault:
    """The signal that a stopped thread is about to receive."""
    info = ctypes.create_string_buffer(128)
    request(GETSIGINFO, tid, 0, ctypes.addressof(info))
    code, address = struct.unpack_from("<8xi4xQ", info.raw)
    # Only a signal that the kernel raised has a fault address. For any other signal, the same field
    # identifies the sender.
    return Fault(number, address if 0 < code < 128 else None, registers(tid))


def event_message(tid: int) -> int:
    message = ctypes.c_ulong()
    request(GETEVENTMSG, tid, 0, ctypes.addressof(message))
    return message.value


def await_stop(tid: int, deadline: float) -> int | None:
    """The status of the thread's next stop; None if it ended, or is stuck in the kernel."""
    pause = 0.00002
    while True:
        try:
            result = os.waitid(os.P_PID, tid, PEEK)
        except ChildProcessError:
            return None
        if result is not None:
            return result.si_status if result.si_code == os.CLD_TRAPPED else None
        if time.monotonic() > deadline:
            return None
        time.sleep(pause)
        pause = min(2 * pause, 0.005)
