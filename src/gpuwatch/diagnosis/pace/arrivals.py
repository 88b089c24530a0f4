"""How long each rank waits for the others in each step, from their arrival times at collectives.

The ranks are all on one host, so their times come from the same clock.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, pairwise
from typing import NamedTuple

from gpuwatch.model.pace import Arrivals, Beat


class Step(NamedTuple):
    seconds: float
    waits: Sequence[float]  # of each rank
    leads: Sequence[float] = ()  # what the waits would be if every call blocked its host


def since(runs: Sequence[Arrivals], start: float) -> Arrivals:
    """Joins the runs of calls into one, leaving out the calls before `start`."""
    first = max(0, bisect_left(runs, start, key=lambda run: run.times[0]) - 1)
    times = list(chain.from_iterable(run.times for run in runs[first:]))
    seqs = list(chain.from_iterable(run.seqs for run in runs[first:]))
    beats: list[Beat] = list(chain.from_iterable(run.beats for run in runs[first:]))
    cut = bisect_left(times, start)
    return Arrivals(times[cut:], seqs[cut:], beats[cut:])


def waits_by_step(ranks: Sequence[Arrivals], starts: Sequence[float]) -> list[Step]:
    """How long each rank waited in each step.

    If a rank is late only because it waited in another group, that time counts as waiting.
    """
    calls: dict[tuple[str, int], dict[int, int]] = defaultdict(dict)
    blocking = set()
    for index, (times, seqs, beats) in enumerate(ranks):
        for at, seq, (group, _, _, transfer, blocks) in zip(times, seqs, beats, strict=True):
            if not transfer:
                # The end of a batch repeats the last sequence number, so keep the first arrival.
                calls[group, seq].setdefault(index, at)
                if blocks:
                    blocking.add((group, seq))
    size = len(ranks)
    blocked = [[0.0] * size for _ in starts]
    leads = [[0.0] * size for _ in starts]
    spreads: list[dict[str, _Spread]] = [defaultdict(lambda: _Spread(size)) for _ in starts]
    for key, came in calls.items():
        first, last = min(came.values()), max(came.values())
        if not 0 <= (step := bisect_right(starts, last) - 1) < len(starts) - 1:
            continue
        totals = blocked[step] if key in blocking else leads[step]
        for index, at in came.items():
            totals[index] += last - at
        # The first rank's calls mark the steps. If it came late to the call that begins a step, and
        # the wait does not fit in that step, the wait belongs to the long step before.
        if step and last == starts[step] and last - first >= starts[step + 1] - starts[step]:
            step -= 1
        # A rank whose CPU is more than a step ahead of another's has not been waiting for it.
        if key not in blocking and last - first < starts[step + 1] - starts[step]:
            spreads[step][key[0]].add(came, first, last)
    return [
        Step(
            (end - start) / 1e9,
            [
                min(end - start, a + b) / 1e9
                for a, b in zip(sure, _unblocked(spread, size), strict=True)
            ],
            [(a + b) / 1e9 for a, b in zip(sure, lead, strict=True)],
        )
        for (start, end), sure, lead, spread in zip(
            pairwise(starts), blocked, leads, spreads, strict=False
        )
    ]


class _Spread:
    """In one step and group, each rank's largest gaps from the first and the last arrival."""

    def __init__(self, size: int) -> None:
        self.behind, self.ahead = [0] * size, [0] * size

    def add(self, came: dict[int, int], first: int, last: int) -> None:
        behind, ahead = self.behind, self.ahead
        for index, at in came.items():
            if at - first > behind[index]:
                behind[index] = at - first
            if last - at > ahead[index]:
                ahead[index] = last - at


def _unblocked(spreads: dict[str, _Spread], size: int) -> list[int]:
    """Each rank's wait in one step, from the calls that do not block the CPU.

    Such a call passes a rank's lateness on to the next call, so a step pays for it only once.
    """
    late = [0] * size
    for spread in spreads.values():
        others = [other.ahead for other in spreads.values() if other is not spread]
        for index, behind in enumerate(spread.behind):
            excused = max((ahead[index] for ahead in others), default=0)
            late[index] = max(late[index], behind - excused)
    return [max(late) - own for own in late]
