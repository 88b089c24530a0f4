"""The Python code that made a recorded call."""

import struct

from gpuwatch.model.collectives import C10D_FILE, Site
from gpuwatch.sensors.cpython.objects import Objects
from gpuwatch.system.memory import UnreadableError

_MAX_FRAMES = 256
_CALLERS = 6  # calling functions that are examined, as frameworks wrap a call a few times over


class Sites:
    def __init__(self, objects: Objects, frames_offset: int) -> None:
        self._objects, self._frames_offset = objects, frames_offset
        self._known: dict[object, Site] = {}

    def forget(self) -> None:
        self._known.clear()

    def of(self, traceback: int, *, on_gpu: bool) -> Site | None:
        """The call site in the traceback at this address, or None if it can't be read."""
        memory = self._objects.memory
        try:
            begin, end = memory.words(traceback + self._frames_offset, 2)
            raw = memory.read(begin, min(end - begin, 16 * _MAX_FRAMES) & ~15)
            positions = tuple(struct.iter_unpack("<Qi4x", raw))  # the padding is not initialised
            if (site := self._known.get(positions)) is None:
                site = self._known[positions] = self._decode(positions, on_gpu=on_gpu)
        except UnreadableError:
            return None
        return site

    def _decode(self, positions: tuple[tuple[int, int], ...], *, on_gpu: bool) -> Site:
        objects = self._objects
        codes = [objects.code(address) for address, _ in positions]
        frames = tuple(map(objects.frame, codes, (offset for _, offset in positions)))
        callers = [code for code in codes if not code.file.endswith(C10D_FILE)][:_CALLERS]
        mentioned = frozenset[str]().union(*map(objects.identifiers, callers if on_gpu else ()))
        return Site.of(frames, mentioned)
