"""A crash is reported twice by the tracer: at once, and again when its stack has been unwound."""

import os
import signal
import time

import pytest
from msgspec.structs import replace

from gpuwatch.model.jobs import Death
from gpuwatch.sensors.jobs.job import Member, TrackedJob
from gpuwatch.sensors.jobs.logfile import LogFile
from gpuwatch.sensors.jobs.rank import RankSensor
from gpuwatch.sensors.jobs.traced import TracedDeaths
from gpuwatch.sensors.target import Target
from gpuwatch.system import procfs

ROOT, CRASHED = 50, 52


def member(death=None):
    pid = os.getpid()
    sensor = RankSensor(Target(pid, torch=False), procfs.stat(pid), "host")
    return Member(sensor, (ROOT,), LogFile(pid), death=death)


def crash(ago=0.0):
    at = time.monotonic() - ago
    return Death(CRASHED, at, -signal.SIGABRT, 2, (ROOT,), capturing=True, traced=True)


@pytest.mark.parametrize("was_followed", [False, True])
def test_a_stack_reaches_every_job_that_heard_of_the_crash(was_followed):
    command = TrackedJob("c", "torchrun", "", None, ROOT, solo=True)
    command.members |= {CRASHED: member()} if was_followed else {}
    ranks = TrackedJob("r", "train.py", "", None, ROOT, members={51: member()})
    deaths, first = TracedDeaths(keep_for=5), crash()
    # The crashed rank's peers are found only between the two reports.
    for death, jobs in ((first, [command]), (replace(first, capturing=False), [command, ranks])):
        deaths.fresh.append(death)
        deaths.hand_to(jobs)
    states = [job.state("host", lambda: None) for job in (command, ranks)]
    assert [[death.capturing for death in state.all_deaths] for state in states] == [[False]] * 2


@pytest.mark.parametrize(("capturing", "is_over"), [(True, False), (False, True)])
def test_a_job_is_kept_until_its_crash_has_been_unwound(capturing, is_over):
    dead = member(replace(crash(ago=8), capturing=capturing))
    job = TrackedJob("r", "train.py", "", None, ROOT, members={CRASHED: dead})
    assert (job.over_for() > 5) == is_over
