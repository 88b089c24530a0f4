"""A helper process that turns images into named frames.

It parses libraries that a job chose, in C. As its own process it can be timed out, a crash in it
costs one set of stacks, and the memory for the symbol tables is given back.
"""

import bisect
import ctypes
import functools
import os
import re
import sys
from collections import defaultdict

import msgspec

from gpuwatch.capture import libdw
from gpuwatch.capture.images import Module, NativeImage
from gpuwatch.model.stacks import Frame, short_symbol
from gpuwatch.system import procfs
from gpuwatch.system.elf import Elf
from gpuwatch.system.memory import UnreadableError

_LONGEST_NAME = 300  # template arguments can run to many thousands of characters


class Unwound(msgspec.Struct):
    threads: dict[int, list[tuple[int, Frame]]]  # tid -> (address, frame)
    versions: dict[str, str]


def _open(root: int, path: str) -> int:
    if path == "[vdso]":  # the vDSO is the same in every process, so ours is copied
        own = next(m for m in procfs.mappings(os.getpid()) if m.path == path)
        fd = os.memfd_create("vdso")
        os.write(fd, ctypes.string_at(own.start, own.end - own.start))
        return fd
    inside = f"/proc/self/fd/{root}{path}"
    try:
        return os.open(inside, os.O_RDONLY | os.O_NONBLOCK) if os.path.isfile(inside) else -1
    except OSError:
        return -1


@functools.cache
def _demangler() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("libstdc++.so.6")
    except OSError:
        return None
    library.__cxa_demangle.restype = ctypes.c_char_p
    return library


def _demangle(name: str) -> str:
    if name.startswith("_Z") and (library := _demangler()):
        plain: bytes | None = library.__cxa_demangle(name.encode(), None, None, None)
        name = plain.decode(errors="replace") if plain else name
    name = re.sub(r"( \[clone [^]]*\])+$|\.(cold|isra|part|constprop|lto_priv).*", "", name)
    return name if len(name) <= _LONGEST_NAME else short_symbol(name)[:_LONGEST_NAME]


def _version(root: int, path: str) -> str | None:
    """The version of the Python package that holds the library, or else that in the file's name."""
    if match := re.match(r"(.*/(?:site|dist)-packages)/(nvidia/\w+|\w+)", path):
        wanted = re.escape(match[2].replace("/", "_"))
        try:
            for name in os.listdir(f"/proc/self/fd/{root}{match[1]}"):
                if found := re.fullmatch(rf"({wanted}(?:_cu\d+)?)-(.+)\.dist-info", name, re.I):
                    return f"{found[1]} {found[2]}"
        except OSError:
            pass
    found = re.search(r"(python\d\.\d+)|\.so\.([\d.]+)$", os.path.basename(path))
    return found[1] or found[2] if found else None


def _place(modules: list[Module], address: int) -> tuple[Module, int] | None:
    index = bisect.bisect_right(modules, address, key=lambda module: module.start) - 1
    if index < 0 or address >= modules[index].end:
        return None
    return modules[index], address - modules[index].start


def _file_key(root: int, path: str) -> tuple[object, ...]:
    try:
        info = os.stat(f"/proc/self/fd/{root}{path}")
    except OSError:
        return (path,)
    return path, info.st_dev, info.st_ino


def resolve(images: list[NativeImage]) -> list[Unwound]:
    dw = libdw.load()
    stacks = [libdw.unwind(dw, image, functools.partial(_open, image.root)) for image in images]
    # Ranks share their libraries, so each symbol table is searched once for all of them.
    wanted: dict[tuple[object, ...], set[int]] = defaultdict(set)
    sources = {}
    keys: dict[tuple[int, str], tuple[object, ...]] = {}
    for image, threads in zip(images, stacks, strict=True):
        for address in {address for thread in threads.values() for address in thread}:
            if place := _place(image.modules, address):
                source = image.root, place[0].path
                key = keys[source] = keys.get(source) or _file_key(*source)
                sources[key] = source
                wanted[key].add(place[1])
    names = {key: _names(*sources[key], offsets) for key, offsets in wanted.items()}

    def frame(image: NativeImage, address: int) -> Frame:
        if (place := _place(image.modules, address)) is None:
            return Frame(offset=address)
        name = names[keys[image.root, place[0].path]].get(place[1])
        return Frame(name, library=place[0].path, offset=place[1])

    return [
        Unwound(
            {tid: [(a, frame(image, a)) for a in thread] for tid, thread in threads.items()},
            {
                os.path.basename(path): version
                for root, path in keys
                if root == image.root and (version := _version(root, path))
            },
        )
        for image, threads in zip(images, stacks, strict=True)
    ]


def _names(root: int, path: str, offsets: set[int]) -> dict[int, str]:
    if (fd := _open(root, path)) < 0:
        return {}
    try:
        with Elf(fd) as elf:
            return {offset: _demangle(name) for offset, name in elf.functions_at(offsets).items()}
    except UnreadableError:
        return {}


if __name__ == "__main__":
    request = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=list[NativeImage])
    sys.stdout.buffer.write(msgspec.msgpack.encode(resolve(request)))
