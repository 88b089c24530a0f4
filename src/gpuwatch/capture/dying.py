"""Records a traced process at the moment of its death, while its memory is still there."""

import contextlib
import os
import re
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from gpuwatch.capture import images, ptrace, stacks
from gpuwatch.capture.unwinder import Unwound
from gpuwatch.model.jobs import Death, MappedFile
from gpuwatch.model.secrets import masked
from gpuwatch.model.stacks import Frame, is_stdlib, user_frame
from gpuwatch.sensors import fsdp
from gpuwatch.sensors.jobs.identity import from_environment
from gpuwatch.sensors.jobs.logfile import tail
from gpuwatch.sensors.recorder.reader import MAX_WINDOW
from gpuwatch.sensors.target import Target
from gpuwatch.system import descriptors, procfs

_FREEZE_DEADLINE = 0.3
_LAST_COLLECTIVES = 256
_FRAMEWORK = re.compile("libtorch|/jaxlib/")


@dataclass
class Remains:
    death: Death
    image: images.Image | None = None
    tid: int | None = None  # the thread that took the fatal signal, or exited in a signal handler
    earlier: ptrace.Fault | None = None  # that thread's last fault that went to a signal handler

    def with_frames(self, unwound: Unwound | None) -> Death:
        death = replace(self.death, capturing=False)
        if self.image is None or unwound is None:
            return death
        origin = None if self.tid is None else stacks.Origin(self.tid)
        if origin and self.earlier and self.earlier.registers:
            handled = origin._replace(pc=self.earlier.registers.pc)
            # If the handler of an earlier fault is still on the stack, the process is dying of that
            # fault. If it has returned, the program dealt with it.
            if stacks.passes_through(unwound, handled):
                origin = handled
                death = replace(
                    death, code=-self.earlier.signal, fault_address=self.earlier.address
                )
        if (death.code or 0) >= 0:
            return death
        stack = replace(stacks.process_stack(self.image, unwound, origin), rank=death.rank)
        return replace(death, stack=stack, libraries=unwound.versions)


def complete(batch: Sequence[Remains]) -> list[Death]:
    """Unwinds the images in the batch, and returns the deaths with their stacks.

    Unwinding is slow, so it is done after the processes have been allowed to exit.
    """
    taken = [remains.image for remains in batch if remains.image]
    unwound = iter(stacks.unwind(taken) if taken else ())
    return [remains.with_frames(next(unwound) if remains.image else None) for remains in batch]


def record(
    pid: int,
    code: int,
    tid: int | None,
    address: int | None,
    earlier: ptrace.Fault | None,
    *,
    stack: bool,
) -> Remains:
    """Reads what a report needs from a dying process, and with `stack` copies its stacks too.

    Call it while the process is stopped at its fatal signal or its exit.
    """
    death = Death(
        pid,
        time.monotonic(),
        code,
        ancestors=procfs.ancestors(pid),
        fault_address=address,
        traced=True,
        stderr=_stderr_file(pid),
    )
    remains = Remains(death, tid=tid, earlier=earlier)
    with contextlib.suppress(OSError):
        if not stack and not any(_FRAMEWORK.search(m.path) for m in procfs.mappings(pid)):
            return remains
        threads = _freeze(pid) if stack else {}
        target = Target(pid)
        target.recorders.read(MAX_WINDOW)
        groups = target.groups()
        rank = target.rank_in(groups[0]) if groups else None
        entries = tuple(
            entry
            for history in target.recorders.readable
            for entry in history.collectives[-_LAST_COLLECTIVES:]
        )
        at = address if code == -signal.SIGBUS else None
        if earlier and earlier.signal == signal.SIGBUS:  # the SIGBUS went to a handler first
            at = earlier.address
        remains.death = replace(
            death,
            fault_file=_file_at(target, at) if at else None,
            shm_bytes=procfs.shm_bytes(pid),
            rank=from_environment(target.environment())[0] if rank is None else rank,
            command=masked(procfs.arguments(pid)),
            collectives=fsdp.named(entries, fsdp.modules_of(target, entries, ())),
            capturing=stack,
            left_at=_left_at(target) if code > 0 else None,
        )
        if stack:
            remains.image = _image(target, threads, remains)
    return remains


def _left_at(target: Target) -> Frame | None:
    """The line at which the process exited in the middle of a call, as os._exit does.

    None for an ordinary exit: a script that ends has no frames left, and multiprocessing ends its
    workers from a frame of the standard library.
    """
    holder = next((thread for thread in target.python_threads() if thread.holds_gil), None)
    frames = [each.frame for each in holder.frames] if holder else []
    return user_frame(frames) if frames and not is_stdlib(frames[0].file or "") else None


def _file_at(target: Target, address: int) -> MappedFile | None:
    mapping = next((m for m in target.maps if m.start <= address < m.end), None)
    if mapping is None:
        return None
    size = None
    with contextlib.suppress(OSError):
        mount = descriptors.mount_of(target.pid, mapping.path)
        # A file on a remote mount is not examined, as that mount may be what has failed.
        if mount and not mount.is_remote:
            size = os.stat(f"/proc/{target.pid}/root{mapping.path}").st_size
    return MappedFile(mapping.path, mapping.offset + address - mapping.start, size)


def _freeze(pid: int) -> dict[int, str]:
    """Stops every thread, and returns the threads' names by id.

    The tracer's loop later finds the threads stopped, and resumes them.
    """
    threads = images.threads_of(pid)
    for thread in threads:
        if thread.state != "t":
            ptrace.request(ptrace.INTERRUPT, thread.pid)
    deadline = time.monotonic() + _FREEZE_DEADLINE
    for thread in threads:
        ptrace.await_stop(thread.pid, deadline)
    return {thread.pid: thread.name for thread in threads}


def _image(target: Target, names: dict[int, str], remains: Remains) -> images.Image:
    python = target.python_threads()
    deep = {target.pid, remains.tid, *(thread.tid for thread in python)}
    copies, regions = [], images.Regions(target.pid)
    for tid in names:
        with contextlib.suppress(OSError):
            if now := ptrace.registers(tid) or images.resting_registers(target.pid, tid):
                before = (
                    remains.earlier.registers if remains.earlier and tid == remains.tid else None
                )
                states = (now, before) if before else (now,)
                copies.append(
                    images.copy_thread(
                        target.memory, tid, *states, deep=tid in deep, regions=regions
                    )
                )
    image = images.assemble(target, names, copies, python)
    if target.python_problem:
        image.notes.append(f"no Python frames: {target.python_problem}")
    return image


def _stderr_file(pid: int) -> str | None:
    """The tail of the process's stderr, or None unless that is a regular file.

    A pipe can't be read back, so its text is kept by the relay instead.
    """
    path = f"/proc/{pid}/fd/2"
    try:
        # A file that is also gpuwatch's own stderr is skipped here. It is read elsewhere, from the
        # offset at which the command began.
        if not os.path.isfile(path) or os.path.samefile(path, "/proc/self/fd/2"):
            return None
        with open(path, "rb") as file:
            return tail(file.fileno())
    except OSError:
        return None
