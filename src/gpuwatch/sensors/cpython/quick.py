"""What a profiler reads of an interpreter a hundred times a second, with few system calls."""

import contextlib
import struct

from gpuwatch.model.stacks import Frame
from gpuwatch.sensors.cpython.interpreter import MAX_FRAMES, Interpreter
from gpuwatch.system.memory import UnreadableError

RawStack = tuple[tuple[int, int], ...]  # each frame's code and position, innermost first
_PAGE, _WINDOW = 4096, 16384  # bytes: a memory page, and how much is copied in one read
# Bytes of a generation, and of the statistics, in the garbage collector's state.
_GENERATION, _STATISTICS = 24, 72


class QuickReader:
    def __init__(self, python: Interpreter) -> None:
        self._python, self._memory = python, python.objects.memory
        at = self._at = python.objects.layout
        minor = python.objects.minor
        kinds = {
            "frame_back": "Q",
            "frame_code": "Q",
            "frame_position": "i" if minor == 10 else "Q",
        }
        kinds |= {"frame_entry": "B"} if minor >= 12 else {}
        names, layout = sorted(kinds, key=at.__getitem__), "<"
        for name in names:
            layout += f"{at[name] - struct.calcsize(layout)}x{kinds[name]}"
        self._frame = struct.Struct(layout)
        self._fields = [names.index(name) for name in kinds]
        self._collecting = self._find_collector()

    def stack(self, thread: int) -> RawStack:
        """The raw stack of the thread whose state is at `thread`. Empty if it changed meanwhile.

        From Python 3.11 on, a thread's frames lie side by side, so one read gets most of them.
        """
        memory, at, unpack = self._memory, self._at, self._frame.unpack_from
        back, code, position, *owner = self._fields
        found: list[tuple[int, int]] = []
        data, start = b"", 0
        try:
            address = memory.word(thread + at["thread_frame"])
            if address and "cframe_frame" in at:
                address = memory.word(address + at["cframe_frame"])
            for _ in range(2 * MAX_FRAMES):
                if not address:
                    break
                if 0 <= address - start <= len(data) - self._frame.size:
                    fields = unpack(data, address - start)
                elif not data:
                    start, data = self._below(address)
                    fields = unpack(data, address - start)
                else:
                    fields = unpack(memory.read_some(address, self._frame.size))
                if not (owner and fields[owner[0]] >= 3):  # a shim from C code
                    found.append((fields[code], fields[position]))
                address = fields[back]
        except (UnreadableError, struct.error):
            return ()
        return tuple(found)

    def _below(self, address: int) -> tuple[int, bytes]:
        end = address + self._frame.size
        for start in (address - _WINDOW // 2, address & -_PAGE):
            if len(data := self._memory.read_some(start, end - start)) == end - start:
                break
        return start, data

    def frames(self, stack: RawStack) -> tuple[Frame, ...]:
        return tuple(self._python.frame_at(code, position) for code, position in stack)

    def is_collecting(self) -> bool:
        return bool(self._collecting) and self._memory.read_some(self._collecting, 4) == b"\1\0\0\0"

    def _find_collector(self) -> int:
        """The address of the flag that is set while the garbage collector runs, or 0.

        Its offset moves between patch releases, so it is searched for. The flag follows three
        generations and the permanent generation, each the head of a circular list.
        """
        with contextlib.suppress(UnreadableError):
            state = self._python.state()
            data = self._memory.read_some(state, _WINDOW)
            words = memoryview(data[: len(data) & ~7]).cast("Q")
            for index in range(len(words) - 16):
                young = state + 8 * index
                if not all(words[index + n] > 0xFFFF for n in (0, 1, 3, 4, 6, 7)):
                    continue
                permanent = young + 3 * _GENERATION + 8 * (words[index + 9] == young)
                heads = (young + _GENERATION, young + 2 * _GENERATION, permanent)
                if words[index + 2] & 0xFFFFFFFF < 1 << 30 and all(map(self._is_a_head, heads)):
                    return permanent + _GENERATION + _STATISTICS
        return 0

    def _is_a_head(self, address: int) -> bool:
        try:
            return self._memory.word(self._memory.word(address) + 8) & ~3 == address
        except UnreadableError:
            return False
