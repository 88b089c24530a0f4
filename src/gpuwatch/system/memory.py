"""Bounded reads of another process's memory, and of the C++ containers in it."""

import os
import struct


class UnreadableError(Exception):
    """The memory is unmapped, or does not hold what the layout says it should."""


class Memory:
    """An open /proc/PID/mem. It stays tied to one process, even if the pid is reused."""

    _fd = -1

    def __init__(self, pid: int) -> None:
        self._fd = os.open(f"/proc/{pid}/mem", os.O_RDONLY | os.O_CLOEXEC)

    def __del__(self) -> None:
        # The descriptor is closed only here, as a read that overran its deadline may still use it.
        if self._fd >= 0:
            os.close(self._fd)

    def read_some(self, address: int, size: int) -> bytes:
        """Reads up to `size` bytes, and stops where the mapped memory ends."""
        try:
            return os.pread(self._fd, size, address)
        except (OSError, OverflowError):
            return b""

    def read(self, address: int, size: int, limit: int = 1 << 22) -> bytes:
        if not 0 <= size <= limit:
            raise UnreadableError(f"implausible size {size}")
        data = self.read_some(address, size) if size else b""
        if len(data) != size:
            raise UnreadableError(f"nothing is mapped at {address:#x}")
        return data

    def word(self, address: int) -> int:
        return int.from_bytes(self.read(address, 8), "little")

    def words(self, address: int, count: int) -> tuple[int, ...]:
        data = self.read(address, 8 * count)
        return struct.unpack(f"<{count}Q", data)


class Block:
    """A local copy of a C++ structure in another process.

    Its strings and small vectors are often stored inline, and are then decoded with no further
    read.
    """

    def __init__(self, memory: Memory, address: int, data: bytes) -> None:
        self._memory, self._address, self.data = memory, address, data

    def word(self, offset: int) -> int:
        return int.from_bytes(self.data[offset : offset + 8], "little")

    def string(self, offset: int) -> str:
        """A libstdc++ std::string."""
        pointer, length = struct.unpack_from("<QQ", self.data, offset)
        return self._follow(pointer, length, 1024).decode(errors="replace")

    def vector(self, offset: int, limit: int) -> bytes:
        begin, end = struct.unpack_from("<QQ", self.data, offset)
        return self._follow(begin, end - begin, limit)

    def small_vector(self, offset: int, limit: int) -> tuple[int, ...]:
        """A c10::SmallVector<int64_t>."""
        pointer, count = struct.unpack_from("<QI", self.data, offset)
        data = self._follow(pointer, 8 * count, 8 * limit)
        return struct.unpack(f"<{count}q", data)

    def _follow(self, pointer: int, size: int, limit: int) -> bytes:
        start = pointer - self._address
        if 0 <= start <= start + size <= len(self.data):
            return self.data[start : start + size]
        return self._memory.read(pointer, size, limit)
