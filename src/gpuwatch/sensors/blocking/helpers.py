"""Whether the threads, tasks and children that a process waits for are getting on with their work.

Workers that call a slow service use no CPU to speak of, and the thread that waits for them all
stands still for hours. Only their own lines and variables show that the job is healthy.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from gpuwatch.model.obstacles import WITHIN_PROGRAM, Blocker, Obstacle
from gpuwatch.model.stacks import is_user_frame
from gpuwatch.sensors.blocking import wakers
from gpuwatch.sensors.blocking.subjects import Thread
from gpuwatch.sensors.cpython import tasks
from gpuwatch.sensors.cpython.interpreter import PyFrame
from gpuwatch.sensors.cpython.places import Places, own_frames

_MOST = 16  # the most threads, and the most tasks of one loop, that are compared
# A thread that is in one of these calls waits for time to pass, or for another thread.
_PAUSES = ("clock_nanosleep", "nanosleep", "futex")


class _Helper(NamedTuple):
    thread: Thread
    frames: Sequence[PyFrame]
    needed: bool  # the wait is known to depend on it
    task: str | None = None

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
    progressed: bool = False  # a helper that is needed moved, and now waits for input or output


class Helpers:
    """Compares each look at a process's helpers with the look before."""

    def __init__(self) -> None:
        self._places: dict[Hashable, Places] = defaultdict(Places)
        self._last: dict[tuple[int, str | None], int] = {}

    def movement(self, lead: Thread, chain: Sequence[Obstacle]) -> Movement:
        helpers = {(each.thread.tid, each.task): each for each in _helpers(lead, chain)}
        places = {key: self._place(key, each) for key, each in helpers.items()}
        before, self._last = self._last, places
        self._places = defaultdict(Places, {key: self._places[key] for key in helpers})
        moved = [helpers[key] for key, at in places.items() if before.get(key, at) != at]
        return Movement(bool(moved), any(each.needed and not each.pauses for each in moved))

    def _place(self, key: Hashable, helper: _Helper) -> int:
        return self._places[key].of(helper.thread.process.interpreter, own_frames(helper.frames))


def _helpers(waiter: Thread, chain: Sequence[Obstacle]) -> Iterator[_Helper]:
    """The helpers of each wait in the chain, for as far as it stays within the program."""
    for link in chain:
        if link.kind is Blocker.TASK:
            call = tasks.awaited_by_loop(waiter.process.interpreter, waiter.python)
            for each in _tasks_of(waiter):
                needed = call and wakers.ends_the_wait(waiter, each.frames, waiter, call)
                yield each._replace(needed=bool(needed))
        elif link.kind is Blocker.SIGNAL:
            yield from _beside(waiter, link)
            return
        elif link.kind not in WITHIN_PROGRAM or link.holder is None or link.presumed:
            return
        else:
            waiter = Thread(
                waiter.process.host.process(link.holder.pid), link.holder.tid or link.holder.pid
            )
            yield _Helper(waiter, waiter.py_frames, needed=True)


def _beside(waiter: Thread, link: Obstacle) -> Iterator[_Helper]:
    """The helpers of a wait that names no holder. They are those that run the job's own code."""
    needed, others = wakers.living(waiter), waiter.others()
    yield from (_Helper(each, each.py_frames, needed=True) for each in needed[:_MOST])
    if not all(map(wakers.awaited_call, needed)):
        return  # one of them has work in hand, so it is not waiting for the other threads
    if wakers.is_between_processes(waiter):
        others += waiter.process.children()
    own = [each for each in others if each.runs_own_code and each not in needed]
    yield from (_Helper(each, each.py_frames, needed=False) for each in own[:_MOST])
    # A future that is not a pool's is most likely that of a coroutine, in another thread's loop.
    for other in waiter.others()[:_MOST]:
        yield from (t._replace(needed=link.target == "Future.result") for t in _tasks_of(other))


def _tasks_of(thread: Thread) -> list[_Helper]:
    """The waiting tasks of the thread's event loop that run the job's own code."""
    found = tasks.all_of(thread.process.interpreter, thread.python)
    own = (task for task in found if any(is_user_frame(each.frame) for each in task.frames))
    return [_Helper(thread, task.frames, False, task.name) for task in own][:_MOST]
