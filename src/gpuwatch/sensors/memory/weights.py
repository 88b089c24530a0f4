"""How much memory one of a container's items holds, and whether on a GPU or on the host."""

import contextlib
import struct
from typing import NamedTuple

from gpuwatch.sensors.cpython.instances import attributes, members, type_name
from gpuwatch.sensors.cpython.objects import Objects
from gpuwatch.system.memory import UnreadableError

_DEPTH, _WIDTH = 3, 16
_SMALL_OBJECT = 48  # bytes assumed for an object whose size is not read
# A c10::TensorImpl has its storage and its autograd history after two words. A c10::StorageImpl
# has the type of its device and its size after five.
_TENSOR, _STORAGE = struct.Struct("<16xQQ"), struct.Struct("<40xB7xq")
_CPU = 0


class Block(NamedTuple):
    kind: str  # such as "tensor"
    size: int
    on_gpu: bool = False
    keeps_graph: bool = False


def blocks_in(objects: Objects, address: int, depth: int = _DEPTH) -> dict[int, Block]:
    """The blocks of memory that the object at `address` holds, directly or through its members.

    They are keyed by address, so that a block which two items share can be left out.
    """
    with contextlib.suppress(UnreadableError):
        match kind := type_name(objects, address):
            case "Tensor" | "Parameter":
                return _tensor(objects, address)
            case "numpy.ndarray":
                return {address: Block("array", _array_size(objects, address))}
            case "bytes" | "bytearray" | "str":
                named = "string" if kind == "str" else "buffer"
                return {address: Block(named, objects.memory.word(address + 16))}
        inside = members(objects, address) or list(attributes(objects, address).values())
        found = {address: Block("item", _SMALL_OBJECT * (1 + len(inside)))}
        for each in inside[:_WIDTH] if depth else ():
            found |= blocks_in(objects, each, depth - 1)
        return found
    return {}


def _tensor(objects: Objects, address: int) -> dict[int, Block]:
    memory = objects.memory
    first, second = memory.words(address + 16, 2)
    impl = first if first > 0xFFFF else second  # older torch has a flag before the pointer
    storage, history = _TENSOR.unpack(memory.read(impl, _TENSOR.size))
    device, size = _STORAGE.unpack(memory.read(storage, _STORAGE.size))
    sound = 0 <= size < 1 << 42
    return {storage: Block("tensor", size, device != _CPU, bool(history))} if sound else {}


def _array_size(objects: Objects, address: int) -> int:
    memory = objects.memory
    count, lengths, strides = struct.unpack("<i4xQQ", memory.read(address + 24, 24))
    if not 0 < count <= 64:
        return _SMALL_OBJECT
    spans = zip(memory.words(lengths, count), memory.words(strides, count), strict=True)
    return max((length * stride for length, stride in spans if stride < 1 << 42), default=0)
