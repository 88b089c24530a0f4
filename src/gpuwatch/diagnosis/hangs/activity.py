"""Whether a rank is working or idle, and how long it has stood still."""

import math
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from gpuwatch.diagnosis.hangs.chains import spin_of, waits_in_vain
from gpuwatch.model.gpu_modes import draws_much
from gpuwatch.model.hangs import Certainty
from gpuwatch.model.jobs import KEPT_SAMPLES, Activity, RankState
from gpuwatch.model.obstacles import Blocker

# A rank is busy if it uses more than these. An idle rank's timers and loggers use less.
_BUSY_CPU = 0.03  # of one core
_BUSY_IO = 4096  # bytes per second
# A rank that polls for its workers' results may use this many times as much and still be idle.
# Hugging Face's `datasets` asks a Manager 20 times a second, which takes 2% of a core and 4 KiB/s.
_POLLING = 3
_TWO_SAMPLES = 0.4  # seconds for which a rank must be watched to tell if it transfers data
_RECENT = 8  # the fewest samples in which a socket's wakeups are counted
OWN_WAKEUPS = 3  # wakeups to allow for, as capturing native stacks wakes a blocked thread


class Clock(NamedTuple):
    now: float
    threshold: float = 0.0  # the seconds for which this job may stand still before that is reported
    must_observe: float = 0.0  # how long counters are watched before a rank is called idle

    @property
    def window_start(self) -> float:
        return self.now - self.threshold


def watched_enough(rank: RankState, clock: Clock) -> bool:
    # The number of samples is capped, so they may never span `must_observe` if that is long. More
    # than half of the cap is therefore enough too.
    plenty = len(window(rank, clock.window_start)) > KEPT_SAMPLES // 2
    enough = plenty or observed(rank, clock.window_start) >= clock.must_observe
    return enough and rank.awaits_gpu is not None


def window(rank: RankState, since: float) -> list[Activity]:
    return [sample for sample in rank.activity if sample.at >= since]


def observed(rank: RankState, since: float) -> float:
    """Seconds for which the rank's counters have been watched."""
    samples = window(rank, since)
    return samples[-1].at - samples[0].at if samples else 0.0


def is_well_sampled(rank: RankState, now: float, seconds: float) -> bool:
    """Whether the last `seconds` have no long gap between the rank's samples."""
    # When KEPT_SAMPLES is reached, the first sample may be kept while later ones are dropped. The
    # gap that this leaves is not a missed sample, so the first is then left out.
    times = [*(sample.at for sample in rank.activity[1 - KEPT_SAMPLES :]), now]
    return all(b - a < seconds / 4 + 0.2 for a, b in pairwise(times) if b > now - seconds)


def last_collective(rank: RankState) -> float | None:
    return newest.at if (newest := rank.last_collective) else None


def moved(rank: RankState, since: float) -> bool:
    """Whether the rank made a collective, or its code changed line or changed a variable."""
    if (newest := last_collective(rank)) is not None and newest > since:
        return True
    return _changed_place(rank, since)


def _changed_place(rank: RankState, since: float) -> bool:
    return len({sample.place for sample in window(rank, since)}) > 1


def busy(rank: RankState, since: float) -> bool:
    """Whether the rank has been using the CPU or doing I/O, in a way that could get it further.

    Once its lead thread waits in vain, what goes on beside that is only monitoring or the like.
    """
    return uses_resources(rank, since) and (_changed_place(rank, since) or not waits_in_vain(rank))


def uses_resources(rank: RankState, since: float) -> bool:
    """Whether the rank, or a child of it, has been using the CPU or doing I/O."""
    if not (seconds := observed(rank, since)):
        return False
    samples = window(rank, since)
    first, last = samples[0], samples[-1]
    if _only_spins(rank, since) or _is_in_spin(rank, samples):
        return False
    # On an overloaded machine a working rank may get little CPU, but it is always asking for it.
    starved = 2 * sum(sample.runnable for sample in samples) > len(samples)
    wait = rank.obstacle
    allowance = _POLLING if wait and wait.kind is Blocker.WORKER and wait.timed else 1
    return (
        starved
        or last.cpu - first.cpu > max(allowance * _BUSY_CPU * seconds, 0.025)
        or last.io - first.io > allowance * _BUSY_IO * seconds
        or _is_receiving(rank, samples)
    )


def _is_receiving(rank: RankState, samples: list[Activity]) -> bool:
    """Whether data keeps arriving on the socket that the rank waits on.

    The kernel counts no I/O for a socket, so the thread's wakeups are counted instead: a call that
    has no timeout is woken only by traffic.
    """
    first = rank.obstacle
    if first is None or first.kind is not Blocker.SOCKET or first.timed or first.stage:
        return False
    if (woken := samples[-1].wakeups - samples[0].wakeups) > 2 * OWN_WAKEUPS:
        return True
    # A short window on a loaded machine has too few samples, so those before it count too.
    recent = max(samples, list(rank.activity[-_RECENT:]), key=len)
    return woken > 0 and sum(a.wakeups != b.wakeups for a, b in pairwise(recent)) >= OWN_WAKEUPS


def _is_in_spin(rank: RankState, samples: list[Activity]) -> bool:
    """Whether the rank has only spun in one native call, for at least half the samples' span."""
    spin, first, last = spin_of(rank), samples[0], samples[-1]
    seconds = last.at - first.at
    alone = last.cpu - first.cpu < 1.2 * seconds + 0.05 and last.io - first.io <= _BUSY_IO * seconds
    return spin is not None and alone and 2 * (spin.age or 0.0) >= seconds


def spinning_since(rank: RankState) -> float | None:
    spin = spin_of(rank)
    return rank.activity[-1].at - (spin.age or 0.0) if spin and rank.activity else None


def unworked_since(rank: RankState, stretch: float) -> float:
    """When the rank was last busy, judged in periods of `stretch` seconds.

    The result is -inf if the rank has never been seen busy.
    """
    if (spun := spinning_since(rank)) is not None:
        return spun
    samples = rank.activity
    end = len(samples) - 1
    for start in range(end - 1, -1, -1):
        if samples[end].at - samples[start].at >= stretch or not start:
            if busy(replace(rank, activity=samples[start : end + 1]), -math.inf):
                within = replace(rank, activity=samples[start : end + 1])
                finer = unworked_since(within, stretch / 4) if stretch >= 2 else -math.inf
                return finer if finer > -math.inf else samples[end].at
            end = start
    return -math.inf


def _only_spins(rank: RankState, since: float) -> bool:
    """Whether its CPU use is only a busy wait.

    CUDA spins while the host waits for the GPU, and NCCL's teardown spins until the peers have left
    too.
    """
    leaving = rank.call is not None and rank.call.op == "destroy_process_group"
    return bool(rank.awaits_gpu or leaving) and _has_been_frozen(rank, since)


def _has_been_frozen(rank: RankState, since: float) -> bool:
    first = next(iter(window(rank, since)), None)
    frozen = frozen_since(rank)
    return frozen is not None and first is not None and frozen <= first.at


def frozen_since(rank: RankState) -> float | None:
    """When its lead thread last moved, or its GPU last finished a collective."""
    if rank.frozen_since is None:
        return None
    return max([rank.frozen_since, *rank.completed_at.values()])


def held_by_gpu(rank: RankState) -> tuple[float, Certainty]:
    """When the rank began to wait for its GPU, and how surely that is a hang, not a long kernel."""
    if rank.gpu_mode != "spins":
        return max(frozen_since(rank) or 0.0, still_since(rank) or 0.0), Certainty.COULD_BE_WORK
    # A program with no Python has no frames to compare, so it may be moving.
    sure = bool(rank.frames) and not draws_much(rank.gpu)
    since = max(rank.gpu_mode_since or 0.0, still_since(rank) or math.inf)
    return since, Certainty.SUSPECTED if sure else Certainty.COULD_BE_WORK


def working(rank: RankState, since: float) -> bool:
    # Going from one wait for the GPU to another is work, however little CPU it takes.
    resumed = bool(rank.awaits_gpu) and not _has_been_frozen(rank, since)
    active = resumed or gpu_worked(rank, since) or moved(rank, since) or busy(rank, since)
    return rank.state != "stopped" and active


def gpu_worked(rank: RankState, since: float) -> bool:
    """Whether its GPU worked in the later half of the period.

    An earlier reading does not count, as readings lag and the work may have just ended.
    """
    latest = rank.activity[-1].at if rank.activity else since
    return rank.gpu_worked_at is not None and rank.gpu_worked_at > (since + latest) / 2


def does_no_work(rank: RankState, since: float) -> bool:
    """Whether the rank makes no collective, uses no CPU or GPU, and does no I/O.

    If its code is moving all the same, it is going round a loop that does no work.
    """
    called = (newest := last_collective(rank)) is not None and newest > since
    works = busy(rank, since) or gpu_worked(rank, since)
    return not called and rank.awaits_gpu is False and not works


def sleeps_in_backward(rank: RankState) -> bool:
    """Whether it is asleep in backward().

    That is where DDP waits for its peers, whatever the process's other threads and children are
    doing.
    """
    innermost = rank.frames[0].function if rank.frames else None
    return rank.state == "sleeping" and innermost == "_engine_run_backward"


def may_be_spinning(rank: RankState, clock: Clock) -> bool:
    """Whether the rank seems to spin, but has been watched for too short a time to be sure."""
    spin = spin_of(rank)
    return spin is not None and (spin.age or 0.0) < clock.must_observe


def _transferring(rank: RankState, since: float) -> bool:
    """Whether gloo's threads are moving data.

    NCCL's threads always spin, so this can't be told for them.
    """
    if not (seconds := observed(rank, since)):
        return False
    samples = window(rank, since)
    return samples[-1].transport_cpu - samples[0].transport_cpu > max(_BUSY_CPU * seconds, 0.025)


def watched_with_no_transfer(rank: RankState, since: float) -> bool:
    """Whether the rank has been watched for about two samples, and gloo is moving no data for it.

    A rank in the middle of a large transfer stays at one place, but is not standing still.
    """
    uses_gloo = not any(entry.on_gpu for entry in rank.collectives[-8:])
    return observed(rank, since) >= _TWO_SAMPLES and not (uses_gloo and _transferring(rank, since))


def still_since(rank: RankState, wakeups: int | None = None) -> float | None:
    """When the rank reached its present place.

    A loop can be at the same place in every sample. So if `wakeups` is given, the result goes back
    only as far as the lead thread has woken in at most that many samples.
    """
    if not rank.activity:
        return None
    since, woken = rank.activity[-1].at, 0
    for later, earlier in pairwise(reversed(rank.activity)):
        woken += later.wakeups != earlier.wakeups
        if later.place != earlier.place or (wakeups is not None and woken > wakeups):
            break
        since = earlier.at
    return since
