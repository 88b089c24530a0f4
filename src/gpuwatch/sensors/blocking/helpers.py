"""Whether the threads, tasks and children that a process waits for are getting on with their work.

Workers that call a slow service use no CPU to speak of, and the thread that waits for them all
stands still for hours. Only their own lines and variables, and the data on their connections, show
that the job is healthy.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuwatch.model.obstacles import WITHIN_PROGRAM, Blocker, Obstacle
from gpuwatch.model.stacks import is_user_frame
from gpuwatch.sensors.blocking import wakers
from gpuwatch.sensors.blocking.files import connections_awaited
from gpuwatch.sensors.blocking.subjects import Thread
from gpuwatch.sensors.cpython import tasks
from gpuwatch.sensors.cpython.interpreter import PyFrame
from gpuwatch.sensors.cpython.places import Places
from gpuwatch.system import sockets

_MOST = 16  # the most threads, and the most tasks of one loop, that are compared
_PING = 128  # bytes. A connection that carries no more between two looks is only being kept alive.
# A thread that is in one of these calls waits for time to pass, or for another thread.
_PAUSES = ("clock_nanosleep", "nanosleep", "futex")
_Key = tuple[int, str | None]  # a thread's id, and the name of its task if a task is meant


class _Helper(NamedTuple):
    thread: Thread
    frames: Sequence[PyFrame]
    needed: bool  # the wait is known to depend on it
    task: str | None = None
    wakes: bool = False  # it is a task whose code would end the wait

    @property
    def key(self) -> _Key:
        return self.thread.tid, self.task

    @property
    def pauses(self) -> bool:
        if self.task is not None:
            return self.frames[0].code.name == "sleep"
        call = self.thread.syscall()
        # Up to Python 3.10, time.sleep() is a select() on no descriptors.
        in_select = call is not None and call.name in ("select", "pselect")
        return call is None or call.name in _PAUSES or (in_select and not call.arguments[0])


class Movement(NamedTuple):
    """What has changed between two looks."""

    stirred: bool = False  # some helper moved, which a heartbeat or a retry loop does too
    # A helper that is needed has moved on to a wait for input or output, or data has flowed for it.
    progressed: bool = False


class Helpers:
    """Compares each look at a process's helpers with the look before."""

    def __init__(self) -> None:
        self._places: dict[_Key, Places] = defaultdict(Places)
        self._last: dict[_Key, int] = {}
        self._carried: dict[int, int] = {}  # bytes, by a connection's inode
        self._sleepers: set[_Key] = set()  # the living tasks that have been seen to sleep

    def movement(self, lead: Thread, chain: Sequence[Obstacle]) -> Movement:
        helpers = list(_helpers(lead, chain))
        moved, served = self._moved(helpers), self._served(helpers)
        working = (*served, *(each for each in moved if not each.pauses))
        unsure = self._loops_with_a_heartbeat(helpers)
        sure = (each.wakes or (each.needed and each.thread.tid not in unsure) for each in working)
        return Movement(bool(moved or served), any(sure))

    def _loops_with_a_heartbeat(self, helpers: Sequence[_Helper]) -> set[int]:
        """The threads in whose event loops a task that sleeps runs beside others.

        What such a loop sends and receives may be only that task's reports.
        """
        own = [each for each in helpers if each.task is not None]
        self._sleepers = {each.key for each in own if each.pauses or each.key in self._sleepers}
        counts = Counter(each.thread.tid for each in own)
        return {tid for tid, _ in self._sleepers if counts[tid] > 1}

    def _moved(self, helpers: Sequence[_Helper]) -> list[_Helper]:
        """Those whose own code has reached another line, or has changed a variable."""
        by_key = {each.key: each for each in helpers if each.frames}
        self._places = defaultdict(Places, {key: self._places[key] for key in by_key})
        before, self._last = self._last, {}
        for key, helper in by_key.items():
            own = [each for each in helper.frames if is_user_frame(each.frame)]
            self._last[key] = self._places[key].of(helper.thread.process.interpreter, own)
        return [by_key[key] for key, place in self._last.items() if before.get(key, place) != place]

    def _served(self, helpers: Sequence[_Helper]) -> list[_Helper]:
        """The threads that wait on a connection over which data has flowed."""
        before, self._carried, found = self._carried, {}, []
        for helper in (each for each in helpers if each.task is None):
            for connection in connections_awaited(helper.thread):
                if (count := sockets.bytes_moved(connection)) is not None:
                    self._carried[connection.inode] = count
                    found += [helper] * (count - before.get(connection.inode, count) > _PING)
        return found


def _helpers(waiter: Thread, chain: Sequence[Obstacle]) -> Iterator[_Helper]:
    """The helpers of each wait in the chain, for as far as it stays within the program."""
    for link in chain:
        if link.kind is Blocker.TASK:
            call = tasks.awaited_by_loop(waiter.process.interpreter, waiter.python)
            for each in _tasks_of(waiter, needed=False):
                wakes = call and wakers.ends_the_wait(waiter, each.frames, waiter, call)
                yield each._replace(wakes=bool(wakes))
            yield from _bystanders(waiter.others()) if link is chain[-1] else ()
        elif link.kind is Blocker.SIGNAL:
            yield from _beside(waiter)
            return
        elif link.kind not in WITHIN_PROGRAM or link.holder is None or link.presumed:
            yield from [_Helper(waiter, (), needed=True)] * (link.kind is Blocker.SOCKET)
            return
        else:
            process = waiter.process.host.process(link.holder.pid)
            waiter = Thread(process, link.holder.tid or process.pid)
            yield _Helper(waiter, waiter.py_frames, needed=True)


def _beside(waiter: Thread) -> Iterator[_Helper]:
    """The helpers of a wait that names no holder, such as one on a queue or an event."""
    needed = wakers.living(waiter)
    for thread in needed[:_MOST]:
        yield _Helper(thread, thread.py_frames, needed=True)
        yield from _tasks_of(thread, needed=True)
    # If one of those has work in hand, it is not waiting for the other threads in turn.
    if all(map(wakers.awaited_call, needed)):
        children = waiter.process.children() if wakers.is_between_processes(waiter) else []
        yield from _bystanders([t for t in (*waiter.others(), *children) if t not in needed])


def _bystanders(threads: Sequence[Thread]) -> Iterator[_Helper]:
    """Those that run the job's own code. Any of them might end a wait, by way of a callback."""
    for thread in [each for each in threads if each.runs_own_code][:_MOST]:
        yield _Helper(thread, thread.py_frames, needed=False)
    for thread in threads[:_MOST]:
        yield from _tasks_of(thread, needed=False)


def _tasks_of(thread: Thread, *, needed: bool) -> list[_Helper]:
    """The waiting tasks of the thread's event loop that run the job's own code."""
    found = tasks.all_of(thread.process.interpreter, thread.python)
    own = (task for task in found if any(is_user_frame(each.frame) for each in task.frames))
    return [_Helper(thread, task.frames, needed, task.name) for task in own][:_MOST]
