"""A job's diagnosis from tick to tick."""

import signal

import pytest
from msgspec.structs import replace
from support.states import START, entry, job, rank, samples

from gpuwatch.diagnosis.jobs import JobDiagnosis
from gpuwatch.model.hangs import HangSettings
from gpuwatch.model.jobs import EXIT_HOOK, Activity, Call, Death
from gpuwatch.model.obstacles import Blocker, Obstacle, Thrown

WAITER, IDLER = rank(0, [entry(0, 1), entry(1, 2, done=False)]), rank(1, [entry(0, 1)])
MOVED = [entry(2, 3, at=START + 39)]


@pytest.mark.parametrize(
    ("later", "stands"),
    [
        ([WAITER, IDLER], True),
        ([replace(WAITER, readable=False), replace(IDLER, readable=False)], True),
        ([rank(number, MOVED, 0) for number in (0, 1)], False),
    ],
    ids=["late samples", "missed samples", "it has moved"],
)
def test_only_a_sign_of_life_ends_a_hang(later, stands):
    diagnosis, found = JobDiagnosis(HangSettings()), []
    for seconds, ranks in ((15, [WAITER, IDLER]), (40, later)):
        (state,) = diagnosis.begin([job(ranks)])
        found.append(bool(diagnosis.diagnose(state, START + seconds)))
    assert found == [True, stands]


def test_a_warning_is_only_taken_back_for_work_that_lasts():
    diagnosis, found = JobDiagnosis(HangSettings()), []
    for seconds, cpu in ((15, 0), (16, 1), (20, 1)):
        late = replace(IDLER, activity=samples(seconds, cpu=cpu))
        (state,) = diagnosis.begin([job([replace(WAITER, activity=samples(seconds)), late])])
        found += [finding.severity for finding in diagnosis.diagnose(state, START + seconds)]
    assert found == ["warning", "warning", "info"]


@pytest.mark.parametrize(("code", "kinds"), [(-signal.SIGSEGV, ["crash"]), (-signal.SIGKILL, [])])
def test_the_end_of_a_hung_command_is_news_only_if_it_faulted(code, kinds):
    diagnosis, found = JobDiagnosis(HangSettings()), []
    hung = rank(0, recorder="absent")
    ended = replace(hung, death=Death(hung.pid, START + 16, code, traced=True))
    for seconds, root in ((15, hung), (25, ended)):
        (state,) = diagnosis.begin([replace(job([root]), root=root.pid, solo=True)])
        found.append([finding.kind for finding in diagnosis.diagnose(state, START + seconds)])
    assert found == [["hang"], kinds]


@pytest.mark.parametrize(
    ("call", "kinds"), [(Call("collective", "all_reduce"), ["killed"]), (EXIT_HOOK, ["exit_hang"])]
)
def test_an_exit_of_unknown_status_is_a_failure_only_if_a_peer_needs_the_rank(call, kinds):
    gone = replace(IDLER, death=Death(IDLER.pid, START + 1, None))
    diagnosis = JobDiagnosis(HangSettings())
    (state,) = diagnosis.begin([job([rank(0, [entry(0, 1)], 90, call=call), gone])])
    assert [finding.kind for finding in diagnosis.diagnose(state, START + 90)] == kinds


def told_of(*ticks):
    """The summaries at each tick of a command, given as its seconds and its processes."""
    diagnosis, found = JobDiagnosis(HangSettings()), []
    for seconds, *processes in ticks:
        (state,) = diagnosis.begin([replace(job(processes), root=processes[0].pid, solo=True)])
        found.append(" ".join(each.summary for each in diagnosis.diagnose(state, START + seconds)))
    return found


def blocked(seconds, kind, target=None, **more):
    return seconds, rank(0, (), seconds, obstacles=(Obstacle(kind, target),), **more)


@pytest.mark.parametrize(("cpu", "last"), [(0, "Queue.get"), (1, "/ckpt.lock")])
def test_an_interrupt_keeps_a_hangs_cause_unless_the_job_gets_to_work(cpu, last):
    thrown = Thrown("KeyboardInterrupt")
    found = told_of(
        blocked(15, Blocker.SIGNAL, "Queue.get"),
        (40, rank(0, activity=samples(40, cpu=cpu, moving=True), thrown=thrown)),
        blocked(70, Blocker.FILE_LOCK, "/ckpt.lock", thrown=thrown),
    )
    assert "Queue.get" in found[0] and bool(found[1]) != bool(cpu) and last in found[2]


def test_a_hang_stands_while_the_death_of_a_helper_is_looked_into():
    _, hung = blocked(16, Blocker.SIGNAL, "Queue.get")
    helper = rank(1, death=Death(101, START + 15.9, -signal.SIGKILL, capturing=True))
    before, after = told_of(blocked(15, Blocker.SIGNAL, "Queue.get"), (16, hung, helper))
    assert "Queue.get" in before and after == before


@pytest.mark.parametrize(("cpu", "stands"), [(0.0, True), (3.0, False)])
def test_a_thread_that_was_only_woken_to_take_its_stack_has_not_recovered(cpu, stands):
    _, hung = first = blocked(15, Blocker.SIGNAL, "Queue.get")
    woken = [Activity(START + at, cpu * (at - 15), runnable=True) for at in (22, 26)]
    before, after = told_of(first, (26, replace(hung, activity=(*hung.activity, *woken))))
    assert "Queue.get" in before and (after == before) == stands
