"""Failure rates with exact (Clopper-Pearson) 95% intervals."""

import functools
import math

from gpuwatch.model.runs import Rate


def _at_most(failures: int, trials: int, chance: float) -> float:
    log_ways = math.lgamma(trials + 1)
    return math.fsum(
        math.exp(
            log_ways
            - math.lgamma(k + 1)
            - math.lgamma(trials - k + 1)
            + k * math.log(chance)
            + (trials - k) * math.log1p(-chance)
        )
        for k in range(failures + 1)
    )


def _upper_bound(failures: int, trials: int, tail: float) -> float:
    if failures == trials:
        return 1.0
    low, high = 0.0, 1.0
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if _at_most(failures, trials, middle) > tail else (low, middle)
    return high


def _percent(fraction: float) -> str:
    return f"{100 * fraction:.0f}%" if fraction >= 0.02 else f"{100 * fraction:.2g}%"


@functools.lru_cache(256)
def rate(failures: int, trials: int) -> Rate:
    # With no failures, or no passes, the interval is one-sided, so that side gets the whole 5%.
    tail = 0.05 if failures in (0, trials) else 0.025
    if trials > 2000 and 100 < failures < trials - 100:  # the normal approximation is close here
        spread = 1.96 * math.sqrt(failures * (trials - failures) / trials) / trials
        low, high = failures / trials - spread, failures / trials + spread
    elif 2 * failures > trials:
        passes = rate(trials - failures, trials)
        low, high = 1 - passes.high, 1 - passes.low
    else:
        low = _upper_bound(failures - 1, trials, 1 - tail) if failures else 0.0
        high = _upper_bound(failures, trials, tail)
    if failures == 0:
        text = f"below {_percent(high)}"
    elif failures == trials:
        text = f"above {_percent(low)}"
    else:
        text = f"{_percent(failures / trials)} ({_percent(low)} to {_percent(high)})"
    return Rate(failures / trials, low, high, f"{failures} in {trials}: {text}")
