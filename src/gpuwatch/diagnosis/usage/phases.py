"""Puts each sample of a job into a phase, and adds them up."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple

from gpuwatch.diagnosis.pace.counted import step_time
from gpuwatch.diagnosis.pace.profiles import waits_for_peers
from gpuwatch.model import frames as meanings
from gpuwatch.model.frames import Phase
from gpuwatch.model.samples import Call, HotLine, Recording, Sample, Thread, TimeProfile
from gpuwatch.model.stacks import Frame, user_frame

_LINES = 4  # the most hot lines that are listed for each phase
_LEAST_SHARE = 0.01


class Placed(NamedTuple):
    sample: Sample
    phase: Phase
    frame: Frame | None  # the innermost frame in the user's code
    evaluates: bool = False


class Timeline:
    """One rank's samples, in order."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        distinct = set(recording.samples)
        shown = {each: _shown(each, recording) for each in distinct}
        evaluating = {each for each in distinct if meanings.shows("evaluates", each.stack.frames)}
        models = {each for each in distinct if shown[each] is Phase.COMPUTE}
        self.has_a_model = bool(models)
        # Evaluation is a loss only in a job that also trains.
        evaluating = evaluating if models - evaluating else set()
        known = {}
        for each in distinct:
            phase = shown[each] or _guessed(each, has_a_model=self.has_a_model)
            aside = each in evaluating and phase not in (Phase.CHECKPOINT, Phase.COMPILE)
            phase = Phase.OTHER if aside or (each.collecting and phase is Phase.COMPUTE) else phase
            known[each] = Placed(each, phase, user_frame(each.stack.frames), aside)
        self.placed = [known[sample] for sample in recording.samples]
        # If the rank has loader workers, they load the data, so its other threads are left out.
        workers = [own for name, own in recording.helpers.items() if name.startswith("worker")]
        self.helpers = [sample for own in workers or recording.helpers.values() for sample in own]

    def share(self, samples: Iterable[object]) -> float:
        return sum(1 for _ in samples) / len(self.placed)

    def within(self, phase: Phase) -> list[Placed]:
        return [each for each in self.placed if each.phase is phase]


def _shown(sample: Sample, recording: Recording) -> Phase | None:
    phase, call = meanings.phase_shown(sample.stack.frames), sample.stack.call
    if phase not in (None, Phase.COMPUTE):
        return phase
    if recording.rank is not None and waits_for_peers(sample, on_gpu=recording.on_gpu):
        return Phase.COMMUNICATION
    if phase is None and meanings.phase_guessed(sample.stack.frames) is Phase.CHECKPOINT:
        return None  # copying tensors off the GPU is part of saving them
    # Time spent waiting for the GPU counts as computation.
    return Phase.COMPUTE if recording.on_gpu and call is Call.GPU else phase


def _guessed(sample: Sample, *, has_a_model: bool) -> Phase:
    frames = sample.stack.frames
    if phase := meanings.phase_guessed(frames):
        return phase
    if sample.thread is Thread.RUNS:
        is_math = sample.stack.call in (Call.MATH, Call.GPU)
        return Phase.COMPUTE if is_math or not has_a_model else Phase.OTHER
    if meanings.waits_for_requests(frames):
        return Phase.OTHER
    # In a job with a model, waiting on a queue or reading a file is taken to be loading data.
    queued = meanings.shows("reads_a_queue", meanings.on_top(frames))
    return Phase.DATA if has_a_model and (queued or is_reading(sample)) else Phase.OTHER


def is_reading(sample: Sample) -> bool:
    """Whether the thread is reading from a disk or the network, and not from a queue's pipe."""
    on_top = list(meanings.on_top(sample.stack.frames))
    if sample.thread is Thread.RUNS or meanings.shows("reads_a_queue", on_top):
        return False
    return sample.thread is not Thread.SLEEPS or meanings.shows("reads_a_socket", on_top)


def is_at_work(sample: Sample) -> bool:
    """Whether a worker or a thread that feeds the job is at work, and not waiting for a task."""
    frames = sample.stack.frames
    if (duty := meanings.duty_of(frames)) is not None:
        return not duty.resting
    if meanings.shows("starts_workers", frames):
        return False  # it has been forked, and has not reached its loop
    return not any((frame.file or "").endswith("/queue.py") for frame in meanings.on_top(frames))


def time_profile(timelines: Sequence[Timeline]) -> TimeProfile | None:
    if not timelines:
        return None
    placed = [each for timeline in timelines for each in timeline.placed]
    phases = Counter(each.phase for each in placed)
    shares = {phase: round(phases[phase] / len(placed), 3) for phase in Phase}
    largest = max(shares, key=shares.__getitem__)
    shares[largest] = round(shares[largest] + 1 - sum(shares.values()), 3)
    helpers = Counter(sample for timeline in timelines for sample in timeline.helpers)
    working: Counter[tuple[Phase, Frame | None]] = Counter()
    for sample, number in helpers.items():
        working[Phase.DATA, user_frame(sample.stack.frames)] += number * is_at_work(sample)
    steps = list(filter(None, (step_time(each.recording.counted) for each in timelines)))
    return TimeProfile(
        round(max(each.recording.seconds for each in timelines), 1),
        len(placed),
        shares,
        _hottest(Counter((each.phase, each.frame) for each in placed), len(placed)),
        _hottest(working, helpers.total()) if shares[Phase.DATA] >= _LEAST_SHARE else (),
        round(median(steps), 4) if steps else None,
    )


def _hottest(counts: Counter[tuple[Phase, Frame | None]], total: int) -> tuple[HotLine, ...]:
    found: list[HotLine] = []
    for (phase, frame), number in counts.most_common():
        listed = sum(line.phase is phase for line in found)
        if frame is not None and number >= _LEAST_SHARE * total and listed < _LINES:
            found.append(HotLine(phase, frame, round(number / total, 3)))
    return tuple(found)
