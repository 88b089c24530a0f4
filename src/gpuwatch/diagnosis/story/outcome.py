"""Says how a run with no failure ended, and how far any run got."""

from collections.abc import Sequence
from enum import Enum, auto

from gpuwatch.diagnosis.story.life import is_complete
from gpuwatch.model.logs import Landmark, Log, Mark

_READY = ("startup", "fired")  # how a server's "done" landmark begins if it only means ready
_ALIVE = (Landmark.WORK, Landmark.BAR, Landmark.DONE, Landmark.SETUP, Landmark.LIFE)


class Outcome(Enum):
    FINISHED = auto()
    AT_ITS_LAST_STEP = auto()
    GOING = auto()  # still running at the end of its log
    CANCELLED = auto()
    SHUT_DOWN = auto()
    BLANK = auto()  # the log shows neither work nor an end
    WEB_PAGE = auto()
    DUMP = auto()


def outcome_of(logs: Sequence[Log], *, cancelled: bool) -> Outcome:
    marks = {mark.what for log in logs for mark in log.marks}
    # A web page counts only at the very start of the file, as a program may print one that it was
    # sent.
    if any(m.line <= 3 for log in logs for m in log.marked(Landmark.WEB_PAGE)):
        return Outcome.WEB_PAGE
    if Landmark.DUMP in marks and not any(mark.number for log in logs for mark in _work(log)):
        return Outcome.DUMP
    if cancelled:
        return Outcome.CANCELLED
    if Landmark.SHUTDOWN in marks:
        return Outcome.SHUT_DOWN
    last = [mark for log in logs for mark in log.marked(*_ALIVE)[-4:]]
    last = [mark for mark in last if mark.what is not Landmark.LIFE][-1:]
    # Programs also say "successfully" after loading, so such words count only at the end of the
    # log.
    if any(m.what is Landmark.DONE and not m.text.startswith(_READY) for m in last):
        return Outcome.FINISHED
    if any(map(is_complete, last)):
        return Outcome.AT_ITS_LAST_STEP
    return Outcome.BLANK if marks.isdisjoint(_ALIVE) else Outcome.GOING


def _work(log: Log) -> list[Mark]:
    return log.marked(Landmark.WORK, Landmark.BAR)


def reached(logs: Sequence[Log]) -> Mark | None:
    """The last landmark that counts the job's steps or, failing that, the last with a timestamp."""
    found = [mark for log in logs for mark in _work(log)[-50:] if mark.number is not None]
    found = found or [mark for log in logs for mark in log.marks if mark.clock]
    return max(reversed(found), key=lambda mark: mark.clock, default=None)
