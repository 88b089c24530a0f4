"""Picks the struct layouts that a process's torch may have. scripts/layouts.py measures them."""

import functools
import json
import os
import re
import zlib
from pathlib import Path
from typing import NamedTuple

from gpuwatch.system.memory import UnreadableError

Layout = dict[str, int]
HEADER = "include/torch/csrc/distributed/c10d/FlightRecorder.hpp"

# Matches only the version of an official wheel. A container's 2.9.0a0 was cut from main before 2.9,
# and a 2.9.0 with no suffix is someone else's build.
_OFFICIAL = re.compile(r"(\d+\.\d+)\.\d+\+(?:cpu|cu\d+|rocm[\d.]+|xpu)")
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.S)
_MAX_FILE = 1 << 18


class Build(NamedTuple):
    version: str | None = None
    header: str | None = None  # the text of FlightRecorder.hpp, if it is shipped

    def __str__(self) -> str:
        return f"torch {self.version or 'of unknown version'}"


class Choice(NamedTuple):
    layouts: list[Layout]  # the candidates, among which the ring's contents decide
    inferred_from: str | None = None  # None for an official wheel whose layout was measured
    needs_proof: bool = False  # no header confirms the layouts, so the ring's entries must


@functools.cache
def known_layouts() -> dict[str, Layout]:
    return dict(json.loads(Path(__file__).with_name("layouts.json").read_bytes()))


def read_build(pid: int, package: str) -> Build:
    """Reads torch's version and header. `package` is torch's folder, as the process sees it."""

    def read(name: str) -> str | None:
        path = f"/proc/{pid}/root{package}/{name}"
        try:
            if not os.path.isfile(path):
                return None
            with open(path, errors="replace") as file:
                return file.read(_MAX_FILE)
        except (OSError, ValueError):
            return None

    version = re.search(r"__version__ = ['\"]([\w.+]{1,64})", read("version.py") or "")
    return Build(version[1] if version else None, read(HEADER))


def fingerprint(header: str) -> int:
    """A checksum of the header's data members, from `struct Entry` to the last that is read."""
    members = header.partition("struct Entry")[2].partition("all_pg_status_;")[0]
    statements = (part.partition("=")[0] for part in _COMMENT.sub("", members).split(";"))
    declarations = ("".join(part.split()) for part in statements if "(" not in part)
    return zlib.crc32(";".join(declarations).encode(errors="replace"))


def choose(build: Build) -> Choice:
    suffix = f"-{os.uname().machine}"
    known = {
        name.removesuffix(suffix): layout
        for name, layout in known_layouts().items()
        if name.endswith(suffix)
    }
    if (official := _OFFICIAL.fullmatch(build.version or "")) and official[1] in known:
        return Choice([known[official[1]]])
    layouts = list(known.values())
    if build.header is not None:
        checksum = fingerprint(build.header)
        layouts = [layout for layout in layouts if layout["header"] == checksum]
    if not layouts:
        raise UnreadableError(f"{build} has a recorder of no known layout")
    distinct = list(
        {tuple((layout | {"header": 0}).items()): layout for layout in layouts}.values()
    )
    if build.header is None:
        return Choice(distinct, "its entries", needs_proof=True)
    return Choice(distinct, "its header and its entries")
