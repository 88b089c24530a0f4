"""Splits a log into its runs. A requeue, `>>` or nohup can leave several runs in one file."""

import bisect
import functools
import itertools
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from gpuwatch.diagnosis.story import signs
from gpuwatch.diagnosis.story.life import Life
from gpuwatch.diagnosis.story.reruns import starts_of_reruns
from gpuwatch.model.logs import Exit, Landmark, Log, Raised, Sign

_STOPS = (Landmark.SIGNALLED, Landmark.CANCELLED, Landmark.SHUTDOWN)
_GRACE = 200  # lines that a job may still print once its scheduler has begun to end it
_MOST_CUTS = 200
_HABIT = 2  # after more runs than this, the log is known to be appended to
_LINE = attrgetter("line")


class Run(NamedTuple):
    log: Log
    # True if the only evidence of this run's start is that work follows the end of a process.
    guessed: bool = False


def runs_of(log: Log) -> list[Run]:
    """Splits the log into its runs, the earliest first. There is always at least one."""
    if not (cuts := _cuts(log)):
        return [Run(log)]
    whole = replace(log, signs=sorted(log.signs, key=_LINE))
    bounds = itertools.pairwise([log.first_line, *cuts, log.lines + 1])
    parts = [_Part(_between(whole, first, end)) for first, end in bounds]
    starts, earlier = {log.first_line: False}, parts[:1]
    for (line, what), part in zip(cuts.items(), parts[1:], strict=True):
        # Once a log is known to be appended to, a repeat of its opening lines is enough to show a
        # new run.
        habitual = what is Landmark.REPEAT and len(starts) > _HABIT and not part.only_relays
        if (
            what is Landmark.START
            or habitual
            or _is_a_new_run(earlier, part, what is Landmark.REPEAT)
        ):
            by_work = what not in (Landmark.START, Landmark.REPEAT)
            starts[line] = by_work or (what is Landmark.REPEAT and earlier[-1].others_work_on)
            earlier = []
        earlier.append(part)
    spans = itertools.pairwise([*starts, log.lines + 1])
    return [Run(_between(whole, first, end), starts[first]) for first, end in spans]


def _cuts(log: Log) -> dict[int, Landmark]:
    """Each line at which a new run could begin, with what suggests it."""
    prefaces = [mark.line for mark in log.marked(Landmark.PREFACE)]
    ends = [sign.last_line for sign in log.signs if signs.ends_a_process(sign)]
    ends = sorted([*ends, *(mark.line for mark in log.marked(*_STOPS))])
    # The candidates, keyed by how many endings precede them, so that each ending gets one. An
    # explicit start is also kept under minus its line number, so that none is lost.
    found: dict[int, tuple[int, Landmark]] = {}
    for what in (Landmark.START, Landmark.REPEAT, Landmark.WORK, Landmark.BAR):
        for mark in log.marked(what):
            count = bisect.bisect_left(ends, mark.line)
            # LSF's report, which begins with "Sender", comes after its job's output. So it marks a
            # start only in a log that says that the output follows the report.
            if what is Landmark.START and (prefaces or not mark.text.startswith("Sender")):
                found[-mark.line] = found[count] = mark.line, what
            elif what is not Landmark.START and count and not prefaces:
                found.setdefault(count, (mark.line, what))
    cuts = dict(found.values())
    for line in () if prefaces else starts_of_reruns(log):
        sure = found.get(bisect.bisect_left(ends, line), (0, None))[1] is Landmark.START
        cuts |= {} if sure else {line: Landmark.START}
    inside = sorted(cut for cut in cuts.items() if log.first_line < cut[0] <= log.lines)
    return dict(inside[-_MOST_CUTS:])


def _between(log: Log, first: int, end: int) -> Log:
    def part(items: Sequence[object]) -> slice:
        return slice(*(bisect.bisect_left(items, line, key=_LINE) for line in (first, end)))

    return replace(
        log,
        signs=log.signs[part(log.signs)],
        marks=log.marks[part(log.marks)],
        suspects=log.suspects[part(log.suspects)],
        first_line=first,
        lines=end - 1,
    )


class _Part:
    """A stretch of a log, from one line at which a run of the job may begin to the next."""

    def __init__(self, log: Log) -> None:
        self.log, self.life = log, Life(log)
        self.length = log.lines - log.first_line
        self.endings = list(filter(signs.ends_a_process, log.signs))
        self.causes = list(filter(signs.is_a_cause, self.endings))
        relays = all(map(signs.is_a_launchers_word, self.endings))
        self.only_relays = bool(self.endings) and relays and not self.causes
        self.works = self.life.went_on(0)
        self.surely_works = self.life.surely_went_on(log.first_line - 1)
        self.finishes = self.life.finished_after(0)
        self.is_stopped = bool(log.marked(*_STOPS))
        self.is_over = any(map(signs.ends_the_job, self.endings))

    @property
    def others_work_on(self) -> bool:
        """Whether other processes go on working after one has ended.

        If so, several processes share the log, and each prints the same opening lines.
        """
        ended = self.endings[-1].last_line if self.endings else self.log.lines
        return not (self.is_over or self.is_stopped) and self.life.surely_went_on(ended)

    @functools.cached_property
    def ranks(self) -> set[int]:
        return {sign.rank for sign in self.endings if sign.rank is not None}

    @functools.cached_property
    def errors(self) -> set[tuple[str, str]]:
        return {(sign.error, sign.message[:60]) for sign in self.causes}


def _is_a_new_run(earlier: Sequence[_Part], later: _Part, opens_alike: bool) -> bool:
    """Whether `later` begins a new run, after the `earlier` parts of the current run.

    Output that follows a process's end may instead be its own buffered output, or a slower peer's.
    `opens_alike` says that `later` begins by repeating the log's opening lines.
    """
    last = next((part for part in reversed(earlier) if part.endings or part.is_stopped), None)
    if last is None:
        return False
    if last.is_over or last.is_stopped:
        outlasts = later.works and later.length > _GRACE
        return opens_alike or outlasts or (later.works and later.finishes)
    # A launcher reports only once its processes have ended, and so have emptied their buffers.
    closed = any(map(signs.is_a_launchers_word, last.endings[-1 - _is_relayed(last.endings[-1]) :]))
    if later.only_relays:
        # A script dies only once, so news of a dead worker that ends it again is of a new run.
        dies_again = not _scripts(last.causes).isdisjoint(_scripts(later.endings))
        return later.surely_works or (opens_alike and dies_again)
    if opens_alike and closed:
        # A node that joins a failed start late also prints the opening lines, and then fails. That
        # alone is not a new run.
        return later.works or last.works or bool(later.causes) or not later.endings
    if not opens_alike and (not later.works or _lost_a_task(last.endings)):
        return False
    if not opens_alike and not closed and _spreads(earlier, later):
        return False
    if later.surely_works:
        return True
    if not later.endings:
        lasts = later.works or later.finishes or later.length > _GRACE
        return lasts if opens_alike else closed and later.finishes
    return closed or _fails_anew(earlier, later, opens_alike)


def _scripts(endings: Sequence[Sign]) -> set[str | None]:
    """The main modules of the processes that died of these exceptions, other than ranks."""
    own = (each for each in endings if isinstance(each, Raised) and each.rank is None)
    return {each.frames[-1].file for each in own if each.rooted and each.frames}


def _ranks_of(parts: Sequence[_Part]) -> set[int]:
    return set[int]().union(*(part.ranks for part in parts))


def _spreads(earlier: Sequence[_Part], later: _Part) -> bool:
    """Whether `later` shows other ranks that worked on for a while, and then met the same error."""
    ranks = _ranks_of(earlier)
    alike = any(part.errors & later.errors for part in earlier)
    return alike and bool(ranks and later.ranks) and ranks.isdisjoint(later.ranks)


def _fails_anew(earlier: Sequence[_Part], later: _Part, opens_alike: bool) -> bool:
    """Whether `later` shows a new run's failure.

    The failure of one more rank of the same run, or a crash during its exit, does not count.
    """
    ranks = _ranks_of(earlier)
    if ranks and ranks.isdisjoint(later.ranks):
        return False
    known = set[tuple[str, str]]().union(*(part.errors for part in earlier))
    return any(
        (sign.error, sign.message[:60]) not in known
        and (opens_alike or isinstance(sign, Raised) or signs.explains_itself(sign))
        for sign in later.causes
    )


def _is_relayed(sign: Sign) -> bool:
    """Whether the traceback repeats a rank's, as mp.spawn's own does."""
    return isinstance(sign, Raised) and sign.rank is not None and sign.speaker.rank is None


def _lost_a_task(endings: Sequence[Sign]) -> bool:
    """Whether srun reports the end of some tasks, but not of task 0.

    srun lets the remaining tasks run on, so their work does not show a new run.
    """
    tasks = {sign.task for sign in endings if isinstance(sign, Exit) and sign.form == "srun"}
    return bool(tasks) and 0 not in tasks
