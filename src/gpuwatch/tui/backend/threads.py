"""Blocking calls, kept off the UI thread."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_background(work: Callable[[], T]) -> Future[T]:
    """Runs `work` on a daemon thread, and returns a future for its result.

    An executor's threads are joined at exit, so with an executor a stuck read would stop the user
    from quitting.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


async def off_thread(work: Callable[[], T]) -> T:
    return await asyncio.wrap_future(in_background(work))
