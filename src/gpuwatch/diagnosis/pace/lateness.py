"""Who is late, by each kind of evidence. The late rank is the one that waits least."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean, median, median_high

from msgspec.structs import replace

from gpuwatch.diagnosis.pace.arrivals import Step
from gpuwatch.model.pace import THIRDS, Basis, RankPace, Straggler

# The share of its time that a job must lose for a straggler to be reported, and the share below
# which the report ends.
COSTLY, EASED = 0.07, 0.045
LEAST_STEPS = 9
# A straggler is late in at least this share of the steps. A rank that only writes checkpoints or
# log lines is late in far fewer.
_OFTEN = 0.4
_LEAST_STEPS_TO_MOVE = 21
# The limits for lateness that moves from rank to rank, as shares of the time: how far each step's
# latest rank is behind the next latest, and behind the median. A jitter of 20% either way stays
# below both, whatever the number of ranks.
_SPIKES, _SCATTER = 0.15, 0.2
_SURE = 3.5  # standard errors
_SLOW_CLOCK = 0.88


def thirds(steps: Sequence[Step]) -> list[Sequence[Step]]:
    return [steps[len(steps) * n // THIRDS : len(steps) * (n + 1) // THIRDS] for n in range(THIRDS)]


def usual(steps: Sequence[Step]) -> list[Step]:
    """The steps, without the unusually long ones, such as those with a checkpoint or evaluation."""
    limit = 3 * median(step.seconds for step in steps)
    return [step for step in steps if step.seconds <= limit]


def leads(steps: Sequence[Step], index: int) -> list[float]:
    """In each step, how much longer than this rank the others typically waited."""
    return [median_high([*w[:index], *w[index + 1 :]]) - w[index] for _, w, _ in steps]


def late_in(steps: Sequence[Step], threshold: float) -> set[int]:
    total, found = sum(step.seconds for step in steps), set()
    totals = [sum(waits) for waits in zip(*(step.waits for step in steps), strict=True)]
    for index, waited in enumerate(totals):
        if max(totals) - waited >= threshold * total:
            lead = leads(steps, index)
            often = sum(
                late > threshold * step.seconds for late, step in zip(lead, steps, strict=True)
            )
            if sum(lead) >= threshold * total and often >= _OFTEN * len(steps):
                found.add(index)
    return found


def by_arrivals(
    steps: Sequence[Step], ranks: Sequence[RankPace], threshold: float
) -> Straggler | None:
    if len(steps) < LEAST_STEPS:
        return None
    parts = thirds(usual(steps))
    late = set.intersection(*(late_in(part, threshold) for part in parts))
    late = {index for index in late if _is_no_chance(leads([s for p in parts for s in p], index))}
    if not late or 2 * len(late) > len(ranks):
        return _moving(steps, ranks, threshold / COSTLY)
    recent = [*parts[-2], *parts[-1]]
    # The time that the job would gain if the late ranks were no later than the next latest rank.
    gains = (
        min(wait for index, wait in enumerate(waits) if index not in late) - min(waits)
        for _, waits, _ in recent
    )
    lost = sum(gains) / sum(step.seconds for step in recent)
    return _verdict(Basis.ARRIVALS, ranks, late, lost) if lost >= 0.85 * threshold else None


def _is_no_chance(values: Sequence[float]) -> bool:
    mean = fmean(values)
    return mean >= _SURE * math.sqrt(fmean((v - mean) ** 2 for v in values) / len(values))


def _moving(steps: Sequence[Step], ranks: Sequence[RankPace], ease: float) -> Straggler | None:
    if len(steps) < _LEAST_STEPS_TO_MOVE:
        return None
    shares = [_moving_loss(part) for part in (steps, *thirds(steps))]
    spikes, scatter = shares[0]
    costly = spikes >= _SPIKES * ease or scatter >= _SCATTER * ease
    lasting = all(part >= COSTLY * ease for _, part in shares[1:])
    return Straggler(Basis.ARRIVALS, (), scatter, ranks) if costly and lasting else None


def _moving_loss(steps: Sequence[Step]) -> tuple[float, float]:
    """The share of time lost to lateness that moves among the ranks, measured in two ways.

    The first compares each step's latest rank with the next latest, and the second with the median.
    No rank counts for more than twice as much as the next, so that rank 0's checkpoints alone don't
    make up the loss.
    """
    spikes: Counter[int] = Counter()
    scatter: Counter[int] = Counter()
    for _, waits, _ in steps:
        least, second, *_ = ordered = sorted(waits)
        spikes[waits.index(least)] += round((second - least) * 1e6)
        scatter[waits.index(least)] += round((median_high(ordered) - least) * 1e6)

    def share(by_rank: Counter[int]) -> float:
        most, second, *rest = (*sorted(by_rank.values(), reverse=True), 0)
        return (min(most, 2 * second) + second + sum(rest)) / 1e6 / sum(s.seconds for s in steps)

    return share(spikes), share(scatter)


def _verdict(basis: Basis, ranks: Sequence[RankPace], late: set[int], lost: float) -> Straggler:
    culprits = sorted((ranks[index] for index in late), key=lambda rank: rank.waiting_share or 0)
    others = [rank for index, rank in enumerate(ranks) if index not in late]
    return Straggler(basis, culprits, min(1.0, lost), others)


def _by_shares(
    basis: Basis,
    ranks: Sequence[RankPace],
    shares: Sequence[Sequence[float]],
    least: Callable[[int], float],
) -> Straggler | None:
    """Compares the share of its time that each rank waits, in each third of the window.

    Unlike arrival times, shares can be compared across hosts.
    """
    if len(ranks) < 2:
        return None
    typical = [median_high(part) for part in zip(*shares, strict=True)]
    gaps = [[a - b for a, b in zip(typical, own, strict=True)] for own in shares]
    late = {i for i, gap in enumerate(gaps) if fmean(gap) >= least(i) and min(gap) >= COSTLY / 2}
    if not late:
        return None
    rest = median(fmean(own) for index, own in enumerate(shares) if index not in late)
    return _verdict(basis, ranks, late, rest - min(fmean(shares[index]) for index in late))


def by_samples(ranks: Sequence[RankPace]) -> Straggler | None:
    """Finds a straggler from sampled stacks.

    This covers waits that leave no recorder entry, and waits for a rank on another host.
    """
    sampled = [(rank, rank.profile) for rank in ranks if rank.profile and rank.profile.samples]
    shares = [profile.waiting for _, profile in sampled]
    typical = median_high(map(fmean, shares)) if shares else 0.0

    def least(index: int) -> float:
        variance = sum(share * (1 - share) for share in (typical, fmean(shares[index])))
        return max(COSTLY, _SURE * math.sqrt(variance / sampled[index][1].samples))

    verdict = _by_shares(Basis.SAMPLES, [rank for rank, _ in sampled], shares, least)
    if verdict is None or verdict.culprits[0].lead_share is None:
        return verdict
    # If the samples agree with the loss that arrival times give when every call is taken to block,
    # use the figure from the arrival times, which is more precise.
    exact = max(rank.lead_share or 0.0 for rank in verdict.others) - verdict.culprits[0].lead_share
    if abs(exact - verdict.lost_share) < 0.35 * exact < 0.35:
        verdict = replace(verdict, lost_share=exact)
    return None if _is_sporadic(verdict) else verdict


def late_shares(steps: Sequence[Step], index: int) -> tuple[float, float] | None:
    if len(steps) < LEAST_STEPS:
        return None
    late = leads([Step(step.seconds, step.leads) for step in steps], index)
    seconds = [step.seconds for step in steps]
    return round(median(late) / median(seconds), 3), round(sum(late) / sum(seconds), 3)


def _is_sporadic(verdict: Straggler) -> bool:
    """Whether a few long steps make up the lateness.

    Arrival times can tell a checkpoint from a loss in every step, and samples can't.
    """
    if (shares := verdict.culprits[0].late_shares) is None:
        return False
    typical, overall = shares
    return typical < verdict.lost_share / 2 and overall > typical + verdict.lost_share / 4


def by_timings(ranks: Sequence[RankPace]) -> Straggler | None:
    """Judges by NCCL's timings.

    The slowest GPU spends least time in collectives, as the others wait there for it.
    """
    timed = [rank for rank in ranks if len(rank.in_collectives) == THIRDS]
    return _by_shares(Basis.TIMINGS, timed, [r.in_collectives for r in timed], lambda _: COSTLY)


def by_clocks(ranks: Sequence[RankPace]) -> Straggler | None:
    """Judges by the GPUs' clocks.

    The loss is an upper bound, as some work is limited by memory speed and not by the clock.
    """
    busy = [rank for rank in ranks if len(rank.clocks) == THIRDS]
    if len(busy) < 2 or len({rank.gpu_model for rank in busy}) > 1:
        return None
    typical = median_high(fmean(rank.clocks) for rank in busy)
    shares = [[clock / typical for clock in rank.clocks] for rank in busy]
    return _by_shares(Basis.CLOCKS, busy, shares, lambda _: 1 - _SLOW_CLOCK)
