"""Reads NCCL's own list of a process's communicators, with their counts of each collective.

The offsets of the fields come from the loaded library's DWARF. If anything in memory does not fit
those offsets, no communicator is reported.
"""

import contextlib
import os
import subprocess
import threading

import msgspec

from gpuwatch.model.jobs import Communicator
from gpuwatch.sensors.target import Target
from gpuwatch.system import elf, procfs
from gpuwatch.system.helpers import helper_command
from gpuwatch.system.memory import Memory, UnreadableError

Layout = dict[str, tuple[int, int]]  # each member's offset and size
# The function that adds a communicator to the list, from NCCL 2.24 on.
REGISTERS = "_Z15ncclRasCommInitP8ncclCommP11rasRankInit"
_SYMBOLS = ("ncclComms", "nNcclComms", REGISTERS)
_OPERATIONS = ("broadcast", "reduce", "all_gather", "reduce_scatter", "all_reduce")
_SIZES = {"startMagic": 8, "endMagic": 8, "commHash": 8, "rank": 4, "nRanks": 4}
_MAGIC = 0x0280028002800280
_MOST, _DEADLINE = 1024, 20.0
# By library file. A layout is empty while it is being read, and stays so if it can't be read.
_layouts: dict[tuple[int, ...], Layout] = {}


def communicators(target: Target) -> tuple[Communicator, ...]:
    """The process's NCCL communicators.

    The result is empty at first, while the library's layout is being read in the background.
    """
    mappings = (m for name, m in target.libraries.items() if name.startswith("libnccl.so"))
    with contextlib.suppress(UnreadableError, KeyError, StopIteration):
        mapping, memory = next(mappings), target.memory
        found = elf.locate(target.pid, mapping, _SYMBOLS)
        slots = int.from_bytes(memory.read(found["nNcclComms"].start, 4), "little")
        if 0 < slots <= _MOST and (layout := _layout(target.pid, mapping, found[REGISTERS].start)):
            addresses = memory.words(memory.word(found["ncclComms"].start), slots)
            return tuple(_read(memory, address, layout) for address in addresses if address)
    return ()


def _read(memory: Memory, address: int, layout: Layout) -> Communicator:
    def member(name: str) -> int:
        return int.from_bytes(memory.read(address + layout[name][0], _SIZES[name]), "little")

    launches = memory.words(address + layout["seqNumber"][0], len(_OPERATIONS))
    counts = dict(zip(_OPERATIONS, launches, strict=True))
    found = Communicator(member("commHash"), member("rank"), member("nRanks"), counts)
    # The magic words are read last, because NCCL overwrites them as it frees a communicator.
    if {member("startMagic"), member("endMagic")} != {
        _MAGIC
    } or not found.rank < found.size <= 1 << 20:
        raise UnreadableError("not a communicator")
    return found


def _layout(pid: int, mapping: procfs.Mapping, function: int) -> Layout:
    fd = elf.open_mapped(pid, mapping)
    info = os.fstat(fd)
    if (key := (info.st_dev, info.st_ino, info.st_mtime_ns)) in _layouts:
        os.close(fd)
    else:
        _layouts[key] = {}

        def learn() -> None:
            _layouts[key] = read_layout(fd, function - mapping.start)

        threading.Thread(target=learn, name="nccl-layout", daemon=True).start()
    return _layouts[key]


def read_layout(fd: int, function: int) -> Layout:
    """Reads the layout of `struct ncclComm` from the library open as `fd`, and closes `fd`."""
    command = [*helper_command("gpuwatch.system.dwarf"), str(function), "ncclComm"]
    try:
        done = subprocess.run(
            command, stdin=fd, capture_output=True, timeout=_DEADLINE, start_new_session=True
        )
        layout = msgspec.json.decode(done.stdout, type=Layout)
    except (OSError, subprocess.TimeoutExpired, msgspec.DecodeError):
        return {}
    finally:
        os.close(fd)
    sizes = {name: size for name, (_, size) in layout.items()}
    fits = sizes.items() >= _SIZES.items() and sizes.get("seqNumber", 0) >= 8 * len(_OPERATIONS)
    return layout if fits else {}
