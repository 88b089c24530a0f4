"""Which of a distributed job's deaths is the cause, for a watch and for a log."""

import itertools
from signal import SIGABRT, SIGINT, SIGKILL, SIGSEGV, SIGTERM

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from support.deaths import LOST_PEER, below, dead, gist, logged, native_stack, traceback, watched
from support.states import START, entry, rank, samples

from gpuwatch.model.jobs import Call, Death

ABORTED = "torch.distributed.DistBackendError: NCCL communicator was aborted on rank 0."


@pytest.mark.parametrize(
    ("code", "more", "kind"),
    [
        (-SIGSEGV, {}, "crash"),
        (-SIGKILL, {}, "killed"),
        (-SIGKILL, {"out_of_memory": True}, "host_oom"),
        (3, {}, "exception"),
    ],
)
@pytest.mark.parametrize("stderr", [None, traceback(LOST_PEER, 0) + traceback(LOST_PEER, 2)])
def test_the_first_to_die_is_the_cause(code, more, kind, stderr):
    ranks = [dead(0, 1, 1.2), dead(1, code, **more), dead(2, 1, 1.3)]
    assert gist(watched(ranks, stderr)) == [(kind, [1])]


def test_a_fault_comes_first_though_its_process_took_longer_to_leave():
    assert gist(watched([dead(0, 1), dead(1, -SIGSEGV, 2.5), dead(2, 1)])) == [("crash", [1])]


@given(st.permutations(range(4)), st.permutations(range(4)), st.integers(0, 3))
def test_the_rank_that_raised_is_named_whatever_the_order(exits, prints, culprit):
    errors = {n: "ValueError: bad batch" if n == culprit else LOST_PEER for n in prints}
    stderr = "".join(traceback(error, number) for number, error in errors.items())
    ranks = [dead(number, 1, 1 + exits[number] / 10) for number in range(4)]
    assert gist(watched(ranks, stderr)) == gist(logged(stderr)) == [("exception", [culprit])]


@pytest.mark.parametrize("ending", [-SIGSEGV, -SIGABRT, -SIGKILL, -SIGTERM])
def test_a_rank_that_raised_and_then_died_otherwise_is_reported_with_its_exception(ending):
    stderr = traceback("ValueError: bad batch", 1) + traceback(LOST_PEER, 0)
    assert gist(watched([dead(0, 1), dead(1, ending, 1.5)], stderr)) == [("exception", [1])]


def test_an_aborted_communicator_marks_a_victim_live_as_in_a_log():
    stderr = traceback(ABORTED, 0)
    live = watched([dead(0, 1), rank(1, [entry(0, 1)])], stderr)
    assert gist(live) == gist(logged(stderr)) == [("exception", [])]
    assert "Nothing was heard from rank 1" in live[0].advice


def test_an_exception_that_was_only_logged_does_not_hide_a_later_crash():
    stderr = traceback("KeyError: 'cache'")
    assert gist(watched([dead(0, 1, 1.2), dead(1, -SIGSEGV)], stderr)) == [("crash", [1])]


def test_ranks_that_crash_alike_are_one_finding():
    stack = native_stack("pack")
    ranks = [dead(0, -SIGSEGV, stack=stack), dead(1, -SIGSEGV, 1.1, stack=stack), dead(2, 1, 1.2)]
    assert gist(watched(ranks)) == [("crash", [0, 1])]


def test_a_childs_crash_belongs_to_its_rank():
    child = replace(below(7, -SIGSEGV, stack=native_stack("decode")), ancestors=(101,), rank=1)
    stderr = traceback("BrokenProcessPool: a process ended abruptly", 1)
    (finding,) = watched([dead(0, 1, 1.4), dead(1, 1, 1.2)], stderr, deaths=(child,))
    assert gist([finding]) == [("crash", [1])] and "a child of rank 1 (pid 7)" in finding.summary


@pytest.mark.parametrize(
    ("codes", "more"),
    [
        ((0, 0, 0), {}),
        ((-SIGINT, 1, 1), {}),
        ((130, 130, 130), {}),
        ((-SIGTERM, -SIGTERM, -SIGTERM), {}),
        ((-SIGKILL, -SIGKILL, -SIGKILL), {}),
        ((-SIGKILL, 1, 1), {"cancelled": True}),
    ],
)
def test_a_job_that_ends_or_is_ended_on_purpose_is_quiet(codes, more):
    assert watched([dead(n, code, 1 + n / 10) for n, code in enumerate(codes)], **more) == []


def test_one_rank_that_is_terminated_fails_the_others():
    assert gist(watched([dead(0, 1, 1.2), dead(1, -SIGTERM), dead(2, 1, 1.2)])) == [("killed", [1])]


def test_nobody_here_is_blamed_for_a_plain_exit_if_ranks_are_elsewhere():
    (finding,) = watched([dead(0, 1), dead(1, 1, 1.1)], world_size=4)
    assert finding.culprits == () and "not seen on this host (2-3)" in finding.advice


def test_a_shared_log_names_a_rank_on_another_host():
    stderr = traceback("ValueError: bad batch", 3) + traceback(LOST_PEER, 0)
    assert gist(watched([dead(0, 1), dead(1, 1)], stderr, world_size=4)) == [("exception", [3])]


def test_the_rank_that_never_made_the_call_quit_though_it_exited_last():
    two = [entry(0, 1), entry(1, 2, at=START + 0.5)]
    quitter = dead(1, 1, 1.5, collectives=(entry(0, 1),))
    assert gist(watched([dead(0, 1, calls=two), quitter, dead(2, 1, calls=two)])) == [
        ("exception", [1])
    ]


@pytest.mark.parametrize(
    ("stderr", "expected"),
    [(traceback(LOST_PEER, 0), ("stalled_rank", [1])), (None, ("exception", []))],
)
def test_a_rank_that_left_early_is_blamed_only_on_proof(stderr, expected):
    ranks = [dead(0, 1, 1.2, calls=[entry(0, 1), entry(1, 2, at=START + 0.5)]), dead(1, 0)]
    assert gist(watched(ranks, stderr)) == [expected]


def test_an_exit_that_the_kernel_hid_counts_only_if_a_peer_is_left_waiting():
    waiting = rank(0, [entry(0, 1)], call=Call("collective", "all_reduce"), activity=samples(2))
    assert gist(watched([waiting, dead(1, None)])) == [("killed", [1])]
    assert watched([dead(0, None), dead(1, None)]) == []


def test_no_verdict_comes_before_the_survivors_have_had_time_to_react():
    ranks = [rank(0, [entry(0, 1)]), dead(1, 1)]
    assert (watched(ranks, seconds=1.5), len(watched(ranks, seconds=2.5))) == ([], 1)


def test_different_bugs_have_different_keys_and_repeats_have_one():
    errors = (
        "ValueError: bad batch 17 in /tmp/a",
        "ValueError: bad batch 4 in /tmp/b",
        "ValueError: no tokenizer",
    )
    keys = [watched([dead(0, 1), dead(1, 1)], traceback(error, 1))[0].key for error in errors]
    assert [a == b for a, b in itertools.pairwise(keys)] == [True, False]


def test_an_engine_that_fails_is_blamed_and_not_the_workers_that_it_kills():
    engine = Death(70, START + 2, 1, missed=True)
    stderr = "".join(
        f"(EngineCore pid=70) {line}\n" for line in traceback("KeyError: 4").splitlines()
    )
    (found,) = watched([dead(n, -SIGKILL) for n in (0, 1)], stderr, deaths=(engine,))
    assert ([c.pid for c in found.culprits], "KeyError" in found.summary) == ([70], True)


@pytest.mark.parametrize(
    ("stderr", "expected"), [(traceback(LOST_PEER, 0), [("killed", [1])]), (None, [])]
)
def test_a_kill_is_no_cancellation_if_a_peer_lived_to_complain(stderr, expected):
    assert gist(watched([dead(0, 1, 2), dead(1, -SIGKILL)], stderr, cancelled=True)) == expected


def test_a_loader_worker_that_is_killed_in_the_middle_of_a_batch():
    fetching = '  File "/torch/multiprocessing/reductions.py", line 5, in rebuild_storage_fd'
    stderr = traceback(f"{fetching}\n[rank1]: ConnectionResetError: [Errno 104] reset", 1)
    worker = Death(300, START + 0.5, -SIGKILL, ancestors=(101,), traced=True)
    (found,) = watched(
        [dead(0, 1, 1.2), dead(1, 1)], stderr + traceback(LOST_PEER, 0), deaths=(worker,)
    )
    assert [(culprit.rank, culprit.pid) for culprit in found.culprits] == [(1, 300)]


@pytest.mark.parametrize("in_hand_over", [False, True])
def test_a_loader_worker_that_raises_in_the_middle_of_a_batch(in_hand_over):
    """A worker that itself fails in the hand-over has only lost its rank, and is no cause."""
    where = "/multiprocessing/resource_sharer.py" if in_hand_over else "/job/data.py"
    own = "Process Process-1:\nTraceback (most recent call last):\n"
    own += '  File "/x-packages/torch/utils/data/_utils/worker.py", line 9, in _worker_loop\n'
    own += f'  File "{where}", line 7, in check\nArithmeticError: corrupt\n'
    fetching = '  File "/torch/multiprocessing/reductions.py", line 5, in rebuild_storage_fd'
    stderr = own + traceback(f"{fetching}\n[rank1]: FileNotFoundError: [Errno 2] No such file", 1)
    (found,) = watched([dead(0, 1, 1.2), dead(1, 1)], stderr + traceback(LOST_PEER, 0))
    assert found.culprits[0].rank == 1 and ("ArithmeticError" in found.summary) != in_hand_over


def test_an_exit_status_other_than_1_does_not_take_a_peers_nameless_traceback():
    found = watched([dead(0, 3), dead(1, -SIGTERM, 2)], traceback(LOST_PEER))
    assert gist(found) == [("exception", [0])]


def test_an_abort_as_python_exits_gives_way_to_the_exception_before_it():
    abort = "terminate called without an active exception\n"
    spawned = "-- Process 2 terminated with the following error:\n" + traceback("ValueError: bad")
    assert gist(logged(abort + spawned)) == [("exception", [2])]
    assert gist(logged(abort)) == [("crash", [None])]

    def with_an_abort_in(function, stderr):
        ranks = [dead(0, -SIGTERM, 1.2), dead(1, -SIGTERM, 1.2)]
        return gist(watched([*ranks, dead(2, -SIGABRT, stack=native_stack(function))], stderr))

    assert with_an_abort_in("PyThread_exit_thread", abort + spawned) == [("exception", [2])]
    assert with_an_abort_in("PyThread_exit_thread", abort) == [("crash", [2])]


JAX_GIVES_UP = (
    "F1231 04:32:49.648083 20 client.h:80] Terminating process because the JAX distributed service "
    "detected fatal errors. absl::Status: UNAVAILABLE: Failed to send RPC to coordination service\n"
)


@pytest.mark.parametrize(
    ("code", "stderr", "expected"),
    [
        (3, JAX_GIVES_UP, ("exception", [0])),
        (-SIGABRT, JAX_GIVES_UP, ("crash", [0])),
        (1, traceback(LOST_PEER), ("crash", [1])),
    ],
)
def test_an_abort_for_the_loss_of_a_peer_is_no_cause(code, stderr, expected):
    assert gist(watched([dead(0, code), dead(1, -SIGABRT, 1.2)], stderr)) == [expected]


@pytest.mark.parametrize(("seconds", "expected"), [(8, []), (24, [("crash", [1])])])
def test_a_stack_that_never_comes_only_delays_the_verdict(seconds, expected):
    ranks = [dead(0, 1, 1.2), dead(1, -SIGSEGV, capturing=True)]
    assert gist(watched(ranks, seconds=seconds)) == expected
