"""All the recorders of one process: finds them, and settles on the layout to read them by."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Literal

from gpuwatch.model.collectives import Collective
from gpuwatch.sensors.cpython.objects import Objects
from gpuwatch.sensors.recorder import layouts
from gpuwatch.sensors.recorder.history import History
from gpuwatch.sensors.recorder.reader import MAX_WINDOW, RecorderReader
from gpuwatch.system import elf, procfs
from gpuwatch.system.memory import Block, Memory, UnreadableError

CPU_LIBRARY = "libtorch_cpu.so"
_INSTANCE = "_ZZN4c10d14FlightRecorderIN{}EE3getEvE8instance"
_CUDA_INSTANCES = tuple(map(_INSTANCE.format, ("3c104cuda9CUDAEvent", "2at4cuda9CUDAEvent")))
INSTANCES = {
    CPU_LIBRARY: (_INSTANCE.format("3c105Event"),),
    "libtorch_cuda.so": _CUDA_INSTANCES,
    "libtorch_hip.so": _CUDA_INSTANCES,
}
# From torch 2.15 on, each backend other than gloo has a recorder in this function's static map.
_LOOK_UP = "N4c10d17getFlightRecorderERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
_LOOK_UP_FUNCTION, _REGISTRY = f"_Z{_LOOK_UP}", f"_ZZ{_LOOK_UP}E8registry"
_MAX_BACKENDS = 16
_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_BLOCKING_VARIABLES = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")


class Recorders:
    """The Flight Recorders of one process, with a history for each.

    A recorder is named after its library, or after its backend if it is in torch's registry.
    """

    def __init__(self, pid: int, memory: Memory, environment: Callable[[], dict[str, str]]) -> None:
        self._pid, self._memory, self._environment = pid, memory, environment
        self._objects: Objects | None = None
        self._pointers: dict[str, int] = {}  # where the address of each recorder is kept
        self._opened: set[str] = set()
        self._registry: int | None = None
        self.build = layouts.Build()
        self.choice: layouts.Choice | None = None
        self.histories: dict[str, History] = {}
        self.problems: dict[str, str] = {}

    def open(
        self,
        libraries: Mapping[str, procfs.Mapping],
        objects: Objects | None,
        package: Callable[[], str],
    ) -> None:
        """Finds the recorders in newly loaded libraries. `package` gives torch's folder."""
        self._objects = objects
        for name in sorted(INSTANCES.keys() & libraries.keys() - self._opened):
            self._opened.add(name)
            try:
                if self.choice is None:
                    self.build = layouts.read_build(self._pid, package())
                    self.choice = layouts.choose(self.build)
                self._locate(name, libraries[name])
            except UnreadableError as error:
                self.problems[name] = str(error)

    def _locate(self, name: str, library: procfs.Mapping) -> None:
        wanted = (*INSTANCES[name], *((_LOOK_UP_FUNCTION, _REGISTRY) * (name == CPU_LIBRARY)))
        found = elf.locate(self._pid, library, wanted)
        instance = next((found[symbol] for symbol in INSTANCES[name] if symbol in found), None)
        if _REGISTRY in found:
            self._registry = found[_REGISTRY].start
        if instance is not None:
            self._pointers[name] = instance.start
        # A build that has the registry may have dropped the older NCCL backend and its recorder.
        missing = instance is None and (name == CPU_LIBRARY or self._registry is None)
        if missing or (_LOOK_UP_FUNCTION in found and self._registry is None):
            raise UnreadableError(f"{name} is stripped of its symbols")

    def read(self, budget: int) -> None:
        try:
            self._pointers |= self._registered()
            self.problems.pop("registry", None)
        except UnreadableError:
            self.problems["registry"] = "the registry of recorders does not match its layout"
        for name, pointer in self._pointers.items():
            try:
                if name not in self.histories and self._memory.word(pointer):
                    self.histories[name] = History(self._reader(name, pointer))
                if history := self.histories.get(name):
                    history.update(budget)
                    self.problems.pop(name, None)
            except UnreadableError as error:
                self.problems[name] = str(error)

    def _registered(self) -> Iterator[tuple[str, int]]:
        """Yields each backend in the registry but gloo, and where its recorder's address is kept.

        The registry is a libstdc++ unordered_map, which is one linked list of nodes that never
        move.
        """
        node = self._memory.word(self._registry + 16) if self._registry else 0
        for _ in range(_MAX_BACKENDS):
            if not node:
                return
            block = Block(self._memory, node, self._memory.read(node, 48))
            if (backend := block.string(8)) != "gloo":
                yield backend, node + 40
            node = block.word(0)

    def _reader(self, name: str, pointer: int) -> RecorderReader:
        assert self.choice is not None
        legacy = name in INSTANCES and name != CPU_LIBRARY
        reader = functools.partial(
            RecorderReader,
            self._memory,
            pointer,
            objects=self._objects,
            nccl=legacy,
            inferred=self.choice.inferred_from is not None,
            # In blocking-wait mode the older NCCL backend has no watchdog to retire its entries.
            retires=not legacy or self._setting(_BLOCKING_VARIABLES)[:1] not in ("1", "y", "t"),
        )
        fitting = self.choice.layouts
        if self.choice.needs_proof or len(fitting) > 1:
            fitting = [layout for layout in fitting if _is_borne_out(reader(layout))]
        if len(fitting) != 1:
            raise UnreadableError(f"no known layout is borne out by the entries of {self.build}")
        return reader(fitting[0])

    def _setting(self, names: tuple[str, ...]) -> str:
        environment = self._environment()
        return next((environment[name].lower() for name in names if name in environment), "")

    @property
    def readable(self) -> list[History]:
        return [history for name, history in self.histories.items() if name not in self.problems]

    @property
    def collectives(self) -> tuple[Collective, ...]:
        return sum((history.collectives for history in self.readable), ())

    @property
    def state(self) -> Literal["on", "off", "unused", "unreadable"]:
        if self.problems:
            return "unreadable"
        if self.histories:
            return "on" if any(history.on for history in self.histories.values()) else "off"
        # NCCL's recorder is made with the first communicator, and a rank can hang while setting
        # that up. So a missing recorder need not mean that recording is off.
        awaited = len(self._opened) > 1 and self._setting(_SIZE_VARIABLES) != "0"
        return "unused" if awaited else "off"


def _is_borne_out(reader: RecorderReader) -> bool:
    """Whether the ring confirms the reader's layout.

    The ring must hold a finished entry, as only a finished entry shows where the "retired" flag is.
    """
    try:
        reading = reader.read(MAX_WINDOW)
    except UnreadableError:
        return False
    return reading is not None and any(e.done and not e.piece for _, e in reading.entries)
