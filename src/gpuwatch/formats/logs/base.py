"""What every reader of logs is given, and the log that they fill together."""

from collections import defaultdict
from typing import NamedTuple

from msgspec import field

from gpuwatch.formats.logs.prefixes import clock_in
from gpuwatch.model.logs import Landmark, Log, Mark, S, Speaker

MAX_FRAMES, MAX_THREADS, MAX_MESSAGE = 256, 128, 1500
_MAX_SIGNS, _MAX_WEIGHT, _MAX_SPEAKERS = 1 << 15, 1 << 18, 1 << 16
_THIN_EVERY = 512


class Line(NamedTuple):
    text: str  # without prefixes and surrounding space
    indent: int
    speaker: Speaker
    level: str  # the logger's level: "I", "W", "E" or "F", else ""
    prefix: str
    number: int
    before: bytes  # the end of the line before it

    @property
    def clock(self) -> str:
        return clock_in(self.prefix + self.text[:40])


class OpenLog(Log):
    """A log while it is read, in bounded memory."""

    ranks_of: dict[Speaker, set[int]] = field(default_factory=lambda: defaultdict(set))
    test: str | None = None  # the failed test whose report is being read, if any
    passing: bool = False  # the output being read is that of tests which did not fail
    started_at: int = 0  # the last line at which a new run may have begun
    _thin_at: int = _THIN_EVERY

    def stamped(self, sign: S, line: Line) -> S:
        sign.speaker, sign.file = line.speaker, self.name
        # A traceback has no time of its own, and the line before it comes nearest.
        sign.clock = line.clock or clock_in(line.before.decode(errors="replace"))
        sign.line = sign.line or line.number
        return sign

    def add(self, sign: S, line: Line) -> S:
        self.stamped(sign, line)
        sign.test, sign.harmless = sign.test or self.test, sign.harmless or self.passing
        sign.message = sign.message[:MAX_MESSAGE]
        if len(self.signs) >= self._thin_at:
            self._thin()
        self.signs.append(sign)
        return sign

    def mark(self, what: Landmark, line: Line, number: int | None = None) -> None:
        if len(self.marks) < _MAX_SIGNS:
            self.marks.append(Mark(line.number, what, number=number))

    def heard(self, speaker: Speaker) -> None:
        if speaker.rank is not None and len(self.ranks_of) < _MAX_SPEAKERS:
            ranks = self.ranks_of[speaker.stream]
            if len(ranks) < _MAX_SPEAKERS:
                ranks.add(speaker.rank)

    def _thin(self) -> None:
        """Drops signs to bound the memory that they take.

        Of signs that are alike, only the first and the last are kept. If the limits are still
        exceeded, signs are dropped from the middle of the log.
        """
        settled, recent = self.signs[:-64], self.signs[-64:]  # the newest may still be growing
        alike = [sign.likeness for sign in settled]
        last = dict(zip(alike, range(len(alike)), strict=True))
        first = dict(zip(reversed(alike), reversed(range(len(alike))), strict=True))
        kept = [settled[i] for i in sorted({*first.values(), *last.values()})]
        while len(kept) > _MAX_SIGNS or sum(sign.weight for sign in kept) > _MAX_WEIGHT:
            del kept[len(kept) // 3 : 2 * len(kept) // 3 + 1]
            self.overflowed = True
        self.signs = kept + recent
        self._thin_at = len(self.signs) + max(_THIN_EVERY, len(self.signs) // 4)


class Reader:
    """Reads one format.

    It is given each line that holds one of its CUES, and every line while it is `busy`. A cue is
    plain text of up to 48 characters, and may end with a newline.
    """

    CUES: tuple[str, ...] = ()
    PATIENCE = 200  # lines of other output that a report may be interrupted by
    # Whether the reader is also given the log's first lines, where a report may have lost its
    # start.
    READS_HEAD = False

    def __init__(self, log: OpenLog) -> None:
        self.log = log
        self._patience = 0

    @property
    def busy(self) -> bool:
        return self._patience > 0

    def expect_more(self, lines: int | None = None) -> None:
        self._patience = max(self._patience, lines or self.PATIENCE)

    def rest(self) -> None:
        self._patience = 0
        self.close()

    def take(self, line: Line) -> None:
        if self._patience == 1:
            self.rest()
        elif self._patience:
            self._patience -= 1
        self.read(line)

    def read(self, line: Line) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Called when no more lines can belong to the reports that are open."""

    def finish(self) -> None:
        """Called once the log has ended."""
