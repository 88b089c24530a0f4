"""Logs that keep each message as a JSON object: Docker's, journald's and those of JSON loggers."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from gpuwatch.model.logs import NOBODY, Speaker

_MESSAGES = ("log", "MESSAGE", "message", "msg", "event", "text", "textPayload", "body")
_TRACES = ("exc_info", "exception", "exc_text", "traceback", "stack_trace", "stacktrace", "stack")
_LEVELS = ("levelname", "level", "severity", "log.level")
_NESTED = ("jsonPayload", "error", "record")


class Record(NamedTuple):
    lines: list[str]
    speaker: Speaker
    level: str


def record_of(raw: str) -> Record | None:
    try:
        fields = msgspec.json.decode(raw.encode(errors="replace"), type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return None
    for name in _NESTED:
        if isinstance(inner := fields.get(name), dict):
            fields = inner | fields
    texts = [*list(_texts(fields, _MESSAGES))[:1], *list(_texts(fields, _TRACES))[:1]]
    if not texts:
        return None
    level = next((fields[name] for name in _LEVELS if isinstance(fields.get(name), str)), "")
    host, rank, pid = fields.get("_HOSTNAME"), fields.get("rank"), str(fields.get("_PID"))
    speaker = NOBODY._replace(
        host=host if isinstance(host, str) else None,
        rank=rank if type(rank) is int and 0 <= rank < 1 << 20 else None,
        service=int(pid) if pid.isascii() and pid.isdigit() and len(pid) < 9 else None,
    )
    lines = "\n".join(text.rstrip("\n") for text in texts).split("\n")
    # A log collector gives every line of stdout a level, whatever the line says, so that level is
    # ignored.
    return Record(lines, speaker, "" if "textPayload" in fields else level[:1].upper())


def _texts(fields: dict[str, Any], names: tuple[str, ...]) -> Iterator[str]:
    for value in map(fields.get, names):
        if isinstance(value, str):
            yield value
        elif value and isinstance(value, list) and all(isinstance(part, str) for part in value):
            yield "\n".join(part.rstrip("\n") for part in value)
        elif value and isinstance(value, list) and all(part in range(256) for part in value):
            # Journald stores a message that has control characters as a list of bytes.
            yield bytes(map(int, value)).decode(errors="replace")


class _Output(msgspec.Struct):
    text: list[str] | str = ""
    traceback: list[str] = []


class _Cell(msgspec.Struct):
    outputs: list[_Output] = []


class _Notebook(msgspec.Struct):
    cells: list[_Cell]


def notebook_output(raw: bytes) -> bytes | None:
    """What a notebook's cells printed and raised, without their source.

    Returns None if `raw` is not a notebook.
    """
    try:
        cells = msgspec.json.decode(raw, type=_Notebook).cells
    except (msgspec.DecodeError, RecursionError):
        return None
    outputs = (output for cell in cells for output in cell.outputs)
    parts = ("".join(output.text) + "\n".join(output.traceback) for output in outputs)
    return "".join(part.rstrip("\n") + "\n" for part in parts).encode(errors="replace") or b"\n"
