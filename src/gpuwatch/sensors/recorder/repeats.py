"""Recognises a finished collective by its raw bytes, so that a repeat is not decoded again."""

import operator
import struct

from msgspec.structs import replace

from gpuwatch.model.collectives import Collective
from gpuwatch.sensors.recorder.layouts import Layout
from gpuwatch.system.memory import Memory

_LARGEST = 1024  # bytes. A call whose name, dtypes or shapes are larger is not cached.
_REMEMBERED = 4096


class Repeats:
    """A cache of decoded collectives, keyed by their group, name, dtypes and shapes.

    A repeat gets its own id, sequence number and time, but the stack frames of the cached call.
    """

    def __init__(self, memory: Memory, at: Layout) -> None:
        self._memory, self._at = memory, at
        scalars = [at[name] // 8 for name in ("id", "seq", "created", "group_id")]
        # Each of these fields is a pointer, followed by a length or an end pointer.
        parts = "name", "input_dtypes", "input_dims", "output_dims", "sizes"
        self._fields = operator.itemgetter(
            *scalars, *(at[p] // 8 + n for p in parts for n in (0, 1))
        )
        self._unpack = struct.Struct(f"<{at['entry_size'] // 8}Q").unpack
        self._known: dict[object, Collective] = {}

    def find(self, raw: bytes, address: int, entry_id: int) -> tuple[object, Collective | None]:
        """A raw entry's cache key and, if the key is known, the entry as a collective.

        The key is None for an entry that can't be cached.
        """
        number, seq, created, group, name, length, types, end, *vectors = self._fields(
            self._unpack(raw)
        )
        spans = [(name, length), (types, end - types)]
        spans += [(vectors[at], 8 * (vectors[at + 1] & 0xFFFFFFFF)) for at in (0, 2, 4)]
        if number != entry_id or raw[self._at["is_p2p"]] or not raw[self._at["retired"]]:
            return None, None
        key: list[object] = [group]
        for pointer, size in spans:
            if not 0 <= size <= _LARGEST:
                return None, None
            inline = 0 <= (start := pointer - address) <= len(raw) - size
            key.append(
                raw[start : start + size]
                if inline or not size
                else self._memory.read_some(pointer, size)
            )
        known = self._known.get(whole := tuple(key))
        return whole if end > types else None, known and replace(
            known, id=number, seq=seq, at=created / 1e9
        )

    def remember(self, key: object, entry: Collective) -> None:
        if len(self._known) >= _REMEMBERED:
            self._known.clear()
        if key is not None and entry.done and not entry.piece and not entry.p2p:
            self._known[key] = entry
