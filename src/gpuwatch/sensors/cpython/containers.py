"""The lists, dicts, sets and deques that the user's frames can reach, and how long they are."""

import contextlib
import re
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuwatch.model.stacks import Frame, is_user_file, is_user_frame
from gpuwatch.sensors.cpython.counters import COUNTER
from gpuwatch.sensors.cpython.instances import attributes, class_attributes, members, type_name
from gpuwatch.sensors.cpython.interpreter import Interpreter, PyFrame
from gpuwatch.sensors.cpython.objects import Objects
from gpuwatch.system.memory import UnreadableError

_MOST_OBJECTS, _DEPTH = 2500, 4
_SEARCHED = 48  # a container with more items than this holds data, and is not searched
_LIST, _DICT, _CLASS = 1 << 25, 1 << 29, 1 << 31  # a type's flags
_NO_CONTAINERS = {"str", "float", "bool", "NoneType", "bytes", "function", "Tensor", "Parameter"}
_TORCHS_OWN = re.compile(r"^__|_hooks|^_(parameters|buffers|non_persistent_buffers_set)$")
LRU_CACHE = "functools._lru_cache_wrapper"
# The offsets of struct members that no header declares. They are the same from Python 3.10 to 3.14.
_DEQUE_RIGHT_BLOCK, _DEQUE_RIGHT_INDEX, _DEQUE_LIMIT = 32, 48, 64
_LRU_DICT, _LRU_LIMIT = 72, 96


class Reached(NamedTuple):
    name: str
    address: int
    frame: Frame  # the frame whose variables lead to the object
    owner: int = 0  # the object or module whose attribute it is


class Size(NamedTuple):
    length: int
    limit: int | None = None


def kind_of(objects: Objects, address: int) -> str:
    """The name of the object's type. A subclass of list or dict gets the name of its base."""
    flags = objects.memory.word(objects.memory.word(address + 8) + objects.layout["type_flags"])
    named = {_LIST: "list", _DICT: "dict", _CLASS: "type"}
    return named.get(flags & (_LIST | _DICT | _CLASS)) or type_name(objects, address)


def size_of(objects: Objects, address: int, kind: str) -> Size | None:
    """A container's length, and its limit if it has one. None if the object is not a container."""
    word = objects.memory.word
    if kind in ("list", "dict", "set"):
        return Size(word(address + (24 if kind == "set" else 16)))
    if kind == "collections.deque":
        length, limit = word(address + 16), word(address + _DEQUE_LIMIT)
    elif kind == LRU_CACHE and objects.is_a(word(address + _LRU_DICT), "PyDict_Type"):
        length, limit = word(word(address + _LRU_DICT) + 16), word(address + _LRU_LIMIT)
    else:
        return None
    return Size(length, limit if limit < 1 << 62 else None)


def newest_items(objects: Objects, address: int, kind: str) -> Sequence[int]:
    """The addresses of a container's last two items, the newest last, or of any two in a set."""
    memory = objects.memory
    if kind == "list":
        length, items = memory.words(address + 16, 2)
        return memory.words(items + 8 * max(0, length - 2), min(length, 2))
    if kind == "collections.deque":
        block, index = (
            memory.word(address + at) for at in (_DEQUE_RIGHT_BLOCK, _DEQUE_RIGHT_INDEX)
        )
        return memory.words(block + 8 + 8 * max(0, index - 1), min(index + 1, 2))
    if kind == "set":
        return members(objects, address)[:2]
    table = memory.word(address + _LRU_DICT) if kind == LRU_CACHE else address
    values = [value for value in objects.last_values(table, 8) if value][-2:]
    # An lru_cache with a maxsize wraps each result in a node of a linked list.
    linked = values and type_name(objects, values[0]) == "functools._lru_list_elem"
    return [memory.word(value + 48) for value in values] if linked else values


class Walk:
    """Finds containers and step counters, breadth first from the variables of the user's frames.

    The search visits at most a fixed number of objects.
    """

    def __init__(self, python: Interpreter) -> None:
        self._python, self._objects = python, python.objects
        self._kinds: dict[int, str] = {}  # by the type's address
        self._files: set[str] = set()  # the files whose globals have been read
        self.containers: list[Reached] = []
        self.counters: dict[str, int] = {}  # the variables that may count steps
        self.frames = [
            frame
            for thread in python.threads()
            for frame in reversed(thread.frames)
            if is_user_frame(frame.frame)
        ][:_SEARCHED]
        queue = deque((each, 0) for frame in self.frames for each in self._variables(frame))
        seen: set[int] = set()
        while queue and len(seen) < _MOST_OBJECTS:
            reached, depth = queue.popleft()
            with contextlib.suppress(UnreadableError):
                if COUNTER.search(reached.name):
                    self._count(reached)
                if reached.address not in seen:
                    seen.add(reached.address)
                    inside = self._visit(reached, deeper=depth < _DEPTH)
                    queue += ((each, depth + 1) for each in inside)

    def _variables(self, frame: PyFrame) -> Iterator[Reached]:
        readers = [self._python.locals]
        if frame.code.file not in self._files:
            self._files.add(frame.code.file)
            readers.append(self._python.globals)
        for read in readers:
            with contextlib.suppress(UnreadableError):
                found = read(frame).items()
                yield from (Reached(name, at, frame.frame) for name, at in found if _is_own(name))

    def _count(self, reached: Reached) -> None:
        if (number := self._objects.small_int(reached.address)) is not None:
            self.counters.setdefault(reached.name, number)

    def _visit(self, reached: Reached, *, deeper: bool) -> list[Reached]:
        objects, address = self._objects, reached.address
        if (of := objects.memory.word(address + 8)) not in self._kinds:
            self._kinds[of] = kind_of(objects, address)
        if (kind := self._kinds[of]) in _NO_CONTAINERS:
            return []
        if (size := size_of(objects, address, kind)) is not None and size.length:
            self.containers.append(reached)
        if not deeper or (size is not None and not 0 < size.length <= _SEARCHED):
            return []
        if kind in ("list", "tuple", "dict"):
            return [
                reached._replace(name=_member_name(reached.name, key), address=member)
                for key, member in self._members(address, kind)
            ]
        own = class_attributes(objects, address) if kind == "type" else attributes(objects, address)
        if kind in ("module", "type") and not _is_the_users(file_of(self._python, own)):
            return []
        return [
            Reached(f"{reached.name}.{name}", member, reached.frame, address)
            for name, member in own.items()
            if _is_own(name)
        ]

    def _members(self, address: int, kind: str) -> Sequence[tuple[int | str, int]]:
        objects = self._objects
        if kind != "dict":
            return list(enumerate(members(objects, address)[:_SEARCHED]))
        entries = objects.key_entries(objects.memory.word(address + objects.layout["dict_keys"]))
        named = (each for each in entries if each[1] and objects.is_a(each[0], "PyUnicode_Type"))
        return [(objects.text(key)[:40], value) for key, value in named]


def _is_the_users(file: str | None) -> bool:
    return file is not None and is_user_file(file)


def _is_own(name: str) -> bool:
    return _TORCHS_OWN.search(name) is None


def _member_name(parent: str, key: int | str) -> str:
    if parent.endswith("._modules"):  # where torch keeps a module's submodules
        return f"{parent.removesuffix('_modules')}{key}"
    return f"{parent}[{key!r}]"


def file_of(python: Interpreter, namespace: dict[str, int]) -> str | None:
    """Where the module or the class with these attributes is defined."""
    file = namespace.get("__file__")
    if file is None and "__module__" in namespace:
        file = python.module_global(python.objects.text(namespace["__module__"]), "__file__")
    is_text = file and python.objects.is_a(file, "PyUnicode_Type")
    return python.objects.text(file or 0) if is_text else None
