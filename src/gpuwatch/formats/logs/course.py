"""Marks the course of a job in the lines that are read: its work, its restarts and its trouble."""

import functools
import re
from collections.abc import Iterable, Iterator

from gpuwatch.formats.logs.base import Line, OpenLog
from gpuwatch.formats.logs.sieve import outline
from gpuwatch.formats.logs.suspects import suspect_in
from gpuwatch.model import landmarks
from gpuwatch.model.logs import NOBODY, Landmark, Mark

CUES = tuple(cue for entry in landmarks.table() for cue in entry.cues)
_CUED = [entry for entry in landmarks.table() if entry.cues]
_SAMPLED = [entry for entry in landmarks.table() if not entry.cues]
_WORK = (Landmark.WORK, Landmark.BAR)
_PLENTIFUL = (*_WORK, Landmark.LIFE, Landmark.SETUP, Landmark.DONE)
_ONCE = (Landmark.DUMP, Landmark.WEB_PAGE, Landmark.REPEAT, Landmark.SHUTDOWN)
_MAX_MARKS, _MAX_SUSPECTS, _SEARCHED = 4096, 1024, 300
_ENOUGH = 8  # once there are this many marks of work since the last error, no more are looked for
_AT_WORK = 4  # how many marks of work are looked for, going back from the log's end
# A log's opening is its first _OPENING lines, of which only those with _LETTERS letters or more
# count.
_OPENING, _LETTERS = 10, 10
_LEVEL = re.compile(r"\b(?:INFO|DEBUG)\b|\[[ID]\]")
# Numbers of two digits or more, except an HTTP status.
_LONG_NUMBERS = re.compile(r"\d\d+\b(?! [A-Z])")
_UPTIME = re.compile(r"\[ *\d+\.\d+\]")
_WORDS = re.compile(rb"[A-Za-z]")
_NO_OPENING = re.compile(rb"^\s|%\||slurmstepd|srun: ")


def _openings(head: bytes) -> Iterator[tuple[int, bytes]]:
    """Those of a log's first lines by which a restart can be recognised, with their numbers.

    A run that is appended to the log prints these lines again, with only their digits changed.
    """
    for number, raw in enumerate(head.split(b"\n", _OPENING)[:_OPENING], 1):
        plain = len(raw) < _SEARCHED and not _NO_OPENING.search(raw)
        if plain and len(_WORDS.findall(raw)) >= _LETTERS:
            troubled, entry = _kind_of(_LONG_NUMBERS.sub("11", raw.decode(errors="replace")), "")
            if not troubled and not (entry and entry.what in _WORK):
                yield number, raw


class Course:
    def __init__(self, log: OpenLog) -> None:
        self._log = log
        self._said: set[Landmark] = set()  # the landmarks seen since the last error
        self._work = 0  # marks of work since the last error
        self._last_error: object = None
        self._thin_at = _MAX_MARKS
        self._last_text = ""
        self._opening: dict[bytes, int] = {}  # the number of each opening line, by its outline

    def begin(self, head: bytes) -> list[bytes]:
        """Takes the first block, and gives the lines that a new run would repeat."""
        lines = list(_openings(head))
        self._opening = {outline(raw): number for number, raw in reversed(lines)}
        return [raw for _, raw in lines]

    def _opens_again(self, raw: bytes, line: Line) -> bool:
        """Whether the line repeats one of the log's first lines that came before any error."""
        first = self._opening.get(outline(raw), line.number)
        return first < line.number and all(first < sign.line for sign in self._log.signs[:1])

    @property
    def knows_enough(self) -> bool:
        """Whether enough of the job's work has been seen since its last error."""
        self._catch_up()
        return self._work >= _ENOUGH

    def _catch_up(self) -> None:
        if self._log.signs and self._log.signs[-1] is not self._last_error:
            self._said, self._work, self._last_error = set(), 0, self._log.signs[-1]

    def see(self, line: Line, raw: bytes = b"", *, cued: bool = False) -> None:
        self._catch_up()
        log, text = self._log, line.text[:_SEARCHED]
        if (
            raw
            and self._opening
            and Landmark.REPEAT not in self._said
            and self._opens_again(raw, line)
        ):
            self._add(Mark(line.number, Landmark.REPEAT))
        if not text or (line.indent >= 4 and not cued) or text.startswith('File "'):
            return None
        if cued and (found := next((e for e in _CUED if e.pattern.search(text)), None)):
            return self._add(Mark(line.number, found.what, text, clock=line.clock))
        troubled, entry = _kind_of(_LONG_NUMBERS.sub("11", text), line.level)
        if troubled and (suspect := suspect_in(line)):
            suspect.speaker, suspect.file, suspect.line = line.speaker, log.name, line.number
            log.suspects.append(suspect)
            del log.suspects[: -_MAX_SUSPECTS if len(log.suspects) > 2 * _MAX_SUSPECTS else 0]
            if suspect.gravity > 1:
                return None
        if entry and (match := entry.pattern.search(text)):
            return self._add(_mark(entry.what, line, match))
        # Lines that differ only in their numbers come from a loop, whatever it is that they count.
        last, self._last_text = self._last_text, text
        looping = text != last and outline(text.encode()) == outline(last.encode())
        if looping or (line.prefix and (line.level or line.clock or _UPTIME.match(line.prefix))):
            self._add(Mark(line.number, Landmark.LIFE, clock=line.clock))
        return None

    def _add(self, mark: Mark) -> None:
        log = self._log
        if mark.what in _ONCE and mark.what in self._said:
            return
        self._said.add(mark.what)
        self._work += mark.what in _WORK
        if mark.what in (Landmark.START, Landmark.REPEAT) or self._work == _ENOUGH:
            log.started_at = mark.line
        log.marks.append(mark)
        if len(log.marks) > self._thin_at:
            # Half of the older marks are dropped. The rest still show where the job was at work.
            older = enumerate(log.marks[: -_MAX_MARKS // 4])
            kept = [each for n, each in older if n % 2 or each.what not in _PLENTIFUL]
            log.marks = kept[-4 * _MAX_MARKS :] + log.marks[-_MAX_MARKS // 4 :]
            self._thin_at = len(log.marks) + _MAX_MARKS // 2

    def finish(self, last_lines: Iterable[Line]) -> None:
        """Reads back from the log's end until the job is seen at work, and then sorts the marks."""
        self._catch_up()
        self._work = 0
        for line in last_lines:
            if self._work >= _AT_WORK:
                break
            self.see(line)
        self._log.marks.sort(key=lambda mark: mark.line)
        self._log.suspects.sort(key=lambda suspect: suspect.line)


@functools.lru_cache(4096)
def _kind_of(text: str, level: str) -> tuple[bool, landmarks.Entry | None]:
    """Whether a line looks like trouble, and the landmark entry that it matches.

    Callers replace the line's long numbers first, so that a loop's lines share one cached answer.
    """
    suspect = suspect_in(Line(text, 0, NOBODY, level, "", 0, b""))
    if suspect and suspect.gravity > 1:
        return True, None
    fitting = (e for e in _SAMPLED if e.pattern.search(text))
    return bool(suspect), next(
        (e for e in fitting if not (e.unless and e.unless.search(text))), None
    )


def _mark(what: Landmark, line: Line, match: re.Match[str]) -> Mark:
    if what is Landmark.LIFE:
        return Mark(line.number, what, clock=line.clock)
    found = {name.rstrip("1"): int(n) for name, n in match.groupdict().items() if n is not None}
    flushed = what is Landmark.BAR or bool(line.level or _LEVEL.search(match.string))
    text, rank = match.string[match.start() :], line.speaker.rank
    number, total = found.get("number"), found.get("total")
    return Mark(line.number, what, text, rank, line.clock, number, total, flushed)
