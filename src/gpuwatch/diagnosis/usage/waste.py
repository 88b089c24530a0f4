"""Finds the largest single reason why a job leaves its GPU idle."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from gpuwatch.diagnosis.usage.phases import Placed, Timeline, is_at_work, is_reading
from gpuwatch.model import frames as meanings
from gpuwatch.model.frames import Phase
from gpuwatch.model.samples import Sample, Thread, Underuse, Waste
from gpuwatch.model.stacks import Frame, user_frame

WORTH_CHANGING = 0.15  # the least share of the job's time that is worth reporting
_LEAST_SAMPLES = 60
# The least share of the time for one function outside the model. It is higher than for other
# losses, as such code is only what is left over from the known phases.
_HOST_CODE = 0.3
_CROWDED = 1.4  # with more busy threads than this for each core, they compete


def underuse(timelines: Sequence[Timeline], gpu_busy: float | None) -> Underuse | None:
    """The job's largest loss of time, or None if no loss is worth reporting.

    `gpu_busy` is the share of the time in which the job's GPUs ran a kernel, if that is known.
    """
    threads = sum(each.recording.cores.busy_threads for each in timelines)
    sampled = [each for each in timelines if len(each.placed) >= _LEAST_SAMPLES]
    # Too little CPU slows every phase, so it is reported in preference to any one phase.
    short = [found for each in sampled if (found := _short_of_cores(each, threads))]
    losses = short or [loss for each in sampled for loss in _in_phases(each)]
    if (worst := max(losses, key=lambda each: each.lost_share, default=None)) is None:
        return None
    # Time on the CPU costs nothing while the GPU still has work queued, so the loss is capped at
    # the GPU's idle share. Evaluation is exempt, as it keeps the GPU busy.
    if gpu_busy is not None and worst.waste is not Waste.EVALUATION:
        worst = worst._replace(lost_share=min(worst.lost_share, 1 - gpu_busy))
    return worst if worst.lost_share >= WORTH_CHANGING else None


def _short_of_cores(timeline: Timeline, threads: int) -> Underuse | None:
    recording, cores = timeline.recording, timeline.recording.cores
    if cores.quota is not None and cores.throttled >= WORTH_CHANGING:
        lost = cores.queued + timeline.share(timeline.within(Phase.DATA)) * bool(recording.workers)
        if lost >= WORTH_CHANGING:
            return Underuse(Waste.QUOTA, min(lost, cores.throttled, 1.0), recording)
    crowded = cores.busy_threads > 1 and threads > _CROWDED * cores.allowed
    if crowded and cores.queued >= WORTH_CHANGING and timeline.has_a_model:
        return Underuse(Waste.TOO_MANY_THREADS, min(cores.queued, 1.0), recording)
    return None


def _in_phases(timeline: Timeline) -> Iterator[Underuse]:
    def found(waste: Waste, belongs: Callable[[Placed], bool], times: int) -> Iterator[Underuse]:
        """Yields the loss to one phase, if the job entered that phase at least `times` times.

        Anything rarer may be the job's start, or happen once an hour.
        """
        own = list(filter(belongs, timeline.placed))
        steps = (each for each in timeline.placed if belongs(each) or each.phase is Phase.COMPUTE)
        if own and sum(inside for inside, _ in groupby(steps, belongs)) >= times:
            frame, number = _hottest([each.sample for each in own])
            share = number / len(timeline.placed)
            yield Underuse(waste, timeline.share(own), timeline.recording, frame, share)

    recompiles = timeline.recording.recompiles >= 2
    yield from found(
        Waste.RECOMPILATION, lambda x: x.phase is Phase.COMPILE, 1 if recompiles else 4
    )
    yield from found(Waste.CHECKPOINTS, lambda x: x.phase is Phase.CHECKPOINT, 2)
    yield from found(Waste.EVALUATION, lambda x: x.evaluates, 2)
    yield from found(Waste.GARBAGE_COLLECTOR, lambda x: x.sample.collecting, 3)
    if timeline.has_a_model:
        own_code = found(Waste.HOST_CODE, _is_host_code, 3)
        yield from (each for each in own_code if each.frame_share >= _HOST_CODE)
    loading = [each for each in timeline.within(Phase.DATA) if not each.sample.collecting]
    loader = any(meanings.shows("loads_data", x.stack.frames) for x in {e.sample for e in loading})
    for each in found(Waste.NO_LOADER, set(loading).__contains__, 1 if loader else 3):
        about = _about_data(each, timeline, [x.sample for x in loading], loader=loader)
        # If neither the rank nor its workers do anything, the job is stuck and not slow.
        if about.waste is not Waste.SLOW_HANDOVER or timeline.within(Phase.COMPUTE):
            yield about


def _is_host_code(placed: Placed) -> bool:
    """Whether the sample shows the job running its own code outside the model.

    A sleep does not count, as it is on purpose.
    """
    runs = placed.sample.thread is Thread.RUNS and not placed.sample.collecting
    return runs and placed.phase is Phase.OTHER and not placed.evaluates


def _about_data(
    found: Underuse, timeline: Timeline, waits: Sequence[Sample], *, loader: bool
) -> Underuse:
    def mostly(samples: Sequence[Sample], holds: Callable[[Sample], bool]) -> bool:
        return 2 * sum(n for each, n in Counter(samples).items() if holds(each)) > len(samples)

    if mostly(waits, lambda each: meanings.shows("starts_workers", each.stack.frames)):
        return found._replace(waste=Waste.RESTARTED_WORKERS)
    if not mostly(waits, _awaits_a_helper):
        found = found._replace(mostly_asleep=mostly(waits, _sleeps))
        waste = Waste.NO_WORKERS if loader else Waste.NO_LOADER
        return found._replace(waste=Waste.SLOW_STORAGE if mostly(waits, is_reading) else waste)
    at_work = {each for each in set(timeline.helpers) if is_at_work(each)}
    working = [each for each in timeline.helpers if each in at_work]
    if 3 * len(working) < len(timeline.helpers):
        return found._replace(waste=Waste.SLOW_HANDOVER)
    frame, number = _hottest(working)
    found = found._replace(mostly_asleep=mostly(working, _sleeps))
    waste = Waste.SLOW_STORAGE if working and mostly(working, is_reading) else Waste.SLOW_WORKERS
    share = number / max(1, len(timeline.helpers))
    return found._replace(waste=waste, frame=frame, frame_share=share, in_helpers=True)


def _sleeps(sample: Sample) -> bool:
    return sample.thread is not Thread.RUNS


def _awaits_a_helper(sample: Sample) -> bool:
    frames = sample.stack.frames
    return bool(meanings.awaited_loops(frames)) or meanings.shows(
        "reads_a_queue", meanings.on_top(frames)
    )


def _hottest(samples: Sequence[Sample]) -> tuple[Frame | None, int]:
    """The costliest line of the costliest function, and how many samples that function has."""
    lines: Counter[Frame] = Counter()
    functions: Counter[tuple[str | None, str | None]] = Counter()
    for sample, number in Counter(samples).items():
        if frame := user_frame(sample.stack.frames):
            lines[frame] += number
            functions[frame.file, frame.function] += number
    if not lines:
        return None, 0
    ((function, number),) = functions.most_common(1)
    return next(f for f, _ in lines.most_common() if (f.file, f.function) == function), number
