"""Regroups bytes into blocks of whole lines, without zeros and redrawn progress bars."""

import re
from collections.abc import Callable, Iterable, Iterator

from gpuwatch.formats.logs.wrapping import Unwrapper
from gpuwatch.model.errors import UserError

MAX_LINE = 256 << 20
_HELD = 1 << 20  # the most bytes of an unfinished line that are held back
_SEARCHED = 16 << 20  # only so many bytes at the start of a long line are searched, and its end
_OVERLAP = 4096
_BAR = re.compile(rb"%\||it/s|s/it")
# A drawing of a progress bar that the next drawing covers. It ends with a bracket, or with spaces
# that blank out the drawing before, whereas a message ends with a newline.
_REDRAWN = re.compile(rb"\r[^\r\n]*+(?<=[\] ])(?=\r)")


def whole_lines(blocks: Iterable[bytes], passed_over: Callable[[str], None]) -> Iterator[bytes]:
    """Yields blocks that each end at the end of a line, unless the line is too long to hold.

    `passed_over` is called with a note whenever part of a line is skipped.
    """
    rest, unbroken, old_mac, unwrapper = b"", 0, False, Unwrapper()
    for number, block in enumerate(blocks):
        if number == 0:  # a carriage return ends lines only where nothing else does
            old_mac = b"\r" in block[:-1] and b"\n" not in block and not _BAR.search(block)
        if old_mac:
            block = block.replace(b"\r", b"\n")
        if b"\xa0" in block:  # text that was copied from a browser has no-break spaces
            block = block.replace(b"\xc2\xa0", b" ")
        if b"\0" in block:
            # Zeros count towards the limit, so that an endless stream of them is refused too.
            unbroken += block.count(0) // 16
            block = block.replace(b"\0", b"")
        if (end := block.rfind(b"\n") + 1) > 0:
            yield unwrapper.joined(_undrawn(rest + block[:end]))
            rest, unbroken = block[end:], 0
            continue
        rest += block
        unbroken = 0 if b"\r" in block else unbroken + len(block)
        if unbroken > MAX_LINE:
            raise UserError(f"it has a line over the limit of {MAX_LINE >> 20} MiB")
        if len(rest) > _HELD and len(rest := _undrawn(rest)) > _HELD // 2:
            end = rest.rfind(b"\r", -_OVERLAP) + 1
            if unbroken <= _SEARCHED:
                yield rest[:end] if end else rest
            else:
                passed_over(f"the middle of a line of over {_SEARCHED >> 20} MiB was not read")
            rest = rest[end:] if end else rest[-_OVERLAP:]
    if rest:
        yield _undrawn(rest.rstrip(b"\r") + b"\n")


def _undrawn(text: bytes) -> bytes:
    """The text with CRLF made LF, and without the progress bars that were later drawn over."""
    if b"\r" not in text:
        return text
    text = text.replace(b"\r\n", b"\n")
    return _REDRAWN.sub(b"", text) if b"\r" in text and _BAR.search(text) else text
