"""Runs every reader over a log."""

import functools
import itertools
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator

from gpuwatch.formats.logs import course, prefixes
from gpuwatch.formats.logs.base import Line, OpenLog, Reader
from gpuwatch.formats.logs.blocks import whole_lines
from gpuwatch.formats.logs.faults import Faults
from gpuwatch.formats.logs.kernel import Kernel
from gpuwatch.formats.logs.known import KnownLines
from gpuwatch.formats.logs.launchers import Launchers, WorldSize
from gpuwatch.formats.logs.owners import attribute
from gpuwatch.formats.logs.python import HEAD_LINES, Tracebacks
from gpuwatch.formats.logs.records import record_of
from gpuwatch.formats.logs.sieve import Cues, Sieve, outline
from gpuwatch.formats.logs.suites import Tests
from gpuwatch.formats.logs.watchdog import Watchdogs
from gpuwatch.model.logs import NEAR_THE_END, NOBODY, Speaker

CLIP = 4096  # characters of a line that are parsed
_KINDS: tuple[type[Reader], ...] = (
    Tracebacks,
    Faults,
    Watchdogs,
    Launchers,
    Tests,
    Kernel,
    WorldSize,
    KnownLines,
)
_CUES = Cues([*(kind.CUES for kind in _KINDS), course.CUES])
_COURSE = 1 << len(_KINDS)
# Bytes at a log's start whose lines are all read, and bytes at its end that are kept.
_HEAD, _TAIL = 1 << 13, 1 << 17
_INSIDE_A_REPORT = re.compile(rb'File \\?"|what\(\):|Error: |0x[0-9a-f]{4}')
# A shell's trace of a command, or the name of a test that did not fail.
_QUOTES = re.compile(
    r"^(?:\+{1,4}|\$) (?!Exception Group)|^(?:\[gw\d+\] \[ *\d+%\] )?(?:PASSED|SKIPPED|XFAIL) "
    r"|^\S+\.py::.* (?:PASSED|SKIPPED|XFAIL)\b|^\w+ \([\w.]+\).* \.\.\. ok$"
)
_COUNTS = re.compile(rb"(?:tep|poch|teration)\W{1,8}\d")
_BAR = re.compile(r"%\||it/s|s/it")


def read_log(log: OpenLog, blocks: Iterable[bytes]) -> None:
    """Reads the blocks into `log`. Call `attribute` afterwards.

    If `blocks` raises, `log` keeps what was read until then.
    """
    readers, story = [kind(log) for kind in _KINDS], course.Course(log)
    sieve, tail, head = Sieve(_CUES), b"", 0
    seen: deque[int] = deque(maxlen=_TAIL // 32)  # the numbers of the last lines that were read

    def chunks() -> Iterator[bytes]:
        nonlocal tail, head
        for chunk in whole_lines(blocks, functools.partial(setattr, log, "passed_over")):
            if not tail:
                sieve.watch_for(story.begin(chunk))
                head = _lines_to_read_whole(chunk)
            tail = (tail + chunk[-_TAIL:])[-_TAIL:]
            yield chunk

    def wanted() -> bool:
        return sieve.lines < head or any(reader.busy for reader in readers)

    def gap() -> None:
        for reader in readers:
            reader.rest()

    try:
        for raw, number, before, cued, sampled in sieve.sift(
            chunks(), wanted, gap, lambda: not story.knows_enough
        ):
            # Colours and JSON's escapes can hide a cue from the sieve.
            disguised = not sampled and (b"\x1b" in raw or raw.startswith(b"{"))
            seen.append(number)
            for piece in _pieces(raw):
                line = Line(*piece, number, before)
                log.heard(line.speaker)
                if _QUOTES.search(line.text):
                    story.see(line._replace(text=""), raw)
                    continue
                story.see(line, raw, cued=bool(cued & _COURSE) or disguised)
                for bit, reader in enumerate(() if sampled else readers):
                    at_head = number <= head and reader.READS_HEAD
                    if cued >> bit & 1 or reader.busy or at_head or disguised:
                        reader.take(line)
                if disguised:
                    before = line.text[-300:].encode(errors="replace")
    finally:
        log.lines, log.overflowed = sieve.lines, log.overflowed or sieve.skipped
        for reader in readers:
            reader.finish()
        blank = tail[len(tail.rstrip()) :].count(b"\n") - 1
        log.lines = max(min(1, log.lines), log.lines - max(0, blank))
        story.finish(_last_lines(tail, log.lines, set(seen)))


def _lines_to_read_whole(first_block: bytes) -> int:
    """How many of the log's first lines are read whether or not they hold a cue.

    A log may begin inside a report, or with a bare error, and then no cue leads to it.
    """
    top = first_block[:_HEAD].partition(b"Traceback (most recent")[0]
    return HEAD_LINES if _INSIDE_A_REPORT.search(top) else 3 * (b"Error" in top)


def _last_lines(tail: bytes, count: int, but: Collection[int]) -> Iterator[Line]:
    """The log's last lines in reverse order, except those whose numbers are in `but`.

    Long reports of errors can follow the job's last step, so further back it still yields the lines
    that seem to count steps.
    """
    lines = tail.rstrip().split(b"\n")[len(tail) == _TAIL :]  # a full tail may begin in mid-line
    for number, raw in zip(itertools.count(count, -1), reversed(lines or [tail])):
        if count - number >= NEAR_THE_END and not _COUNTS.search(raw, 0, 200):
            continue
        for piece in () if number in but else itertools.islice(_pieces(raw), NEAR_THE_END):
            if not _QUOTES.search(piece.text):
                yield Line(*piece, number, b"")


def read_text(text: str, name: str = "stderr") -> OpenLog:
    log = OpenLog(name)
    read_log(log, [text.rstrip().encode(errors="replace") + b"\n"])
    attribute(log)
    return log


def _pieces(raw: bytes) -> Iterator[prefixes.Piece]:
    text = raw.decode(errors="replace")
    if not text.startswith("{") or (record := record_of(text)) is None:
        yield from _drawings(text, NOBODY)
        return
    for part in record.lines:
        for piece in _drawings(part, record.speaker):
            yield piece._replace(level=piece.level or record.level)


def _drawings(text: str, speaker: Speaker) -> Iterator[prefixes.Piece]:
    """Splits a line at its carriage returns, and yields the messages in it.

    A progress bar redraws itself after a carriage return, and a message can follow any drawing.
    """
    first, *later = text.rstrip("\r").split("\r")
    stream = speaker
    for piece in prefixes.pieces(_clipped(first), speaker):
        stream = piece.speaker.stream
        if piece.text or not later:
            yield piece
    redrawn = bool(later) and _BAR.search(text, 0, CLIP) is not None
    for number, part in enumerate(later, 1):
        if number == len(later) or not _BAR.search(part, 0, CLIP) or not part.endswith(("]", " ")):
            yield from prefixes.pieces(_clipped(part), stream if redrawn else speaker)


def _clipped(text: str) -> str:
    """Shortens a long line to its prefixes and the text around its first cue."""
    if len(text) <= CLIP:
        return text
    places = (
        text.find(cue.decode()) for cue in _CUES.among(outline(text.encode(errors="replace")))
    )
    start = max(0, min((at for at in places if at >= 0), default=0) - 400)
    return text[:CLIP] if start < CLIP // 2 else f"{text[:200]} {text[start : start + CLIP - 200]}"
