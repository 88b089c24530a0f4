"""Decodes one recorder's ring, reading only what is new.

The writer is never locked out. Instead the write counter is read again afterwards, and entries
whose slot may have been reused meanwhile are dropped.
"""

import contextlib
import itertools
import operator
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuwatch.formats.recorder import collective_of
from gpuwatch.model.collectives import DTYPES, Collective, Shapes, parse_name
from gpuwatch.sensors.cpython.objects import Objects
from gpuwatch.sensors.recorder import arrivals, invariants
from gpuwatch.sensors.recorder.arrivals import Columns
from gpuwatch.sensors.recorder.layouts import Layout
from gpuwatch.sensors.recorder.repeats import Repeats
from gpuwatch.sensors.recorder.sites import Sites
from gpuwatch.sensors.recorder.statuses import Status, read_status
from gpuwatch.system.memory import Block, Memory, UnreadableError

MAX_WINDOW = 4096  # entries looked at in one read, however large the ring
_MAX_TENSORS = 4096
_SCALARS = "id", "seq", "created", "timeout", "start_event", "end_event", "traceback", "group_id"

_Connection = tuple[int, str, int]  # a group's id, "send" or "recv", and the peer


class _Ring(NamedTuple):
    begin: int
    capacity: int
    next: int
    total: int  # entries written in this epoch
    epoch: int

    def slot(self, entry_id: int) -> int:
        return (self.next - (self.total - entry_id)) % self.capacity


class Entry(NamedTuple):
    group_id: int  # local to the process; a re-created group keeps its name but gets a new id
    collective: Collective  # its `at` is wall-clock time


class Reading(NamedTuple):
    total: int
    entries: list[Entry]
    retired: set[int]  # ids of earlier entries that have finished since
    statuses: dict[int, Status]  # by group id, for the groups that have unfinished entries
    reset: bool = False
    columns: Sequence[Columns] = ()  # of every new entry, decoded or not
    repeats: Sequence[Collective] = ()  # finished entries that were recognised, and not decoded


class RecorderReader:
    """Reads the new entries of one Flight Recorder.

    `nccl` is True for the older NCCL backend, which has a recorder and conventions of its own.
    """

    def __init__(
        self,
        memory: Memory,
        pointer: int,
        layout: Layout,
        objects: Objects | None,
        *,
        nccl: bool,
        inferred: bool = False,
        retires: bool = True,
    ) -> None:
        self._memory, self._pointer, self._at = memory, pointer, layout
        self._nccl, self._inferred = nccl, inferred
        self.retires = retires  # if torch retires no entries, every entry is taken as finished
        # The count of transfers on each connection. None once an entry has gone unseen.
        self.posted: Counter[_Connection] | None = Counter()
        self.gpu_seconds: float | None = None  # total time in collectives, if NCCL's timing is on
        self._cursor = 0
        self._epoch = 0
        self._pending: dict[int, int] = {}  # entry id -> group id
        self._sites = objects and Sites(objects, layout["traceback_frames"])
        self._scalars = operator.itemgetter(*(layout[name] // 8 for name in _SCALARS))
        self._shared: dict[object, tuple[Shapes, Shapes, tuple[str, ...]]] = {}
        self._caches_until = 0.0
        self._repeats = Repeats(memory, layout)

    def read(self, budget: int) -> Reading | None:
        """What is new in the ring since the last read, or None while the recorder is off or unused.

        Decodes the new entries that diagnosis can't do without: the unfinished ones, and the last
        of each group. Of the rest, it decodes up to `budget` that are not repeats of a known call.
        """
        if not (recorder := self._memory.word(self._pointer)):
            return None
        if time.monotonic() > self._caches_until:  # the caches expire, as addresses can be reused
            if self._sites:
                self._sites.forget()
            self._shared.clear()
            self._caches_until = time.monotonic() + 60
        for _ in range(3):
            try:
                return self._read(recorder, budget)
            except UnreadableError:
                time.sleep(0.001)  # lets a writer that was caught mid-update finish
        return self._read(recorder, budget)

    def _ring(self, recorder: int) -> _Ring | None:
        at = self._at
        head = Block(self._memory, recorder, self._memory.read(recorder, at["count"] + 16))
        if head.data[at["enabled"]] == 0:
            return None
        begin, end = head.word(at["entries"]), head.word(at["entries"] + 8)
        epoch = head.word(at["epoch"]) if "epoch" in at else 0
        ring = _Ring(
            begin, head.word(at["capacity"]), head.word(at["next"]), head.word(at["count"]), epoch
        )
        filled, remainder = divmod(end - begin, at["entry_size"])
        expected = min(ring.total, ring.capacity)
        if (
            head.data[at["enabled"]] != 1
            or remainder
            or not 0 < ring.capacity < 1 << 32
            or not ring.next <= ring.capacity
            or not expected <= filled <= (ring.capacity if epoch else expected + 1)
        ):
            raise UnreadableError("the recorder does not match its layout")
        return ring

    def _read(self, recorder: int, budget: int) -> Reading | None:
        if (ring := self._ring(recorder)) is None:
            return None
        reset = ring.epoch != self._epoch
        cursor, pending = (0, {}) if reset else (self._cursor, self._pending)
        first = max(cursor, ring.total - min(ring.capacity, MAX_WINDOW))
        decoded: dict[int, Entry | None] = {}
        transfers: list[tuple[int, _Connection]] = []
        slabs = self._slabs(ring, first)
        for start, data in slabs:
            for index in self._wanted(data):
                decoded[start + index] = self._entry(ring, start + index, data, index)
            if self.posted is not None:
                transfers += self._transfers(ring, start, data)
        repeats = self._rest(ring, slabs, decoded, budget, exact=not cursor or self._inferred)
        statuses = self._statuses(recorder, pending, decoded)
        retired = {i for i in pending if self._retired(ring, i)}

        after = self._ring(recorder)
        if after is None or (after.begin, after.epoch) != (ring.begin, ring.epoch):
            raise UnreadableError("the ring moved while it was read")
        oldest_safe = after.total - ring.capacity + 1
        kept = [entry for entry_id, entry in sorted(decoded.items()) if entry_id >= oldest_safe]
        entries = [entry for entry in kept if entry is not None]
        implausible = self._inferred and not invariants.hold_across([e for _, e in entries])
        if len(entries) != len(kept) or implausible:
            raise UnreadableError("an entry does not match its layout")
        if reset or max(first, oldest_safe) > cursor:
            self.posted = None
        entries = self._numbered(entries, transfers)
        self._cursor, self._epoch = ring.total, ring.epoch
        self._pending = {i: group_id for i, group_id in pending.items() if i not in retired}
        self._pending |= {entry.id: group_id for group_id, entry in entries if not entry.done}
        if self.gpu_seconds is not None or any(e.started is not None for _, e in entries):
            self._add_timings(ring, slabs, retired)
        columns = []
        for start, data in slabs:
            skipped = max(0, oldest_safe - start)
            if safe := data[skipped * self._at["entry_size"] :]:
                columns.append(arrivals.columns_of(safe, start + skipped, self._at))
        repeats = [entry for entry in reversed(repeats) if entry.id >= oldest_safe]
        return Reading(ring.total, entries, retired, statuses, reset, columns, repeats)

    def _rest(
        self,
        ring: _Ring,
        slabs: list[tuple[int, bytes]],
        decoded: dict[int, Entry | None],
        budget: int,
        *,
        exact: bool,
    ) -> list[Collective]:
        """Decodes up to `budget` more entries into `decoded`, and returns the repeats.

        It works from the newest entry to the oldest. With `exact`, no entry is taken as a repeat.
        """
        size, repeats, budget = self._at["entry_size"], [], budget + len(decoded)
        for start, data in reversed(slabs):
            for index in reversed(range(len(data) // size)):
                if (entry_id := start + index) in decoded:
                    continue
                raw, address = (
                    data[index * size : (index + 1) * size],
                    ring.begin + ring.slot(entry_id) * size,
                )
                key, repeat = self._repeats.find(raw, address, entry_id)
                if repeat is not None and not exact:
                    repeats.append(repeat)
                elif len(decoded) < budget:
                    decoded[entry_id] = entry = self._entry(ring, entry_id, raw, 0)
                    if entry is not None and self._is_intact(ring, entry_id):
                        self._repeats.remember(key, entry.collective)
        return repeats

    def _is_intact(self, ring: _Ring, entry_id: int) -> bool:
        """Whether the entry is still in the ring: the writer has not yet reused its slot."""
        total = self._memory.word(self._memory.word(self._pointer) + self._at["count"])
        return entry_id > total - ring.capacity

    def decode(self, ids: Iterable[int]) -> list[Collective]:
        """Decodes the entries with these ids in full, except any that have been overwritten."""
        recorder, size = self._memory.word(self._pointer), self._at["entry_size"]
        if (ring := self._ring(recorder)) is None or ring.epoch != self._epoch:
            return []
        slots = {i: self._memory.read(ring.begin + ring.slot(i) * size, size) for i in ids}
        found = [self._entry(ring, i, data, 0) for i, data in slots.items()]
        return [entry for _, entry in filter(None, found) if self._is_intact(ring, entry.id)]

    def _add_timings(self, ring: _Ring, slabs: list[tuple[int, bytes]], retired: set[int]) -> None:
        """Adds newly finished entries' durations to `gpu_seconds`.

        torch writes an entry's duration when it retires the entry.
        """
        size, at = self._at["entry_size"], self._at["is_p2p"]
        total = self.gpu_seconds or 0.0
        for _, data in slabs:
            finished = itertools.compress(
                range(at, len(data), size), data[self._at["retired"] :: size]
            )
            total += sum(arrivals.gpu_seconds(data, offset) for offset in finished)
        for entry_id in retired:
            if entry_id >= ring.total - ring.capacity:
                tail = self._memory.read_some(ring.begin + ring.slot(entry_id) * size + at, 12)
                total += arrivals.gpu_seconds(tail.ljust(12, b"\0"))
        self.gpu_seconds = total

    def _statuses(
        self, recorder: int, pending: dict[int, int], decoded: dict[int, Entry | None]
    ) -> dict[int, Status]:
        if not self._nccl:
            return {}
        unfinished = (e.group_id for e in decoded.values() if e and not e.collective.done)
        statuses = {}
        for group_id in {*pending.values(), *unfinished}:
            with contextlib.suppress(UnreadableError):  # a status only adds detail
                statuses[group_id] = read_status(self._memory, recorder, group_id, self._at)
        return statuses

    def _transfers(self, ring: _Ring, start: int, slab: bytes) -> Iterator[tuple[int, _Connection]]:
        """Yields the id and connection of every send and receive in a slab, decoded or not.

        Only counting all of them shows which send belongs with which receive.
        """
        flags = slab[self._at["is_p2p"] :: self._at["entry_size"]]
        for index in itertools.compress(itertools.count(), flags):
            block = self._block(ring, start + index, slab, index)
            # An unreadable entry has been overwritten, which `_read` notices afterwards.
            with contextlib.suppress(UnreadableError):
                name = parse_name(block.string(self._at["name"]))
                if name is not None and name[2] is not None:
                    yield start + index, (block.word(self._at["group_id"]), name[1], name[2])

    def _numbered(
        self, entries: list[Entry], transfers: list[tuple[int, _Connection]]
    ) -> list[Entry]:
        if self.posted is None or not transfers:
            return entries
        ordinals = {}
        for entry_id, connection in transfers:
            self.posted[connection] += 1
            ordinals[entry_id] = self.posted[connection]
        return [Entry(group_id, replace(e, ordinal=ordinals.get(e.id))) for group_id, e in entries]

    def _slabs(self, ring: _Ring, first: int) -> list[tuple[int, bytes]]:
        """Raw entries from `first` on, as (first id, bytes): two pieces where the ring wraps."""
        size, slabs = self._at["entry_size"], []
        while first < ring.total:
            slot = ring.slot(first)
            count = min(ring.total - first, ring.capacity - slot)
            slabs.append((first, self._memory.read(ring.begin + slot * size, count * size)))
            first += count
        return slabs

    def _wanted(self, data: bytes) -> list[int]:
        size = self._at["entry_size"]
        count = len(data) // size
        words = memoryview(data).cast("Q")
        groups = words[self._at["group_id"] // 8 :: size // 8]
        last_of_group = dict(zip(groups, itertools.count())).values()
        unfinished = [i for i, done in enumerate(data[self._at["retired"] :: size]) if not done]
        if not self.retires:
            unfinished = []
        elif self._nccl:
            # The pieces of a batch have no event, and matter only while the batch is in flight.
            events = words[self._at["end_event"] // 8 :: size // 8]
            live: set[int] = set()
            for index in reversed(unfinished):
                if events[index] or index + 1 in live or index + 1 == count:
                    live.add(index)
            unfinished = list(live)
        return sorted({*last_of_group, *unfinished})

    def _retired(self, ring: _Ring, entry_id: int) -> bool:
        if entry_id < ring.total - ring.capacity:
            return True  # overwritten, so it can't be what the rank is waiting in
        address = ring.begin + ring.slot(entry_id) * self._at["entry_size"]
        return self._memory.read(address + self._at["retired"], 1) != b"\0"

    def _block(self, ring: _Ring, entry_id: int, slab: bytes, index: int) -> Block:
        size = self._at["entry_size"]
        address = ring.begin + ring.slot(entry_id) * size
        return Block(self._memory, address, slab[index * size : (index + 1) * size])

    def _entry(self, ring: _Ring, entry_id: int, slab: bytes, index: int) -> Entry | None:
        """Decodes one entry. None if the slot does not hold a valid entry with this id."""
        at, block = self._at, self._block(ring, entry_id, slab, index)
        done, p2p = block.data[at["retired"]], block.data[at["is_p2p"]]
        number, seq, created, timeout, timed, event, traceback, group_id = self._scalars(
            memoryview(block.data).cast("Q")
        )
        if number != entry_id or done > 1 or p2p > 1:
            return None
        try:
            name = parse_name(block.string(at["name"]))
            group = block.string(at["group"] + 32)  # libstdc++ stores a tuple back to front
            inputs, outputs, dtypes = self._tensors(block)
        except UnreadableError:
            return None
        if name is None:
            return None
        collective = collective_of(
            name,
            self._sites.of(traceback, on_gpu=name[0] != "gloo") if self._sites else None,
            is_p2p=bool(p2p),
            done=bool(done) or not self.retires,
            piece=self._nccl and not done and not event,  # only a batch's piece has no events
            follows_transfer=lambda: self._follows_transfer(ring, entry_id, seq),
            started=False if timed else None,
            id=entry_id,
            group=group,
            seq=seq,
            at=created / 1e9,
            timeout=timeout / 1e3,
            inputs=inputs,
            outputs=outputs,
            dtypes=dtypes,
        )
        if self._inferred and not invariants.hold(collective, block, at):
            return None
        return Entry(group_id, collective)

    def _follows_transfer(self, ring: _Ring, entry_id: int, seq: int) -> bool:
        if entry_id == 0:
            return False
        size = self._at["entry_size"]
        address = ring.begin + ring.slot(entry_id - 1) * size
        before = Block(self._memory, address, self._memory.read(address, size))
        return bool(before.data[self._at["is_p2p"]]) and before.word(self._at["seq"]) == seq

    def _tensors(self, block: Block) -> tuple[Shapes, Shapes, tuple[str, ...]]:
        at = self._at
        input_dims = block.small_vector(at["input_dims"], _MAX_TENSORS)
        output_dims = block.small_vector(at["output_dims"], _MAX_TENSORS)
        sizes = block.small_vector(at["sizes"], 8 * _MAX_TENSORS)
        types = block.vector(at["input_dtypes" if input_dims else "output_dtypes"], _MAX_TENSORS)
        key = input_dims, output_dims, sizes, types
        if (known := self._shared.get(key)) is None:
            dims = input_dims + output_dims
            if sum(dims) != len(sizes) or len(types) != len(input_dims or output_dims):
                raise UnreadableError("tensor shapes do not add up")
            if min(dims + sizes, default=0) < 0:
                raise UnreadableError("a negative size")
            remaining = iter(sizes)
            shapes = tuple(tuple(itertools.islice(remaining, n)) for n in dims)
            names = tuple(DTYPES[t] if t < len(DTYPES) else f"dtype{t}" for t in types)
            known = self._shared[key] = shapes[: len(input_dims)], shapes[len(input_dims) :], names
        return known
