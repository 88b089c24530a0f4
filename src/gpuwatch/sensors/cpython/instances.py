"""The types and attributes of objects in another process."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from gpuwatch.sensors.cpython.objects import Objects
from gpuwatch.system.memory import UnreadableError

_INLINE_VALUES, _MANAGED_DICT, _IS_EXCEPTION = 1 << 2, 1 << 4, 1 << 30  # a type's flags
_CLASS_DICT = 264  # the offset of tp_dict, which is part of the stable layout of a type
_MOST_ATTRIBUTES, _MOST_MEMBERS, _MOST_NEARBY = 256, 1024, 1500
_NOT_DATA = ("module", "function", "type", "ABCMeta", "Tensor", "Parameter", "str", "int")


def _of_type(objects: Objects, address: int, member: str) -> int:
    return objects.memory.word(objects.memory.word(address + 8) + objects.layout[member])


def type_name(objects: Objects, address: int) -> str:
    raw = objects.memory.read_some(_of_type(objects, address, "type_name"), 80)
    return raw.partition(b"\0")[0].decode(errors="replace")


def is_exception(objects: Objects, address: int) -> bool:
    return bool(address and _of_type(objects, address, "type_flags") & _IS_EXCEPTION)


def is_true(objects: Objects, address: int) -> bool:
    is_bool = bool(address) and type_name(objects, address) == "bool"
    return is_bool and objects.memory.read(address + 24, 4) == b"\1\0\0\0"


def attributes(objects: Objects, address: int) -> dict[str, int]:
    """The addresses of an instance's own attributes, by name, wherever this Python keeps them."""
    memory, at = objects.memory, objects.layout
    dictionary, values = _storage(objects, address) if address else (0, 0)
    if dictionary:
        keys = memory.word(dictionary + at["dict_keys"])
        values = memory.word(dictionary + at["dict_values"])
    elif values:
        keys = _of_type(objects, address, "type_keys")
    else:
        return {}
    pairs = objects.key_entries(keys)[:_MOST_ATTRIBUTES]
    if values:  # the keys are shared by all instances, and the values are kept apart
        own = memory.words(values + (8 if objects.minor >= 13 else 0), len(pairs))
        pairs = [(key, value) for (key, _), value in zip(pairs, own, strict=True)]
    return {objects.text(key): value for key, value in pairs if key and value}


def class_attributes(objects: Objects, address: int) -> dict[str, int]:
    """The addresses of the attributes in a class's own dict, by name."""
    if not (dictionary := objects.memory.word(address + _CLASS_DICT)):
        return {}
    return {objects.text(k): v for k, v in objects.dict_entries(dictionary)[:_MOST_ATTRIBUTES]}


def _storage(objects: Objects, address: int) -> tuple[int, int]:
    """The addresses of an instance's dict, and of the array of values that can stand in for it.

    An address is 0 if the instance lacks that part.
    """
    memory, flags = objects.memory, _of_type(objects, address, "type_flags")
    if objects.minor == 10 or not flags & _MANAGED_DICT:
        offset = _of_type(objects, address, "type_dict_offset")
        return memory.word(address + offset) if 0 < offset < 1024 else 0, 0
    managed = memory.word(address - 24)
    if objects.minor == 11:
        return managed, memory.word(address - 32)
    if objects.minor == 12:
        return (0, managed + 1) if managed & 1 else (managed, 0)
    inline = flags & _INLINE_VALUES and address + _of_type(objects, address, "type_size")
    return managed, inline


def as_text(objects: Objects, address: int) -> str | None:
    """The text of a string, a small int or a `Path`, or None for anything else.

    A path has its text only once it has been used.
    """
    if objects.is_a(address, "PyUnicode_Type"):
        return objects.text(address)
    if (number := objects.small_int(address)) is not None:
        return str(number)
    if not address or not type_name(objects, address).endswith("Path"):
        return None
    # A path keeps its text in one of its slots, and the other strings there are parts of it.
    count = min(_of_type(objects, address, "type_size") // 8 - 2, 16)
    slots = objects.memory.words(address + 16, max(count, 0))
    try:
        texts = [objects.text(slot) for slot in slots if objects.is_a(slot, "PyUnicode_Type")]
    except UnreadableError:
        return None
    return max((text for text in texts if text.strip("/")), key=len, default=None)


def members(objects: Objects, address: int) -> Sequence[int]:
    """The first items of a list, a tuple, a set or a SimpleQueue, or the first values of a dict.

    It is empty for anything else.
    """
    memory = objects.memory
    match type_name(objects, address):
        case "tuple":
            return objects.items(address)
        case "dict":
            return [value for _, value in objects.dict_entries(address)[:_MOST_MEMBERS]]
        case "list":
            size, items = memory.words(address + 16, 2)
            return memory.words(items, min(size, _MOST_MEMBERS))
        case "set":
            mask, table = memory.words(address + 32, 2)
            return list(filter(None, memory.words(table, 2 * min(mask + 1, _MOST_MEMBERS))[::2]))
        case "_queue.SimpleQueue" if objects.minor < 13:
            # Its items are in a list, after a lock, and those that were taken are set to None.
            inner, taken = memory.words(address + 32, 2)
            return members(objects, inner)[taken:] if type_name(objects, inner) == "list" else ()
        case "_queue.SimpleQueue":
            first, ring, capacity, size = memory.words(address + 32, 4)
            places = range(first, first + min(size, capacity, _MOST_MEMBERS))
            return [memory.word(ring + 8 * (place % capacity)) for place in places]
    return ()


def fields(objects: Objects, address: int) -> list[tuple[int, str]]:
    """The words of an object whose type is written in C, each with the name of a type.

    That is the type of the object that the word points to, or "" if it points to no object.
    """
    size = min(_of_type(objects, address, "type_size"), 512)
    found = []
    for word in objects.memory.words(address + 16, (size - 16) // 8):
        try:
            found.append((word, type_name(objects, word)))
        except UnreadableError:
            found.append((word, ""))
    return found


def nearby(objects: Objects, variables: Iterable[int]) -> Iterator[tuple[int, str]]:
    """The addresses and type names of these objects, and of those within two steps of them.

    A step leads to an item of a container, or to an attribute.
    """
    layer, seen = list(variables), set[int]()
    for depth in range(3):
        fresh = [each for each in dict.fromkeys(layer) if each and each not in seen]
        layer = []
        for address in fresh[: _MOST_NEARBY - len(seen)]:
            seen.add(address)
            with contextlib.suppress(UnreadableError):
                yield address, (kind := type_name(objects, address))
                if depth < 2 and kind not in _NOT_DATA:
                    layer += members(objects, address)[:64] or attributes(objects, address).values()
