"""Reads asyncio's tasks, whose frames are in no thread's stack while they wait."""

import bisect
import contextlib
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from gpuwatch.model import frames as meanings
from gpuwatch.model.stacks import is_stdlib, is_user_frame
from gpuwatch.sensors.cpython.instances import (
    as_text,
    attributes,
    fields,
    members,
    type_name,
)
from gpuwatch.sensors.cpython.interpreter import MAX_FRAMES, Interpreter, PyFrame, PyThread
from gpuwatch.system.memory import Memory, UnreadableError

TASK = "_asyncio.Task"
_COROUTINES = ("coroutine", "generator", "async_generator")
_WRAPPERS = ("async_generator_asend", "coroutine_wrapper")  # their first field is what they wrap
_DEEPEST = 16  # the longest chain of tasks that is followed, each awaiting the next
_MOST_TASKS = 64  # the most tasks of one event loop that are searched for a request
_MOST_GATHERED = 1024  # the most tasks of one gather() that are checked for being finished
_GATHERING = ("/asyncio/tasks.py", "/asyncio/taskgroups.py")
# The offset of an object's first field, where a task has its loop and a weakref its target.
_FIRST_FIELD = 16
_THREAD_STATE_WORDS = 128


class Task(NamedTuple):
    frames: list[PyFrame]  # innermost first
    waiter: int  # the future that it awaits
    name: str  # by default it holds a number that rises with each new task
    # Of the tasks that it awaits together, as in gather(), some that have yet to finish.
    outstanding: tuple[int, ...] = ()


class _Head(NamedTuple):
    waiter: int
    coroutine: int
    name: str
    waiter_at: int  # the offset of `waiter` in a task


def is_polling(frames: Sequence[PyFrame]) -> bool:
    """Whether the thread is in its event loop's own wait. uvloop's wait has no Python frame."""
    places = [f"{frame.code.file}:{frame.code.name}" for frame in frames[:2]]
    in_c = ("/asyncio/runners.py:run", "/uvloop/__init__.py:run", "/uvicorn/_compat.py:asyncio_run")
    if len(places) < 2:
        return False
    selects = places[0].endswith("/selectors.py:select") and places[1].endswith(":_run_once")
    return selects or places[0].endswith(in_c)


def of_main_task(python: Interpreter, thread: PyThread) -> list[Task]:
    """The task for which the thread's loop was started, then the task that it awaits, and so on."""
    return _from(python, _main_task(python, thread.frames)) if is_polling(thread.frames) else []


def of_oldest_request(python: Interpreter, thread: PyThread) -> list[Task]:
    """The task of the oldest unanswered request or of the running cell, and those that it awaits.

    It is empty if the thread's loop has neither.
    """
    if not is_polling(thread.frames):
        return []
    cell = 0
    with contextlib.suppress(UnreadableError):
        heads = {address: _head(python, address) for address in _all_tasks(python, thread)}
        by_age = sorted((len(head.name), head.name, at) for at, head in heads.items() if head)
        for *_, address in by_age:
            if (task := _pending(python, address)) and _is_a_request(python, task):
                return _from(python, address)
            if task and meanings.shows("runs_a_cell", (each.frame for each in task.frames)):
                cell = address  # a request is preferred, as a cell may be what runs the server
    return _from(python, cell)


def all_of(python: Interpreter | None, thread: PyThread | None) -> Iterator[Task]:
    """The waiting tasks of the thread's event loop, if it polls one."""
    if python and thread and is_polling(thread.frames):
        with contextlib.suppress(UnreadableError):
            yield from filter(None, (_pending(python, at) for at in _all_tasks(python, thread)))


def awaited_by_loop(python: Interpreter | None, thread: PyThread | None) -> PyFrame | None:
    """The call, such as Queue.join, in which the running cell or the loop's main task waits."""
    if python is None or thread is None:
        return None
    chain = of_oldest_request(python, thread) or of_main_task(python, thread)
    return awaited_call(chain[-1]) if chain else None


def frames_of(chain: Sequence[Task]) -> list[PyFrame]:
    """The frames of tasks that await one another, as one stack with the innermost first."""
    return [frame for task in reversed(chain) for frame in task.frames]


def _is_a_request(python: Interpreter, task: Task) -> bool:
    """Whether the task runs a handler of the user's, or has a worker thread run it.

    A handler that streams events or holds a WebSocket may wait for as long as its client stays, so
    it does not count.
    """
    stack = [each.frame for each in task.frames]
    if not meanings.in_a_handler(stack):
        delegates = meanings.shows("awaits_a_thread", stack)
        return delegates and meanings.shows("handles_a_request", stack)
    own = (python.locals(each) for each in task.frames if is_user_frame(each.frame))
    kinds = (type_name(python.objects, v) for names in own for v in names.values() if v)
    return meanings.programs().streams.isdisjoint(kinds)


def _main_task(python: Interpreter, frames: Sequence[PyFrame]) -> int:
    """The address of the task for which the loop was started, or 0 under `run_forever`."""
    with contextlib.suppress(UnreadableError):
        runner = next((f for f in frames[:5] if f.code.name in ("run_until_complete", "run")), None)
        own = python.locals(runner) if runner else {}
        return own.get("future") or own.get("task", 0)
    return 0


def _all_tasks(python: Interpreter, thread: PyThread) -> Iterator[int]:
    """The addresses of the tasks of the loop that the thread polls."""
    objects, word = python.objects, python.objects.memory.word
    if main := _main_task(python, thread.frames):
        loop = word(main + _FIRST_FIELD)
    else:
        loop = python.local(thread.frames[0], "loop") or python.local(thread.frames[1], "self")
    if objects.minor >= 14:
        everywhere: Iterable[int] = _linked_to_thread(python, thread, loop)
    else:
        name = "_all_tasks" if objects.minor < 12 else "_scheduled_tasks"
        weak_set = attributes(objects, python.module_global("asyncio.tasks", name)).get("data", 0)
        references = members(objects, weak_set)[:_MOST_TASKS] if weak_set else ()
        everywhere = (word(each + _FIRST_FIELD) for each in references)
    return (task for task in everywhere if task and word(task + _FIRST_FIELD) == loop)


def _linked_to_thread(python: Interpreter, thread: PyThread, loop: int) -> Iterator[int]:
    """The addresses of a thread's tasks, from the circular list that Python 3.14 keeps.

    The list's links are the last two words of each task. Its head is two words after the running
    loop in the thread's state. That place is searched for, as it moves between patch releases.
    """
    memory, task_type = python.objects.memory, python.module_global("_asyncio", "Task")
    state = memory.words(thread.state, _THREAD_STATE_WORDS)
    if not task_type or not loop or loop not in state:
        return
    links_at = memory.word(task_type + python.objects.layout["type_size"]) - 16
    head = node = thread.state + 8 * (state.index(loop) + 2)
    for _ in range(_MOST_TASKS):
        if (node := memory.word(node)) == head:
            return
        yield node - links_at


def _from(python: Interpreter, first: int) -> list[Task]:
    tasks, candidates = list[Task](), [first]
    with contextlib.suppress(UnreadableError):
        while len(tasks) < _DEEPEST and (task := _first_pending(python, candidates, tasks)):
            tasks.append(task)
            candidates = [task.waiter, *task.outstanding[:_MOST_TASKS]]
    return tasks


def _outstanding(python: Interpreter, task: Task, address: int, waiter_at: int) -> tuple[int, ...]:
    """The addresses of the unfinished tasks that `task` awaits through gather, wait or a TaskGroup.

    Each of those awaits a future of its own, which stands for several tasks. There may be a million
    of them, so each is judged by one read, and only those around the front of the queue are read.
    """
    objects, memory = python.objects, python.objects.memory
    variables = [attributes(objects, task.waiter).get("_children", 0)]
    if task.frames and task.frames[0].code.file.endswith(_GATHERING):
        own = python.locals(task.frames[0])
        variables += (*own.values(), attributes(objects, own.get("self", 0)).get("_tasks", 0))
    if not any(variables):
        return ()
    task_type, layout = memory.word(address + 8), struct.Struct(f"<8xQ{waiter_at - 16}xQ")

    def waits(other: int) -> bool:
        raw = memory.read_some(other, layout.size)
        kind, waiter = layout.unpack(raw) if len(raw) == layout.size else (0, 0)
        return bool(kind == task_type and waiter)

    found: list[int] = []
    for each in filter(None, variables):
        if type_name(objects, each) == "list":
            size, items = memory.words(each + 16, 2)
            found += _around_the_front(memory, items, size, waits)
        else:
            found += members(objects, each) or [each]
    return tuple(filter(waits, found))


def _around_the_front(
    memory: Memory, items: int, size: int, waits: Callable[[int], bool]
) -> Sequence[int]:
    """Those of a list's tasks that lie around the first one which has not finished."""
    count = min(size, _MOST_GATHERED)
    places = range(size if size > count else 0)
    front = bisect.bisect(places, False, key=lambda at: waits(memory.word(items + 8 * at)))
    return memory.words(items + 8 * max(0, min(front - count // 2, size - count)), count)


def _first_pending(python: Interpreter, addresses: Iterable[int], seen: list[Task]) -> Task | None:
    """One of these tasks that still waits.

    A task that only sleeps comes last, as it is the least likely to hold up the rest.
    """
    pending = (_pending(python, address) for address in addresses if address)
    fresh = [task for task in pending if task and all(task.waiter != t.waiter for t in seen)]
    return min(fresh, key=lambda task: task.frames[0].code.name == "sleep", default=None)


def _head(python: Interpreter, address: int) -> _Head | None:
    """The fields of the task at an address. None if it is not a task, is running or has ended.

    No C header gives a task's layout, but its coroutine always lies between its waiter and its
    name.
    """
    objects = python.objects
    with contextlib.suppress(UnreadableError):
        words = fields(objects, address) if type_name(objects, address) == TASK else []
        at = max((n for n, (_, kind) in enumerate(words) if kind == "coroutine"), default=0)
        if at and (waiter := words[at - 1][0]):
            name = as_text(objects, words[at + 1][0]) or ""
            return _Head(waiter, words[at][0], name, _FIRST_FIELD + 8 * (at - 1))
    return None


def _pending(python: Interpreter, address: int) -> Task | None:
    """The task at an address, if it is waiting for something."""
    if (head := _head(python, address)) is None:
        return None
    objects, frames, awaited = python.objects, [], head.coroutine
    for _ in range(MAX_FRAMES):
        if (kind := type_name(objects, awaited)) in _WRAPPERS:
            awaited = objects.memory.word(awaited + _FIRST_FIELD)
        elif kind in _COROUTINES:
            frame, awaited = python.suspended(awaited)
            frames.append(frame)
        else:
            break
    task = Task(frames[::-1], head.waiter, head.name)
    with contextlib.suppress(UnreadableError):
        return task._replace(outstanding=_outstanding(python, task, address, head.waiter_at))
    return task


def awaited_call(task: Task) -> PyFrame | None:
    """The outermost of asyncio's own frames in which the task waits, such as that of Queue.get."""
    outermost = None
    for frame in task.frames:
        if not is_stdlib(frame.code.file):
            break
        outermost = frame
    return outermost
