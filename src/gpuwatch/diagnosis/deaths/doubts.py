"""Signs of failure that no rule explains. With one of these, a log is not called healthy."""

import math
from collections.abc import Iterator

from gpuwatch.diagnosis.deaths.aftermath import Aftermath
from gpuwatch.diagnosis.deaths.failures import from_exception
from gpuwatch.diagnosis.story.life import Life
from gpuwatch.diagnosis.story.signs import is_of_a_thread
from gpuwatch.model.deaths import Failure
from gpuwatch.model.logs import NEAR_THE_END, Landmark, Log, Noted, Raised, Suspect
from gpuwatch.model.messages import ENVIRONMENT_TROUBLE

# In lines: how many errors are shown, and how close a line must be to a failure to belong to it.
_SHOWN, _JUST_BEFORE = 4, 8
_LAST_WORDS = 3  # lines from the end, in which even a mild complaint counts


def unexplained(aftermath: Aftermath) -> list[Suspect]:
    """The most telling of the errors that no rule explains, in the order of their lines."""
    found = [each for log in aftermath.logs for each in (*_set_aside(log), *_at_the_end(log))]
    if _was_called_off(aftermath):
        # An interrupt explains the errors around it, but not errors from whatever ran afterwards.
        # After a scheduler's cancellation, nothing else runs.
        cancelled = {log.name for log in aftermath.logs if log.marked(Landmark.CANCELLED)}
        interrupts = (f.sign for f in aftermath.in_role("interrupt"))
        ends = {sign.file: sign.last_line for sign in interrupts if sign.file not in cancelled}
        found = [
            each
            for each in found
            if each.form != "shell"
            if each.line > ends.get(each.file, math.inf) + _JUST_BEFORE
            or (each.gravity > 1 and aftermath.came_before_the_cancellation(each))
        ]
    found = [each for each in found if not _is_of_a_set_up_that_went_on(each, aftermath)]
    distinct = {each.text[-80:]: each for each in reversed(found)}
    worst = sorted(distinct.values(), key=lambda each: (-each.gravity, each.line))[:_SHOWN]
    return sorted(worst, key=lambda each: (each.file, each.line))


def _is_of_a_set_up_that_went_on(suspect: Suspect, aftermath: Aftermath) -> bool:
    """Whether a script could not set up its environment, and its program worked all the same.

    That work may be in another file. An error that follows work in its own file is of a later
    command, which is not known to have run.
    """
    if not ENVIRONMENT_TROUBLE.search(suspect.text):
        return False
    own = (log for log in aftermath.logs if log.name == suspect.file)
    is_late = any(Life(log).worked_before(suspect.line) for log in own)
    return not is_late and any(Life(log).went_on(0) for log in aftermath.logs)


def _was_called_off(aftermath: Aftermath) -> bool:
    """Whether a person stopped the job.

    SIGTERM alone does not count, as it could equally come from an eviction or a time limit.
    """
    interrupts = (f"{f.error}: {f.message}" for f in aftermath.in_role("interrupt"))
    by_hand = any("SignalException" not in text or text.endswith(": 2") for text in interrupts)
    return by_hand or any(log.marked(Landmark.CANCELLED) for log in aftermath.logs)


def _doubtful_tracebacks(log: Log) -> list[Raised]:
    return [r for r in log.of(Raised) if r.error and r.test is None]


def _set_aside(log: Log) -> list[Suspect]:
    return [
        Suspect(gravity=3, text=f"{r.error}: {r.message}", file=r.file, line=r.end or r.line)
        for r in _doubtful_tracebacks(log)
    ]


def _at_the_end(log: Log) -> list[Suspect]:
    several = len({suspect.text for suspect in log.suspects}) > 2
    return [s for s in log.suspects if s.gravity > 1 or several or log.lines - s.line < _LAST_WORDS]


def last_words(failure: Failure, aftermath: Aftermath) -> Suspect | None:
    """The first of the errors that a process logged just before it crashed."""
    sign, told = failure.sign, {f.sign.line for f in aftermath.failures}
    own = (
        each
        for log in aftermath.logs
        for each in log.suspects
        if each.file == sign.file and 0 < sign.line - each.line <= _JUST_BEFORE
        if each.gravity > 1 and each.line not in told and each.form != "shell"
        if sign.form in ("shell", "srun", "scheduler") or each.speaker.stream == sign.speaker.stream
        if None in (each.speaker.rank, failure.rank) or each.speaker.rank == failure.rank
    )
    return next(own, None)


def last_error(aftermath: Aftermath) -> Failure | None:
    """The exception that a log ends on, even if its traceback is incomplete or missing."""
    found = () if _was_called_off(aftermath) else _last_errors(aftermath)
    return next((each for each in found if each.role not in ("relay", "interrupt")), None)


def _last_errors(aftermath: Aftermath) -> Iterator[Failure]:
    for log in aftermath.logs:
        for raised in _doubtful_tracebacks(log):
            at_the_end = log.lines - raised.end < NEAR_THE_END
            if at_the_end and not raised.doubtful and not is_of_a_thread(raised):
                yield from_exception(raised)
        known = max((each.line for each in log.of(Noted) if each.known.alone != "never"), default=0)
        for line in _at_the_end(log):
            if line.error and line.line >= known:
                bare = Raised(form="bare", file=line.file, line=line.line, end=line.line)
                bare.error, bare.message, bare.rank = line.error, line.message, line.speaker.rank
                yield from_exception(bare)
