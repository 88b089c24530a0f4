"""A rank's recent collectives, kept across reads and moved onto the monotonic clock."""

import time
from collections import deque
from collections.abc import Collection
from operator import attrgetter

from msgspec.structs import replace

from gpuwatch.model.collectives import Collective, connection
from gpuwatch.sensors.recorder.arrivals import ArrivalLog
from gpuwatch.sensors.recorder.reader import MAX_WINDOW, Reading, RecorderReader
from gpuwatch.sensors.recorder.statuses import Status

# How many finished entries are kept. Every tick goes through all of them, so a rank with a small
# decoding budget keeps fewer.
_KEEP, _KEEP_AMONG_MANY, _SMALL_BUDGET = 256, 96, 32
_WATCHDOG_PERIOD, _PINNED = 1.0, 8


class History:
    def __init__(self, reader: RecorderReader) -> None:
        self.reader = reader
        self._entries: dict[int, Collective] = {}
        self._group_ids: dict[str, int] = {}
        self._began: dict[str, int] = {}  # for each re-created group, the id of its first entry
        self._statuses: dict[int, Status] = {}
        self._read_at: float | None = None
        self._total = 0
        self.arrivals = ArrivalLog()
        # The ids of repeats, which still carry the stack frames of an earlier call like them.
        self._repeated: set[int] = set()
        self._pinned: deque[int] = deque(maxlen=_PINNED)
        self.uncompared: list[Collective] = []  # every new collective, until `Agreement` takes it
        self.on = False
        self.rate: float | None = None
        self.completed_at: dict[str, float] = {}

    @property
    def collectives(self) -> tuple[Collective, ...]:
        if not self._statuses:
            return tuple(self._entries.values())
        finished = {e.group: e.id for e in self._entries.values() if e.done and not e.piece}
        return tuple(
            entry if entry.done else self._as_watched(entry, finished.get(entry.group, -1))
            for entry in self._entries.values()
        )

    @property
    def groups(self) -> Collection[str]:
        return self._group_ids.keys()

    @property
    def transfers(self) -> dict[str, int] | None:
        """The rank's count of sends or receives on each connection; None if any went unseen."""
        if (posted := self.reader.posted) is None:
            return None
        names = {number: name for name, number in self._group_ids.items()}
        return {
            connection(names[group_id], op, peer): count
            for (group_id, op, peer), count in posted.items()
            if group_id in names
        }

    def _as_watched(self, entry: Collective, last_finished: int) -> Collective:
        """An unfinished entry, with what the watchdog's counters add to it."""
        if (status := self._statuses.get(self._group_ids[entry.group])) is None:
            return entry
        if entry.started is False and status.started >= entry.seq:
            return replace(entry, started=True)
        # A send or receive that is captured into a CUDA graph is recorded, but never launched. It
        # is taken as done once the watchdog has no work left.
        captured = entry.peer is not None and status.drained and entry.id > last_finished
        return replace(entry, done=True) if captured else entry

    def update(self, budget: int) -> None:
        now, previous = time.monotonic(), self._read_at
        offset = time.time() - now
        # The first look takes the whole ring: a silent mismatch may be anywhere in it.
        reading = self.reader.read(MAX_WINDOW if previous is None else budget)
        self._read_at = now
        self.on = reading is not None
        if reading is None:
            return
        if reading.reset:
            self._entries.clear()
            self._repeated, self._began = set(), {}
        elif previous is not None and now - previous > 0.2:
            self.rate = (reading.total - self._total) / (now - previous)
        self._total, self._statuses = reading.total, reading.statuses
        keep = _KEEP if budget >= _SMALL_BUDGET else _KEEP_AMONG_MANY
        if reading.entries and len(self._entries) > keep * 5 // 4:
            self._trim(keep)
        for entry_id in reading.retired:
            if (entry := self._entries.get(entry_id)) and not entry.done:
                self._entries[entry_id] = replace(entry, done=True)
                # NCCL's watchdog takes up to a second to notice, so the work is that much older.
                noticed = max(previous or now, now - _WATCHDOG_PERIOD)
                self.completed_at[entry.group] = noticed if entry.on_gpu else now
        self._add(reading, offset, previous, budget)
        for columns in reading.columns:
            names = {number: name for name, number in self._group_ids.items()}
            self.arrivals.add(columns, (entry for _, entry in reading.entries), names)

    def complete(self, pinned: Collective | None = None) -> None:
        """Decodes the repeats in full, so that each has its own stack frames.

        A `pinned` entry is put back if need be, and is kept however many entries follow it.
        """
        if pinned is not None and pinned.id not in self._entries:
            at = min(pinned.at - time.time() + time.monotonic(), time.monotonic())
            self._entries = dict(
                sorted((self._entries | {pinned.id: replace(pinned, at=at)}).items())
            )
            self._repeated.add(pinned.id)
        self._pinned.extend([pinned.id] if pinned else ())
        if wanted := self._repeated & self._entries.keys():
            for entry in self.reader.decode(wanted):
                self._entries[entry.id] = replace(entry, at=self._entries[entry.id].at, done=True)
        self._repeated.clear()

    def abandon(self, group: str) -> None:
        """Marks the unfinished entries of a group that has ended as done.

        torch never retires what was in flight, or not yet seen to finish, when a group ended.
        """
        for entry in self._entries.values():
            if entry.group == group and not entry.done:
                self._entries[entry.id] = replace(entry, done=True)

    def _add(self, reading: Reading, offset: float, previous: float | None, budget: int) -> None:
        now, fresh = time.monotonic(), [entry for _, entry in reading.entries]
        for group_id, entry in reading.entries:
            if self._group_ids.setdefault(entry.group, group_id) != group_id:
                # The group was made again, and its sequence numbers start over.
                self._group_ids[entry.group] = group_id
                self.arrivals.clear()
                self._entries = {i: e for i, e in self._entries.items() if e.group != entry.group}
                self._began[entry.group] = min(e.id for g, e in reading.entries if g == group_id)
        self.uncompared = [*self.uncompared[-MAX_WINDOW:], *fresh, *reading.repeats]
        repeats = reading.repeats[-budget:]
        self._repeated.update(entry.id for entry in repeats)
        for entry in sorted((*fresh, *repeats), key=attrgetter("id")):
            if entry.id >= self._began.get(entry.group, 0):
                # An entry can't be older than the last read, whatever the wall clock has done.
                at = min(entry.at - offset, now)
                self._entries[entry.id] = replace(entry, at=max(at, previous or at))

    def _trim(self, keep: int) -> None:
        entries = list(self._entries.values())
        old, recent = entries[:-keep], entries[-keep:]
        groups = set(map(attrgetter("group"), recent))
        # Whether an entry is in flight. A piece of a batch takes the state of the entry that closes
        # the batch, which comes after it.
        in_flight = next((not entry.done for entry in recent if not entry.piece), False)
        for entry in reversed(old):
            in_flight = in_flight if entry.piece else not entry.done
            if not in_flight and entry.group in groups and entry.id not in self._pinned:
                del self._entries[entry.id]
                self._repeated.discard(entry.id)
            groups.add(entry.group)
