"""The time at which every call was enqueued, read field by field from undecoded entries.

A job can make far more calls than are decoded, and its steps can be recognised only if no call is
left out.
"""

import struct
from array import array
from collections import deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gpuwatch.model.collectives import Collective
from gpuwatch.model.pace import Arrivals, Beat
from gpuwatch.sensors.recorder.layouts import Layout

# What tells calls apart without decoding them: the group's id, the length of the operation's name,
# a count of the first tensor's elements, and is_p2p.
Shape = tuple[int, int, int, int]
_INLINE_SIZES = 8
_KEPT_CALLS, _KEPT_RUNS, _KEPT_BEATS = 3000, 120, 2048


class Columns(NamedTuple):
    first: int  # the id of the first entry
    times: "array[int]"
    seqs: "array[int]"
    shapes: list[Shape]


def columns_of(slab: bytes, first: int, at: Layout) -> Columns:
    size, words = at["entry_size"], memoryview(slab).cast("q")

    def column(offset: int) -> list[int]:
        return words[offset // 8 :: size // 8].tolist()

    # A c10::SmallVector has its 32-bit length at offset 8, and its inline items from offset 16 on.
    sizes = at["sizes"]
    raw = zip(
        *map(column, (at["group_id"], at["name"] + 8, at["input_dims"] + 16)),
        *map(column, (sizes + 8, sizes + 16, sizes + 24)),
        slab[at["is_p2p"] :: size],
        strict=True,
    )
    shapes = [
        (group, name, (a * b if dims > 1 else a) if 0 < n & 0xFFFFFFFF <= _INLINE_SIZES else 0, p2p)
        for group, name, dims, n, a, b, p2p in raw
    ]
    return Columns(first, array("q", column(at["created"])), array("q", column(at["seq"])), shapes)


def gpu_seconds(entry_tail: bytes, offset: int = 0) -> float:
    """An entry's duration on the GPU in seconds, or 0 if it has none.

    `offset` is that of the entry's `is_p2p`, which is followed by an optional float of
    milliseconds.
    """
    milliseconds, known = struct.unpack_from("<4xf?", entry_tail, offset)
    return milliseconds / 1000 if known and 0 < milliseconds < 1e8 else 0.0


class ArrivalLog:
    def __init__(self) -> None:
        self._runs: deque[Arrivals] = deque(maxlen=_KEPT_RUNS)
        self._next: int | None = None
        self._beats: dict[Shape, Beat] = {}
        self._blocking: dict[Shape, bool] = {}
        self.runs: tuple[Arrivals, ...] = ()
        self.on_gpu = False

    def clear(self) -> None:
        self._runs.clear()
        self.runs = ()

    def add(
        self, columns: Columns, decoded: Iterable[Collective], groups: Mapping[int, str]
    ) -> None:
        if columns.first != self._next:
            self._runs.clear()
        self._next = columns.first + len(columns.shapes)
        if len(self._beats) > _KEPT_BEATS:
            self._beats, self._blocking = {}, {}
        for entry in decoded:
            if columns.first <= entry.id < self._next:
                shape, blocks = columns.shapes[entry.id - columns.first], _blocks(entry)
                if self._blocking.get(shape) is None:
                    self._blocking[shape], self.on_gpu = blocks, entry.on_gpu
                    self._beats.pop(shape, None)
        for shape in set(columns.shapes).difference(self._beats):
            group, name, elements, transfer = shape
            blocks = self._blocking.get(shape, False)
            self._beats[shape] = Beat(
                groups.get(group, "?"), name, elements, bool(transfer), blocks
            )
        beats = list(map(self._beats.__getitem__, columns.shapes))
        self._runs.append(Arrivals(columns.times, columns.seqs, beats))
        excess = sum(len(run.times) for run in self._runs) - _KEPT_CALLS
        while excess >= len(self._runs[0].times):
            excess -= len(self._runs.popleft().times)
        self.runs = tuple(self._runs)


def _blocks(entry: Collective) -> bool:
    return not (entry.on_gpu or entry.overlaps)
