"""Symbol look-up in ELF files.

libtorch has about a million symbols, which ELF libraries take seconds to walk. Searching the raw
tables takes a tenth of a second. Files are read, not mapped: if a job truncated a library that was
mapped here, this process would die of SIGBUS.
"""

import bisect
import os
import stat
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

from gpuwatch.system.memory import UnreadableError
from gpuwatch.system.procfs import Mapping

_SYMTAB, _DYNSYM, _LOAD = 2, 11, 1
_FUNCTION_TYPES = (2, 10)
_SYMBOL = struct.Struct("<IBBHQQ")
_CHUNK = _SYMBOL.size << 15
_MAX_TABLE = 1 << 30
_cache: dict[tuple[object, ...], "dict[str, Symbol]"] = {}


class Symbol(NamedTuple):
    offset: int  # from the start of the file's first mapping
    size: int


class _Span(NamedTuple):
    start: int
    size: int


def open_mapped(pid: int, mapping: Mapping) -> int:
    """Open a mapped file through the process's own view, so that containers work."""
    paths = [f"/proc/{pid}/map_files/{mapping.start:x}-{mapping.end:x}"]  # needs privilege
    if not mapping.path.endswith(" (deleted)"):
        paths.append(f"/proc/{pid}/root{mapping.path}")
    for path in paths:
        try:
            # Opening a device can have side effects, so check first that it is a regular file.
            if stat.S_ISREG(os.stat(path).st_mode):
                return os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC)
        except OSError:
            continue
    raise UnreadableError(f"can't open {mapping.path}")


def locate(pid: int, mapping: Mapping, names: Sequence[str]) -> dict[str, range]:
    """The address range of each of the named symbols that a mapped file defines.

    `mapping` must be the file's first mapping in the process.
    """
    with Elf(open_mapped(pid, mapping)) as elf:
        info = os.fstat(elf.fd)
        key = (info.st_dev, info.st_ino, info.st_size, info.st_mtime_ns, *names)
        if (symbols := _cache.get(key)) is None:
            if len(_cache) > 1024:
                _cache.clear()
            symbols = _cache[key] = elf.find(names)
    return {
        name: range(mapping.start + offset, mapping.start + offset + size)
        for name, (offset, size) in symbols.items()
    }


class Elf:
    """A 64-bit little-endian ELF file. Owns its descriptor."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._base = 0
        self._tables: list[tuple[_Span, _Span]] = []

    def __enter__(self) -> Self:
        try:
            self._read_headers()
        except (struct.error, IndexError, OSError, OverflowError, ValueError) as error:
            os.close(self.fd)
            raise UnreadableError("not a 64-bit ELF file") from error
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.fd)

    def _read_headers(self) -> None:
        header = os.pread(self.fd, 64, 0)
        if header[:6] != b"\x7fELF\x02\x01":
            raise ValueError
        segments_at, sections_at, segment_count, section_count = struct.unpack_from(
            "<QQ8xH2xH", header, 32
        )
        segments = struct.iter_unpack(
            "<I4xQQ32x", os.pread(self.fd, 56 * segment_count, segments_at)
        )
        # Only the lowest segment gives the base: patchelf adds one that is far on in the file.
        address, offset = min((at, offset) for kind, offset, at in segments if kind == _LOAD)
        self._base = address - offset
        raw = os.pread(self.fd, 64 * section_count, sections_at)
        sections = list(struct.iter_unpack("<4xI16xQQI20x", raw))
        file_size = os.fstat(self.fd).st_size
        for wanted in (_DYNSYM, _SYMTAB):
            if found := next((s for s in sections if s[0] == wanted), None):
                table = _Span(*found[1:3]), _Span(*sections[found[3]][1:3])
                if any(s.size > _MAX_TABLE or s.start + s.size > file_size for s in table):
                    raise ValueError
                self._tables.append(table)

    def _chunks(self, span: _Span, overlap: int = 0) -> Iterator[tuple[int, bytes]]:
        for at in range(0, span.size, _CHUNK):
            yield at, os.pread(self.fd, min(_CHUNK + overlap, span.size - at), span.start + at)

    def find(self, names: Sequence[str]) -> dict[str, Symbol]:
        found: dict[str, Symbol] = {}
        for symbols, strings in self._tables:
            if not (wanted := [name for name in names if name not in found]):
                break
            indexes = {
                struct.pack("<I", at + hit): name
                for at, chunk in self._chunks(strings, 1 + max(map(len, wanted)))
                for name in wanted
                for hit in _occurrences(chunk, name.encode() + b"\0")
            }
            for _, chunk in self._chunks(symbols) if indexes else ():
                for index, name in indexes.items():
                    for hit in _occurrences(chunk, index):
                        if hit % _SYMBOL.size == 0 and hit + _SYMBOL.size <= len(chunk):
                            *_, section, value, size = _SYMBOL.unpack_from(chunk, hit)
                            if section:
                                found[name] = Symbol(value - self._base, size)
        return found

    def functions_at(self, offsets: Iterable[int]) -> dict[int, str]:
        """The mangled name of the function around each offset, in one pass over the table."""
        wanted = sorted({offset + self._base for offset in offsets})
        names: dict[int, str] = {}
        for symbols, strings in self._tables:
            if not wanted:
                break
            padded = [*wanted, 1 << 65]
            for _, chunk in self._chunks(symbols):
                words = memoryview(chunk[: len(chunk) - len(chunk) % _SYMBOL.size]).cast("Q")
                for head, value, size in zip(words[::3], words[1::3], words[2::3], strict=True):
                    at = bisect.bisect_left(padded, value)
                    while padded[at] < value + size:
                        if head >> 32 & 0xF in _FUNCTION_TYPES:
                            raw = os.pread(self.fd, 4096, strings.start + (head & 0xFFFFFFFF))
                            name = raw.partition(b"\0")[0].decode(errors="replace")
                            names.setdefault(padded[at] - self._base, name)
                        at += 1
            wanted = [address for address in wanted if address - self._base not in names]
        return names


def _occurrences(data: bytes, needle: bytes) -> Iterator[int]:
    at = -1
    for _ in range(256):  # bounded, as the file is untrusted
        if (at := data.find(needle, at + 1)) < 0:
            return
        yield at
