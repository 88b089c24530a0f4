"""Finds the thread, task or child that should have ended a wait, and has died."""

import contextlib
import functools
import os
import re
import signal
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuwatch.model.frames import waits_for_requests
from gpuwatch.model.logs import Raised
from gpuwatch.model.obstacles import Ended, Thrown
from gpuwatch.model.stacks import Frame, is_stdlib, user_frame
from gpuwatch.model.text import signal_name
from gpuwatch.sensors.blocking.subjects import Thread
from gpuwatch.sensors.blocking.wakers import would_wake
from gpuwatch.sensors.cpython import exceptions, tasks
from gpuwatch.sensors.cpython.instances import attributes, fields, is_exception, members
from gpuwatch.sensors.cpython.interpreter import PyFrame
from gpuwatch.system.memory import UnreadableError

_TRACEBACK_OF = re.compile(
    r"Exception in thread|Task exception was never retrieved|Process [\w.-]+-\d[\d:]*:"
    r"|Process .{1,80}:\n.{0,80}Traceback"
)


class Casualty(NamedTuple):
    kind: str  # "thread", "task" or "process"
    thrown: Thrown
    frames: Sequence[Frame]
    heading: str = ""  # the lines above its traceback, in which multiprocessing names the process

    def as_ended(self, name: str) -> Ended:
        return Ended(name, str(self.thrown), self.thrown.frame)


def dead_waker(thread: Thread, waiting: Sequence[PyFrame], wakes: re.Pattern[str]) -> Ended | None:
    """The last thread or task to have died whose code would have ended the wait."""
    for death in (*_in_variables(thread, waiting), *logged(thread, "thread", "task")):
        if would_wake(thread, death.frames, wakes):
            outermost = next(f for f in reversed(death.frames) if not is_stdlib(f.file or ""))
            return death.as_ended(f"{death.kind} {outermost.function}")
    return None


def has_busy_children(thread: Thread) -> bool:
    """Whether the process has a child that is not just waiting for work.

    Such a child can end any wait, through a callback, a task that awaits it, or SIGCHLD.
    """
    living = (child for child in thread.process.children() if child.process.stat.state != "Z")
    return not all(waits_for_requests(child.frames) for child in living)


def logged(thread: Thread, *kinds: str) -> list[Casualty]:
    """The deaths of these kinds whose tracebacks are in the job's output, the latest first."""
    found = _in_output(thread.process.host.output())
    return [death for death in reversed(found) if death.kind in kinds]


def _in_variables(thread: Thread, waiting: Sequence[PyFrame]) -> Iterator[Casualty]:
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
                yield Casualty("task" if kind == tasks.TASK else "thread", thrown, frames)


@functools.lru_cache(4)
def _in_output(text: str) -> list[Casualty]:
    if not (start := _TRACEBACK_OF.search(text)):
        return []
    # Imported here because the log readers' patterns take a while to compile, and a healthy job
    # never needs them.
    from gpuwatch.formats.logs.reader import read_text

    text = text[text.rfind("\n", 0, start.start()) + 1 :]
    lines, found, previous_end = text.split("\n"), list[Casualty](), 0
    for sign in read_text(text, "stderr").signs:
        if isinstance(sign, Raised) and sign.error:
            thrown = Thrown(sign.error, sign.message.partition("\n")[0], user_frame(sign.frames))
            if any(frame.function == "_bootstrap_inner" for frame in sign.frames):
                found.append(Casualty("thread", thrown, sign.frames))
            elif any(frame.function == "_bootstrap" for frame in sign.frames[-1:]):
                heading = "\n".join(lines[previous_end : sign.line])
                found.append(Casualty("process", thrown, sign.frames, heading))
                previous_end = previous_end if sign.mixed else sign.end
            elif any("future: <Task" in line for line in lines[max(0, sign.line - 3) : sign.line]):
                found.append(Casualty("task", thrown, sign.frames))
    return found


def child(thread: Thread, wakes: re.Pattern[str] | None = None) -> Ended | None:
    """A child of the thread's process that has failed, if there is one.

    With `wakes`, a child is passed over if its traceback shows that it ran no such code, or if it
    was ended on purpose, as by Process.terminate().
    """
    tracebacks = logged(thread, "process")
    for pid, (code, name) in _ended_children(thread).items():
        own = (each for each in tracebacks if name and f"Process {name}:" in each.heading)
        if code == 1 and (raised := next(own, None)):
            if wakes is None or would_wake(thread, raised.frames, wakes):
                return raised.as_ended(f"worker {pid}")
        elif code and (wakes is None or code != -signal.SIGTERM):
            return Ended(f"worker {pid}", signal_name(-code) if code < 0 else f"exit status {code}")
    return None


def _ended_children(thread: Thread) -> dict[int | None, tuple[int | None, str | None]]:
    """By pid, the exit status of each child that has ended, and its name in multiprocessing.

    A child that has not been reaped is found as a zombie. Afterwards, its Process object has the
    exit status.
    """
    process, host = thread.process, thread.process.host
    children = (host.stats[pid] for pid in host.children(process.pid))
    found: dict[int | None, tuple[int | None, str | None]] = {
        each.pid: (os.waitstatus_to_exitcode(each.exit_code), None)
        for each in children
        if each.state == "Z" and (each.forked or each.name.startswith("python"))
    }
    if (python := process.interpreter) is None:
        return found
    objects = python.objects
    started = [at for at, kind in thread.nearby(thread.py_frames) if kind.endswith("Process")]
    for package in ("multiprocessing", "multiprocess") if found else ():
        unreaped = python.module_global(f"{package}.process", "_children")
        started += members(objects, unreaped) if unreaped else ()
    for address in started:
        with contextlib.suppress(UnreadableError):  # a set keeps a dummy for each removed item
            own = attributes(objects, address)
            popen = attributes(objects, own.get("_popen", 0))
            pid, code = (objects.signed_int(popen.get(n, 0)) for n in ("pid", "returncode"))
            found[pid] = found[pid][0] if pid in found else code, thread.text(own.get("_name"))
    return found
