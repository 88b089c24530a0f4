"""Ranks that died of waiting, or of a mismatch."""

from signal import SIGABRT, SIGTERM

import pytest
from support.deaths import dead, gist, logged, traceback, watched
from support.states import entry, rank

GLOO = "RuntimeError: [gloo/unbound_buffer.cc:78] Timed out waiting 3000ms for recv operation"
TOO_MUCH = (
    "terminate called after throwing an instance of 'gloo::EnforceNotMet'\n"
    "  what():  [enforce fail at pair.cc:456] op.preamble.length <= op.nbytes. 4096 vs 2048\n"
)


def waited(backend="gloo", **more):
    """gloo retires a call that times out, and NCCL does not."""
    timed = {"backend": backend, "timeout": 3.0, **more}
    return [entry(0, 1, **timed), entry(1, 2, done=backend == "gloo", **timed)]


@pytest.mark.parametrize(("backend", "code"), [("gloo", 1), ("nccl", -SIGABRT)])
@pytest.mark.parametrize("stderr", [None, traceback("RuntimeError: in words nobody knows", 0)])
def test_the_first_to_fail_was_only_waiting(backend, code, stderr):
    calls = waited(backend)
    ranks = [
        dead(0, code, 3.1, calls),
        dead(1, -SIGTERM, 3.2, calls),
        dead(2, -SIGTERM, 3.2, calls[:1]),
    ]
    (finding,) = watched(ranks, stderr)
    assert gist([finding]) == [("collective_timeout", [2])]
    assert (finding.first_failed_rank, finding.culprits[0].frame.function) == (0, "load")


def test_an_exit_long_after_a_call_that_all_made_is_no_timeout():
    assert gist(watched([dead(0, 1, 4, waited()), rank(1, waited())])) == [("exception", [0])]


def test_a_timeout_is_followed_through_other_groups():
    groups = {"a": (0, 1), "b": (1, 2)}
    first = dead(
        0, -SIGABRT, 3.1, [entry(0, 1, group="a", backend="nccl", done=False, timeout=3.0)]
    )
    second = rank(1, [entry(0, 1, group="b", backend="nccl", done=False)], groups=groups)
    assert gist(watched([first, second, rank(2)])) == [("collective_timeout", [2])]


def test_the_exception_of_the_rank_that_never_came_is_the_cause():
    stderr = traceback("ValueError: bad batch", 1) + traceback(GLOO, 0)
    ranks = [dead(0, 1, 3.1, waited()), rank(1, waited()[:1])]
    assert gist(watched(ranks, stderr)) == gist(logged(stderr)) == [("exception", [1])]


def test_with_no_recorder_the_only_silent_rank_is_the_late_one():
    ranks = [dead(0, 1, calls=[]), dead(1, 1, calls=[]), rank(2)]
    stderr = traceback(GLOO, 0) + traceback(GLOO, 1)
    assert gist(watched(ranks, stderr)) == [("collective_timeout", [2])]
    assert gist(watched(ranks, traceback(GLOO, 0))) == [("collective_timeout", [])]


@pytest.mark.parametrize(("peers", "blamed"), [((0, 2), [1]), ((0,), [])])
def test_the_rank_that_gloo_aborts_is_the_odd_one_only_against_a_majority(peers, blamed):
    two = [entry(0, 1), entry(1, 2, done=False)]
    ranks = [rank(number, two, activity=()) for number in peers]
    found = watched([*ranks, dead(1, -SIGABRT)], TOO_MUCH)
    assert gist(found) == [("collective_mismatch", blamed)]


def test_a_mismatch_in_the_recorders_explains_the_abort():
    ranks = [
        dead(
            n,
            -SIGABRT if n == 1 else 1,
            1 + abs(n - 1) / 10,
            [entry(0, 1, size=4 if n == 1 else 8)],
        )
        for n in range(3)
    ]
    (finding,) = watched(ranks)
    assert (gist([finding]), finding.signal) == ([("collective_mismatch", [1])], "SIGABRT")


def expired(*ranks):
    work = "WorkNCCL(SeqNum=70, OpType=ALLREDUCE, Timeout(ms)=1000) ran for 1001 milliseconds"
    said = "Watchdog caught collective operation timeout"
    return "".join(f"[rank{n}]:[Rank {n}] {said}: {work} before timing out.\n" for n in ranks)


@pytest.mark.parametrize(("enqueued", "blamed"), [(72, []), (69, [2])])
def test_a_rank_whose_counter_has_got_as_far_is_not_late(enqueued, blamed):
    counters = f"last enqueued NCCL work: {enqueued}, last completed NCCL work: 69."
    log = expired(0, 1, 3) + f"[rank2]:[PG 1 Rank 2] Received a dump signal, {counters}\n"
    assert gist(logged(log)) == [("collective_timeout", blamed)]


@pytest.mark.parametrize("heard", [(0, 2, 3), (37, 38, 40), (8, 9, 10, 11, 12, 14, 15)])
def test_a_gap_in_the_ranks_of_an_excerpt_blames_nobody(heard):
    assert gist(logged(expired(*heard))) == [("collective_timeout", [])]


def test_but_it_does_in_a_log_that_gives_the_size_of_its_job():
    assert gist(logged(f"world size 4\n{expired(0, 2, 3)}")) == [("collective_timeout", [1])]
