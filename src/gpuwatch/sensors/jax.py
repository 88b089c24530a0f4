"""Reads a JAX process's distributed state, and whether a thread waits in a compiled program."""

import os
import struct
from typing import NamedTuple

from gpuwatch.model.jobs import Call
from gpuwatch.model.stacks import is_stdlib
from gpuwatch.sensors.cpython.instances import as_text, attributes
from gpuwatch.sensors.cpython.interpreter import PyThread
from gpuwatch.sensors.target import Target
from gpuwatch.system import procfs
from gpuwatch.system.memory import UnreadableError

LIBRARIES = ("libjax_common.so", "xla_extension.so")
_IN_PROGRAM = Call("collective", "wait", may_compute=True)
_RUNTIME = ("libc.so", "libpthread", "libstdc++")


class Member(NamedTuple):
    number: int
    size: int
    coordinator: str | None


def membership(target: Target) -> Member | None:
    """The process's index, its job's size and its coordinator's address.

    None unless the process has called jax.distributed.initialize.
    """
    if (python := target.python) is None or not target.has_library(*LIBRARIES):
        return None
    try:
        state = attributes(
            python.objects, python.module_global("jax._src.distributed", "global_state")
        )
        index, size = (
            python.objects.small_int(state.get(name, 0)) for name in ("process_id", "num_processes")
        )
        if index is None or not size or index >= size:
            return None
        return Member(index, size, as_text(python.objects, state.get("coordinator_address", 0)))
    except UnreadableError:
        return None


def call_of(target: Target, thread: PyThread) -> Call | None:
    """The JAX call that the thread is waiting in, if any.

    A compiled function is called from C++, so often no Python frame of JAX shows the call. The
    native stack is then searched for a return address in JAX's library.
    """
    file = thread.frames[0].code.file
    if file.endswith("jax/_src/distributed.py"):
        leaving = thread.frames[0].code.name == "shutdown"
        return (
            Call("teardown", "jax.distributed.shutdown")
            if leaving
            else Call("rendezvous", "jax.distributed.initialize")
        )
    if thread.tid is None or is_stdlib(file) or file.endswith("jax/_src/compiler.py"):
        return None
    blocked = procfs.syscall(target.pid, thread.tid)
    if blocked is None or blocked.name != "futex":
        return None
    if "/jax/" in file:
        return _IN_PROGRAM
    code = [
        m for m in target.maps if m.executable and not os.path.basename(m.path).startswith(_RUNTIME)
    ]
    words = struct.iter_unpack("<Q", target.memory.read(blocked.stack_pointer, 512))
    caller = next((m.path for (word,) in words for m in code if m.start <= word < m.end), "")
    return _IN_PROGRAM if os.path.basename(caller).startswith(LIBRARIES) else None
