"""Reads torch's CUDA allocator statistics, found by their pattern rather than by torch's version.

libc10_cuda.so exports a pointer to the allocator, which has a vector of devices. Each device's
statistics are arrays of three `Stat`: one for all blocks, then one for each of the two pools. The
first is the sum of the others, and nothing else in memory looks like nine such arrays.
"""

import math
import re
import struct
import time
import uuid
from collections.abc import Mapping, Sequence
from itertools import pairwise

from gpuwatch.model.memory import TorchMemory
from gpuwatch.system import elf, procfs
from gpuwatch.system.memory import Memory, UnreadableError

LIBRARY = "libc10_cuda.so"
_SYMBOL = "_ZN3c104cuda20CUDACachingAllocator9allocatorE"
_SEARCH_PAUSE = 2.0  # seconds between searches for an allocator that is not yet in use
_ALLOCATOR_WORDS, _DEVICE_BYTES, _MOST_DEVICES = 4096, 4096, 64
_ATTEMPTS = 3  # a read can catch the statistics half updated
# A Stat is four words: current, peak, ever allocated and ever freed.
_STAT, _ARRAY, _PEAK, _EVER, _FREED = 4, 12, 1, 2, 3
_ALLOCATED, _RESERVED = 4 * _ARRAY, 5 * _ARRAY
# From torch 2.13 on, a hash map lies between the sixth array and the seventh.
_GAPS, _LATEST_START = range(9), 32
_WORDS = 9 * _ARRAY + max(_GAPS) + 2
# A cudaDeviceProp begins with a name, a UUID, 16 more bytes and the size of the memory.
_PROPERTIES = re.compile(rb"[A-Z][ -~]{3,63}\0{192}")
_AFTER_THE_NAME = struct.Struct("<256x16s16xQ")


class Allocator:
    def __init__(self, pid: int, memory: Memory) -> None:
        self._pid, self._memory = pid, memory
        self._searched_at = -math.inf
        self._places: tuple[int, ...] = ()  # the address of each device's statistics
        self._gap = 0
        self._properties: dict[int, tuple[str | None, int | None]] = {}
        self.backend: str | None = None  # the allocator's name, unless it is torch's caching one

    def read(self, libraries: Mapping[str, procfs.Mapping]) -> tuple[TorchMemory, ...]:
        """The statistics of each device that has been used. Empty if none can be found."""
        now = time.monotonic()
        if not self._places and LIBRARY in libraries and now - self._searched_at > _SEARCH_PAUSE:
            self._searched_at = now
            try:
                self._search(libraries[LIBRARY])
            except UnreadableError:
                return ()
        return tuple(filter(None, map(self._device, range(len(self._places)))))

    def allocated(self, device: int) -> int:
        return self._memory.word(self._places[device] + 8 * _ALLOCATED)

    def _words(self, address: int, count: int) -> Sequence[int]:
        data = self._memory.read_some(address, 8 * count)
        return memoryview(data[: len(data) & ~7]).cast("q")

    def _device(self, device: int) -> TorchMemory | None:
        for _ in range(_ATTEMPTS):
            words = self._words(self._places[device], _WORDS)
            if len(words) < _WORDS or not (words[_RESERVED + _EVER] or words[_RESERVED]):
                return None
            if _is_sum(words, _ALLOCATED) and _is_sum(words, _RESERVED):
                identity, total = self._properties.get(device) or self._describe(device)
                counters = 9 * _ARRAY + self._gap
                return TorchMemory(
                    *(device, words[_ALLOCATED], words[_RESERVED], words[_ALLOCATED + _PEAK]),
                    retries=words[counters],
                    failures=words[counters + 1],
                    uuid=identity,
                    total_bytes=total,
                    lowest_bytes=words[_ALLOCATED],
                    freed_bytes=words[_ALLOCATED + _FREED],
                )
        return None

    def _describe(self, device: int) -> tuple[str | None, int | None]:
        """The device's UUID and total memory, or None for both if they can't be found.

        Newer torch keeps CUDA's device properties after the statistics.
        """
        data = self._memory.read_some(self._places[device], _DEVICE_BYTES)
        self._properties[device] = None, None
        name = _PROPERTIES.search(data[: 192 - _AFTER_THE_NAME.size])
        if name and (start := name.start()) + _AFTER_THE_NAME.size <= len(data):
            raw, total = _AFTER_THE_NAME.unpack_from(data, start)
            if 1 << 28 <= total < 1 << 44:
                self._properties[device] = f"GPU-{uuid.UUID(bytes=raw)}", total
        return self._properties[device]

    def _search(self, library: procfs.Mapping) -> None:
        memory = self._memory
        if not (found := elf.locate(self._pid, library, (_SYMBOL,))):
            return
        allocator = memory.word(found[_SYMBOL].start)
        type_info = memory.word(memory.word(allocator) - 8)
        name = memory.read_some(memory.word(type_info + 8), 128).partition(b"\0")[0]
        if b"NativeCachingAllocator" not in name:
            self.backend = "cudaMallocAsync" if b"MallocAsync" in name else "a plugged-in allocator"
            return
        self.backend = None
        for begin, end in pairwise(self._words(allocator, _ALLOCATOR_WORDS)):
            if begin > 0xFFFF and 0 < end - begin <= 8 * _MOST_DEVICES:
                devices = self._words(begin, (end - begin) // 8)
                blocks = (self._words(each, _LATEST_START + _WORDS) for each in devices)
                if layout := next(filter(None, map(_layout, blocks)), None):
                    start, self._gap = layout
                    self._places = tuple(each + 8 * start for each in devices)
                    return


def _is_sum(words: Sequence[int], at: int) -> bool:
    whole, small, large = at, at + _STAT, at + 2 * _STAT
    return words[whole] == words[small] + words[large] and 0 <= words[whole] <= words[at + _PEAK]


def _layout(words: Sequence[int]) -> tuple[int, int] | None:
    """Where the statistics start among a device's words, and how long the gap in them is."""
    for start in range(len(words) - _WORDS + 1):
        own = words[start:]
        held = 0 < own[0] <= own[_ALLOCATED] <= own[_RESERVED] and own[_RESERVED] >= 1 << 21
        if not held or not all(_is_sum(own, n * _ARRAY) for n in range(6)):
            continue
        for gap in _GAPS:
            active = 6 * _ARRAY + gap
            # Every allocated byte also counts as active, so the two totals must be equal.
            same = own[active + _EVER] == own[_ALLOCATED + _EVER] and own[active]
            if same and all(_is_sum(own, active + n * _ARRAY) for n in range(3)):
                return start, gap
    return None
