"""A rank that is out of view is no evidence of a hang."""

import pytest
from support.states import START, diagnose, entry, job, rank, samples

from gpuwatch.model.jobs import Call, Origin
from gpuwatch.model.obstacles import Blocker, Obstacle

WAITING = [entry(0, 1), entry(1, 2, done=False)]
GROUPS = {"0": (0, 1, 2, 3)}


def waiter(number, seconds):
    return rank(number, WAITING, seconds, groups=GROUPS)


@pytest.mark.parametrize(
    ("seconds", "severity"), [(15, "info"), (70, "warning"), (1500, "warning"), (1700, "critical")]
)
def test_ranks_that_wait_for_another_host(seconds, severity):
    found = diagnose(job([waiter(2, seconds), waiter(3, seconds)], 4), seconds)
    assert (found.severity, found.unseen, found.culprits) == (severity, True, ())


@pytest.mark.parametrize(
    ("blocker", "severity"),
    [(Blocker.SIGNAL, "critical"), (Blocker.MISSING_FILE, "warning"), (Blocker.SOCKET, "warning")],
)
@pytest.mark.parametrize("world_size", [2, 4])
def test_a_rank_here_that_may_itself_wait_for_another_host(blocker, severity, world_size):
    groups = {"0": tuple(range(world_size))}
    absent = rank(1, WAITING[:1], 500, groups=groups, obstacles=(Obstacle(blocker),))
    found = diagnose(job([rank(0, WAITING, 500, groups=groups), absent], world_size), 500)
    assert found.severity == (severity if world_size == 4 else "critical")
    assert [culprit.rank for culprit in found.culprits] == [1]


@pytest.mark.parametrize(
    ("address", "severity"), [("head:29500", "warning"), ("127.0.0.1:29500", "critical")]
)
def test_a_rank_that_has_not_come_to_the_rendezvous(address, severity):
    joining = rank(0, activity=samples(500), call=Call("rendezvous", "init_process_group"))
    found = diagnose(job([joining], 2, origin=Origin(address)), 500)
    assert (found.kind, found.severity, found.unseen) == ("startup_hang", severity, True)


@pytest.mark.parametrize(("finished_at", "severity"), [(0, "critical"), (499, None)])
def test_a_rank_that_has_just_come_out_of_a_long_wait_has_not_stood_still(finished_at, severity):
    resting = {"obstacles": (Obstacle(Blocker.SLEEP),), "completed_at": {"0": START + finished_at}}
    found = diagnose(job([rank(2, WAITING[:1], 500, groups=GROUPS, **resting)], 4), 500)
    assert (found and found.severity) == severity
