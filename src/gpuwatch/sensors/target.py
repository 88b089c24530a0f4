"""One process, opened for reading: its interpreter, its torch and its recorders."""

import contextlib
import itertools
import math
import os
import struct
import time
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from gpuwatch.model.samples import BACKWARD_PASSES
from gpuwatch.model.stacks import ThreadStack
from gpuwatch.sensors.allocator import Allocator
from gpuwatch.sensors.cpython import interpreter
from gpuwatch.sensors.cpython.counters import Counters
from gpuwatch.sensors.recorder.recorders import CPU_LIBRARY, Recorders
from gpuwatch.system import elf, procfs
from gpuwatch.system.memory import Memory, UnreadableError

C10D = "torch.distributed.distributed_c10d"
GPU_DRIVERS = ("libcuda.so", "libamdhip64.so")
_WAIT = "_ZN4c10d{}4waitENSt6chrono8durationIlSt5ratioILl1ELl1000EEEE"
# Autograd's count of backward passes.
_GRAPH_TASK_ID = "_ZN5torch8autograd12_GLOBAL__N_113graph_task_idE"
_WAITS = {
    CPU_LIBRARY: {
        _WAIT.format("16ProcessGroupGloo8RecvWork"): "irecv",
        _WAIT.format("16ProcessGroupGloo8SendWork"): "isend",
        _WAIT.format("4Work"): "wait",
    },
    # These block the calling thread only in NCCL's blocking-wait mode.
    "libtorch_cuda.so": {
        _WAIT.format("16ProcessGroupNCCL8WorkNCCL"): "wait",
        _WAIT.format("5nccl28WorkNCCL"): "wait",
    },
}


class Group(NamedTuple):
    address: int  # of the Python object
    name: str
    ranks: tuple[int, ...]


class Target:
    """A process that is open for reading.

    Creating it raises PermissionError if the process may not be read, and OSError if it is gone.
    """

    def __init__(self, pid: int, *, torch: bool = True) -> None:
        self.pid = pid
        self._wants_torch = torch
        self.memory = Memory(pid)
        self.maps: list[procfs.Mapping] = []
        self.libraries: dict[str, procfs.Mapping] = {}
        self.python: interpreter.Interpreter | None = None
        self.python_problem: str | None = None
        # A reference cycle would keep an ended process's descriptor and maps until the next full
        # garbage collection, which is rare.
        weak = weakref.proxy(self)
        self.recorders = Recorders(pid, self.memory, lambda: Target.environment(weak))
        self.allocator = Allocator(pid, self.memory)
        self.waits: dict[range, str] = {}  # where torch's native wait functions are
        self._searched: set[str] = set()
        self._counters, self._backward_passes = Counters(), 0
        self._groups: tuple[object, list[Group]] = (None, [])
        self.groups_read_at = -math.inf
        self._virtual_size = 0
        self.refresh()

    def refresh_if_grown(self, virtual_size: int) -> None:
        if virtual_size != self._virtual_size or self.python is None:
            self._virtual_size = virtual_size
            self.refresh()

    def refresh(self) -> None:
        """Pick up libraries that were loaded since the last call."""
        self.maps = procfs.mappings(self.pid)
        self.libraries = {
            os.path.basename(m.path).removesuffix(" (deleted)"): m
            for m in reversed(self.maps)
            if not m.offset
        }
        if self.python is None and self.python_problem is None:
            try:
                self.python = interpreter.attach(self.pid, self.memory, self.maps)
            except interpreter.UnsupportedPythonError as error:
                self.python_problem = str(error)
            except UnreadableError:
                pass  # it is still starting
        if self._wants_torch:
            objects = self.python.objects if self.python else None
            self.recorders.open(self.libraries, objects, self._torch_package)
            for name in _WAITS.keys() & self.libraries.keys() - self._searched:
                self._searched.add(name)
                with contextlib.suppress(UnreadableError):
                    wanted = (*_WAITS[name], *[_GRAPH_TASK_ID] * (name == CPU_LIBRARY))
                    found = elf.locate(self.pid, self.libraries[name], wanted)
                    if counter := found.pop(_GRAPH_TASK_ID, None):
                        self._backward_passes = counter.start
                    self.waits |= {span: _WAITS[name][symbol] for symbol, span in found.items()}

    def _torch_package(self) -> str:
        """The folder of the torch package.

        Python is asked first, as conda-forge and Debian keep torch's libraries outside that folder.
        """
        with contextlib.suppress(UnreadableError):
            if self.python and (file := self.python.module_global("torch", "__file__")):
                return os.path.dirname(self.python.objects.text(file))
        library = self.libraries.get(CPU_LIBRARY)
        return os.path.dirname(os.path.dirname(library.path)) if library else ""

    def step_counts(self, frames: Sequence[interpreter.PyFrame]) -> dict[str, int]:
        """The numbers that may count the steps of the thread with these frames."""
        found = self._counters.read(self.python, frames) if self.python else {}
        if self._backward_passes:
            with contextlib.suppress(UnreadableError):
                found[BACKWARD_PASSES] = self.memory.word(self._backward_passes)
        return found

    def has_library(self, *prefixes: str) -> bool:
        return any(name.startswith(prefixes) for name in self.libraries)

    def python_threads(self) -> list[interpreter.PyThread]:
        try:
            return self.python.threads() if self.python else []
        except UnreadableError:
            return []

    def environment(self) -> dict[str, str]:
        try:
            if self.python is not None:
                return self.python.environment()
        except UnreadableError:
            pass
        return self._c_environment() or procfs.environment(self.pid)

    def _c_environment(self) -> dict[str, str]:
        """The environment as libc holds it.

        It has the variables that were set after exec, and it outlives the interpreter.
        """
        libc = self.libraries.get("libc.so.6")
        # The executable is tried before libc: if it refers to `environ`, it holds the live copy.
        for mapping in (*self.maps[:1], *([libc] if libc else [])):
            try:
                if found := elf.locate(self.pid, mapping, ("__environ",)):
                    table = self.memory.read_some(self.memory.word(found["__environ"].start), 8192)
                    pointers = itertools.takewhile(
                        bool, memoryview(table[: len(table) & ~7]).cast("Q")
                    )
                    items = (self.memory.read_some(p, 256).partition(b"\0")[0] for p in pointers)
                    return dict(i.decode(errors="replace").partition("=")[::2] for i in items)
            except UnreadableError:
                continue
        return {}

    def groups(self, max_age: float = 0.0) -> list[Group]:
        """The live process groups, the default one first.

        They come from torch.distributed's own tables, because gloo's recorder does not keep
        the members of its groups.
        """
        if (python := self.python) is None or CPU_LIBRARY not in self.libraries:
            return []
        if time.monotonic() - self.groups_read_at < max_age:
            return self._groups[1]
        objects = python.objects
        try:
            names = objects.dict_entries(python.module_global(C10D, "_pg_names"))
            members = dict(objects.dict_entries(python.module_global(C10D, "_pg_group_ranks")))
            if (names, members) != self._groups[0]:
                groups = [
                    Group(group, objects.text(name), self._ranks(members[group]))
                    for group, name in names
                    if group in members
                ]
                self._groups = (names, members), groups
        except UnreadableError:
            return []
        self.groups_read_at = time.monotonic()
        return self._groups[1]

    def _ranks(self, table: int) -> tuple[int, ...]:
        assert self.python is not None
        objects = self.python.objects
        ranks = [objects.small_int(rank) for rank, _ in objects.dict_entries(table)]
        return tuple(rank for rank in ranks if rank is not None)

    def rank_in(self, group: Group) -> int | None:
        """This process's global rank, from the C++ object behind the group."""
        if self.recorders.choice is None:
            return None
        at = self.recorders.choice.layouts[0]
        try:
            native = self.memory.word(group.address + 16)  # pybind11's value pointer
            (rank,) = struct.unpack("<i", self.memory.read(native + at["group_rank"], 4))
            (size,) = struct.unpack("<i", self.memory.read(native + at["group_size"], 4))
        except UnreadableError:
            return None
        return group.ranks[rank] if 0 <= rank < size == len(group.ranks) else None


def as_stack(thread: interpreter.PyThread) -> ThreadStack:
    frames = tuple(frame.frame for frame in thread.frames)
    return ThreadStack(thread.tid, holds_gil=thread.holds_gil, frames=frames)
