"""Who could end a wait on a queue, an event or the like. None of these records a holder."""

import ast
import contextlib
import re
from collections.abc import Iterator, Sequence

from gpuwatch.model.frames import on_top, shows, waits_for_requests
from gpuwatch.model.stacks import Frame, is_stdlib
from gpuwatch.sensors.blocking.scope import Scope
from gpuwatch.sensors.blocking.subjects import Thread
from gpuwatch.sensors.cpython import source, tasks
from gpuwatch.sensors.cpython.instances import type_name
from gpuwatch.sensors.cpython.interpreter import PyFrame
from gpuwatch.system.memory import UnreadableError

# For each method that blocks, a pattern for the methods that would wake it.
_WAKERS = {
    "get": "put|put_nowait",
    "put": "get|get_nowait",
    "join": "task_done",
    "wait": "set|notify|notify_all|wait",
    "wait_for": "notify|notify_all",
    "result": "set_result",
}
_ANY_WAKER = "release|put|set_result"
_SIGNALLING = ("/threading.py", "/queue.py", "/futures/_base.py", "/multiprocessing/")
_MOST_THREADS, _MOST_FRAMES = 64, 12


def wakers_of(call: str | None) -> re.Pattern[str]:
    """A pattern for the code that would end a wait in the method `call`, such as "Queue.get"."""
    return re.compile(rf"\.({_WAKERS.get((call or '').rpartition('.')[2], _ANY_WAKER)})\(")


def would_wake(waiter: Thread, frames: Sequence[Frame], wakes: re.Pattern[str]) -> bool:
    """Whether the source of a function in `frames` has a call that would end the wait.

    `wakes` is the pattern for such calls, such as `.put(`. The standard library is not searched.
    """
    own = (frame for frame in frames if not is_stdlib(frame.file or ""))
    return any(wakes.search(source.function_of(waiter.process.pid, frame)) for frame in own)


def awaited_call(thread: Thread) -> PyFrame | None:
    """The frame of the standard library's method, such as Event.wait, in which the thread waits."""
    outermost = None
    for frame in thread.py_frames:
        if not is_stdlib(frame.code.file) or frame.code.name in ("run", "_run", "_bootstrap"):
            break
        if any(part in frame.code.file for part in _SIGNALLING):
            outermost = frame
    return outermost


def is_between_processes(waiter: Thread) -> bool:
    """Whether the thread waits on one of multiprocessing's queues, events or the like."""
    return any("/multiprocessing/" in frame.code.file for frame in waiter.py_frames[:1])


def living(waiter: Thread) -> list[Thread]:
    """The threads and children whose code would end the wait, by a call on the awaited object."""
    if (call := awaited_call(waiter)) is None:
        return []
    children = waiter.process.children() if is_between_processes(waiter) else []
    others = [*waiter.others(), *children][:_MOST_THREADS]
    found = [other for other in others if ends_the_wait(other, other.py_frames, waiter, call)]
    return found or _loops_awaited(waiter)


def _loops_awaited(waiter: Thread) -> list[Thread]:
    """The threads whose event loops may be running a coroutine for the waiter."""
    if not shows("awaits_a_loop", on_top(waiter.frames)):
        return []
    others = (each for each in waiter.others() if not waits_for_requests(each.frames))
    python = waiter.process.interpreter
    return [each for each in others if any(tasks.all_of(python, each.python))]


def ends_the_wait(other: Thread, frames: Sequence[PyFrame], waiter: Thread, call: PyFrame) -> bool:
    """Whether the code in `frames`, which `other` runs, would end the wait in `call`."""
    ours, theirs = waiter.process.interpreter, other.process.interpreter
    with contextlib.suppress(OSError, UnreadableError):
        if ours and theirs and (awaited := ours.local(call, "self")):
            called = _woken_by(other, frames, wakers_of(call.code.name))
            if theirs is ours:
                return awaited in called
            # Another process has its own copy of the object, so only the type can be compared.
            kind = type_name(ours.objects, awaited)
            return any(type_name(theirs.objects, each) == kind for each in called)
    return False


def _woken_by(thread: Thread, frames: Sequence[PyFrame], wakes: re.Pattern[str]) -> Iterator[int]:
    """The addresses of the objects on which the frames' functions make a call that `wakes`."""
    python = thread.process.interpreter
    assert python is not None
    for frame in [each for each in frames if not is_stdlib(each.code.file)][-_MOST_FRAMES:]:
        text = source.function_in(source.lines_of(python, frame.code.file), frame.frame)
        for call in re.finditer(rf"\b([A-Za-z_][\w.]{{0,80}}){wakes.pattern}", text):
            match source.parsed(call[1]):
                case ast.Module(body=[ast.Expr(value=owner)]):
                    if address := Scope(thread, python, frame).address(owner):
                        yield address
