"""Finds the few lines of a large log that are worth parsing, at the speed of `bytes.find`."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

_CUE = 48  # the greatest length of a cue, which is text that marks a line as worth parsing
_VARYING = b"0123456789"
# One pass of a pattern finds all the cues that hold a character which is rare in running text.
# Each of the others takes a pass of its own, or shares one through a part that several have.
_RARE = re.compile(rb"[A-Z(=`<'qxzk]")
_SHARED = (
    b": error: ",
    b"esum",
    b"ignal",
    b"termin",
    b" timeout, ",
    b"orld",
    b" memory",
    b"nterface f",
    b" device ",
)
# Matches the numbers that tell one process, or one way of ending, from another: ranks, pids, exit
# codes and signals.
_WHO = re.compile(rb"(?:ank|default|pid=|code|ignal|\n|\): |,)[ :=]{0,4}-?\d{1,7}(?![\d.,/-]|:\d)")
_CROWDED = 64  # a block with this many cued lines counts as full of cues
_MAX_REMEMBERED = 1 << 17
# Of the lines that are passed over, the _CONTEXT lines before each cue are sampled, and about
# _ALONG_THE_WAY more, spread evenly.
_CONTEXT, _ALONG_THE_WAY = 8, 12
_LONGEST_SAMPLE = 2000  # bytes


class Sifted(NamedTuple):
    text: bytes
    number: int
    before: bytes  # the end of the line before it
    readers: int  # a bit for each reader that has a cue in this line
    sampled: bool = False  # no reader wants it, and it only shows what the job was doing


class Cues:
    """The cues of several readers. Each group in `groups` holds one reader's, and gets one bit."""

    def __init__(self, groups: Sequence[Iterable[str]]) -> None:
        self.bits: dict[bytes, int] = {}
        for number, group in enumerate(groups):
            for cue in map(str.encode, group):
                self.bits[cue] = self.bits.get(cue, 0) | 1 << number
        self._outlines = {cue: outline(cue) for cue in self.bits}
        endings, self._parts = set(), set()
        for cue, shape in self._outlines.items():
            rare = _RARE.search(shape)
            if rare and len(ending := shape[rare.start() :]) > 2:
                endings.add(ending)
            else:
                self._parts.add(outline(next((part for part in _SHARED if part in cue), cue)))
        self._endings = re.compile(_any_of(endings))

    def among(self, outlines: bytes) -> list[bytes]:
        """The cues that may be in a text. `outlines` is that text with its digits removed."""
        suspect = b"\n".join(self._suspects(outlines))
        return [cue for cue, shape in self._outlines.items() if shape in suspect] if suspect else []

    def _suspects(self, outlines: bytes) -> Iterator[bytes]:
        """The text around each place where a cue may be."""
        for match in self._endings.finditer(outlines):
            yield outlines[max(0, match.start() - _CUE) : match.end() + _CUE]
        for part in self._parts:
            at = outlines.find(part)
            while at >= 0:
                yield outlines[max(0, at - _CUE) : at + 2 * _CUE]
                at = outlines.find(part, at + _CUE)


class Sieve:
    def __init__(self, cues: Cues) -> None:
        self._cues = cues
        # The outlines and process names seen so far in blocks that were full of cues.
        self._seen: set[bytes] = set()
        self._before = b""
        self.lines = 0
        self.skipped = False
        # For each watched line's outline, the plain text by which such a line is found.
        self._watched: dict[bytes, bytes] = {}
        # Whether a cue has been met; before that, no sample of the job's work is needed.
        self._troubled = False
        self._curious: Callable[[], bool] = bool

    def watch_for(self, lines: Iterable[bytes]) -> None:
        """Treats lines that differ from these only in their digits as if they held a cue.

        That does not apply in a block that is full of such lines.
        """
        self._watched = {outline(x): max(re.split(rb"\d+", x), key=len) for x in lines}

    def sift(
        self,
        chunks: Iterable[bytes],
        wanted: Callable[[], bool],
        gap: Callable[[], None],
        curious: Callable[[], bool],
    ) -> Iterator[Sifted]:
        """Yields the lines that are worth parsing.

        These are the lines with a cue, every line while `wanted()` is true, and a sample of the
        others while `curious()` is true.

        In a flood of failures, a block that only repeats what earlier blocks said of the same
        processes is skipped, unless it is one of the last two in a row. `gap` is called for each
        skipped block.
        """
        held: list[tuple[bytes, list[bytes]]] = []
        self._curious = curious
        for chunk in chunks:
            # Without their numbers most lines are repeats, which leaves far less to search.
            outlines = set(outline(chunk).split(b"\n"))
            cues = self._cues.among(b"\n".join(outlines) + b"\n")
            self._troubled |= bool(cues)
            keys = self._watched.keys() & outlines if self._troubled else ()
            watched = (self._watched[key] for key in keys)
            held.append((chunk, cues + [text for text in watched if chunk.count(text) < _CROWDED]))
            if not self._is_a_repeat(chunk, outlines, cues):
                for each in held:
                    yield from self._lines_of(*each, wanted)
                held.clear()
            elif len(held) > 2:
                self.lines += held.pop(0)[0].count(b"\n")
                self.skipped = True
                gap()
        for each in held:
            yield from self._lines_of(*each, wanted)

    def _is_a_repeat(self, chunk: bytes, outlines: set[bytes], cues: Sequence[bytes]) -> bool:
        if sum(map(chunk.count, cues)) < _CROWDED:
            return False
        # Lines of stack frames are left out, as they name no process that the first line of their
        # report does not.
        telling = (line for line in chunk.split(b"\n") if b'File "' not in line)
        said = outlines.union(_WHO.findall(b"\n".join(set(telling))))
        if said <= self._seen:
            return True
        if len(self._seen) < _MAX_REMEMBERED:
            self._seen.update(each for each in said if len(each) < 2000)
        return False

    def _lines_of(
        self, chunk: bytes, cues: Sequence[bytes], wanted: Callable[[], bool]
    ) -> Iterator[Sifted]:
        cued = self._cued(chunk, cues)
        starts, at = sorted(cued, reverse=True), 0
        while at < len(chunk):
            if not wanted():
                while starts and starts[-1] < at:
                    starts.pop()
                start = starts[-1] if starts else len(chunk)
                if start > at:
                    yield from self._sample(chunk, at, start, before_a_cue=bool(starts))
                    self.lines += chunk.count(b"\n", at, start)
                    self._before = chunk[max(at, start - 300) : start - 1].rpartition(b"\n")[2]
                    at = start
                if not starts:
                    break
            end = chunk.find(b"\n", at)
            line = chunk[at:] if end < 0 else chunk[at:end]
            yield Sifted(line, self.lines + 1, self._before, cued.get(at, 0))
            self.lines += end >= 0
            self._before, at = line[-300:], at + len(line) + 1

    def _sample(self, chunk: bytes, at: int, end: int, *, before_a_cue: bool) -> Iterator[Sifted]:
        """Yields a sample of the lines between offsets `at` and `end`, which no reader wants."""
        starts, last = set(), end
        for _ in range(_CONTEXT if before_a_cue else 0):
            if last > at:
                starts.add(last := max(at, chunk.rfind(b"\n", at, last - 1) + 1))
        if self._troubled and self._curious():
            places = range(at, last, max(1, (last - at) // _ALONG_THE_WAY))
            starts.update(max(at, chunk.rfind(b"\n", at, place) + 1) for place in places)
        number = self.lines + 1
        for start in sorted(starts):
            number, at = number + chunk.count(b"\n", at, start), start
            if 0 <= (stop := chunk.find(b"\n", start, start + _LONGEST_SAMPLE)) < end:
                yield Sifted(chunk[start:stop], number, b"", 0, sampled=True)

    def _cued(self, chunk: bytes, cues: Sequence[bytes]) -> dict[int, int]:
        """Maps the offset of each line that holds a cue to the bits of the readers that want it."""
        found: dict[int, int] = {}
        for cue in cues:
            at, bits = chunk.find(cue), self._cues.bits.get(cue, 0)
            while at >= 0:
                start = chunk.rfind(b"\n", 0, at) + 1
                found[start] = found.get(start, 0) | bits
                end = chunk.find(b"\n", at)
                at = chunk.find(cue, end) if end >= 0 else -1
        return found


def _any_of(texts: Iterable[bytes]) -> bytes:
    """A pattern that matches any of the texts.

    They are grouped by first character, so that `re` scans for those before it tries any text.
    """
    groups = itertools.groupby(sorted(texts), lambda text: text[:1])
    return b"|".join(
        b"%s(?:%s)" % (re.escape(first), b"|".join(re.escape(text[1:]) for text in group))
        for first, group in groups
    )


def outline(text: bytes) -> bytes:
    return text.translate(None, _VARYING)
