"""Steps and stragglers in simulated jobs, whose losses are known exactly."""

import random
from array import array
from collections import Counter, defaultdict

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from support.states import job, rank

from gpuwatch.diagnosis.pace import causes
from gpuwatch.diagnosis.pace.history import PaceHistory
from gpuwatch.diagnosis.pace.steps import find_steps
from gpuwatch.diagnosis.wording.stragglers import straggler_finding
from gpuwatch.model.pace import Arrivals, Beat, Doing, Pace, Place, Profile, RankPace, Slowdown
from gpuwatch.model.stacks import Frame

GRADIENTS, ACTIVATIONS = Beat("0", 15, 8192, blocks=True), Beat("0", 15, 2048, blocks=True)


def simulate(size, work, program, steps=80):
    """`program` has, for each call, the work before it as a share, and each rank's beat."""
    clocks, calls, seqs = [0.0] * size, [[] for _ in range(size)], Counter()
    for step in range(steps):
        seconds, finished = [work(n, step) for n in range(size)], [0.0] * size
        for share, beat_of in program:
            groups = defaultdict(list)
            for n in range(size):
                clocks[n] += share * seconds[n] + 1e-4
                groups[beat_of(n)].append(n)
            for beat, members in groups.items():
                seqs[beat.group] += 1
                last = max(clocks[n] for n in members)
                for n in members:
                    calls[n].append((round(clocks[n] * 1e9), seqs[beat.group], beat))
                    clocks[n] = last if beat.blocks else clocks[n]
                    finished[n] = last
        clocks = [max(finished)] * size
    runs = [
        Arrivals(array("q", t), array("q", s), b)
        for t, s, b in (zip(*c, strict=True) for c in calls)
    ]
    return job([rank(n, arrivals=(run,)) for n, run in enumerate(runs)]), clocks[0] / steps


def pairs(blocks):
    return [
        (1, lambda n: Beat(f"tp{n // 2}", 15, 2048, blocks=blocks)),
        (0, lambda n: Beat(f"dp{n % 2}", 15, 8192, blocks=blocks)),
    ]


PROGRAMS = {
    "plain": [(1, lambda _: GRADIENTS)],
    "buckets": [
        (share, lambda _, n=n: Beat("0", 15, 1000 + n)) for n, share in enumerate((0.6, 0.2, 0.2))
    ],
    "accumulation": [*[(0.25, lambda _: ACTIVATIONS)] * 4, (0, lambda _: GRADIENTS)],
    "subgroups": pairs(blocks=True),
    "subgroups on GPUs": pairs(blocks=False),
}


def watched(state):
    history = PaceHistory()
    history.update(state, 100, 10)
    history.take({}, history.suspects, 100)
    history.update(state, 120, 10)
    return history


@pytest.mark.parametrize("late", [0, 1])
def test_a_rank_that_is_late_in_every_other_step_is_named_whichever_it_is(late):
    def work(number, step):
        return 0.04 + 0.15 * (number == late and step % 2)

    state, _ = simulate(2, work, [(1, lambda _: Beat("0", 15, 8192))], steps=200)
    assert [each.rank for each in watched(state).straggler.culprits] == [late]


@settings(max_examples=40)
@given(st.sampled_from(sorted(PROGRAMS)), st.sampled_from([4, 8]), st.floats(0.03, 0.2), st.data())
def test_the_root_is_named_with_its_cost(name, size, late, data):
    slow = data.draw(st.integers(0, size - 1))
    state, step = simulate(size, lambda n, _: 0.25 + late * (n == slow), PROGRAMS[name])
    history = watched(state)
    assert [culprit.rank for culprit in history.straggler.culprits] == [slow]
    assert history.straggler.lost_share == pytest.approx(late / step, abs=0.02)
    assert history.pace.step_seconds == pytest.approx(step, rel=0.02)


@settings(max_examples=60)
@given(st.sampled_from(sorted(PROGRAMS)), st.sampled_from([2, 4, 8]), st.integers(0, 999))
def test_jitter_logging_and_checkpoints_are_no_straggler(name, size, seed):
    chance = random.Random(seed)

    def work(n, step):
        chores = 0.005 + 0.1 * (step % 10 == 0) + 3 * (step % 25 == 0)
        return 0.25 * chance.uniform(0.8, 1.2) + chores * (n == 0)

    assert watched(simulate(size, work, PROGRAMS[name])[0]).straggler is None


def test_lateness_that_moves_blames_nobody():
    state, step = simulate(
        4, lambda n, s: 0.2 + 0.1 * (n == random.Random(s).randrange(4)), PROGRAMS["plain"]
    )
    history = watched(state)
    finding = straggler_finding(history.straggler, state, history.pace, 0.3)
    assert (finding.culprits, finding.severity) == ((), "warning")
    assert finding.lost_share == pytest.approx(0.1 / step, abs=0.02)
    assert "a different rank each step" in finding.summary


def test_a_job_that_has_become_slower_says_what_it_was():
    history = PaceHistory()
    for number, seconds in enumerate([0.2] * 3 + [0.3] * 3):
        history.update(simulate(2, lambda *_, s=seconds: s, PROGRAMS["plain"])[0], 10 * number, 10)
    assert (history.pace.step_seconds, history.pace.usual_step_seconds) == (0.3001, 0.2001)


def calls_of(step):
    """`step` gives the pauses and beats of one, from its number."""
    times, beats = [0.0], []
    for pause, beat in (call for number in range(40) for call in step(number)):
        times.append(times[-1] + pause)
        beats.append(beat)
    return times[1:], beats


GATHER, SCATTER, SCALAR = Beat("0", 21, 9000), Beat("0", 25, 9000), Beat("0", 15, 1)


@pytest.mark.parametrize(
    ("step", "seconds"),
    [
        (
            lambda _: (
                [(0.05, GATHER)] * 4 + [(0.05, GATHER), (0.05, SCATTER)] * 3 + [(0.5, SCATTER)]
            ),
            1,
        ),
        (lambda n: [(1, GRADIENTS), *[(0, SCALAR)] * (n % 5 == 0)], 1),
        (lambda _: [(0.97, GRADIENTS), *[(0.01, GRADIENTS)] * 3], 1),
        (
            lambda n: [
                *[(0.25, Beat("tp", 15, 5000 + 7 * n + i)) for i in range(4)],
                (0, GRADIENTS),
            ],
            1,
        ),
        (lambda n: [(random.Random(n).expovariate(1), GRADIENTS)], None),
    ],
    ids=["fsdp", "logging", "one call in bursts", "sizes that follow the batch", "requests"],
)
def test_steps(step, seconds):
    found = find_steps(*calls_of(step))
    assert (found and found.seconds()) == pytest.approx(seconds)


MAIN, HELPER = Frame("main", "train.py", 9), Frame("pause", "train.py", 2)
AUGMENT = Frame("augment", "data.py", 41)
WORK, WAIT = Place((HELPER, MAIN), Doing.CODE, 168), Place((MAIN,), Doing.PEER_WAIT, 72)


def sampled(number, last, **more):
    waiting = 0.3 * (last.doing in (Doing.PEER_WAIT, Doing.GPU_WAIT))
    return RankPace(number, number, profile=Profile(240, (WORK, last), (waiting,) * 3, **more))


@pytest.mark.parametrize(
    ("doing", "counters", "slowdown"),
    [
        (Doing.CODE, {}, None),
        (Doing.LOADER, {}, Slowdown.LOADER),
        (Doing.CODE, {"in_disk_wait": 0.3}, Slowdown.DISK),
        (Doing.CODE, {"queued": 0.3}, Slowdown.CORES),
        (Doing.CODE, {"queued": 0.3, "throttled": 0.3}, Slowdown.QUOTA),
    ],
)
def test_the_line_is_the_caller_that_only_the_late_rank_has(doing, counters, slowdown):
    late = sampled(1, Place((HELPER, AUGMENT, MAIN), doing, 72), **counters)
    verdict = causes.judge(None, [sampled(0, WAIT), late, sampled(2, WAIT)], hidden_waits=True)
    assert (verdict.culprits, verdict.excess.frame, verdict.slowdown) == ([late], AUGMENT, slowdown)


@pytest.mark.parametrize(("every", "named"), [(1, True), (20, False)])
def test_samples_do_not_make_a_straggler_of_frequent_checkpoints(every, named):
    def work(n, step):
        return 0.25 + 0.1 * every * (n == 0 and step % every == 0)

    state, _ = simulate(4, work, PROGRAMS["subgroups on GPUs"])
    last = [Place((HELPER, AUGMENT, MAIN), Doing.CODE, 72), WAIT, WAIT, WAIT]
    history = PaceHistory()
    history.take({100 + n: sampled(n, last[n]).profile for n in range(4)}, frozenset(), 90)
    history.update(state, 100, 10)
    assert (history.straggler is not None) == named
    stored = msgspec.json.decode(msgspec.json.encode(history.pace), type=Pace)  # as in a snapshot
    assert (causes.judge(None, stored.ranks, hidden_waits=True) is not None) == named


def test_a_host_that_is_late_while_its_gpu_is_busy_costs_nothing():
    late = replace(sampled(1, Place((AUGMENT,), Doing.CODE, 72)), gpu_busy=0.99)
    assert causes.judge(None, [sampled(0, WAIT), late], hidden_waits=False) is None


@pytest.mark.parametrize(("clock", "named"), [(1200, True), (1900, False)])
def test_a_slow_gpu_shows_in_its_clock(clock, named):
    ranks = [RankPace(n, n, gpu=n, clocks=(clock if n == 2 else 1980,) * 3) for n in range(4)]
    verdict = causes.judge(None, ranks, hidden_waits=False)
    assert bool(verdict) == named
    if named:
        finding = straggler_finding(verdict, job([rank(0)], 4), Pace(), 1)
        assert "loses up to 39% of its time waiting for rank 2" in finding.summary
        assert "GPU 2 runs at 1200 MHz, and the others at 1980" in finding.advice


@pytest.mark.parametrize("slow_steps", [4, 8, 20, 60])
def test_steps_are_still_timed_after_a_tenfold_slowdown(slow_steps):
    def after(steps):
        return simulate(2, lambda _, step: 0.2 if step < 200 else 2, PROGRAMS["buckets"], steps)[0]

    history = watched(after(200))
    history.update(after(200 + slow_steps), 120 + 2 * slow_steps, 10)
    assert history.pace.step_seconds > (1.9 if slow_steps > 4 else 0)


def test_old_samples_do_not_keep_a_rank_blamed_once_the_ranks_are_even():
    def profile(waiting, doing):
        place = Place((Frame("load", "/job/train.py", 5),), doing, 200)
        return Profile(240, (place,), (waiting,) * 3, 0.0, 0.0, 0.0)

    def after(steps):
        return simulate(
            2, lambda n, step: 0.2 + 0.2 * (n == 1 or step >= 80), PROGRAMS["plain"], steps
        )[0]

    history = PaceHistory()
    history.update(after(80), 100, 10)
    history.take(
        {100: profile(0.5, Doing.PEER_WAIT), 101: profile(0.0, Doing.LOADER)}, history.suspects, 100
    )
    history.update(after(80), 120, 10)
    assert [each.rank for each in history.straggler.culprits] == [1]
    history.update(after(160), 150, 10)
    assert history.straggler is None
