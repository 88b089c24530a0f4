"""Removes the errors that a run survived, which leaves those that led to its end."""

import bisect
import signal
from typing import Literal

from msgspec.structs import replace

from gpuwatch.diagnosis.story import signs
from gpuwatch.diagnosis.story.life import Life
from gpuwatch.diagnosis.story.routine import Routine
from gpuwatch.model.logs import (
    NEAR_THE_END,
    Exit,
    GpuError,
    Landmark,
    Log,
    Noted,
    Raised,
    Sign,
    Standstill,
    Suspect,
)
from gpuwatch.model.messages import GPU_TROUBLE, role_of

_Standing = Literal["stands", "doubtful", "survived"]
_OTHER_OUTPUT = 3  # with more lines than this between two errors, the program did other things
_TALKS_ON = 8  # with more lines than this after an error, the program is taken to have gone on
# After this many warnings of a wait, which vLLM gives once a minute, set-up no longer excuses it.
_LONG_SETUP = 10
_RECENT = 64  # how many of the latest signs are searched


def what_led_to_the_end(run: Log) -> Log:
    story = _Story(run)
    kept = [each for each in map(story.judged, run.signs) if each is not None]
    # When a traceback is set aside, so are the signs that were found in its own lines.
    left = {each.last_line for each in kept if isinstance(each, Raised)}
    gone = {each.last_line for each in run.signs if isinstance(each, Raised)} - left
    kept = [each for each in kept if not (isinstance(each, Noted) and each.line in gone)]
    # A line like the job's routine errors is left as a doubt, and is not read as a fatal exception.
    suspects = [
        replace(each, error="") if story.routine.resembles(each) else each
        for each in filter(story.still_counts, run.suspects)
    ]
    return _without_an_orderly_shutdown(replace(run, signs=kept, suspects=suspects), story.life)


class _Story:
    def __init__(self, run: Log) -> None:
        self.run, self.life = run, Life(run)
        self._starts = sorted(sign.line for sign in run.signs if not sign.harmless)
        self._ends = sorted(sign.line for sign in run.signs if signs.ends_a_process(sign))
        self._fails = bool(self._ends) or any(map(signs.is_a_launchers_word, run.of(Raised)))
        self._limit_at = max((s.line for s in run.signs if signs.explains_itself(s)), default=0)
        self._causes = list(filter(signs.is_a_cause, run.signs[-_RECENT:]))
        self._causes += (
            each for each in run.of(Raised)[-1:] if each.rooted and signs.is_a_probe(each)
        )
        caught = [each for each in run.of(Raised)[-4 * _RECENT :] if not each.rooted]
        self.routine = Routine([] if self._fails else caught, self.life)
        self._judged = list(map(_lines_of, filter(_is_judged_whole, run.signs[-4 * _RECENT :])))

    def judged(self, sign: Sign) -> Sign | None:
        """The sign as it counts towards the verdict, or None if the job lived through it."""
        if sign.harmless:
            return sign
        if isinstance(sign, Raised):
            standing = self._of_traceback(sign)
            doubted = replace(sign, doubtful=True) if standing == "doubtful" else sign
            return None if standing == "survived" else doubted
        if isinstance(sign, Standstill) or (isinstance(sign, Noted) and sign.known.role == "wait"):
            ended = self.life.went_on(sign.line, sign.rank) or self.life.finished_after(sign.line)
            return None if ended or self._waits_for_setup(sign) else sign
        if isinstance(sign, Noted) and sign.known.alone != "always":
            mild = sign.quiet or sign.known.warning or sign.known.alone == "never"
            ended = mild and self.life.finished_after(sign.line)
            return None if ended or self.life.went_on(sign.line, sign.rank) else sign
        return sign

    def _of_traceback(self, raised: Raised) -> _Standing:
        life, end = self.life, raised.last_line
        if raised.uncaught and raised.form != "bare":
            return "stands"
        worked, finished = life.went_on(end, raised.rank), life.finished_after(end)
        handled = raised.excused or raised.retried
        if signs.is_a_farewell(raised) or self._is_start_up_noise(raised, worked or finished):
            return "survived"
        if signs.is_of_a_thread(raised) and not (worked or GPU_TROUBLE.search(raised.message)):
            return self._of_a_thread(raised, finished)
        # This is how Python prints an exception that it dies of.
        if raised.rooted and not raised.logged:
            if not worked:
                return "stands" if not raised.retried else "survived" if finished else "doubtful"
            if handled or (finished and life.reached_its_last_step):
                return "survived"
            if life.surely_went_on(end):  # that work may be another process's
                return "doubtful" if life.worked_before(raised.line) else "survived"
            # The work after the traceback may be older output, as Python writes a traceback at once
            # but flushes a piped stdout only as it exits.
            return "doubtful" if finished or self._recurs(raised) else "stands"
        # A program may say that it has finished on its way out, and fail all the same.
        ends_well = finished and not any(line > end for line in self._ends[-1:])
        caught = not raised.rooted and (handled or ends_well or life.stepped_after(end))
        if worked or caught or self.routine.includes(raised) or (handled and finished):
            return "survived"
        # Something caught the exception, and the program went on printing.
        talks_on = not raised.rooted and self.run.lines - end > _TALKS_ON and not self._fails
        early = talks_on and not life.worked_before(end) and not GPU_TROUBLE.search(raised.message)
        unsure = handled or finished or early or self.routine.resembles(raised)
        return "doubtful" if unsure else "stands"

    def _of_a_thread(self, raised: Raised, finished: bool) -> _Standing:
        """Judges whether the job survived an exception in a thread.

        The thread's process lives on, so the exception stands as a cause only if a timeout or the
        like follows: something then waited in vain for that thread.
        """
        later = (sign for sign in self.run.signs[-_RECENT:] if sign.line > raised.end)
        if any(map(signs.ends_a_wait, later)):
            return "stands"
        moved_on = finished or raised.retried or self.life.stepped_after(raised.end)
        return "survived" if moved_on else "doubtful"

    def _is_start_up_noise(self, raised: Raised, goes_on: bool) -> bool:
        """Whether the error came before work began, in a run that went on to end in another way."""
        if GPU_TROUBLE.search(raised.message) or role_of(raised.error, raised.message) != "own":
            return False
        probe, end = signs.is_a_probe(raised), raised.last_line
        others = (s for s in self._causes if s.line > end and s.message != raised.message)
        fails_otherwise = any(not signs.ends_the_job(sign) for sign in others)
        if probe and (goes_on or fails_otherwise) and not self.life.worked_before(raised.line):
            return True
        if probe and raised.frames and raised.frames[0].file == "<string>":
            return goes_on or fails_otherwise or self._limit_at > end
        following = self._ends[bisect.bisect(self._ends, end) :][:1]
        apart = any(line - end > _OTHER_OUTPUT for line in following)
        ends_otherwise = self._limit_at > end or (raised.form == "bare" and fails_otherwise)
        early = not self.life.worked_before(raised.line)
        return early and apart and ends_otherwise and not signs.ends_a_process(raised)

    def _recurs(self, raised: Raised) -> bool:
        """Whether the same error recurs, as when a script catches and prints it in a loop."""
        alike = (sign for sign in self.run.signs[-_RECENT:] if sign.frames == raised.frames)
        return any(abs(sign.line - raised.line) > raised.end - raised.line + 2 for sign in alike)

    def _waits_for_setup(self, sign: Sign) -> bool:
        """Whether the sign is only a server's warning of a wait during set-up.

        A server gives such warnings while another of its processes loads or compiles the model.
        """
        marks = self.run.marked(Landmark.SETUP, Landmark.WORK, Landmark.DONE)
        if not isinstance(sign, Noted) or not marks or marks[-1].what is not Landmark.SETUP:
            return False
        return len(self._starts) - bisect.bisect(self._starts, marks[-1].line) < _LONG_SETUP

    def still_counts(self, suspect: Suspect) -> bool:
        life, line = self.life, suspect.line
        if self.run.lines - line >= NEAR_THE_END or any(line in span for span in self._judged):
            return False
        if self.routine.includes(suspect):
            return False
        if suspect.form == "shell":
            # A sign of an abrupt end, such as a warning of leaked semaphores, does not count once
            # the work is done, as healthy programs leak them too.
            last = self.run.marked(Landmark.WORK, Landmark.BAR, Landmark.DONE)[-1:]
            if life.reached_its_last_step or any(mark.what is Landmark.DONE for mark in last):
                return False
        return not life.went_on(line, suspect.speaker.rank) and not life.finished_after(line)


def _without_an_orderly_shutdown(run: Log, life: Life) -> Log:
    """Drops the errors that follow a request to shut down.

    The parts of a server complain of each other as they stop.
    """
    begun = next((m.line for m in run.marked(Landmark.SHUTDOWN) if not life.went_on(m.line)), None)
    if begun is None:
        return run
    grave = (each for each in run.suspects if each.gravity > 1)
    if any(each.line < begun and not each.harmless for each in (*run.signs, *grave)):
        return replace(run, marks=[m for m in run.marks if m.what is not Landmark.SHUTDOWN])

    def matters(sign: Sign) -> bool:
        killed = isinstance(sign, Exit) and sign.code == -signal.SIGKILL and not sign.out_of_memory
        echo = killed or isinstance(sign, Raised) or not signs.is_a_cause(sign)
        return not echo or signs.explains_itself(sign) or isinstance(sign, GpuError)

    return replace(run, signs=list(filter(matters, run.signs)), suspects=[])


def _is_judged_whole(sign: Sign) -> bool:
    """Whether the sign is judged as a whole, so that its lines are not also unexplained errors."""
    waits = isinstance(sign, Noted) and sign.known.role == "wait"
    raised = isinstance(sign, Raised) and bool(sign.error)
    return sign.harmless or waits or raised or isinstance(sign, GpuError)


def _lines_of(sign: Sign) -> range:
    return range(sign.line - isinstance(sign, Raised), sign.last_line + 1)
