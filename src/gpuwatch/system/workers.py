"""Parses files on several cores, in processes whose memory and time are limited."""

import faulthandler
import gc
import os
import pickle
import resource
import selectors
import signal
import struct
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

from gpuwatch.model.errors import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")

_LENGTH = struct.Struct("Q")
# Each limit is a fixed allowance plus a part that grows with the size of the file. A real dump
# needs about 10 times its size in memory, and takes a second for each 100 MB.
_MEMORY, _MEMORY_PER_BYTE = 256 << 20, 40
_SECONDS, _BYTES_PER_SECOND = 2.0, 4e6
_TOO_MUCH = "reading it takes far more {} than a recorder dump of its size"


@dataclass
class _Worker:
    pid: int
    pending: deque[int]  # the indexes of the items whose results are still to come, in order
    received: bytearray = field(default_factory=bytearray)


def limit(size: int | None) -> None:
    """Limits this worker's memory and CPU time to what parsing `size` bytes may need.

    None lifts the limits.
    """
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    soft = hard
    if size is not None:
        with open("/proc/self/statm", "rb") as file:
            used = int(file.read().split()[0]) * resource.getpagesize()
        soft = used + _MEMORY + _MEMORY_PER_BYTE * size
    resource.setrlimit(resource.RLIMIT_AS, (soft if hard < 0 else min(soft, hard), hard))
    signal.setitimer(signal.ITIMER_PROF, 0 if size is None else _SECONDS + size / _BYTES_PER_SECOND)


def isolated(
    function: Callable[[Item], Result], items: Sequence[Item]
) -> Iterator[tuple[int, Result | UserError]]:
    """Runs `function` on the items in worker processes, and yields each index with its result.

    The results come in any order. If an item kills its worker, its result is a UserError.
    """
    count = min(len(os.sched_getaffinity(0)), len(items), 4 + len(items) // 256)
    with selectors.DefaultSelector() as selector:

        def start(indexes: Sequence[int]) -> None:
            reader, writer = os.pipe()
            if (pid := os.fork()) == 0:
                for fd in (reader, *selector.get_map()):
                    os.close(fd)  # type: ignore[arg-type]
                _work(function, [items[i] for i in indexes], writer)
            os.close(writer)
            selector.register(reader, selectors.EVENT_READ, _Worker(pid, deque(indexes)))

        def end(key: selectors.SelectorKey) -> int:
            selector.unregister(key.fd)
            os.close(key.fd)
            os.kill(key.data.pid, signal.SIGKILL)
            return os.waitstatus_to_exitcode(os.waitpid(key.data.pid, 0)[1])

        try:
            for first in range(count):
                start(range(first, len(items), count))
            while selector.get_map():
                for key, _ in selector.select():
                    worker = key.data
                    if data := os.read(key.fd, 1 << 16):
                        worker.received += data
                        yield from ((worker.pending.popleft(), r) for r in _results(worker))
                        continue
                    code = end(key)
                    if worker.pending:
                        lacking = "time" if code == -signal.SIGPROF else "memory or nesting"
                        yield worker.pending.popleft(), UserError(_TOO_MUCH.format(lacking))
                    if worker.pending:
                        start(worker.pending)
        finally:
            for key in list(selector.get_map().values()):
                end(key)


def _results(worker: _Worker) -> Iterator[Any]:
    data, start = worker.received, _LENGTH.size
    while len(data) >= start and len(data) >= (end := start + _LENGTH.unpack_from(data)[0]):
        yield pickle.loads(data[start:end])  # this pickle is the worker's, not the untrusted file's
        del data[:end]


def _work(function: Callable[[Item], object], items: Sequence[Item], writer: int) -> NoReturn:
    try:
        gc.disable()  # the garbage collector would scan the parsed entries over and over
        # Discard stderr, where the unpickler may complain about a damaged file.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        with open(writer, "wb", closefd=False) as pipe:
            for item in items:
                try:
                    result = function(item)
                except UserError as error:
                    result = error.with_traceback(None)
                except MemoryError:
                    result = UserError(_TOO_MUCH.format("memory"))
                except Exception as error:
                    result = UserError(f"gpuwatch failed on it: {error!r:.200}")
                limit(None)
                if isinstance(result, UserError):
                    gc.collect()  # a damaged pickle can hold cycles
                data = pickle.dumps(result)
                pipe.write(_LENGTH.pack(len(data)) + data)
                pipe.flush()
    finally:
        os._exit(0)
