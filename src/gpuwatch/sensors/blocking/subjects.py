"""The processes and threads that a chain of waits passes through."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from gpuwatch.model.frames import shows
from gpuwatch.model.obstacles import Obstacle, Party
from gpuwatch.model.stacks import Frame, is_stdlib, is_user_frame, user_frame
from gpuwatch.sensors.cpython.instances import as_text, attributes, nearby, type_name
from gpuwatch.sensors.cpython.interpreter import Interpreter, PyFrame, PyThread
from gpuwatch.sensors.jobs.commands import short_name
from gpuwatch.sensors.target import Target
from gpuwatch.system import procfs, sockets
from gpuwatch.system.memory import UnreadableError

_MOST_CHILDREN = 128
_TRIES = 5  # a thread that wakes every few milliseconds is sometimes caught running


class Host:
    """One look at the machine on behalf of one user, who may see only their own processes."""

    def __init__(self, pid: int, output: Callable[[], str] = str) -> None:
        self.output = functools.cache(output)  # the tail of the job's stderr
        self._owner = os.stat(f"/proc/{pid}").st_uid
        self._known: dict[int, Process] = {}

    @functools.cached_property
    def stats(self) -> dict[int, procfs.Stat]:
        found = {}
        for pid in procfs.pids():
            with contextlib.suppress(OSError):
                found[pid] = procfs.stat(pid)
        return {pid: stat for pid, stat in found.items() if not stat.kernel_thread}

    def children(self, pid: int) -> list[int]:
        return [child for child, stat in self.stats.items() if stat.parent == pid]

    def family(self, pid: int, without: Collection[int] = ()) -> list[int]:
        found = [pid]
        for member in found:
            found += (child for child in self.children(member) if child not in without)
        return found

    def nearest_first(self, pid: int) -> list[int]:
        """Every process but `pid`: its descendants first, then its ancestors, then the rest."""
        return list(dict.fromkeys([*self.family(pid), *procfs.ancestors(pid), *self.stats]))[1:]

    def process(self, pid: int) -> "Process":
        if pid not in self._known:
            own = os.stat(f"/proc/{pid}").st_uid == self._owner
            self._known[pid] = Process(self, procfs.stat(pid), own=own)
        return self._known[pid]

    def sharing(self, path: str, pid: int) -> Iterator["Process"]:
        """The user's processes that have a file mapped, beginning with `pid`."""
        for other in (pid, *self.nearest_first(pid)):
            with contextlib.suppress(OSError):
                own = os.stat(f"/proc/{other}").st_uid == self._owner
                if own and any(mapping.path == path for mapping in procfs.mappings(other)):
                    yield self.process(other)

    def let_go(self) -> None:
        """Breaks the reference cycle with its Process objects, so that their descriptors close."""
        self._known = {}

    def first_of(self, pids: Iterable[int]) -> "Thread | None":
        """The main thread of the first of the processes that still exists."""
        for pid in pids:
            with contextlib.suppress(OSError):
                return self.process(pid).main
        return None


class Process:
    def __init__(self, host: Host, stat: procfs.Stat, *, own: bool) -> None:
        self.host, self.stat, self.pid = host, stat, stat.pid
        self.target: Target | None = None  # stays None for another user's process
        self.program = stat.name
        with contextlib.suppress(OSError):
            if own:
                self.target = Target(self.pid, torch=False)
                self.program = short_name(procfs.arguments(self.pid)) or stat.name

    @property
    def interpreter(self) -> Interpreter | None:
        return self.target.python if self.target else None

    @property
    def main(self) -> "Thread":
        return Thread(self, self.pid)

    @property
    def is_a_worker(self) -> bool:
        """Whether multiprocessing started it."""
        return self.main.frame_in("/multiprocessing/process.py", "_bootstrap") is not None

    @functools.cached_property
    def python(self) -> dict[int, PyThread]:
        threads = self.target.python_threads() if self.target else []
        return {thread.tid: thread for thread in threads if thread.tid}

    @functools.cached_property
    def tids(self) -> dict[int, int]:
        """Maps each thread's id as the process sees it to the id that gpuwatch sees."""
        return procfs.host_tids(self.pid)

    @functools.cached_property
    def sockets(self) -> list[sockets.Socket]:
        return sockets.sockets(self.pid)

    def children(self) -> list["Thread"]:
        """The main threads of the process's descendants."""
        below = self.host.family(self.pid)[1 : _MOST_CHILDREN + 1]
        return list(filter(None, (self.host.first_of([pid]) for pid in below)))

    def read(self, address: int, size: int) -> bytes:
        if self.target is None:
            raise UnreadableError("the process is off limits")
        return self.target.memory.read(address, size)


class Thread(NamedTuple):
    process: Process
    tid: int

    @property
    def python(self) -> PyThread | None:
        return self.process.python.get(self.tid)

    @property
    def py_frames(self) -> list[PyFrame]:
        return self.python.frames if self.python else []

    @property
    def frames(self) -> list[Frame]:
        return [each.frame for each in self.py_frames]

    def others(self) -> list["Thread"]:
        """The process's other Python threads."""
        return [Thread(self.process, tid) for tid in self.process.python if tid != self.tid]

    def syscall(self) -> procfs.Syscall | None:
        looks = (procfs.syscall(self.process.pid, self.tid) for _ in range(_TRIES))
        return next(filter(None, looks), None)

    def frame_in(self, file: str, *functions: str) -> PyFrame | None:
        own = (f for f in self.py_frames if f.code.file.endswith(file))
        return next((frame for frame in own if frame.code.name in functions), None)

    @property
    def runs_own_code(self) -> bool:
        """Whether the thread runs the job's code.

        Libraries' own threads wait all the time, which explains nothing.
        """
        running = self.frame_in("/threading.py", "run")
        has_task = self.frame_in("/futures/thread.py", "run") or "interval" in self.self_of(running)
        return bool(has_task) or any(map(is_user_frame, self.frames))

    @property
    def is_alone(self) -> bool:
        """Whether the process has no other threads than libraries' housekeeping ones."""
        return all(shows("keeps_house", other.frames) for other in self.others())

    def local(self, frame: PyFrame | None, name: str) -> int:
        python = self.process.interpreter
        return python.local(frame, name) if python and frame else 0

    def nearby(self, frames: Sequence[PyFrame]) -> Iterator[tuple[int, str]]:
        """The address and type name of each object that the frames' variables lead to.

        Frames of the standard library are skipped.
        """
        if python := self.process.interpreter:
            own = (frame for frame in frames if not is_stdlib(frame.code.file))
            yield from nearby(python.objects, (v & ~3 for f in own for v in _variables(python, f)))

    def self_of(self, frame: PyFrame | None) -> dict[str, int]:
        """The attributes of the object whose method runs in the frame."""
        python = self.process.interpreter
        return attributes(python.objects, python.local(frame, "self")) if python and frame else {}

    def method_name(self, frame: PyFrame) -> str:
        """The frame's function, with the class of its `self` if it has one, as in "Queue.get"."""
        python = self.process.interpreter
        if python and (owner := python.local(frame, "self")):
            return f"{type_name(python.objects, owner)}.{frame.code.name}"
        return frame.code.name

    def text(self, address: int | None) -> str | None:
        python = self.process.interpreter
        return as_text(python.objects, address) if python and address else None

    @property
    def object(self) -> dict[str, int]:
        """The attributes of its `threading.Thread`."""
        return self.self_of(self.frame_in("/threading.py", "_bootstrap"))

    def party(self, *, as_thread: bool) -> Party:
        process = self.process
        if process.target is None:
            return Party(process.pid, process.program)
        name = None
        with contextlib.suppress(UnreadableError):
            name = self.text(self.object.get("_name")) if as_thread else None
        return Party(
            process.pid,
            process.program,
            self.tid if as_thread else None,
            re.sub(r"^Thread-\d+(?: \((.*)\))?$", r"\1", name or "")[:60] or None,
            user_frame(self.frames),
            stopped=process.stat.stopped,
            executable=process.stat.name,
        )


def _variables(python: Interpreter, frame: PyFrame) -> Iterable[int]:
    in_module = frame.code.name == "<module>"
    return python.variables(frame) if in_module else python.locals(frame).values()


class Step(NamedTuple):
    """One step of a chain: an obstacle, and the thread that holds it.

    `chain.follow` describes that thread, and fills in the obstacle's own `holder`.
    """

    obstacle: Obstacle
    holder: Thread | None = None
    held_at: Frame | None = None  # where the holder took the lock, if not at its present line
    through: Obstacle | None = None  # a link to put before this one: the task that awaits it
