"""Decodes strings, integers, dicts and code objects at given addresses."""

import struct
from collections.abc import Callable, Mapping
from typing import NamedTuple

from gpuwatch.model.stacks import Frame
from gpuwatch.sensors.cpython.lines import line_at
from gpuwatch.system.memory import Block, Memory, UnreadableError

TYPES = tuple(
    f"Py{name}_Type" for name in ("Unicode", "Bytes", "Long", "Tuple", "Dict", "Code", "Cell")
)
_NAMES = "code_local_names", "code_cells", "code_free"
_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}
_MAX_ITEMS, _MAX_NAMES = 1 << 17, 512


class Code(NamedTuple):
    file: str
    name: str
    first_line: int
    lines: bytes
    local_count: int
    local_names: tuple[int, ...]  # this field and the next two hold addresses of tuples
    names: int
    constants: int


class Objects:
    def __init__(
        self, memory: Memory, minor: int, layout: Mapping[str, int], types: Mapping[str, int]
    ) -> None:
        self.memory, self.minor, self.layout, self._types = memory, minor, layout, types
        self._codes: dict[int, tuple[bytes, Code]] = {}
        self._frames: dict[tuple[Code, int], Frame] = {}
        self._identifiers: dict[Code, frozenset[str]] = {}
        self.in_cell: Callable[[Frame], Frame | None] = lambda _: None

    def is_a(self, address: int, type_name: str) -> bool:
        raw = self.memory.read_some(address + 8, 8)
        return int.from_bytes(raw, "little") == self._types[type_name]

    def _head(self, address: int, type_name: str, size: int) -> Block:
        block = Block(self.memory, address, self.memory.read(address, size))
        if block.word(8) != self._types[type_name]:
            raise UnreadableError(f"no {type_name} at {address:#x}")
        return block

    def text(self, address: int) -> str:
        head = self._head(address, "PyUnicode_Type", 40)
        state = head.data[32]
        width, compact, ascii_only = state >> 2 & 7, state & 32, state & 64
        if not compact or width not in _ENCODINGS:
            raise UnreadableError("not a compact string")
        start = address + self.layout["ascii_data" if ascii_only else "unicode_data"]
        data = self.memory.read(start, head.word(16) * width, 1 << 14)
        return data.decode(_ENCODINGS[width], errors="replace")

    def raw_bytes(self, address: int) -> bytes:
        size = self._head(address, "PyBytes_Type", 24).word(16)
        return self.memory.read(address + self.layout["bytes_data"], size)

    def small_int(self, address: int) -> int | None:
        """A non-negative int below 2**30; None for anything else."""
        number = self.signed_int(address)
        return None if number is None or number < 0 else number

    def signed_int(self, address: int) -> int | None:
        if not self.is_a(address, "PyLong_Type"):
            return None
        size, digit = struct.unpack("<qI", self.memory.read(address + 16, 12))
        if self.minor >= 12:  # the sign is in the two lowest bits
            size = (1 - (size & 3)) * (size >> 3)
        return {0: 0, 1: digit, -1: -digit}.get(size)

    def dict_entries(self, address: int) -> list[tuple[int, int]]:
        """The addresses of a plain dict's keys and values, in insertion order."""
        keys = self._head(address, "PyDict_Type", 48).word(self.layout["dict_keys"])
        return [(key, value) for key, value in self.key_entries(keys) if key and value]

    def key_entries(self, keys: int) -> list[tuple[int, int]]:
        """The (key, value) addresses in a dict's keys object, with 0 for whatever is absent."""
        return list(zip(*self._columns(keys), strict=True))

    def dict_value(self, address: int, key: int) -> int:
        """The address of a dict's value for the key object at address `key`, or 0."""
        table = self._head(address, "PyDict_Type", 48).word(self.layout["dict_keys"])
        keys, values = self._columns(table)
        return values[keys.index(key)] if key in keys else 0

    def last_values(self, address: int, count: int) -> tuple[int, ...]:
        """The addresses of a dict's last `count` values, with 0 for an entry that was deleted.

        The dict may be of any size, and of a subclass.
        """
        return self._columns(self.memory.word(address + self.layout["dict_keys"]), count)[1]

    def _columns(
        self, keys: int, last: int | None = None
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        head = self.memory.read(keys, 40)
        if self.minor == 10:
            slots, used = struct.unpack_from("<8xQ16xQ", head)
            start, stride = 40 + slots * (1 if slots < 256 else 2 if slots < 65536 else 4), 3
        else:
            log_index_bytes, kind, used = struct.unpack_from("<9xBB13xQ", head)
            start, stride = 32 + (1 << log_index_bytes), 2 if kind else 3
        if last is not None and used > last:
            start, used = start + 8 * stride * (used - last), last
        if used > _MAX_ITEMS:
            raise UnreadableError("implausible dict")
        words = self.memory.words(keys + start, used * stride)
        return words[stride - 2 :: stride], words[stride - 1 :: stride]

    def code(self, address: int) -> Code:
        at = self.layout
        head = self._head(address, "PyCode_Type", at["code_lines"] + 8)
        # A freed code object's address may be reused, so a cached Code is used only if the object
        # still has the same pointers.
        identity = head.data[at["code_file"] : at["code_lines"] + 8]
        if (known := self._codes.get(address)) and known[0] == identity:
            return known[1]
        code = Code(
            self.text(head.word(at["code_file"])),
            self.text(head.word(at["code_name"])),
            head.word(at["code_first_line"]) & 0xFFFFFFFF,
            self.raw_bytes(head.word(at["code_lines"])),
            head.word(at["code_local_count"]) & 0xFFFFFFFF,
            # Python 3.10 lists a closure's variables in separate tuples.
            tuple(head.word(at[name]) for name in _NAMES if name in at),
            head.word(at["code_names"]),
            head.word(at["code_constants"]),
        )
        if len(self._codes) > 1024:
            self._codes.clear()
        self._codes[address] = identity, code
        return code

    def identifiers(self, code: Code) -> frozenset[str]:
        """The variables, attributes and keyword arguments that a function's source mentions."""
        if (found := self._identifiers.get(code)) is None:
            if len(self._identifiers) > 256:
                self._identifiers.clear()
            found = self._identifiers[code] = self._read_identifiers(code)
        return found

    def _read_identifiers(self, code: Code) -> frozenset[str]:
        # A call's keywords are a tuple among the constants.
        keywords = (c for c in self.items(code.constants) if self.is_a(c, "PyTuple_Type"))
        items = (
            i for names in (code.names, *code.local_names, *keywords) for i in self.items(names)
        )
        return frozenset(self.text(i) for i in items if self.is_a(i, "PyUnicode_Type"))

    def items(self, address: int) -> tuple[int, ...]:
        size = self._head(address, "PyTuple_Type", 24).word(16)
        return self.memory.words(address + self.layout["tuple_items"], min(size, _MAX_NAMES))

    def frame(self, code: Code, offset: int) -> Frame:
        if (frame := self._frames.get((code, offset))) is None:
            if len(self._frames) > 1024:
                self._frames.clear()
            line = line_at(code.lines, code.first_line, offset, self.minor)
            frame = Frame(code.name, code.file, line)
            frame = self._frames[code, offset] = self.in_cell(frame) or frame
        return frame
