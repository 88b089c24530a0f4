"""A helper process that gives the layout of a C structure, from a library's own DWARF.

    python -m gpuwatch.system.dwarf ADDRESS STRUCTURE < LIBRARY

ADDRESS is that of a function whose compilation unit defines the structure. The library is one that
a job chose, and libdw parses it in C, so this runs as a separate process with no privileges.
"""

import ctypes
import glob
import importlib.util
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

from gpuwatch.system import privileges

_STRUCTURE, _MEMBER = 0x13, 0x0D
_BYTE_SIZE, _LOCATION, _TYPE = 0x0B, 0x38, 0x49
_Die = ctypes.c_void_p * 4
_Attribute = ctypes.c_void_p * 3


def load_libdw() -> ctypes.CDLL:
    """Loads the current libdw that pystack's wheel carries, or else the system's."""
    spec = importlib.util.find_spec("pystack")
    bundled = glob.glob(f"{os.path.dirname(spec.origin or '')}.libs/libdw*") if spec else []
    return ctypes.CDLL(bundled[0] if bundled else "libdw.so.1")


class _Dwarf:
    def __init__(self, fd: int) -> None:
        self._dw = dw = load_libdw()
        for name in ("begin", "addrdie", "attr", "formref_die"):
            getattr(dw, f"dwarf_{name}").restype = ctypes.c_void_p
        dw.dwarf_diename.restype = ctypes.c_char_p
        self._handle = ctypes.c_void_p(dw.dwarf_begin(fd, 0))

    def _children(self, parent: Any, tag: int) -> Iterator[Any]:
        die = _Die()
        ended = self._dw.dwarf_child(parent, die)
        while not ended:
            if self._dw.dwarf_tag(die) == tag:
                yield die
            ended = self._dw.dwarf_siblingof(die, die)

    def _number(self, die: Any, name: int) -> int | None:
        attribute, value = _Attribute(), ctypes.c_uint64()
        found = self._dw.dwarf_attr(die, name, attribute)
        return (
            value.value
            if found and not self._dw.dwarf_formudata(attribute, ctypes.byref(value))
            else None
        )

    def _size(self, member: Any) -> int:
        attribute, kind, size = _Attribute(), _Die(), ctypes.c_uint64()
        if self._dw.dwarf_attr(member, _TYPE, attribute) and self._dw.dwarf_formref_die(
            attribute, kind
        ):
            self._dw.dwarf_aggregate_size(kind, ctypes.byref(size))
        return size.value

    def layout(self, address: int, structure: str) -> dict[str, tuple[int, int]]:
        """Each member's offset and size. Empty if the library does not say."""
        unit, name_of = _Die(), self._dw.dwarf_diename
        if not self._handle or not self._dw.dwarf_addrdie(
            self._handle, ctypes.c_uint64(address), unit
        ):
            return {}
        for die in self._children(unit, _STRUCTURE):
            if name_of(die) == structure.encode() and self._number(die, _BYTE_SIZE):
                return {
                    name_of(member).decode(): (offset, self._size(member))
                    for member in self._children(die, _MEMBER)
                    if name_of(member) and (offset := self._number(member, _LOCATION)) is not None
                }
        return {}


if __name__ == "__main__":
    privileges.drop()
    json.dump(_Dwarf(0).layout(int(sys.argv[1]), sys.argv[2]), sys.stdout)
