"""The table of landmarks, which is data in landmarks.toml."""

import functools
import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from gpuwatch.model.logs import Landmark


class Entry(NamedTuple):
    what: Landmark
    pattern: re.Pattern[str]
    unless: re.Pattern[str] | None
    cues: tuple[str, ...]


@functools.cache
def table() -> tuple[Entry, ...]:
    raw = Path(__file__).with_name("landmarks.toml").read_bytes()
    rows = msgspec.toml.decode(raw, type=dict[str, list[dict[str, Any]]])["landmark"]
    return tuple(
        Entry(
            Landmark(row["what"]),
            re.compile(row["pattern"]),
            re.compile(row["unless"]) if "unless" in row else None,
            tuple(row.get("cues", ())),
        )
        for row in rows
    )
