"""How much memory one of a container's items holds, and whether on a GPU or on the host."""

import contextlib
import math
import struct
from typing import NamedTuple

from gpuwatch.sensors.cpython.instances import attributes, members, type_name
from gpuwatch.sensors.cpython.objects import Objects
from gpuwatch.system.memory import UnreadableError

_DEPTH, _WIDTH = 3, 16
_SMALL_OBJECT = 48  # bytes assumed for an object whose size is not read
# A c10::TensorImpl has its storage and its AutogradMeta after two words. A c10::StorageImpl has
# the type of its device and its size after five.
_TENSOR, _STORAGE = struct.Struct("<16xQQ"), struct.Struct("<40xB7xq")
_GRAD_FN = 48  # in an AutogradMeta. Views and parameters have one too, but no grad_fn
# A TensorImpl's number of dimensions is at one of these offsets, depending on the release. Five
# sizes, five strides, an offset and the number of elements follow it.
_SHAPE_AT, _SHAPE = (56, 64), struct.Struct("<6q48xq")
_SLICE = 32  # bytes of storage for each element. The widest dtype has half as many
_CPU = 0


class Block(NamedTuple):
    kind: str  # such as "tensor"
    size: int
    on_gpu: bool = False
    keeps_graph: bool = False
    is_slice: bool = False  # a tensor that shows only a small part of the storage that it keeps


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
    storage, autograd = _TENSOR.unpack(memory.read(impl, _TENSOR.size))
    device, size = _STORAGE.unpack(memory.read(storage, _STORAGE.size))
    if not 0 <= size < 1 << 42:
        return {}
    keeps_graph = bool(autograd and memory.word(autograd + _GRAD_FN))
    shapes = (_SHAPE.unpack(memory.read(impl + at, _SHAPE.size)) for at in _SHAPE_AT)
    # The right offset is the one at which the sizes multiply to the number of elements.
    counts = (n for dims, *sizes, n in shapes if 0 <= dims <= 5 and math.prod(sizes[:dims]) == n)
    is_slice = size > _SLICE * next(counts, size)
    return {storage: Block("tensor", size, device != _CPU, keeps_graph, is_slice)}


def _array_size(objects: Objects, address: int) -> int:
    memory = objects.memory
    count, lengths, strides = struct.unpack("<i4xQQ", memory.read(address + 24, 24))
    if not 0 < count <= 64:
        return _SMALL_OBJECT
    spans = zip(memory.words(lengths, count), memory.words(strides, count), strict=True)
    return max((length * stride for length, stride in spans if stride < 1 << 42), default=0)
