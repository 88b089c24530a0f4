"""Why a GPU ran out of memory, from the figures in torch's message and from what was watched."""

import re
from collections import defaultdict
from collections.abc import Sequence, Set
from enum import Enum, auto
from typing import NamedTuple

from gpuwatch.diagnosis.deaths.aftermath import Aftermath
from gpuwatch.model.memory import Holder, MemoryPast, Rise

_SIZE = r"([\d.]{1,16} (?:bytes|[KMGT]iB))"
# Patterns for the figures in torch's message. Where the cudaMallocAsync backend words a figure
# differently, its form is the last alternative.
_FIGURES = {
    "asked": rf"Tried to allocate (?:more than )?{_SIZE}|Requested +: {_SIZE}",
    "total": rf"total capaci?ty of {_SIZE}|{_SIZE} total capacity|Device limit +: {_SIZE}",
    "free": rf"{_SIZE} (?:is )?free|according to CUDA\): {_SIZE}",
    "own": rf"this process has {_SIZE}",
    "allowed": rf"{_SIZE} allowed",
    "allocated": rf"{_SIZE} (?:is allocated by PyTorch|already allocated)|y allocated +: {_SIZE}",
    "cached": rf"{_SIZE} (?:is reserved by PyTorch but unallocated|cached)",
    "reserved": rf"{_SIZE} reserved in total",
}
_PROCESS = re.compile(rf"Process (\d{{1,8}}) has {_SIZE} memory in use")
_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB")
# The bytes that CUDA and NCCL themselves take in one process are usually below this.
_CONTEXT = 3 * 2**29
# A share of the GPU's memory. Waste below this is not worth changing anything for.
_NOTABLE = 0.1
_SIBLINGS = 64  # the pids of one launcher's ranks are closer together than this


class Shortage(Enum):
    TOO_LARGE = auto()  # one request could never fit
    NEIGHBOUR = auto()
    OWN_RANKS = auto()  # the job's ranks all opened the same GPU
    FRAGMENTED = auto()
    LEAK = auto()
    CAPPED = auto()  # by set_per_process_memory_fraction
    OUTSIDE_TORCH = auto()  # the process holds much that is not torch's
    NEEDS_MORE = auto()


class OutOfMemory(NamedTuple):
    """The cause and the figures of one GPU out-of-memory error. All sizes are in bytes."""

    shortage: Shortage
    asked: float
    total: float
    free: float
    allocated: float
    cached: float  # reserved by torch, but in no tensor
    allowed: float | None
    outside: float  # held by this process, but not by torch
    elsewhere: float  # held by other processes
    neighbours: Sequence[Holder]  # as far as they are known, the largest first
    gpu: int
    rise: Rise | None


def out_of_memory(message: str, pid: int | None, aftermath: Aftermath) -> OutOfMemory | None:
    """Works out why the GPU ran out of memory. None if the message lacks the figures."""
    found = {name: re.search(pattern, message) for name, pattern in _FIGURES.items()}
    said = {name: _bytes(match[match.lastindex or 0]) for name, match in found.items() if match}
    if not said.keys() >= {"asked", "total", "free", "allocated"}:
        return None
    asked, total, free, allocated = (said[n] for n in ("asked", "total", "free", "allocated"))
    cached = said.get("cached", max(0.0, said.get("reserved", 0.0) - allocated))
    gpu = int(device[1]) if (device := re.search(r"(?:GPU|device) (\d{1,2})\b", message)) else 0
    listed = {int(number): _bytes(size) for number, size in _PROCESS.findall(message)}
    own = said.get("own")
    # In a container torch can't find its own pid, and lists itself among the others.
    fitting = [number for number, size in listed.items() if size >= 0.99 * (allocated + cached)]
    if own is None and fitting:
        own = listed.pop(min(fitting, key=listed.__getitem__))
    elsewhere = max(0.0, total - free - (own or allocated + cached + _CONTEXT))
    elsewhere = sum(listed.values()) or elsewhere
    outside = max(0.0, (own or 0.0) - allocated - cached)

    job, past = aftermath.job, aftermath.job.memory_past or MemoryPast()
    suspects = {pid} if pid in past.rises or not job.solo else job.pids
    rise = max(
        (past.rises[each] for each in suspects if each in past.rises), default=None, key=_grown
    )
    # The growth is estimated from its rate, so it is capped at what torch has allocated.
    rise = rise and rise._replace(grown_bytes=min(rise.grown_bytes, allocated))
    neighbours = _neighbours(listed, gpu, elsewhere, {pid} if pid else job.pids, past.holders)
    # The names of other users' processes are hidden from this job's user.
    neighbours = [
        each if each.user == job.user else each._replace(name=None) for each in neighbours
    ]
    sizes = asked, total, free, allocated, cached, said.get("allowed"), outside, elsewhere
    oom = OutOfMemory(Shortage.NEEDS_MORE, *sizes, neighbours, gpu, rise)
    return oom._replace(shortage=_shortage(oom, own_ranks=_are_own_ranks(oom, aftermath)))


def _grown(rise: Rise) -> float:
    return rise.grown_bytes


def _shortage(oom: OutOfMemory, *, own_ranks: bool) -> Shortage:
    """Picks the cause: the largest waste of memory, if the request would have fitted without it."""
    if oom.asked > oom.total:
        return Shortage.TOO_LARGE
    capped = oom.asked <= oom.free and (oom.allowed or oom.total) < (1 - _NOTABLE) * oom.total
    wasted = {
        Shortage.LEAK: oom.rise.grown_bytes if oom.rise else 0.0,
        Shortage.OWN_RANKS if own_ranks else Shortage.NEIGHBOUR: 0.0 if capped else oom.elsewhere,
        Shortage.FRAGMENTED: 0.0 if capped else oom.cached,
        Shortage.OUTSIDE_TORCH: 0.0 if capped else oom.outside - _CONTEXT,
    }
    shortage = max(wasted, key=wasted.__getitem__)
    # A CUDA context for each rank takes little memory, but it is a plain mistake, so it counts even
    # when it is small.
    notable = wasted[shortage] >= _NOTABLE * oom.total or shortage is Shortage.OWN_RANKS
    if notable and oom.asked <= oom.free + wasted[shortage]:
        return shortage
    return Shortage.CAPPED if capped else Shortage.NEEDS_MORE


def _neighbours(
    listed: dict[int, float],
    gpu: int,
    elsewhere: float,
    own: Set[int | None],
    holders: Sequence[Holder],
) -> list[Holder]:
    """The other processes on the GPU, the largest first.

    If the message lists none, they are taken from the one GPU whose figures fit the message.
    """
    known = {each.pid: each for each in sorted(holders, key=lambda each: each.held_bytes)}
    found = [
        known.get(pid, Holder(pid, gpu, 0))._replace(held_bytes=round(held))
        for pid, held in listed.items()
    ]
    if not found:
        by_gpu: dict[int, list[Holder]] = defaultdict(list)
        for holder in holders:
            by_gpu[holder.gpu] += [holder] * (holder.pid not in own)
        fitting = [
            others
            for others in by_gpu.values()
            if abs(sum(each.held_bytes for each in others) - elsewhere) <= _CONTEXT
        ]
        found = fitting[0] if len(fitting) == 1 else []
    return sorted(found, key=lambda each: -each.held_bytes)


def _are_own_ranks(oom: OutOfMemory, aftermath: Aftermath) -> bool:
    """Whether the job's other ranks hold most of what other processes hold on the GPU."""
    pids = {*aftermath.ranks, *(sign.pid for sign in aftermath.exits)} - {None}
    own = sum(each.held_bytes for each in oom.neighbours if each.pid in pids)
    if own or aftermath.watched:
        return 2 * own > oom.elsewhere
    # A log may give no pids for the ranks. The neighbours are then taken for ranks if they are on
    # GPU 0, have pids that are close together, and hold similar amounts.
    ranked = (aftermath.world_size or 0) > 1 or any(f.rank is not None for f in aftermath.failures)
    numbers = [each.pid for each in oom.neighbours]
    if not ranked or oom.gpu or len(numbers) < 2 or max(numbers) - min(numbers) > _SIBLINGS:
        return False
    return oom.neighbours[-1].held_bytes > 0.7 * oom.neighbours[0].held_bytes


def _bytes(text: str) -> float:
    number, unit = text.split()
    valid = re.fullmatch(r"\d+(?:\.\d+)?", number)
    return float(number) * 1024.0 ** _UNITS.index(unit) if valid else 0.0
