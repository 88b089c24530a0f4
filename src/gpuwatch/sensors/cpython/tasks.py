"""asyncio's tasks. A thread that runs an event loop shows none of their frames while they wait."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpuwatch.model.stacks import is_stdlib
from gpuwatch.sensors.cpython.instances import attributes, fields, nearby, type_name
from gpuwatch.sensors.cpython.interpreter import MAX_FRAMES, Interpreter, PyFrame
from gpuwatch.system.memory import UnreadableError

TASK = "_asyncio.Task"
_COROUTINES = ("coroutine", "generator", "async_generator")
_WRAPPERS = ("async_generator_asend", "coroutine_wrapper")  # their first field is what they wrap
_DEEPEST = 16  # tasks, each of which awaits the next


class Task(NamedTuple):
    frames: list[PyFrame]  # innermost first
    waiter: int  # the future that it awaits


def is_polling(frames: Sequence[PyFrame]) -> bool:
    """The thread is in its event loop's own wait. uvloop's has no Python frame."""
    places = [f"{frame.code.file}:{frame.code.name}" for frame in frames[:2]]
    in_c = ("/asyncio/runners.py:run", "/uvloop/__init__.py:run")
    if len(places) < 2:
        return False
    selects = places[0].endswith("/selectors.py:select") and places[1].endswith(":_run_once")
    return selects or places[0].endswith(in_c)


def awaiting(python: Interpreter, frames: Sequence[PyFrame]) -> list[Task]:
    """The task that the thread's loop was run for, then the task that it awaits, and so on."""
    tasks: list[Task] = []
    if not is_polling(frames):
        return tasks
    with contextlib.suppress(UnreadableError):
        runner = next((f for f in frames[:5] if f.code.name in ("run_until_complete", "run")), None)
        own = python.locals(runner) if runner else {}
        candidates = [own.get("future", 0), own.get("task", 0)]
        while len(tasks) < _DEEPEST and (task := _first_pending(python, candidates, tasks)):
            tasks.append(task)
            candidates = [task.waiter, *_gathered(python, task)]
    return tasks


def _gathered(python: Interpreter, task: Task) -> Iterable[int]:
    """gather, wait and TaskGroup await a future of their own, which stands for several tasks."""
    variables = [attributes(python.objects, task.waiter).get("_children", 0)]
    if task.frames[0].code.file.endswith(("/asyncio/tasks.py", "/asyncio/taskgroups.py")):
        variables += python.locals(task.frames[0]).values()
    return [address for address, kind in nearby(python.objects, variables) if kind == TASK]


def _first_pending(python: Interpreter, addresses: Iterable[int], seen: list[Task]) -> Task | None:
    """Of several, one that only sleeps is the least likely to be what holds up the rest."""
    pending = (_pending(python, address) for address in addresses if address)
    fresh = [task for task in pending if task and all(task.waiter != t.waiter for t in seen)]
    return min(fresh, key=lambda task: task.frames[0].code.name == "sleep", default=None)


def _pending(python: Interpreter, address: int) -> Task | None:
    """No header has a task's layout, but its waiter is always just before its coroutine."""
    objects = python.objects
    words = fields(objects, address) if type_name(objects, address) == TASK else []
    at = max((n for n, (_, kind) in enumerate(words) if kind == "coroutine"), default=0)
    if not at or not (waiter := words[at - 1][0]):
        return None
    frames, awaited = [], words[at][0]
    for _ in range(MAX_FRAMES):
        if (kind := type_name(objects, awaited)) in _WRAPPERS:
            awaited = objects.memory.word(awaited + 16)
        elif kind in _COROUTINES:
            frame, awaited = python.suspended(awaited)
            frames.append(frame)
        else:
            break
    return Task(frames[::-1], waiter)


def awaited_call(task: Task) -> PyFrame | None:
    """The outermost of asyncio's own frames in which the task waits, such as that of Queue.get."""
    outermost = None
    for frame in task.frames:
        if not is_stdlib(frame.code.file):
            break
        outermost = frame
    return outermost
