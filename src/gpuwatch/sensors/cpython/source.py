"""Reads the source around a frame's line.

Bytecode would tell the same things, but it differs in each Python release.
"""

import ast
import re
import textwrap
from collections.abc import Iterator, Sequence
from importlib.util import decode_source

from gpuwatch.model.stacks import Frame
from gpuwatch.sensors.cpython import cells
from gpuwatch.sensors.cpython.interpreter import Interpreter, PyFrame
from gpuwatch.system import userfiles

_LONGEST_BLOCK = 80  # the most lines of one block of source that are read


def _read(pid: int, file: str, line: int | None) -> list[str]:
    """The file's lines. Empty if the process itself could not read it, or it has no such line."""
    try:
        lines = decode_source(userfiles.read(pid, file)).split("\n")
    except (OSError, ValueError, SyntaxError, LookupError):
        return []
    return lines if line and line <= len(lines) else []


def line_at(pid: int, frame: Frame) -> str:
    lines = _read(pid, frame.file or "", frame.line)
    return lines[(frame.line or 0) - 1] if lines else ""


def lines_of(python: Interpreter, file: str, line: int | None = 1) -> list[str]:
    """The lines of a source file or a notebook cell.

    Take `file` from a code object, as a `Frame` may have had a part of its path masked.
    """
    in_cell = cells.lines_of(python.objects, python.module_global, file)
    return in_cell or _read(python.pid, file, line)


def function_at(lines: Sequence[str], line: int) -> str:
    depth = _indent(lines[line - 1]) or 0
    for text in reversed(lines[: line - 1]):
        if (indent := _indent(text)) is not None and indent < depth:
            if defined := re.match(r"\s*(?:async )?def (\w+)", text):
                return defined[1]
            depth = indent
    return "<module>"


def _indent(line: str) -> int | None:
    code = line.lstrip()
    return len(line) - len(code) if code and not code.startswith(("#", ")", "]")) else None


def _headers(lines: Sequence[str], line: int) -> Iterator[int]:
    """The index of the line, then of each statement that it is inside, up to its function."""
    depth = None
    for index in range(line - 1, -1, -1):
        if (indent := _indent(lines[index])) is not None and (depth is None or indent < depth):
            if re.match(r"\s*(async )?def ", lines[index]) and depth is not None:
                return
            depth = indent
            yield index


def _block(lines: Sequence[str], start: int) -> str:
    """The statement that begins at that index, without its indentation and comments."""
    depth, block = _indent(lines[start]) or 0, [lines[start]]
    for line in lines[start + 1 : start + _LONGEST_BLOCK]:
        if (indent := _indent(line)) is not None and indent <= depth:
            break
        block.append("" if line.lstrip().startswith("#") else line)
    return textwrap.dedent("\n".join(block))


def statements(python: Interpreter, frame: PyFrame) -> list[str]:
    """The source of the statement that the frame is at, then of each enclosing statement."""
    lines = lines_of(python, frame.code.file, frame.frame.line)
    return [_block(lines, at) for at in _headers(lines, frame.frame.line or 0)] if lines else []


def function_of(pid: int, frame: Frame) -> str:
    """The text of the function that a traceback's frame is in."""
    return function_in(_read(pid, frame.file or "", frame.line), frame)


def function_in(lines: Sequence[str], frame: Frame) -> str:
    before = reversed(range(min(frame.line or 0, len(lines))))
    start = next((at for at in before if f"def {frame.function}(" in lines[at]), None)
    return "" if start is None else _block(lines, start)


def parsed(statement: str) -> ast.AST:
    """The statement's syntax tree, or `pass` if it can't be parsed alone, as with an `else`."""
    try:
        return ast.parse(statement[:8000])
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Pass()
