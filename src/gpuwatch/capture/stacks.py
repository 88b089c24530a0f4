"""Unwinds images, and merges their native and Python frames in call order."""

import subprocess
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from gpuwatch.capture.images import Image
from gpuwatch.capture.unwinder import Unwound
from gpuwatch.model.stacks import Frame, ProcessStack, ThreadStack
from gpuwatch.sensors.cpython.interpreter import PyFrame
from gpuwatch.system.helpers import helper_command

_DEADLINE = 20.0
_MAX_NATIVE = 160
EVAL = ("_PyEval_EvalFrameDefault", "_TAIL_CALL_")


class Origin(NamedTuple):
    """The thread that faulted, and where."""

    tid: int
    pc: int | None = None  # where the fault happened, if it went to a signal handler first


def unwind(images: Sequence[Image]) -> list[Unwound]:
    """Unwinds the images in a helper process, and closes them.

    If unwinding fails, each image gets a note and no native frames.
    """
    try:
        done = subprocess.run(
            helper_command("gpuwatch.capture.unwinder"),
            input=msgspec.msgpack.encode([image.native for image in images]),
            capture_output=True,
            pass_fds=[image.native.root for image in images],
            timeout=_DEADLINE,
            start_new_session=True,
            check=False,
        )
        if done.returncode == 0:
            return msgspec.msgpack.decode(done.stdout, type=list[Unwound])
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        reason = said or f"the unwinder ended with status {done.returncode}"
    except (OSError, subprocess.TimeoutExpired, UnicodeEncodeError) as error:
        reason = type(error).__name__
    finally:
        for image in images:
            image.close()
    for image in images:
        image.notes.append(f"no native frames: {reason}")
    return [Unwound({}, {}) for _ in images]


def passes_through(unwound: Unwound, origin: Origin) -> bool:
    return any(address == origin.pc for address, _ in unwound.threads.get(origin.tid, ()))


def process_stack(image: Image, unwound: Unwound, origin: Origin | None = None) -> ProcessStack:
    python = {thread.tid: thread for thread in image.python if thread.frames}
    threads = []
    for tid, name in image.names.items():
        native = unwound.threads.get(tid, [])
        faulted = origin is not None and origin.tid == tid
        if origin and faulted:  # the frames above the fault are its handler's
            native = native[next((i for i, (a, _) in enumerate(native) if a == origin.pc), 0) :]
        own = python.get(tid)
        frames = merge([f for _, f in native], own.frames if own else [], image.python_library)
        threads.append(ThreadStack(tid, name, faulted, bool(own and own.holds_gil), frames))
    threads.sort(key=lambda thread: (not thread.faulted, thread.tid not in python))
    return ProcessStack(None, image.pid, tuple(threads), note="; ".join(image.notes) or None)


def merge(
    native: Sequence[Frame], python: Sequence[PyFrame], interpreter: str | None
) -> tuple[Frame, ...]:
    """Merges a thread's native and Python frames into one stack, innermost first.

    Each native frame of the evaluation loop is replaced by the Python frames that it was running.
    `interpreter` is the path of the library that holds CPython.
    """
    runs: list[list[Frame]] = [[]]
    for entry in python:
        runs[-1].append(entry.frame)
        if entry.entry:
            runs.append([])
    merged: list[Frame] = []
    last_python, kept = None, 0
    for frame in native:
        internal = frame.library == interpreter
        if internal and python and (frame.function or "").startswith(EVAL):
            merged += runs.pop(0) if runs else ()
            last_python = len(merged)
        elif not (internal and last_python is not None) and kept < _MAX_NATIVE:
            # CPython's own native frames are kept only where they are deeper than any Python frame.
            merged.append(frame)
            kept += 1
    at = len(merged) if last_python is None else last_python
    # Add the Python frames that native unwinding did not reach.
    merged[at:at] = [frame for run in runs for frame in run]
    return tuple(merged)
