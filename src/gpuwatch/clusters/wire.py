"""Snapshots as lines of text, which survive being mixed with other hosts' lines."""

import base64
import re
import secrets
import zlib
from collections import defaultdict

_LINE = 900  # characters: srun may interleave tasks' lines that are longer than 1,024
_PIECE = re.compile(rb"gpuwatch-([0-9a-f]{16}) (\S+)$")
_END = "."
_MAX_SNAPSHOT, _MAX_UNFINISHED = 1 << 28, 20_000


def encode(raw: bytes) -> list[str]:
    text, sender = base64.b64encode(zlib.compress(raw)).decode() + _END, secrets.token_hex(8)
    return [f"gpuwatch-{sender} {text[at : at + _LINE]}" for at in range(0, len(text), _LINE)]


class Decoder:
    def __init__(self) -> None:
        self._pieces: dict[bytes, list[bytes]] = defaultdict(list)

    def take(self, line: bytes) -> bytes | None:
        """Takes one line, and returns a snapshot's bytes if the line completes one.

        Lines that are not part of a snapshot, such as a task prolog's, are ignored.
        """
        if (match := _PIECE.search(line.rstrip())) is None:
            return None
        self._pieces[match[1]].append(match[2])
        if len(self._pieces) > _MAX_UNFINISHED:
            del self._pieces[next(iter(self._pieces))]
        if not match[2].endswith(_END.encode()):
            return None
        try:
            reader, text = zlib.decompressobj(), b"".join(self._pieces.pop(match[1]))
            raw = reader.decompress(base64.b64decode(text[:-1]), _MAX_SNAPSHOT)
        except (ValueError, zlib.error):
            return None
        return raw if reader.eof else None
