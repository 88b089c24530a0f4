"""One real job, as a daemon, `run`, a snapshot, its dumps and its log each see it."""

import contextlib
import fcntl
import json
import os
import time

import msgspec
import pytest
from support.analysis import answers, report_of
from support.processes import GPUWATCH, PROGRAMS, free_port, scenario_command, wait_for

from gpuwatch.incidents.store import Store

pytestmark = pytest.mark.usefixtures("sees_other_jobs")
CANNOT_TELL = ("can't tell", "can't show", "may be deadlocked", "no rank had waited for long")


class Watched:
    """A job under `run`, beside a daemon that has a store of its own."""

    def __init__(self, box, name, launcher, stall_after=1.5, **env):
        self.box, self.log, self.dumps = box, box.directory / "job.log", box.directory / "dumps"
        self.daemon = box.daemon("--no-stress", stall_after=stall_after)
        self.dumps.mkdir()
        self._dump_lock = os.open(self.dumps, os.O_RDONLY)
        fcntl.flock(self._dump_lock, fcntl.LOCK_EX)
        self._own = {"GPUWATCH_STATE_DIR": str(box.directory / "run"), "GPUWATCH_SOCKET": "none"}
        env |= {"MASTER_PORT": free_port(), "DUMPS": str(self.dumps), "PYTHONFAULTHANDLER": "1"}
        job = scenario_command(name, launcher, program=PROGRAMS / "dumping.py")
        # The job's own stderr, without what `run` adds to it.
        logged = ["sh", "-c", f'echo starting >{self.log}; exec "$@" 2>>{self.log}', "sh", *job]
        self.run = box.start(
            [GPUWATCH, "run", "--stall-after", stall_after, *logged], env | self._own
        )

    def live(self):
        return answers(self.daemon.report())

    def run_report(self):
        with contextlib.closing(Store(self.box.directory / "run")) as store:
            return {"incidents": json.loads(msgspec.json.encode(store.recent(10)))}

    def under_run(self):
        return answers(self.run_report())

    def from_snapshot(self):
        assert self.box.gpuwatch("snapshot", "-o", "shots").returncode == 0
        return answers(report_of(self.box.directory / "shots"))

    def start_dumping(self):
        os.close(self._dump_lock)

    def await_fresh_dumps(self, ranks):
        due = time.time() + 1  # a wait that had only begun when it was dumped proves nothing
        files = [self.dumps / f"pickle/rank_{rank}" for rank in ranks]
        wait_for(lambda: all(file.exists() and file.stat().st_mtime > due for file in files))


def assert_says(report, expected):
    """None stands for a source that has to say that it can't tell, and to blame nobody."""
    if expected is not None:
        assert answers(report) == [expected], report["sources"]
        return
    said = [i["summary"] + i["advice"] for i in report["incidents"]]
    said = " ".join(said or (source["detail"] for source in report["sources"]))
    assert not any(ranks for _, ranks in answers(report)), said
    assert any(words in said for words in CANNOT_TELL), said


SAME = object()


@pytest.mark.parametrize(
    ("name", "kind", "ranks", "dumps"),
    [
        ("stuck_loader", "stalled_rank", [2], SAME),
        ("mismatch_silent", "collective_mismatch", [0], SAME),
        ("group_order", "deadlock", [0, 1], SAME),
        ("wrong_root", "hang", [], SAME),
        ("late_start", "startup_hang", [1], None),
        ("stuck_at_exit", "exit_hang", [1], None),
        # Dumps name the same rank, and can't show that it works.
        ("works_for_ever", "slow_rank", [1], ("stalled_rank", [1])),
    ],
)
def test_a_hang(box, name, kind, ranks, dumps):
    job, expected = Watched(box, name, "fork"), (kind, ranks)
    wait_for(lambda: expected in job.live() and expected in job.under_run(), "both verdicts")
    assert job.live() == job.under_run() == job.from_snapshot() == [expected]
    job.start_dumping()
    job.await_fresh_dumps([1] if kind == "exit_hang" else range(3))  # there the others have left
    if dumps is not None:  # the slower the job's steps were, the older a wait has to be
        wait_for(lambda: answers(report_of(job.dumps / "pickle")), "a verdict from the dumps")
    assert_says(report_of(job.dumps / "pickle"), expected if dumps is SAME else dumps)
    assert_says(report_of(job.log), None)
    assert job.run.poll() is None


def assert_one_death(job, expected, *more_logs, dead=None):
    """`dead` is for a rank that died and is not to blame."""
    dead = dead or expected[1]
    job.run.wait()
    job.daemon.alarm()
    assert job.from_snapshot() == [expected]
    for report in (job.daemon.report(), job.run_report()):
        death, *others = sorted(report["incidents"], key=lambda each: each["severity"] == "info")
        assert answers({"incidents": [death]}) == [expected] and death["severity"] == "critical"
        # On a slow machine the others may have waited for its start or its exit, but only as info.
        assert [each["kind"] for each in others] in ([], ["slow_rank"]), others
        assert all(i["severity"] == "info" and i["opened_at"] < death["opened_at"] for i in others)
    assert_says(report_of(job.log, *more_logs), expected)
    # A dead rank's dump is from before its end, so dumps may blame it, but never another.
    dumps = report_of(job.dumps / "pickle")
    if any(ranks for _, ranks in answers(dumps)):
        assert answers(dumps) == [("stalled_rank", dead)]
    else:
        assert_says(dumps, None)
    assert answers(report_of(job.log, *more_logs, job.dumps / "pickle")) == [expected]


@pytest.mark.parametrize(
    ("name", "kind", "rank"),
    [
        ("segfaults", "crash", 1),
        ("raises", "exception", 2),
        ("quits", "exception", 1),
        ("gpu_is_full", "gpu_oom", 2),
        ("kernel_faults", "cuda_error", 2),
        ("dies", "killed", 1),
    ],
)
def test_a_death(box, name, kind, rank):
    with box.gate():
        job = Watched(box, name, "torchrun")
        job.daemon.wait_until_it_sees()
        job.start_dumping()
        job.await_fresh_dumps(range(3))
    assert_one_death(job, (kind, [rank]))


def test_a_network_error_blames_no_rank(box):
    with box.gate():
        job = Watched(box, "fabric_fails", "torchrun")
        job.daemon.wait_until_it_sees()
        job.start_dumping()
        job.await_fresh_dumps(range(3))
    assert_one_death(job, ("network_error", []), dead=[2])


def test_an_oom_kill(box, small_cgroup):
    with box.gate():
        job = Watched(box, "outgrows_its_cgroup", "torchrun", CGROUP=str(small_cgroup))
        job.daemon.wait_until_it_sees()
        job.start_dumping()
        job.await_fresh_dumps(range(3))
    (dmesg := box.directory / "dmesg").write_text(job.daemon.alarm()["kernel_log"])
    assert_one_death(job, ("host_oom", [1]), dmesg)


def test_a_timeout_that_comes_before_any_warning(box):
    with box.gate():
        job = Watched(box, "times_out", "fork", stall_after=600)
        job.daemon.wait_until_it_sees()
        job.start_dumping()
        job.await_fresh_dumps(range(3))
    expected = "collective_timeout", [2]
    wait_for(lambda: job.live() and job.under_run(), "both verdicts")
    assert job.live() == job.under_run() == [expected]
    assert_says(report_of(job.dumps / "pickle"), expected)
    # Nothing in this launcher's log says that there is a third rank.
    assert_says(report_of(job.log), None)
    assert answers(report_of(job.log, job.dumps / "pickle")) == [expected]
