"""Why a GPU ran out of memory, from the figures in torch's message."""

import re
from enum import Enum, auto
from typing import NamedTuple

_SIZE = r"([\d.]{1,12} (?:bytes|[KMGT]iB))"
_FIGURES = {
    "asked": rf"Tried to allocate (?:more than )?{_SIZE}",
    "total": rf"total capaci?ty of {_SIZE}|{_SIZE} total capacity",
    "free": rf"{_SIZE} (?:is )?free",
    "own": rf"this process has {_SIZE}",
    "allowed": rf"{_SIZE} allowed",
    "allocated": rf"{_SIZE} (?:is allocated by PyTorch|already allocated)",
    "cached": rf"{_SIZE} (?:is reserved by PyTorch but unallocated|cached)",
    "reserved": rf"{_SIZE} reserved in total",
}
_PROCESS = re.compile(rf"Process (\d{{1,8}}) has {_SIZE} memory in use")
_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB")
_CONTEXT = 3 * 2**29  # bytes. CUDA's and NCCL's own share of a process is usually below this.
_NOTABLE = 0.1  # of the GPU. Less than this is not worth changing anything for.


class Shortage(Enum):
    TOO_LARGE = auto()  # one request could never fit
    NEIGHBOUR = auto()
    FRAGMENTED = auto()
    CAPPED = auto()  # by set_per_process_memory_fraction
    NEEDS_MORE = auto()


class OutOfMemory(NamedTuple):
    """All sizes are in bytes."""

    shortage: Shortage
    asked: float
    total: float
    free: float
    allocated: float
    cached: float  # reserved by torch, but in no tensor
    allowed: float | None
    elsewhere: float  # held by other processes
    neighbours: dict[int, float]  # by pid, where the message lists them; the largest first


def out_of_memory(message: str) -> OutOfMemory | None:
    """None if the message lacks the figures."""
    found = {name: re.search(pattern, message) for name, pattern in _FIGURES.items()}
    said = {name: _bytes(match[match.lastindex or 0]) for name, match in found.items() if match}
    if not said.keys() >= {"asked", "total", "free", "allocated"}:
        return None
    asked, total, free, allocated = (said[n] for n in ("asked", "total", "free", "allocated"))
    cached = said.get("cached", max(0.0, said.get("reserved", 0.0) - allocated))
    listed = {int(pid): _bytes(size) for pid, size in _PROCESS.findall(message)}
    own = said.get("own")
    # In a container torch can't find its own pid, and lists itself among the others.
    fitting = [pid for pid, size in listed.items() if size >= 0.99 * (allocated + cached)]
    if own is None and fitting:
        own = listed.pop(min(fitting, key=listed.__getitem__))
    elsewhere = max(0.0, total - free - (own or allocated + cached + _CONTEXT))
    elsewhere = sum(listed.values()) or elsewhere
    allowed = said.get("allowed")
    if asked > total:
        shortage = Shortage.TOO_LARGE
    elif allowed is not None and asked <= free and allowed < (1 - _NOTABLE) * total:
        shortage = Shortage.CAPPED
    elif max(elsewhere, cached) < _NOTABLE * total or asked > free + max(elsewhere, cached):
        shortage = Shortage.NEEDS_MORE
    else:
        shortage = Shortage.NEIGHBOUR if elsewhere > cached else Shortage.FRAGMENTED
    neighbours = dict(sorted(listed.items(), key=lambda each: -each[1]))
    sizes = asked, total, free, allocated, cached, allowed, elsewhere
    return OutOfMemory(shortage, *sizes, neighbours)


def _bytes(text: str) -> float:
    number, unit = text.split()
    valid = re.fullmatch(r"\d+(?:\.\d+)?", number)
    return float(number) * 1024.0 ** _UNITS.index(unit) if valid else 0.0
