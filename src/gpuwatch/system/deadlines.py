"""Deadlines for reads that the kernel can block.

Reading a process's memory, maps or command line waits for its memory lock, which a thread stuck in
a GPU driver can hold for ever. Such a read can't be cancelled, so it is left behind on its thread,
and no other read with the same key is started until it returns.
"""

import functools
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
log = logging.getLogger(__name__)


_IDLE_FOR = 30.0  # seconds, after which a spare thread ends
_spare: "list[SimpleQueue[Callable[[], None]]]" = []
os.register_at_fork(after_in_child=_spare.clear)


def _start(work: Callable[[], None]) -> None:
    """Runs `work` in the background, on a spare thread if there is one.

    Threads are reused because starting one costs more than most reads do.
    """
    try:
        _spare.pop().put(work)
    except IndexError:
        threading.Thread(target=_serve, args=([work],), daemon=True).start()


def _serve(first: list[Callable[[], None]]) -> None:
    inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
    first.pop()()
    while True:
        _spare.append(inbox)
        try:
            inbox.get(timeout=_IDLE_FOR)()
        except Empty:
            try:
                return _spare.remove(inbox)
            except ValueError:  # `_start` has just claimed this thread, so work is on its way
                inbox.get()()


class Guard(Generic[K]):
    def __init__(self, patience: float = 0.25, deadline: float = 2.0, stuck: float = 5.0) -> None:
        self._patience, self._deadline, self._stuck = patience, deadline, stuck
        self._began: dict[K, float] = {}  # the reads in progress
        self._changed = threading.Condition()

    @property
    def stuck(self) -> set[K]:
        """The keys of the reads that have run for longer than a busy machine would explain."""
        with self._changed:
            return {key for key, at in self._began.items() if time.monotonic() - at > self._stuck}

    def run(self, reads: Mapping[K, Callable[[], None]]) -> set[K]:
        """Run the reads in order, and return the keys of those that did not finish."""
        if not reads:
            return set()
        with self._changed:
            queue = deque(item for item in reads.items() if item[0] not in self._began)
            fresh = {key for key, _ in queue}
            workers = 0
            while queue or fresh & self._began.keys():
                now = time.monotonic()
                newest = max((self._began[key] for key in fresh & self._began.keys()), default=None)
                if queue and (
                    not workers or (newest is not None and now - newest > self._patience)
                ):
                    _start(functools.partial(self._work, queue))
                    workers += 1
                elif not queue and newest is not None and now - newest > self._deadline:
                    break
                self._changed.wait(self._patience)
            return reads.keys() & self._began.keys()

    def _work(self, queue: deque[tuple[K, Callable[[], None]]]) -> None:
        while True:
            with self._changed:
                if not queue:
                    self._changed.notify_all()
                    return
                key, read = queue.popleft()
                self._began[key] = time.monotonic()
            try:
                read()
            except Exception:
                log.exception("a sensor failed")
            with self._changed:
                del self._began[key]
