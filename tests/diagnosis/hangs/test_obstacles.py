"""How what a rank is blocked on sets the pace, and what is said of it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from support.states import START, diagnose, entry, job, rank, samples, verdict

from gpuwatch.model.jobs import EXIT_HOOK, Activity, Call, Origin
from gpuwatch.model.obstacles import Blocker, Obstacle, Party, Thrown
from gpuwatch.model.stacks import Frame, ThreadStack

THREAD = Party(101, "train.py", 7, "feeder", Frame("feed", "/job/train.py", 40))
OTHER = Party(900, "rsync")
GONE = Obstacle(Blocker.MUTEX, "0x10", holder_gone=True)
DAY_OLD = Obstacle(Blocker.LOCK_FILE, "/c/lock", timed=True, age=86400.0, predates=True)
GROUPS = {"0": (0, 1)}


def held(*links, seconds=15, **more):
    """Rank 0 waits in the second all_reduce, and rank 1 for the first of `links`."""
    first, call = entry(0, 1), Call("collective", "all_reduce", recorded=True)
    waiting = rank(0, [first, entry(1, 2, done=False)], seconds, groups=GROUPS, call=call)
    return job([waiting, rank(1, [first], seconds, obstacles=links, groups=GROUPS, **more)])


def severity(*links, seconds, **more):
    finding = diagnose(held(*links, seconds=seconds, **more), seconds)
    return finding and finding.severity


PROOFS = [
    [GONE],
    [Obstacle(Blocker.WORKER, holder=OTHER), Obstacle(Blocker.LOCK, holder_gone=True, forked=True)],
    [
        Obstacle(Blocker.MUTEX, holder=THREAD),
        Obstacle(Blocker.GIL, holder=THREAD, closes_cycle=True),
    ],
    [replace(DAY_OLD, holder_gone=True)],
]
NO_PROOFS = [
    [replace(GONE, timed=True)],
    [Obstacle(Blocker.LOCK, holder_gone=True, forked=True)],
    [Obstacle(Blocker.SIGNAL, "Event.wait", THREAD, presumed=True), GONE],
    [Obstacle(Blocker.FILE_LOCK, "/c/lock", OTHER), GONE],
    [Obstacle(Blocker.CHILD, holder=OTHER, timed=True), GONE],
    [replace(DAY_OLD, holder_gone=True, age=600.0)],
    [DAY_OLD],
]


@pytest.mark.parametrize("links", PROOFS)
def test_a_proof_is_critical_at_once(links):
    assert severity(*links, seconds=4) == "critical"


@pytest.mark.parametrize("links", NO_PROOFS)
def test_anything_less_waits_for_stall_after(links):
    assert [severity(*links, seconds=seconds) for seconds in (4, 15)] == [None, "warning"]


def test_a_rank_at_work_is_never_proved_stuck():
    assert severity(GONE, seconds=15, activity=samples(15, cpu=1.0)) == "info"


@pytest.mark.parametrize(
    ("holder", "expected"),
    [({"working": True}, "info"), ({"worked_ago": 5.0}, "info"), ({"worked_ago": 15.0}, "warning")],
)
def test_a_wait_for_another_program_counts_from_when_that_last_worked(holder, expected):
    link = Obstacle(Blocker.FILE_LOCK, "/c/lock", replace(OTHER, **holder))
    assert severity(link, seconds=500) == expected


@pytest.mark.parametrize(
    ("timed", "wakes", "expected"),
    [(False, 1, "info"), (False, 0, "warning"), (True, 1, "warning")],
)
def test_traffic_on_a_socket_is_work(timed, wakes, expected):
    activity = tuple(Activity(START + 0.3 + t, wakeups=wakes * t) for t in range(15))
    link = Obstacle(Blocker.SOCKET, "10.0.0.1:443", timed=timed)
    assert severity(link, seconds=15, activity=activity) == expected


@pytest.mark.parametrize(
    ("socket", "advice"),
    [
        ({"own_alarm": True}, "Its tasks await"),
        ({"target": "10.0.0.1:29500"}, "job's store"),
        ({"target": "10.0.0.1:29500", "stage": "connecting"}, "Check the server"),
        ({"target": "10.0.0.1:443"}, "Check the server"),
        ({}, "Check the process that should answer"),
    ],
)
def test_only_a_server_is_called_one(socket, advice):
    state = replace(held(Obstacle(Blocker.SOCKET, **socket)), origin=Origin("node1:29500"))
    assert advice in diagnose(state).advice


@pytest.mark.parametrize(
    ("spin", "soon", "later"),
    [
        ({"holder": THREAD, "presumed": True}, "warning", "critical"),
        ({"holder": THREAD, "presumed": True, "stirs": True}, "info", "warning"),
        ({}, "info", "warning"),
        ({"stirs": True}, "info", "info"),
    ],
)
def test_a_spin(spin, soon, later):
    def after(seconds):
        link = Obstacle(Blocker.SPIN, age=seconds - 2.0, **spin)
        return severity(link, seconds=seconds, activity=samples(seconds, cpu=1.0))

    assert (after(15), after(70)) == (soon, later)


def test_a_loop_without_work_is_timed_from_when_the_work_ended():
    def after(seconds, worked):
        looping = samples(seconds, moving=True)
        activity = tuple(replace(s, cpu=min(s.at - START, worked)) for s in looping)
        return severity(seconds=seconds, activity=activity)

    assert [after(15, 0), after(70, 0), after(130, 100), after(180, 100)] == ["info", "warning"] * 2


def test_a_lock_that_a_waiting_rank_holds_is_a_deadlock():
    link = Obstacle(Blocker.FILE_LOCK, "/c/lock", Party(100, "train.py"))
    finding = diagnose(held(link, seconds=4), 4)
    assert (verdict(finding), finding.proved) == (("deadlock", [0, 1]), True)


@pytest.mark.parametrize(
    ("link", "severities"),
    [
        (Obstacle(Blocker.LOCK), ["critical", "critical", "critical"]),  # a future's wait
        (None, [None, "warning", "critical"]),
        (Obstacle(Blocker.SLEEP, timed=True), [None, "info", "warning"]),
        (Obstacle(Blocker.SIGNAL, "Queue.get"), [None, "info", "warning"]),
    ],
)
def test_crossed_asynchronous_calls_prove_a_deadlock_only_if_they_are_waited_for(link, severities):
    def crossed(seconds):
        more = {"groups": {"1": (0, 1), "2": (0, 1)}, "obstacles": (link,) if link else ()}
        posted = [entry(0, 1, group=group, done=False) for group in "12"]
        return job([rank(n, [posted[n]], seconds, state="sleeping", **more) for n in range(2)])

    found = [diagnose(crossed(seconds), seconds) for seconds in (4, 15, 70)]
    assert [finding and finding.severity for finding in found] == severities
    assert verdict(found[-1]) == ("deadlock", [0, 1])


def test_but_another_of_its_threads_may_release_it():
    state = held(Obstacle(Blocker.FILE_LOCK, "/c/lock", Party(100, "train.py")), seconds=4)
    saver = ThreadStack(2, frames=(Frame("save", "/job/train.py", 50),))
    holder = replace(state.ranks[0], threads=(*state.ranks[0].threads, saver))
    assert diagnose(replace(state, ranks=(holder, state.ranks[1])), 4) is None


@pytest.mark.parametrize("kind", [Blocker.PIPE, Blocker.SOCKET])
def test_a_nameless_pipe_or_a_socket_does_not_lead_to_a_rank(kind):
    link = Obstacle(kind, "pipe:[1]", Party(100, "train.py"))
    assert verdict(diagnose(held(link))) == ("stalled_rank", [1])


def still(seconds, **more):
    more = {"obstacles": (Obstacle(Blocker.SLEEP, timed=True),)} | more
    return job([rank(n, [entry(0, 1)], seconds, groups=GROUPS, **more) for n in range(2)])


def test_all_ranks_still():
    found = [diagnose(still(seconds), seconds) for seconds in (5, 15, 70)]
    assert [f and (f.kind, f.severity) for f in found] == [
        None,
        ("slow_rank", "info"),
        ("hang", "warning"),
    ]


@pytest.mark.parametrize(
    "twin",
    [
        {"activity": samples(70, cpu=0.5)},
        {"activity": samples(70, io=10**6)},
        {"awaits_input": True},
        {"obstacles": ()},  # they could not be read
        {
            "obstacles": (
                Obstacle(Blocker.SOCKET, "0.0.0.0:80", stage="listening", for_requests=True),
            )
        },
        {"threads": (ThreadStack(1, frames=(Frame("get", "/usr/lib/python3.12/queue.py", 1),)),)},
    ],
)
def test_all_ranks_at_work_or_waiting_for_it(twin):
    assert diagnose(still(70, **twin), 70) is None


def test_an_exit_hook_is_given_time_unless_the_rank_raised():
    thrown = Thrown("ValueError", "bad", Frame("step", "/job/train.py", 9), uncaught=True)
    assert diagnose(still(15, call=EXIT_HOOK)).severity == "info"
    finding = diagnose(still(15, call=EXIT_HOOK, thrown=thrown))
    assert (finding.severity, finding.culprits[0].frame) == ("warning", thrown.frame)
    assert "ranks 0-1 raised ValueError: bad" in finding.summary


def test_a_rank_that_has_finished_first_is_not_the_odd_one():
    workers = [rank(n, activity=samples(15, cpu=1.0)) for n in (0, 2)]
    done = rank(1, line=99, call=Call("teardown", "threading._shutdown"))
    assert diagnose(job([workers[0], done, workers[1]])) is None


parties = st.sampled_from([None, THREAD, OTHER, Party(100, "train.py"), Party(101, "train.py")])
flags = dict.fromkeys(("presumed", "timed", "closes_cycle", "holder_gone", "forked"), st.booleans())
links = st.builds(
    Obstacle,
    st.sampled_from(Blocker),
    st.sampled_from([None, "/a", "0x1"]),
    parties,
    age=st.just(68.0),
    **flags,
)


@given(st.lists(links, max_size=4))
def test_no_chain_hides_a_stall_or_blames_only_the_waiter(chain):
    finding = diagnose(held(*chain, seconds=70), 70)
    assert finding.severity != "info" and 1 in verdict(finding)[1] and finding.advice


def test_ranks_that_wait_for_the_disk_in_crossed_asynchronous_calls_are_in_no_deadlock():
    more = {"groups": {"1": (0, 1), "2": (0, 1)}, "call": Call("collective", "all_reduce")}
    posted = [entry(0, 1, group=group, done=False) for group in "12"]
    ranks = [rank(n, [posted[n]], 4, state="disk-sleep", **more) for n in range(2)]
    assert diagnose(job(ranks), 4) is None
    assert diagnose(job([replace(each, state="sleeping") for each in ranks]), 4).proved


@pytest.mark.parametrize(
    ("stirred_ago", "nobody_left", "expected"),
    [
        (1.0, False, ["info", "warning"]),
        (15.0, False, ["warning", "critical"]),
        (1.0, True, ["warning", "critical"]),
    ],
)
def test_a_helper_that_stirs_only_delays_the_warning(stirred_ago, nobody_left, expected):
    link = Obstacle(Blocker.SIGNAL, "Queue.join", stirred_ago=stirred_ago, nobody_left=nobody_left)
    assert [severity(link, seconds=seconds) for seconds in (15, 90)] == expected


@pytest.mark.parametrize(("cpu", "expected"), [(0.04, "warning"), (0.2, "info")])
def test_polling_for_a_stuck_worker_is_no_work(cpu, expected):
    link = Obstacle(Blocker.WORKER, "Pool", Party(900, "train.py"), timed=True)
    assert severity(link, seconds=15, activity=samples(15, cpu=cpu, io=4500)) == expected


def test_a_culprit_that_only_polls_is_not_shown_as_working():
    polls = samples(90, moving=True)
    finding = diagnose(held(Obstacle(Blocker.SLEEP, timed=True), seconds=90, activity=polls), 90)
    assert [row.state for row in finding.ranks] == ["waiting", "sleeping"]


def test_a_guessed_holder_is_told_as_a_guess_and_marks_no_row():
    guess = Obstacle(Blocker.SIGNAL, "Event.wait", THREAD, presumed=True)
    finding = diagnose(held(guess, Obstacle(Blocker.SOCKET, "10.0.0.7:80", OTHER)))
    assert "may be waiting for thread 7 (feeder)" in finding.advice and finding.chain == ()
