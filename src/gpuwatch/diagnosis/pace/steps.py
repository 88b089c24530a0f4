"""Finds the repeating pattern in a rank's calls."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple

from gpuwatch.model.pace import Beat

_LEAST_STEPS = 4
_REGULAR = 0.7  # at least this share of the steps must have the same number of calls
# Calls with less than this share of the data are ignored, as they only log, agree on a flag or
# save.
_MINOR = 0.02
_UNEVEN = 2.5  # the highest ratio of upper to lower quartile at which step times count as even
# A gap between calls is a pause if it is over this many times the median gap. Pauses mark the steps
# only if they make up this share of all the time.
_PAUSE, _MOSTLY_PAUSES = 5, 0.75


class Steps(NamedTuple):
    starts: Sequence[float]
    pattern: Hashable  # changes when the job goes into another phase
    even: bool = True

    def seconds(self) -> float:
        last = 24 if self.even else _LEAST_STEPS
        return statistics.median(b - a for a, b in pairwise(self.starts[-last - 1 :]))


def find_steps(
    times: Sequence[float], beats: Sequence[Beat], *, had_steps: bool = False
) -> Steps | None:
    """Splits a rank's calls into steps. None if they have no regular pattern.

    A step begins at the rarest pair of calls that recurs regularly. With gradient accumulation that
    is the optimiser's step, and not a microbatch. Steps must be about as long as each other, unless
    the job `had_steps` and so has only changed its pace.
    """
    counts = Counter(beats)
    data = {beat: n * beat.elements for beat, n in counts.items()}
    by_operation: Counter[Hashable] = Counter()
    for beat, elements in data.items():
        by_operation[beat.group, beat.name] += elements
    least = _MINOR * sum(data.values())
    exact = {beat: number for number, beat in enumerate(counts) if data[beat] >= least}
    # Tensor sizes can vary with the batch, so the second attempt ignores them.
    coarse = {b: hash((b.group, b.name)) for b in counts if by_operation[b.group, b.name] >= least}
    for tokens in (exact, coarse):
        kept = [(at, tokens[beat]) for at, beat in zip(times, beats, strict=True) if beat in tokens]
        covers = sum(data[beat] for beat in tokens) >= sum(data.values()) / 2
        if covers and (starts := _starts(kept)) and ((even := _is_even(starts)) or had_steps):
            calls = round(len(kept) / len(starts))
            return Steps(
                starts, (calls.bit_length(), frozenset(beat.group for beat in tokens)), even
            )
    return None


def _starts(calls: Sequence[tuple[float, int]]) -> list[float]:
    places = defaultdict(list)
    for index, pair in enumerate(pairwise(token for _, token in calls), 1):
        places[pair].append(index)
    if len(places) == 1:
        return _bursts([at for at, _ in calls])
    regular = (found for found in places.values() if _is_regular(found, len(calls)))
    # Among equally rare pairs, the one after the longest pause is where a step really begins.
    best = max(
        regular,
        key=lambda found: (
            statistics.mode(b - a for a, b in pairwise(found)),
            calls[found[-1]][0] - calls[found[-1] - 1][0],
        ),
        default=[],
    )
    return [calls[index][0] for index in best]


def _is_regular(places: Sequence[int], total: int) -> bool:
    if len(places) <= _LEAST_STEPS:
        return False
    ((length, votes),) = Counter(b - a for a, b in pairwise(places)).most_common(1)
    goes_on = total - places[-1] <= 2 * length
    return (
        goes_on
        and votes >= _REGULAR * (len(places) - 1)
        and 2 * votes * length >= places[-1] - places[0]
    )


def _bursts(times: Sequence[float]) -> list[float]:
    """Finds steps where every call is alike, so that only a pause can show where one step ends."""
    if len(times) <= _LEAST_STEPS:
        return []
    gaps = [b - a for a, b in pairwise(times)]
    pause = max(_PAUSE * statistics.median_low(gaps), statistics.fmean(gaps))
    places = [index for index, gap in enumerate(gaps, 1) if gap > pause]
    paused = sum(gaps[index - 1] for index in places) >= _MOSTLY_PAUSES * sum(gaps)
    if paused and _is_regular(places, len(times)):
        return [times[index] for index in places]
    return list(times)


def _is_even(starts: Sequence[float]) -> bool:
    low, _, high = statistics.quantiles([b - a for a, b in pairwise(starts)], n=4)
    return low > 0 and high <= _UNEVEN * low
