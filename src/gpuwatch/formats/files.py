"""Unpacks a file, and tells from its first bytes what it holds."""

import bz2
import gzip
import io
import itertools
import lzma
import pickletools
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, Literal, NamedTuple

from gpuwatch.formats import text
from gpuwatch.model.errors import UserError

BLOCK = 1 << 18
MAX_DOCUMENT = 512 << 20  # the largest size of a dump or a snapshot, as these are read whole
_HEAD = 1 << 13
_MAX_LAYERS = 3
# A file that unpacks to more than _RATIO_FROM bytes is refused if it also grows more than
# _MAX_RATIO times. Text that repeats one line reaches about 500 to 1, and deflate itself stops at
# 1,032.
_MAX_RATIO, _RATIO_FROM = 800, 64 << 20
# The most zeros that are skipped at the start of a file, where log rotation can leave a hole.
_MAX_PADDING = 1 << 30

ContentType = Literal["pickle", "json", "snapshot", "report", "notebook", "text", "empty", "binary"]

_DECOMPRESSORS: dict[str, tuple[re.Pattern[bytes], Callable[[Any], io.BufferedIOBase]]] = {
    "gzip": (re.compile(rb"\x1f\x8b"), gzip.open),
    "bzip2": (re.compile(rb"BZh\d1AY"), bz2.open),
    "xz": (re.compile(rb"\xfd7zXZ"), lzma.open),
}
_BINARY_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_TEXT_PICKLE = re.compile(rb"\(dp\d+\n|\}q.\(|c[\w.]+\n\w+\n[(p]", re.S)
# The second alternative matches a snapshot whose keys were sorted, as by jq -S.
_SNAPSHOT = re.compile(
    rb'\s*\{\s*"(gpuwatch_snapshot"|calls":\s*\[\s*(\],\s*"frames"|\{\s*"backend"))'
)
_REPORT = re.compile(
    rb'\s*\{\s*"(?:schema":\s*\d+,\s*"status"|gpus":\s*\[.*"host":.*"incidents"|key":.{1,200}"kind"'
    rb'.{1,60}"severity")',
    re.S,
)
_NOTEBOOK = re.compile(rb'\s*\{\s*"cells":\s*\[')
_JSON = re.compile(
    rb'\s*\{\s*"(?:comm_lib_version|entries|nccl_\w+|pg_config|pg_status|version)"\s*:'
)
DUMP_WORDS = re.compile(rb"pg_config|pg_status|comm_lib_version|collective_seq_id|profiling_name")
_PACKED = {
    "a zip archive": re.compile(rb"PK\x03\x04"),
    "a tar archive": re.compile(rb".{257}ustar[\0 ]", re.S),
    "compressed with zstd": re.compile(rb"\x28\xb5\x2f\xfd"),
}
# Control characters that no log has, and the private-use characters that binary data gives if it is
# read as UTF-16.
_NOT_TEXT = re.compile("[\x00-\x06\x0e-\x1a\x1c-\x1f\ue000-\uf8ff]")


class Content(NamedTuple):
    kind: ContentType
    head: bytes
    # The whole content, `head` included; UTF-8 unless it is a pickle or binary.
    blocks: Iterator[bytes]
    # What was found wrong while unpacking; complete only once `blocks` is used up.
    damage: list[str]

    def whole(self) -> bytes:
        parts, size = [], 0
        for block in self.blocks:
            if (size := size + len(block)) > MAX_DOCUMENT:
                raise UserError(f"it is over the limit of {MAX_DOCUMENT >> 20} MiB")
            parts.append(block)
        return b"".join(parts)

    @property
    def is_core(self) -> bool:
        return (
            self.kind == "binary" and re.match(rb"\x7fELF.{12}\x04\0", self.head, re.S) is not None
        )

    @property
    def objection(self) -> str:
        """Why an empty or binary file can't be used."""
        if self.kind == "empty":
            return "it is empty"
        if packed := next((name for name, form in _PACKED.items() if form.match(self.head)), None):
            return f"it is {packed}: unpack it first"
        if self.is_core:
            return "it is a core dump, so a program crashed: open it with gdb or pystack"
        return "it is a binary file, not a recorder dump, a log or a snapshot"


def open_content(file: BinaryIO, on_read: Callable[[int], None] = lambda size: None) -> Content:
    """Unpacks a file as a stream, and works out what kind of content it has.

    `on_read` is called with the size of each read from the file itself, before unpacking.
    """
    stored, damage = 0, list[str]()

    def read() -> Iterator[bytes]:
        nonlocal stored
        while block := file.read(BLOCK if stored else _HEAD):
            stored += len(block)
            on_read(len(block))
            yield block

    head, blocks = _peek(read())
    for layer in itertools.count():
        name = next((name for name, (start, _) in _DECOMPRESSORS.items() if start.match(head)), "")
        if not name:
            break
        if layer == _MAX_LAYERS:
            raise UserError(f"it is compressed more than {_MAX_LAYERS} times over")
        head, blocks = _peek(_unpacked(name, blocks, lambda: stored, damage))
    if not head:
        return Content("empty", head, blocks, damage)
    if _is_pickle(head):
        return Content("pickle", head, blocks, damage)
    if head.startswith(bytes(4)):
        head, blocks = _peek(_without_padding(blocks))
        if not head:
            return Content("binary", head, blocks, damage)
    head, blocks = _peek(part.encode() for part in text.decode(head, blocks))
    return Content(_kind_of_text(head[:_HEAD]), head, blocks, damage)


def _peek(blocks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    head = b""
    while len(head) < _HEAD and (block := next(blocks, None)) is not None:
        head += block
    return head, itertools.chain([head], blocks)


class _BlockFile(io.RawIOBase):
    """Presents an iterator of blocks as a file, which is what a decompressor takes."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self.unread = blocks, memoryview(b"")

    def readinto(self, buffer: Any) -> int:
        self.unread = self.unread or memoryview(next(filter(None, self._blocks), b""))
        size = min(len(buffer), len(self.unread))
        buffer[:size], self.unread = self.unread[:size], self.unread[size:]
        return size


def _unpacked(
    name: str, blocks: Iterator[bytes], stored: Callable[[], int], damage: list[str]
) -> Iterator[bytes]:
    """Decompresses all it can, even if the file is cut off or has other bytes after its end."""
    source, size = _BlockFile(blocks), 0
    file = _DECOMPRESSORS[name][1](source)
    try:
        while part := file.read1(BLOCK if size else _HEAD):
            size += len(part)
            if size > max(_RATIO_FROM, _MAX_RATIO * (stored() - len(source.unread))):
                raise UserError(f"it unpacks to over {_MAX_RATIO} times its size")
            yield part
    except EOFError:
        damage.append(f"its {name} data is cut off, so its end is missing")
    except (OSError, zlib.error, lzma.LZMAError) as error:
        if not str(error).startswith("Not a gzipped file"):
            raise UserError(f"its {name} data is damaged") from None


def _is_pickle(head: bytes) -> bool:
    """Whether a file that begins with these bytes is a pickle.

    A log's first line can pass for the first opcode of an old protocol, so several are parsed.
    """
    if not _TEXT_PICKLE.match(head):
        return _BINARY_PICKLE.match(head) is not None
    try:
        list(itertools.islice(pickletools.genops(head), 8))
    except ValueError:
        return False
    return True


def _without_padding(blocks: Iterator[bytes]) -> Iterator[bytes]:
    for block in itertools.islice(blocks, _MAX_PADDING // BLOCK):
        if block.count(0) < len(block):
            yield block.lstrip(b"\0")
            yield from blocks
            return


def _kind_of_text(head: bytes) -> ContentType:
    if not head:
        return "empty"
    if _SNAPSHOT.match(head):
        return "snapshot"
    if _REPORT.match(head):
        return "report"
    if _NOTEBOOK.match(head):
        return "notebook"
    if _JSON.match(head) and DUMP_WORDS.search(head):
        return "json"
    if any(form.match(head) for form in _PACKED.values()):
        return "binary"
    # A log can have a run of zeros and a few stray bytes, but binary data is full of such bytes.
    solid = re.sub(rb"\0{32,}", b"\0", head).decode(errors="ignore")
    allowed = min(8, len(solid) // 16) + len(solid) // 32
    garbled = len(_NOT_TEXT.findall(solid)) > allowed or solid.count("\ufffd") > len(solid) // 2
    return "binary" if garbled else "text"
