"""Leaks, and the growth that is none."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.driver import GIB

from gpuwatch.diagnosis.machine.trend import Trend

MIB = 1 << 20
WINDOW = 120


def first_alarm(shape, seed, noise=8 * MIB, seconds=7200):
    """When a series is first called a leak, what is said then, and whether that ever stops."""
    source, trend, alarms = random.Random(seed), Trend(WINDOW, 0), []
    for now in range(0, seconds, 3):
        value = int(10 * GIB + shape(now) + source.gauss(0, noise))
        growth = trend.update(now, value, 80 * GIB - value)
        growth = growth if growth and growth.steady and not growth.brief else None
        if growth or alarms:
            alarms.append((now, growth))
    return (*alarms[0], any(growth is None for _, growth in alarms)) if alarms else None


def allocator(source):
    """A few large steps, ever rarer, as longer batches turn up."""
    steps = [(source.expovariate(1 / 600), source.uniform(0.2, 2) * GIB) for _ in range(6)]
    return lambda t: sum(size for at, size in steps if at <= t)


HEALTHY = {
    "flat": lambda s: lambda t: 0,
    "loading": lambda s: (lambda end: lambda t: 40 * GIB * min(t / end, 1))(s.uniform(10, 140)),
    "warm-up": lambda s: (lambda tau: lambda t: 20 * GIB * (1 - math.exp(-t / tau)))(
        s.uniform(5, 200)
    ),
    "allocator": allocator,
    "sawtooth": lambda s: (lambda period: lambda t: 8 * GIB * (t % period) / period)(
        s.uniform(2, 100)
    ),
    "shrinking": lambda s: lambda t: -t * MIB / 10,
}


@settings(max_examples=25)
@given(seed=st.integers())
@pytest.mark.parametrize("shape", HEALTHY)
def test_healthy_shapes_are_no_leak(shape, seed):
    assert first_alarm(HEALTHY[shape](random.Random(seed)), seed) is None


@settings(max_examples=25)
@given(
    seed=st.integers(),
    rate=st.sampled_from([0.6, 3, 12]),
    extra=st.sampled_from(["none", "steps", "sawtooth"]),
)
def test_a_leak_is_found_with_its_rate_and_does_not_flap(seed, rate, extra):
    def shape(t):
        leaked = rate * MIB * t
        return {
            "none": leaked,
            "steps": leaked // (20 * MIB) * 20 * MIB,
            "sawtooth": leaked + t % 6 * 90 * MIB,
        }[extra]

    at, growth, flapped = first_alarm(shape, seed, seconds=4000)
    assert growth.rate == pytest.approx(rate * MIB, rel=0.25) and not flapped
    assert growth.seconds_left == pytest.approx(
        (70 * GIB - rate * MIB * at) / (rate * MIB), rel=0.35
    )
    assert rate < 12 or at < 2 * WINDOW


@settings(max_examples=25)
@given(seed=st.integers())
def test_a_fast_leak_keeps_its_rate_when_a_low_point_is_missed(seed):
    source, trend, rates = random.Random(seed), Trend(WINDOW, 0), []
    missed = source.randrange(24, 60)
    for now in range(80):
        value = 60 * MIB * now + GIB * (0 <= now - missed < 2)
        growth = trend.update(now, value, 8 * GIB - value)
        if now > 20:
            rates.append(growth.steady and growth.rate)
    assert rates == pytest.approx([60 * MIB] * len(rates), rel=0.1)
