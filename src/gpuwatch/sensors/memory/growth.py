"""Finds the lists, dicts and other containers that grow, in processes whose memory is rising."""

import contextlib
import functools
import re
import time
from collections.abc import Set
from typing import NamedTuple

from gpuwatch.model.memory import Container
from gpuwatch.model.stacks import Frame, is_user_file
from gpuwatch.sensors.cpython import containers, source
from gpuwatch.sensors.cpython.containers import Reached, Size, Walk
from gpuwatch.sensors.cpython.instances import attributes, class_attributes, type_name
from gpuwatch.sensors.cpython.interpreter import Interpreter
from gpuwatch.sensors.memory.weights import blocks_in
from gpuwatch.sensors.target import Target
from gpuwatch.system.deadlines import Guard
from gpuwatch.system.memory import UnreadableError

_SHARE = 0.02  # of a core, for all processes together
_LONGEST_PAUSE = 30.0  # seconds between looks at one process
_LOOKS = 3  # looks at which a container must have grown before it is reported
_KEPT = 16  # the most containers that are reported for one process
_SUBSCRIPTS = re.compile(r"\[[^]]*\]")
_ADDS = r"{0}(\[[^=]*\])?(\.(append\w*|add|extend|insert|setdefault)\(| *\+=)|{0}\[.*\] *=[^=]"
_TRIMS = r"{0}\.(pop\w*|remove|discard)\(|del \S*{0}\b|len\(\S*{0}\) *(<|>|==)| not in \S*{0}\b"


class _Seen(NamedTuple):
    reached: Reached
    size: Size
    looks: int  # the number of looks at which the container had grown
    since: float
    first_length: int
    per_step: int | None = None


class _Process:
    def __init__(self, pid: int) -> None:
        self._pid, self._began = pid, time.monotonic()
        self._target: Target | None = None
        self._seen: dict[int, _Seen] = {}  # by address
        self._counters: dict[str, int] = {}  # as at the last look
        self.due = 0.0
        self.growing: tuple[Container, ...] = ()

    def look(self) -> None:
        now = time.monotonic()
        self.due = now + min(_LONGEST_PAUSE, (now - self._began) / 8)
        with contextlib.suppress(OSError, UnreadableError):
            self._target = self._target or Target(self._pid, torch=False)
            # A process that has left the user's code is on its way out, and frees everything.
            if (python := self._target.python) is not None and (walk := Walk(python)).frames:
                self._compare(python, walk, now)

    def _compare(self, python: Interpreter, walk: Walk, now: float) -> None:
        # A container that only a function's variables lead to can't be found between calls of that
        # function, so known containers are read again by their address.
        known = {
            address: seen.reached
            for address, seen in self._seen.items()
            if seen.looks or now - seen.since < _LONGEST_PAUSE
        }
        reached = {each.address: each for each in walk.containers} | known
        before, self._seen = self._seen, {}
        for address, each in reached.items():
            with contextlib.suppress(UnreadableError):
                kind = containers.kind_of(python.objects, address)
                if (size := containers.size_of(python.objects, address, kind)) is None:
                    continue
                seen = before.get(address)
                if seen is None or size.length < seen.size.length:
                    seen = _Seen(each, size, 0, now, size.length)
                if gained := size.length - seen.size.length:
                    # A counter that restarts with each epoch counts too few steps, which can only
                    # overstate the growth per step.
                    each_step = seen.per_step, _per_step(gained, self._counters, walk.counters)
                    least = min(filter(None, each_step), default=None)
                    seen = seen._replace(size=size, looks=seen.looks + 1, per_step=least)
                self._seen[address] = seen
        self._counters = walk.counters
        grown = (seen for seen in self._seen.values() if seen.looks >= _LOOKS)
        found = []
        for seen in list(grown)[:_KEPT]:
            with contextlib.suppress(UnreadableError):
                found.append(_describe(python, seen, walk, now))
        self.growing = tuple(found)


def _describe(python: Interpreter, seen: _Seen, walk: Walk, now: float) -> Container:
    objects, reached, (length, limit) = python.objects, seen.reached, seen.size
    kind = containers.kind_of(objects, reached.address)
    items = [blocks_in(objects, x) for x in containers.newest_items(objects, reached.address, kind)]
    shared = items[0] if len(items) > 1 else {}
    blocks = [block for item in items[-1:] for at, block in item.items() if at not in shared]
    largest = max(blocks, key=lambda block: (block.keeps_graph, block.size), default=None)
    gained = length - seen.first_length
    frame, trimmed = _in_the_source(python, reached, walk)
    return Container(
        reached.name,
        frame,
        gained / (now - seen.since),
        seen.per_step,
        largest.kind if largest else "item",
        sum(block.size for block in blocks if block.on_gpu),
        sum(block.size for block in blocks if not block.on_gpu),
        any(block.keeps_graph for block in blocks),
        None if limit is None else limit - length,
        trimmed or (kind == containers.LRU_CACHE and limit is None),
        any(block.is_slice for block in blocks),
    )


def _per_step(gained: int, before: dict[str, int], now: dict[str, int]) -> int | None:
    """The items that a container gains per step, if one of the job's counters kept pace with it."""
    for name in sorted(before.keys() & now.keys(), key=lambda name: "step" not in name):
        if (steps := now[name] - before[name]) > 0:
            each = round(gained / steps)
            if each and abs(gained - each * steps) <= each + gained / 10:
                return each
    return None


def _in_the_source(python: Interpreter, reached: Reached, walk: Walk) -> tuple[Frame, bool]:
    """The line that adds to a container, and whether the same file also limits its size.

    If no such line is found, the frame from which the container was reached is given instead.
    """
    objects, owner = python.objects, reached.owner
    files = [each.code.file for each in walk.frames if each.frame == reached.frame]
    if owner:
        kind = type_name(objects, owner)
        of = owner if kind == "type" else objects.memory.word(owner + 8)
        names = attributes(objects, owner) if kind == "module" else class_attributes(objects, of)
        files.insert(0, containers.file_of(python, names) or "")
    files += (each.code.file for each in walk.frames)
    word = r"\b" + re.escape(_SUBSCRIPTS.sub("", reached.name).rpartition(".")[2])
    adds, trims = re.compile(_ADDS.format(word)), re.compile(_TRIMS.format(word))
    for file in filter(is_user_file, dict.fromkeys(filter(None, files))):
        lines = [line[:300].partition("#")[0] for line in source.lines_of(python, file)]
        if (at := next((n for n, line in enumerate(lines) if adds.search(line)), None)) is not None:
            frame = Frame(source.function_at(lines, at + 1), file, at + 1)
            return objects.in_cell(frame) or frame, any(map(trims.search, lines))
    return reached.frame, False


class GrowthSensor:
    def __init__(self) -> None:
        self._processes: dict[int, _Process] = {}
        self._guard: Guard[int] = Guard()
        self._due = 0.0

    def sample(self, pids: Set[int]) -> dict[int, tuple[Container, ...]]:
        """The containers that are known to be growing, by pid.

        Each call examines at most one process, the most overdue, and only if the CPU budget allows.
        """
        self._processes = {pid: self._processes.get(pid) or _Process(pid) for pid in pids}
        pid = min(pids, key=lambda pid: self._processes[pid].due, default=None)
        if pid is not None and time.monotonic() >= max(self._due, self._processes[pid].due):
            self._guard.run({pid: functools.partial(self._look, self._processes[pid])})
        return {pid: each.growing for pid, each in self._processes.items() if each.growing}

    def _look(self, process: _Process) -> None:
        began, cpu = time.monotonic(), time.thread_time()
        process.look()
        self._due = began + (time.thread_time() - cpu) / _SHARE
