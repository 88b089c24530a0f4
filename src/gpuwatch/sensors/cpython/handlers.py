"""Adds the frames of a waiting request or notebook cell to the stack of its thread.

Such code waits in an asyncio task, so its frames are not in any thread's stack.
"""

import contextlib
import time

from gpuwatch.model.frames import in_a_handler, shows
from gpuwatch.sensors.cpython import tasks
from gpuwatch.sensors.cpython.interpreter import Interpreter, PyFrame, PyThread
from gpuwatch.system.memory import UnreadableError

# While no request is found, the search takes at most this share of a core, but is repeated within
# this many seconds.
_AFFORDED, _LONGEST_PAUSE = 0.002, 3.0


class Requests:
    def __init__(self) -> None:
        self._due = 0.0

    def added_to(self, threads: list[PyThread], python: Interpreter | None) -> list[PyThread]:
        """The threads, with the frames of each event loop's oldest request added to one of them."""
        if python is None or time.monotonic() < self._due:
            return threads
        began = time.thread_time()
        owners = (_owner(python, thread, threads) for thread in threads)
        if not (changed := {owner.state: owner for owner in owners if owner}):
            pause = (time.thread_time() - began) / _AFFORDED
            self._due = time.monotonic() + min(pause, _LONGEST_PAUSE)
        return [changed.get(thread.state, thread) for thread in threads]


def _owner(python: Interpreter, loop: PyThread, threads: list[PyThread]) -> PyThread | None:
    """The thread that carries out the loop's oldest request, with the request's frames added.

    An `async def` handler goes on top of its loop's frames. A plain `def` handler runs in a worker
    thread, and the task that awaits it goes beneath that thread's frames.
    """
    if not (chain := tasks.of_oldest_request(python, loop)):
        return None
    waiting = tasks.frames_of(chain)
    worker = _worker_of(python, waiting, threads)
    frames = [*worker.frames, *waiting] if worker else [*waiting, *loop.frames]
    stack = [each.frame for each in frames]
    if not in_a_handler(stack) and not shows("runs_a_cell", stack):
        return None
    return (worker or loop)._replace(frames=frames, request=chain[0].name)


def _worker_of(
    python: Interpreter, waiting: list[PyFrame], threads: list[PyThread]
) -> PyThread | None:
    """The thread of anyio's pool that will set the future on which the `waiting` frames wait."""
    with contextlib.suppress(UnreadableError):
        call = next((each for each in waiting if shows("awaits_a_thread", [each.frame])), None)
        if call is None or not (future := python.local(call, "future")):
            return None
        for thread in threads:
            own = (frame for frame in thread.frames if "/anyio/" in frame.code.file)
            if any(python.local(frame, "future") == future for frame in own):
                return thread
    return None
