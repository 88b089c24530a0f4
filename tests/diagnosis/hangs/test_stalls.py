"""The hang rules, on states that are built rather than live."""

import pytest
from msgspec.structs import replace
from support.states import START, diagnose, entry, job, rank, samples, verdict

from gpuwatch.diagnosis.hangs.sampled import HangHistory
from gpuwatch.engine.patience import is_undersampled
from gpuwatch.model.hangs import HangSettings
from gpuwatch.model.jobs import KEPT_SAMPLES, Call, Origin


def stall(seconds=15, backend="gloo", **absent):
    """Ranks 0 and 1 wait in the second all_reduce, and rank 2 has not called it."""
    first = entry(0, 1, backend=backend)
    waiting = [first, entry(1, 2, done=False, backend=backend)]
    return job(
        [rank(0, waiting, seconds), rank(1, waiting, seconds), rank(2, [first], seconds, **absent)]
    )


@pytest.mark.parametrize(
    ("seconds", "severity"), [(9, None), (11, "warning"), (59, "warning"), (61, "critical")]
)
def test_an_idle_rank_escalates(seconds, severity):
    finding = diagnose(stall(seconds), seconds)
    assert (finding and finding.severity) == severity


@pytest.mark.parametrize("signs", [{"cpu": 0.5}, {"io": 100_000}])
@pytest.mark.parametrize(("seconds", "severity"), [(300, "info"), (1700, "critical")])
def test_a_working_rank_is_only_slow(signs, seconds, severity):
    finding = diagnose(stall(seconds, activity=samples(seconds, **signs)), seconds)
    assert (verdict(finding), finding.severity) == (("slow_rank", [2]), severity)
    assert finding.timeout_in_seconds == 1800 - seconds


def test_timers_and_log_lines_are_not_work():
    assert verdict(diagnose(stall(activity=samples(15, cpu=0.005, io=200)))) == (
        "stalled_rank",
        [2],
    )


def test_d_state_and_a_rank_that_cannot_even_be_read():
    assert "D state" in diagnose(stall(state="disk-sleep")).summary
    assert verdict(diagnose(stall(readable=False, activity=()))) == ("stalled_rank", [2])
    assert diagnose(stall(readable=False)) is None


def test_one_look_at_an_old_wait_is_not_enough():
    assert diagnose(stall(500, activity=samples(2, since=START + 498)), 500) is None
    assert diagnose(stall(500, activity=samples(7, since=START + 493)), 500).severity == "critical"


def test_a_job_with_slow_steps_gets_longer():
    past = [entry(i, i + 1, at=START - 20 * (4 - i)) for i in range(4)]
    waiting = [*past, entry(4, 5, done=False)]
    for seconds, expected in ((30, None), (45, ("stalled_rank", [1]))):
        assert (
            verdict(diagnose(job([rank(0, waiting, seconds), rank(1, past, seconds)]), seconds))
            == expected
        )


def test_a_place_that_resumed_stops_alerting_at_that_duration():
    history = HangHistory()
    assert diagnose(stall(30), 30, history=history)
    assert diagnose(job([rank(n, [entry(1, 2)], 1) for n in range(3)]), 31, history=history) is None
    assert diagnose(stall(30), 30, history=history) is None
    assert diagnose(stall(50), 50, history=history)
    assert diagnose(stall(15, line=99), 15, history=history)


def test_what_it_has_learnt_of_a_place_expires():
    history = HangHistory()
    diagnose(stall(30), 30, history=history)
    diagnose(job([rank(n, [entry(1, 2)], 1) for n in range(3)]), 31, history=history)
    later = START + 2 * 86400
    first, quiet = entry(0, 1, at=later), {"activity": samples(30, since=later)}
    waiters = [rank(n, [first, entry(1, 2, done=False, at=later)], **quiet) for n in (0, 1)]
    assert diagnose(job([*waiters, rank(2, [first], **quiet)]), later - START + 30, history=history)


def test_a_pause_after_long_work_is_timed_from_the_end_of_that_work():
    worked = tuple(replace(s, cpu=min(s.at - START, 300)) for s in samples(315))
    finding = diagnose(stall(315, activity=worked), 315)
    assert (finding.severity, round(finding.waited_seconds / 5)) == ("warning", 3)


@pytest.mark.parametrize(("kept", "sparse"), [(KEPT_SAMPLES, False), (KEPT_SAMPLES // 2, True)])
def test_samples_that_were_dropped_for_room_were_not_missed(kept, sparse):
    first, *rest = samples(1500)
    state = stall(1500, activity=(first, *rest[1 - kept :]))
    assert is_undersampled(state, START + 1500, 1800) == sparse


def test_a_wait_whose_start_shifts_has_not_resumed():
    def without_a_recorder(seconds):
        first, *rest = samples(seconds)
        # The waiter came to rest just after it was first seen, which counts only until it alerts.
        waiter = (first, *(replace(sample, wakeups=1) for sample in rest))
        call = Call("collective", "all_reduce", recorded=True)
        return job([rank(0, activity=waiter, call=call, recorder="off"), rank(1, (), seconds)])

    history = HangHistory()
    found = [diagnose(without_a_recorder(t), t, history=history) for t in range(12, 40)]
    assert all(verdict(finding) == ("stalled_rank", [1]) for finding in found)


@pytest.mark.parametrize(
    ("rules", "muted"),
    [
        (HangSettings(mute_commands=("train.py",)), True),
        (HangSettings(mute_commands=("serve",)), False),
        (HangSettings(mute_sites=("train.py:20",)), True),
        (HangSettings(mute_sites=("job/train.py:step",)), True),
        (HangSettings(mute_sites=("rain.py:20", "train.py:2")), False),
    ],
)
def test_muting(rules, muted):
    assert (diagnose(stall(), rules=rules) is None) == muted


def test_a_tie_blames_nobody():
    finding = diagnose(
        job([rank(0, [entry(0, 1, "barrier", done=False)]), rank(1, [entry(0, 1, done=False)])])
    )
    assert verdict(finding) == ("collective_mismatch", [])
    assert "tie" in finding.summary


def test_the_vote_waits_for_a_rank_that_is_about_to_arrive():
    early = [
        rank(0, [entry(0, 1, "barrier", done=False)], 1),
        rank(1, [entry(0, 1, done=False)], 1),
    ]
    assert diagnose(job([*early, rank(2, [], 1)]), 0.5) is None


def test_a_remote_rank_is_missing():
    finding = diagnose(job([rank(n, [entry(0, 1, done=False)], 70) for n in range(2)], 4), 70)
    assert verdict(finding) == ("hang", [])
    assert "another host (ranks 2-3)" in finding.summary


def test_everyone_in_one_collective():
    together = [entry(0, 1, done=False)]
    finding = diagnose(job([rank(n, together) for n in range(3)]))
    assert (verdict(finding), "network" in finding.advice) == (("hang", []), True)
    moving_data = samples(15, transport=0.4)
    assert diagnose(job([rank(n, together, activity=moving_data) for n in range(3)])) is None


@pytest.mark.parametrize("done", [False, True])
def test_a_slow_rank_caught_as_it_arrives_is_no_hang(done):
    waiters = [rank(n, [entry(0, 1, done=False)]) for n in range(2)]
    arrived = rank(2, [entry(0, 1, done=done, at=START + 14.99)], activity=())
    assert diagnose(job([*waiters, arrived])) is None


def test_a_rank_that_skips_new_group():
    joining = [rank(n, [entry(0, 1)], call=Call("rendezvous", "new_group")) for n in (0, 2)]
    skipper = rank(1, [entry(0, 1), entry(1, 2, done=False)])
    assert verdict(diagnose(job([joining[0], skipper, joining[1]]))) == ("startup_hang", [1])


def test_direct_nccl_calls_are_judged_from_stacks():
    spinning = [rank(n, activity=samples(15, cpu=1.0)) for n in range(3)]
    finding = diagnose(job([*spinning, rank(3, line=7)]))
    assert (verdict(finding), finding.evidence) == (("stalled_rank", [3]), "stacks")
    assert diagnose(job([*spinning, rank(3)])) is None
    assert diagnose(job([rank(0), rank(1), rank(2, line=7)])) is None


def nccl(id, seq, op="all_reduce", **more):
    return entry(id, seq, op, backend="nccl", **more)


SPINNING = samples(15, cpu=1.0)


def test_nccl_waiters_spin_and_run_ahead():
    ahead = [nccl(0, 1), *(nccl(i, i + 1, done=False) for i in range(1, 40))]
    state = job(
        [rank(0, ahead, activity=SPINNING), rank(1, ahead[:1]), rank(2, ahead, activity=SPINNING)]
    )
    finding = diagnose(state)
    assert (verdict(finding), finding.ranks[0].seq) == (("stalled_rank", [1]), 2)


def test_a_long_nccl_queue_that_drains_is_healthy():
    queue = [nccl(i, i + 1, done=i < 5) for i in range(40)]
    draining = {"activity": SPINNING, "completed_at": {"0": START + 14}}
    assert diagnose(job([rank(n, queue, **draining) for n in range(2)])) is None


def test_a_stuck_gpu_lags_in_completions_only():
    def queue(completed):
        return [nccl(i, i + 1, done=i < completed) for i in range(6)]

    ranks = [rank(n, queue(2 if n == 1 else 3), activity=SPINNING) for n in range(3)]
    assert verdict(diagnose(job(ranks))) == ("hang", [1])


def test_nccl_groups_used_in_opposite_orders():
    members = {"a": (0, 1), "b": (0, 1)}
    ranks = [
        rank(
            n,
            [nccl(i, 1, group=g, done=False) for i, g in enumerate(order)],
            groups=members,
            activity=SPINNING[:2],
        )
        for n, order in enumerate(("ab", "ba"))
    ]
    assert verdict(diagnose(job(ranks), 2)) == ("deadlock", [0, 1])


def test_nccl_peers_are_numbered_within_their_group():
    members = {"pipe": (1, 3)}
    receive = [nccl(0, 0, "recv", group="pipe", p2p=True, peer=1, done=False)]
    ranks = [
        rank(0),
        rank(1, receive, groups=members, activity=SPINNING),
        rank(2),
        rank(3, groups=members),
    ]
    assert verdict(diagnose(job(ranks))) == ("stalled_rank", [3])


def test_a_batch_of_transfers_follows_its_closing_entry():
    def batch(peer, done):
        pieces = [
            nccl(i, 0, op, p2p=True, piece=True, peer=peer) for i, op in enumerate(("send", "recv"))
        ]
        return [*pieces, nccl(2, 0, "coalesced", p2p=True, done=done)]

    assert diagnose(job([rank(0, batch(1, True)), rank(1, batch(0, True))])) is None
    waiting = job([rank(0, batch(2, False), activity=SPINNING), rank(1), rank(2)])
    assert verdict(diagnose(waiting)) == ("stalled_rank", [2])


def test_an_nccl_start_up_hang_leaves_no_entry():
    polling = tuple(replace(sample, wakeups=100 * n) for n, sample in enumerate(SPINNING))
    first_call = {"call": Call("collective", "all_reduce", recorded=True), "activity": polling}
    state = job([rank(0, **first_call), rank(1, line=7)])
    assert verdict(diagnose(state)) == ("stalled_rank", [1])
    # With the recorder off, those wakeups could just as well be finished calls.
    assert diagnose(job([replace(r, recorder="off") for r in state.ranks])) is None


def test_ranks_that_mp_spawn_is_still_starting_are_not_missing():
    first = [rank(0, call=Call("rendezvous", "init_process_group"))]
    assert diagnose(job(first, world_size=2, spawning_at=START + 14)) is None
    assert verdict(diagnose(job(first, world_size=2, spawning_at=START))) == ("startup_hang", [])


def test_nccl_gather_records_a_placeholder_on_other_ranks():
    ranks = [rank(n, [nccl(0, 1, "gather", inputs=((8 if n == 0 else 0,),))]) for n in range(3)]
    assert diagnose(job(ranks)) is None


@pytest.mark.parametrize(
    ("address", "seconds", "severity"),
    [
        ("127.0.0.1:29500", 15, "warning"),
        ("node0:29500", 15, "info"),
        ("node0:29500", 65, "warning"),
    ],
)
def test_other_hosts_get_time_to_start(address, seconds, severity):
    first = [rank(0, seconds=seconds, call=Call("rendezvous", "init_process_group"))]
    assert diagnose(job(first, world_size=2, origin=Origin(address)), seconds).severity == severity


def test_a_wait_that_a_busy_background_thread_hides_earns_no_patience():
    history = HangHistory()
    for seconds, cpu, expected in ((30, 0, True), (33, 0.5, False), (40, 0, True)):
        waiter = rank(0, [entry(0, 1), entry(1, 2, done=False)], activity=samples(seconds, cpu=cpu))
        state = job([waiter, rank(1, [entry(0, 1)], seconds)])
        assert (
            verdict(diagnose(state, seconds, history=history)) == ("stalled_rank", [1])
        ) == expected


@pytest.mark.parametrize(
    ("leaving", "seconds", "severity"), [(3, 15, "info"), (3, 70, "warning"), (1, 15, "warning")]
)
def test_ranks_that_are_all_in_their_destructors_may_just_be_slow(leaving, seconds, severity):
    ending = {"call": Call("teardown", "interpreter shutdown"), "threads": ()}
    ranks = [rank(n, [entry(0, 1)], seconds, **ending) for n in range(leaving)]
    assert diagnose(job(ranks), seconds).severity == severity


@pytest.mark.parametrize("last_is_done", [True, False])
def test_a_late_reading_of_a_group_that_was_made_again_is_no_mismatch(last_is_done):
    old = [entry(n, n, size=10, done=n < 3 or last_is_done) for n in (1, 2, 3)]
    new = [entry(9, 1, size=1024, done=False, at=START + 2)]
    state = job([rank(0, new, 5), rank(1, old, 5, readable=False), rank(2, new, 5)])
    assert diagnose(state, 5) is None


def test_a_rank_whose_clock_is_behind_still_waits_in_its_group():
    waiting = [entry(n, n, done=n < 3) for n in (1, 2, 3)]
    stalled = [entry(n, n, at=START + 2) for n in (1, 2)]
    assert verdict(diagnose(job([rank(0, waiting), rank(1, stalled)]))) == ("stalled_rank", [1])
