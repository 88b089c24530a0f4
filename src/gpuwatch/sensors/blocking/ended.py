"""Finds the thread, task or child that should have ended a wait, and has died."""

import functools
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuwatch.model.frames import waits_for_requests
from gpuwatch.model.logs import Raised
from gpuwatch.model.obstacles import Ended, Thrown
from gpuwatch.model.stacks import Frame, is_stdlib, user_frame
from gpuwatch.model.text import signal_name
from gpuwatch.sensors.blocking.subjects import Thread
from gpuwatch.sensors.cpython import exceptions, source, tasks
from gpuwatch.sensors.cpython.instances import attributes, fields, is_exception
from gpuwatch.sensors.cpython.interpreter import PyFrame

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
_TRACEBACK_OF = re.compile(
    r"Exception in thread|Task exception was never retrieved|Process [\w.-]+-\d[\d:]*:"
)


class Death(NamedTuple):
    kind: str  # "thread", "task" or "process"
    thrown: Thrown
    frames: Sequence[Frame]

    def as_ended(self, name: str) -> Ended:
        return Ended(name, str(self.thrown), self.thrown.frame)


def wakers_of(call: str | None) -> re.Pattern[str]:
    """A pattern for the code that would end a wait in the method `call`, such as "Queue.get"."""
    return re.compile(rf"\.({_WAKERS.get((call or '').rpartition('.')[2], _ANY_WAKER)})\(")


def dead_waker(thread: Thread, waiting: Sequence[PyFrame], wakes: re.Pattern[str]) -> Ended | None:
    """The last thread or task to have died whose code would have ended the wait."""
    for death in (*_in_variables(thread, waiting), *logged(thread, "thread", "task")):
        if would_wake(thread, death.frames, wakes):
            outermost = next(f for f in reversed(death.frames) if not is_stdlib(f.file or ""))
            return death.as_ended(f"{death.kind} {outermost.function}")
    return None


def would_wake(waiter: Thread, frames: Sequence[Frame], wakes: re.Pattern[str]) -> bool:
    """Whether any function in `frames`, outside the standard library, has code that `wakes`."""
    own = (frame for frame in frames if not is_stdlib(frame.file or ""))
    return any(wakes.search(source.function_of(waiter.process.pid, frame)) for frame in own)


def has_busy_children(thread: Thread) -> bool:
    """Whether the process has a child that is not just waiting for work.

    Such a child can end any wait, through a callback, a task that awaits it, or SIGCHLD.
    """
    living = (child for child in thread.process.children() if child.process.stat.state != "Z")
    return not all(waits_for_requests(child.frames) for child in living)


def logged(thread: Thread, *kinds: str) -> list[Death]:
    """The deaths of these kinds whose tracebacks are in the job's output, the latest first."""
    found = _in_output(thread.process.host.output())
    return [death for death in reversed(found) if death.kind in kinds]


def _in_variables(thread: Thread, waiting: Sequence[PyFrame]) -> Iterator[Death]:
    """The failed tasks and futures that the variables of the `waiting` frames lead to.

    The job's output does not show these, as a task or a future does not print its exception while
    something refers to it.
    """
    if (python := thread.process.interpreter) is None:
        return
    for address, kind in thread.nearby(waiting):
        held = []
        if kind == tasks.TASK:
            held = [word for word, name in fields(python.objects, address) if name]
        elif kind == "Future":
            held = [attributes(python.objects, address).get("_exception", 0)]
        for error in (word for word in held if is_exception(python.objects, word)):
            thrown, frames = exceptions.described(python, error)
            if thrown.error != "CancelledError":
                yield Death("task" if kind == tasks.TASK else "thread", thrown, frames)


@functools.lru_cache(4)
def _in_output(text: str) -> list[Death]:
    if not (start := _TRACEBACK_OF.search(text)):
        return []
    # Imported here because the log readers' patterns take a while to compile, and a healthy job
    # never needs them.
    from gpuwatch.formats.logs.reader import read_text

    text = text[text.rfind("\n", 0, start.start()) + 1 :]
    lines, found = text.split("\n"), list[Death]()
    for sign in read_text(text, "stderr").signs:
        if isinstance(sign, Raised) and sign.error:
            thrown = Thrown(sign.error, sign.message.partition("\n")[0], user_frame(sign.frames))
            if any(frame.function == "_bootstrap_inner" for frame in sign.frames):
                found.append(Death("thread", thrown, sign.frames))
            elif any(frame.function == "_bootstrap" for frame in sign.frames[-1:]):
                found.append(Death("process", thrown, sign.frames))
            elif any("future: <Task" in line for line in lines[max(0, sign.line - 3) : sign.line]):
                found.append(Death("task", thrown, sign.frames))
    return found


def child(thread: Thread) -> Ended | None:
    """A child of the thread's process that has failed, if there is one.

    A child that has not been reaped is found as a zombie. Afterwards, its multiprocessing Process
    object has the exit status.
    """
    process, host = thread.process, thread.process.host
    children = (host.stats[pid] for pid in host.children(process.pid))
    codes: dict[int | None, int | None] = {
        each.pid: os.waitstatus_to_exitcode(each.exit_code)
        for each in children
        if each.state == "Z" and (each.forked or each.name.startswith("python"))
    }
    if python := process.interpreter:
        for address, kind in thread.nearby(thread.py_frames):
            if kind.endswith("Process"):
                popen = attributes(
                    python.objects, attributes(python.objects, address).get("_popen", 0)
                )
                pid, code = (
                    python.objects.signed_int(popen.get(n, 0)) for n in ("pid", "returncode")
                )
                codes.setdefault(pid, code)
    for pid, code in codes.items():
        if code == 1 and (raised := logged(thread, "process")):
            return raised[0].as_ended(f"worker {pid}")
        if code:
            return Ended(f"worker {pid}", signal_name(-code) if code < 0 else f"exit status {code}")
    return None
