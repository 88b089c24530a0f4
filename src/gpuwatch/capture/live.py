"""Stacks of running processes. Each thread is paused on its own, and only to copy its stack."""

import contextlib
import json
import os
import subprocess
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from gpuwatch.capture import images, ptrace, stacks
from gpuwatch.model.stacks import Frame, ProcessStack, ThreadStack
from gpuwatch.sensors.target import Target
from gpuwatch.system import procfs

_STOP_DEADLINE = 0.2
_READ_DEADLINE = 3.0


@contextlib.contextmanager
def _seized(tid: int) -> Iterator[ptrace.Registers | None]:
    """Stops a thread for the length of the block, and yields its registers, or None on failure.

    SEIZE sends no SIGSTOP, so if gpuwatch dies here the kernel lets the thread run on.
    """
    if not ptrace.request(ptrace.SEIZE, tid):
        yield None
        return
    ptrace.request(ptrace.INTERRUPT, tid)
    status = ptrace.await_stop(tid, time.monotonic() + _STOP_DEADLINE)
    try:
        yield None if status is None else ptrace.registers(tid)
    finally:
        pending_signal = status if status is not None and status < 256 else 0
        ptrace.request(ptrace.DETACH, tid, 0, pending_signal)


def take_stacks(pids: Sequence[int], *, pause: bool = True) -> list[ProcessStack]:
    """One stack per process, in order. A stack's `note` says what could not be read."""

    def image_of(pid: int) -> tuple[Target, images.Image]:
        target = Target(pid, torch=False)
        return target, images.take(target, _seized if pause else None)

    taken = {pid: _on_own_thread(image_of, pid) for pid in pids}
    good = [result for result in taken.values() if not isinstance(result, str)]
    found = {pid: ProcessStack(None, pid, note=r) for pid, r in taken.items() if isinstance(r, str)}
    unwound = stacks.unwind([image for _, image in good]) if good else []
    for (target, image), frames in zip(good, unwound, strict=True):
        stack = stacks.process_stack(image, frames)
        found[target.pid] = _with_py_spy(stack, target) if target.python_problem else stack
    return [found[pid] for pid in pids]


def _on_own_thread(
    take: Callable[[int], tuple[Target, images.Image]], pid: int
) -> tuple[Target, images.Image] | str:
    """Runs `take` on a new thread, with a deadline. Returns its result, or why it failed.

    When that thread ends, the kernel releases any of the job's threads that it failed to detach
    from.
    """
    results: list[tuple[Target, images.Image] | str] = []

    def run() -> None:
        try:
            results.append(take(pid))
        except PermissionError:
            results.append("no permission to read it")
        except OSError:
            results.append("it has ended")

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(_READ_DEADLINE)
    return results[0] if results else "reading it blocks in the kernel"


def _with_py_spy(stack: ProcessStack, target: Target) -> ProcessStack:
    """Adds Python frames from py-spy, for an interpreter whose layout gpuwatch does not know.

    They are listed as separate threads, ahead of the native stacks.
    """
    program = os.path.join(sysconfig.get_path("scripts"), "py-spy")
    command = [program, "dump", "--json", "--nonblocking", "--full-filenames", f"--pid={stack.pid}"]
    try:
        dump = json.loads(
            subprocess.run(command, capture_output=True, timeout=5, check=True).stdout
        )
        tids = procfs.host_tids(target.pid)
    except (OSError, subprocess.SubprocessError, ValueError):
        return replace(stack, note=f"no Python frames: {target.python_problem}")
    threads = [
        ThreadStack(
            tids.get(thread["os_thread_id"], thread["os_thread_id"]),
            thread["thread_name"],
            holds_gil=thread["owns_gil"],
            frames=tuple(Frame(f["name"], f["filename"], f["line"]) for f in thread["frames"]),
        )
        for thread in dump
    ]
    note = f"Python frames are from py-spy, and listed apart: {target.python_problem}"
    return replace(stack, threads=(*threads, *stack.threads), note=note)
