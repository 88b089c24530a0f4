"""Native frames, as each kind of crash handler prints them."""

import re

from gpuwatch.model.stacks import Frame

_HEX = r"0x([0-9a-f]{1,16})"
# glibc's backtrace_symbols, behind UCX's, MXNet's or Open MPI's numbering.
_GLIBC = re.compile(
    rf"(?:\[bt\] \(\d+\)|\[ ?\d+\]|\d+) +([^\s(]+?)"
    rf"(?:\((.*?)(?:[+-](?:{_HEX}|0))?\))? ?\[0x[0-9a-f]+\]$"
)
_SYMBOLISED = re.compile(r"\d+ +0x[0-9a-f]+ (.+)\(\) +(\S*):(\d{1,9})$")  # UCX with libbfd
_COLUMNS = re.compile(r"\[bt\] \(\d+\) \d+ +(\S+) +0x[0-9a-f]+ (.+) \+ \d+$")  # MXNet on macOS
_C10 = re.compile(r"frame #\d+: (.+?)(?: \+ 0x([0-9a-f]{1,16}))? \(0x[0-9a-f]+ in (.+)\)$")
_ABSL = re.compile(r"(?:PC: )?@ +0x[0-9a-f]+ +(?:(?:\d+|\(unknown\)) +)?(.+)$")
_PYTHON = re.compile(rf'Binary file "([^"]*)", at (.*?)(?:\+{_HEX})? ?(?:\[0x[0-9a-f]+\])?$')
_UNKNOWN = ("", "???", "(unknown)", "<unknown function>")


def native_frame(text: str) -> Frame | None:
    if text.endswith("]") and (match := _GLIBC.match(text)):
        return _frame(match[2], match[1], match[3])
    if match := _SYMBOLISED.match(text):
        known = match[2] not in _UNKNOWN and match[3] != "0"
        file, line = (match[2], int(match[3])) if known else (None, None)
        return Frame(_symbol(match[1]), file, line, library="")
    if match := _COLUMNS.match(text):
        return _frame(match[2], match[1], None)
    if match := _C10.match(text):
        return _frame(match[1], match[3], match[2])
    if match := _ABSL.match(text):
        return _frame(match[1], "", None)
    if match := _PYTHON.match(text):
        return _frame(match[2], match[1], match[3])
    return None


def _frame(symbol: str | None, library: str, offset: str | None) -> Frame:
    """Makes a native frame.

    The offset is kept only if there is no symbol, as only then is it an offset into the library.
    """
    function = _symbol(symbol or "")
    return Frame(
        function, None, None, library, int(offset, 16) if offset and not function else None
    )


def _symbol(text: str) -> str | None:
    return None if text in _UNKNOWN else demangled(text[:600])


def demangled(symbol: str) -> str:
    """The qualified name in a mangled C++ symbol, as far as it can be read by simple rules.

    libstdc++'s demangler is not used, because it is not safe on a log's untrusted text.
    """
    if (start := re.match(r"_Z(N[KVr]*)?(St)?L?", symbol)) is None:
        return symbol
    names, at = ["std"] if start[2] else [], start.end()
    while length := re.match(r"\d{1,3}", symbol[at:]):
        at += length.end() + int(length[0])
        names.append(symbol[at - int(length[0]) : at])
        if not start[1]:
            break
    if names and symbol[at : at + 2] in ("C1", "C2", "D0", "D1", "D2"):
        names.append("~" * (symbol[at] == "D") + names[-1])
    return "::".join(names) or symbol
