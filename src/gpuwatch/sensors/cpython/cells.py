"""Reads the source of a notebook's cells.

A cell's code names a file that does not exist, so the source is read from the Jupyter kernel's
`linecache`.
"""

import contextlib
import re
from collections.abc import Callable

from msgspec.structs import replace

from gpuwatch.model.stacks import Frame
from gpuwatch.sensors.cpython.instances import attributes, members
from gpuwatch.sensors.cpython.objects import Objects
from gpuwatch.system.memory import UnreadableError

_CELL = re.compile(r"/ipykernel_\d+/\d+\.py$")
_LONGEST_LINE = 100
Global = Callable[[str, str], int]  # gives the address of a global, from its module and name


def lines_of(objects: Objects, module_global: Global, file: str) -> list[str]:
    """The lines of the cell with this file name. Empty if the file is not a cell."""
    with contextlib.suppress(UnreadableError, IndexError):
        if _CELL.search(file):
            entry = _under(objects, module_global("linecache", "cache"), file)
            return [objects.text(x).rstrip("\n") for x in members(objects, objects.items(entry)[2])]
    return []


def named(objects: Objects, module_global: Global, frame: Frame) -> Frame | None:
    """The frame, named as in IPython's tracebacks and with its source line.

    None if the frame is not in a cell.
    """
    file, line = frame.file or "", frame.line or 0
    if not 0 < line <= len(lines := lines_of(objects, module_global, file)):
        return None
    number = None
    with contextlib.suppress(UnreadableError):
        # IPython's shell is reached through sys.displayhook, the nearest global that refers to it.
        shell = attributes(objects, module_global("sys", "displayhook")).get("_trait_values", 0)
        compiler = attributes(objects, _under(objects, shell, "shell")).get("compile", 0)
        numbers = attributes(objects, compiler).get("_filename_map", 0)
        number = objects.small_int(_under(objects, numbers, file))
    return replace(
        frame, file=f"Cell In[{number or '?'}]", source=lines[line - 1].strip()[:_LONGEST_LINE]
    )


def _under(objects: Objects, dictionary: int, key: str) -> int:
    entries = reversed(objects.dict_entries(dictionary))
    return next(
        (v for k, v in entries if objects.is_a(k, "PyUnicode_Type") and objects.text(k) == key), 0
    )
