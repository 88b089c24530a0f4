"""Finds the interpreter in a process, and walks its threads without pausing it.

This is done in process, not by py-spy or pystack, because under Yama only an ancestor may read a
job (a helper is not one), and because it must also work in containers and on a dying process.
"""

import contextlib
import functools
import json
import os
import re
import struct
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gpuwatch.model.stacks import Frame
from gpuwatch.sensors.cpython import cells
from gpuwatch.sensors.cpython.objects import TYPES, Code, Objects
from gpuwatch.system import elf, procfs
from gpuwatch.system.memory import Block, Memory, UnreadableError

MAX_FRAMES = 256
_MAX_THREADS, _MAX_GLOBALS = 4096, 1024
_GIL_SIZE = 208
_ATTEMPTS = 3
_PTHREAD_TID = {"x86_64": 0x2D0, "aarch64": 0xD0}.get(os.uname().machine, 0)  # in glibc


class UnsupportedPythonError(UnreadableError):
    """The process runs a Python for which there is no layout."""


class PyFrame(NamedTuple):
    frame: Frame
    entry: bool  # the outermost frame of one native call of the evaluation loop
    address: int
    code: Code


class PyThread(NamedTuple):
    tid: int | None
    holds_gil: bool
    frames: list[PyFrame]
    # The address of its pthread struct, which glibc keeps at the top of the stack, except in the
    # main thread.
    pthread: int
    state: int  # the address of its PyThreadState
    # If `frames` includes those of an asyncio task that handles a request, this is the task's name.
    request: str | None = None


@functools.cache
def _layouts() -> dict[str, dict[str, dict[str, int]]]:
    return dict(json.loads(Path(__file__).with_name("layouts.json").read_bytes()))


def attach(pid: int, memory: Memory, maps: Sequence[procfs.Mapping]) -> "Interpreter | None":
    """Finds the Python interpreter in a process. None if the process has no Python in it."""
    executable = os.readlink(f"/proc/{pid}/exe")
    for mapping in maps:
        name = os.path.basename(mapping.path)
        if mapping.offset or not (name.startswith("libpython3.") or mapping.path == executable):
            continue
        try:
            found = elf.locate(pid, mapping, ("_PyRuntime", "Py_Version", *TYPES))
        except UnreadableError:
            continue
        symbols = {symbol: span.start for symbol, span in found.items()}
        if all(symbol in symbols for symbol in ("_PyRuntime", *TYPES)):
            if "Py_Version" in symbols:
                minor = memory.read(symbols["Py_Version"], 4)[2]
            else:
                minor = int(match[1]) if (match := re.search(r"python3\.(\d+)", name)) else 0
            return Interpreter(pid, memory, minor, symbols, mapping.path)
    return None


class Interpreter:
    def __init__(
        self, pid: int, memory: Memory, minor: int, symbols: dict[str, int], library: str
    ) -> None:
        self.library = library
        if (layout := _layouts().get(f"3.{minor}")) is None:
            raise UnsupportedPythonError("only Python 3.10 to 3.14 can be read")
        self.pid, self._memory, self._minor = pid, memory, minor
        self._runtime = symbols["_PyRuntime"]
        published = {k: memory.word(self._runtime + at) for k, at in layout["published"].items()}
        if published.get("free_threaded"):
            raise UnsupportedPythonError("free-threaded Python can't be read")
        self._at = layout["fixed"] | published
        self.objects = Objects(memory, minor, self._at, symbols)
        # A reference cycle would keep an ended process's descriptor open.
        weak = weakref.proxy(self)
        self.objects.in_cell = lambda frame: cells.named(weak.objects, weak.module_global, frame)
        self._modules = 0
        self._namespaces: dict[str, int] = {}
        self._keys: dict[tuple[int, str], int] = {}
        self._misses: dict[tuple[int, str], set[int]] = {}

    def state(self) -> int:
        """The main interpreter's address; 0 before start-up and after finalisation."""
        return self._memory.word(self._runtime + self._at["interpreter"])

    def gil(self) -> range:
        """Where the GIL is, with the mutexes and conditions that threads wait on for it."""
        at, state = self._at["gil"], self.state()
        start = self._runtime + at if self._minor < 12 else state and self._memory.word(state + at)
        return range(start, start and start + _GIL_SIZE)

    def threads(self) -> list[PyThread]:
        """Each thread's frames, innermost first. A running thread's may be cut short."""
        memory, at = self._memory, self._at
        if not (state := self.state()):
            return []
        gil = self.gil().start
        locked = gil and memory.read(gil + at["gil_locked"], 4) == b"\1\0\0\0"
        holder = memory.word(gil + at["gil_holder"]) if locked else 0
        tids = procfs.host_tids(self.pid)
        found: list[PyThread] = []
        thread = memory.word(state + at["threads"])
        while thread and len(found) < _MAX_THREADS:
            pthread = memory.word(thread + at["thread_pthread"])
            tid = self._tid(thread, pthread, tids)
            found.append(PyThread(tid, thread == holder, self.frames(thread), pthread, thread))
            thread = memory.word(thread + at["thread_next"])
        return found[::-1]

    def _tid(self, thread: int, pthread: int, tids: dict[int, int]) -> int | None:
        if "thread_tid" in self._at and (
            tid := tids.get(self._memory.word(thread + self._at["thread_tid"]))
        ):
            return tid
        # Read the id from glibc's pthread struct. Python 3.10 does not record it, and some later
        # releases keep the parent's id after a fork.
        return tids.get(int.from_bytes(self._memory.read_some(pthread + _PTHREAD_TID, 4), "little"))

    def frames(self, thread: int) -> list[PyFrame]:
        """A thread's frames, innermost first. `thread` is the address of its PyThreadState."""
        memory, at, minor = self._memory, self._at, self._minor
        frames: list[PyFrame] = []
        try:
            address = memory.word(thread + at["thread_frame"])
            if address and "cframe_frame" in at:
                address = memory.word(address + at["cframe_frame"])
            for _ in range(2 * MAX_FRAMES):
                if not address or len(frames) >= MAX_FRAMES:
                    break
                block = Block(memory, address, memory.read(address, at["frame_locals"]))
                if minor >= 12 and block.data[at["frame_entry"]] >= 3:  # a shim from C code
                    if frames:
                        frames[-1] = frames[-1]._replace(entry=True)
                else:
                    frames.append(self._frame(address, block))
                address = block.word(at["frame_back"])
        except UnreadableError:
            pass  # the thread returned from the frame while it was being read
        return frames

    def suspended(self, coroutine: int) -> tuple[PyFrame, int]:
        """The frame of a coroutine that is not running, and what it awaits."""
        memory, at = self._memory, self._at
        address = coroutine + at["coroutine_frame"]
        address = memory.word(address) if self._minor == 10 else address
        block = Block(memory, address, memory.read(address, at["frame_locals"]))
        top = block.word(at["frame_stack"]) if "frame_stack" in at else address + at["frame_locals"]
        if "frame_depth" in at:
            top += 8 * struct.unpack_from("<i", block.data, at["frame_depth"])[0]
        return self._frame(address, block), memory.word(top - 8) & ~3

    def _frame(self, address: int, block: Block) -> PyFrame:
        at = self._at
        kind = "<i" if self._minor == 10 else "<Q"
        (position,) = struct.unpack_from(kind, block.data, at["frame_position"])
        code, frame = self._decode(block.word(at["frame_code"]), position)
        entry = self._minor == 10 or (self._minor == 11 and block.data[at["frame_entry"]] == 1)
        return PyFrame(frame, entry, address, code)

    def _decode(self, reference: int, position: int) -> tuple[Code, Frame]:
        address = reference & ~3  # 3.14 tags its references
        code = self.objects.code(address)
        offset = 2 * position if self._minor == 10 else position - address - self._at["code_body"]
        return code, self.objects.frame(code, offset)

    def frame_at(self, code: int, position: int) -> Frame:
        """Decodes a frame from its two raw words: its code object and its position in that code."""
        return self._decode(code, position)[1]

    def variables(self, frame: PyFrame) -> tuple[int, ...]:
        """The addresses that a frame's variables point to. The objects there are not read."""
        if frame.code.name == "<module>":
            namespace = self._memory.word(frame.address + self._at["frame_globals"])
            return tuple(value for _, value in self.objects.dict_entries(namespace))
        count = min(frame.code.local_count, 256)
        return self._memory.words(frame.address + self._at["frame_locals"], count)

    def local(self, frame: PyFrame, name: str) -> int:
        """The address of one local variable, or 0."""
        return self.locals(frame).get(name, 0)

    def locals(self, frame: PyFrame) -> dict[str, int]:
        """The addresses of a function's variables, those of its closure too."""
        memory, objects = self._memory, self.objects
        names = [name for part in frame.code.local_names for name in objects.items(part)]
        values = memory.words(frame.address + self._at["frame_locals"], len(names))
        found = {objects.text(name): value & ~3 for name, value in zip(names, values, strict=True)}
        return {
            name: memory.word(value + 16) if objects.is_a(value, "PyCell_Type") else value
            for name, value in found.items()
        }

    def globals(self, frame: PyFrame) -> dict[str, int]:
        namespace = self._memory.word(frame.address + self._at["frame_globals"])
        entries = self.objects.dict_entries(namespace)[:_MAX_GLOBALS]
        return {self.objects.text(name): value for name, value in entries}

    def lookup(self, frame: PyFrame, name: str) -> int:
        """The address of the local, or else the global, with this name in a frame, or 0."""
        if name in (own := self.locals(frame)):
            return own[name]
        return self._get(self._memory.word(frame.address + self._at["frame_globals"]), name)

    def module_global(self, module: str, name: str) -> int:
        """The address of a module's global, or 0 if the module is not imported."""
        if module not in self._namespaces:
            if not (modules := self._find_modules()) or not (found := self._get(modules, module)):
                return 0
            self._namespaces[module] = self._memory.word(found + self._at["module_dict"])
        return self._get(self._namespaces[module], name)

    def _get(self, dictionary: int, name: str) -> int:
        known = self._keys.get((dictionary, name))
        if known and (value := self.objects.dict_value(dictionary, known)):
            return value
        entries = dict(self.objects.dict_entries(dictionary))
        # sys.modules has thousands of keys, so those already ruled out are not read again.
        ruled_out = self._misses.get((dictionary, name), ())
        for key, value in entries.items():
            try:
                if key not in ruled_out and self.objects.text(key) == name:
                    self._keys[dictionary, name] = key
                    self._misses.pop((dictionary, name), None)
                    return value
            except UnreadableError:
                continue
        self._misses[dictionary, name] = set(entries)
        return 0

    def _find_modules(self) -> int:
        """The address of sys.modules, or 0.

        It is searched for by its content, as its offset moves between patch releases.
        """
        if not self._modules and (state := self.state()):
            data = self._memory.read_some(state, 1 << 14)
            for (pointer,) in struct.iter_unpack("<Q", data[: len(data) & ~7]):
                if pointer > 0xFFFF and self.objects.is_a(pointer, "PyDict_Type"):
                    try:
                        first = [
                            self.objects.text(k) for k, _ in self.objects.dict_entries(pointer)[:2]
                        ]
                    except UnreadableError:
                        continue
                    if first == ["sys", "builtins"]:
                        self._modules = pointer
                        break
        return self._modules

    def environment(self) -> dict[str, str]:
        """os.environ as it is now, which /proc/PID/environ does not show."""
        if not (environ := self.module_global("posix", "environ")):
            raise UnreadableError("the interpreter is not running")
        read = self.objects.raw_bytes
        for _ in range(_ATTEMPTS):
            entries = self.objects.dict_entries(environ)
            with contextlib.suppress(UnreadableError):
                raw = [(read(name), read(value)) for name, value in entries]
                # A value that is replaced during the read is freed, and its memory is soon reused,
                # so check that the entries have not changed.
                if entries == self.objects.dict_entries(environ):
                    return {k.decode(errors="replace"): v.decode(errors="replace") for k, v in raw}
        raise UnreadableError("the environment keeps changing")
