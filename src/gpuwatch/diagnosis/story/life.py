"""Decides whether a job went on after a given line of its log.

Only signs of work, such as steps and progress bars, show that. Other output does not.
"""

import bisect
import functools
import re
from collections.abc import Sequence

from gpuwatch.model.logs import Landmark, Log, Mark

# The most lines that a pipe's buffer may hold back, and print after the error that ended the job.
_BUFFERED = 2000
_SURE = 3  # so many signs of work leave no doubt that the job went on
_LONG_BAR = 50  # the fewest steps by which an unfinished progress bar must advance to count as new
_SHAPE = 16  # lines that share so many first characters are taken to come from one loop
_NUMBERS = re.compile(r"[\d\s.]+")


class Life:
    def __init__(self, log: Log) -> None:
        self._work = log.marked(Landmark.WORK, Landmark.BAR)
        self._lines = [mark.line for mark in self._work]
        self._done = max((mark.line for mark in log.marked(Landmark.DONE)), default=0)
        self._ranks = {mark.rank for mark in self._work}
        self._last_turn = _last_loop(self._work)[1]
        self._worked_until = functools.cache(self._last_work)

    def went_on(self, line: int, rank: int | None = None) -> bool:
        """Whether the job, or the given rank, worked after that line.

        This needs two iterations of one loop, as another process may still print one more line
        after a failure.
        """
        nameless = rank is None or self._ranks <= {None}
        return self._worked_until(None if nameless else rank) > line

    def stepped_after(self, line: int) -> bool:
        """Whether a loop made at least one more iteration after that line.

        One iteration is enough to show that the job survived an error that was caught.
        """
        return self._last_turn > line

    def surely_went_on(self, line: int) -> bool:
        """Whether the job worked after that line, ruling out older output flushed from a buffer."""
        later = self._work[bisect.bisect(self._lines, line) :]
        flushed = [mark for mark in later if mark.flushed]
        return self.went_on(line) and (
            later[-1].line - line > _BUFFERED
            or len({(mark.number, mark.total, mark.text) for mark in flushed}) >= _SURE
            or any(mark.what is Landmark.BAR and is_complete(mark) for mark in flushed)
        )

    def worked_before(self, line: int) -> bool:
        return bool(self._lines) and self._lines[0] < line

    def finished_after(self, line: int) -> bool:
        return self._done > line

    @property
    def reached_its_last_step(self) -> bool:
        return any(map(is_complete, self._work[-1:]))

    def _last_work(self, rank: int | None) -> int:
        """The line where the last proof of work by the job, or that rank, begins. 0 if none."""
        own = [mark for mark in self._work if rank is None or mark.rank in (None, rank)]
        return max(_last_loop(own)[0], _last_new_bar(own))


def is_complete(mark: Mark) -> bool:
    return mark.number == mark.total and (mark.total or 0) > 1


def _last_loop(work: Sequence[Mark]) -> tuple[int, int]:
    """The first and last line of the latest iterations that prove a loop, or (0, 0) if none do."""
    turns: dict[object, dict[object, int]] = {}
    for mark in reversed(work):
        # A progress bar needs more iterations as proof, since each process that dies draws its bar
        # once more, and those bars may differ by a step.
        is_bar = mark.what is Landmark.BAR
        loop = mark.total if is_bar else _NUMBERS.sub("", mark.text)[:_SHAPE].partition(":")[0]
        turn = mark.number if is_bar else mark.line if mark.number is None else mark.text
        (own := turns.setdefault(loop, {})).setdefault(turn, mark.line)
        if len(own) >= (_SURE if is_bar else 2):
            return mark.line, mark.line if is_bar else max(own.values())
    return 0, 0


def _last_new_bar(work: Sequence[Mark]) -> int:
    """The line at which the last new progress bar began.

    A bar redraws one line, so that line alone can stand for a whole run.
    """
    drawn: dict[int | None, int] = {}
    last = 0
    for mark in (each for each in work if each.what is Landmark.BAR):
        number, before = mark.number or 0, drawn.get(mark.total)
        steps = number - before if before is not None and before <= number else number
        if steps >= max(_LONG_BAR, (mark.total or 0) // 5) or (is_complete(mark) and steps > 1):
            last = mark.line
        drawn[mark.total] = number
    return last
