"""Real jobs, for which the verdict has to say why."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest
from support.analysis import report_of
from support.processes import (
    PROGRAMS,
    culprit_line,
    culprit_ranks,
    free_port,
    has_native_frames,
    scenario_command,
    wait_for,
)

from gpuwatch.config import Config
from gpuwatch.engine.loop import Engine
from gpuwatch.sensors.jobs import grouping
from gpuwatch.sensors.jobs.job import job_id
from gpuwatch.sensors.jobs.tracker import Followed, JobTracker
from gpuwatch.system import procfs

pytestmark = pytest.mark.usefixtures("sees_other_jobs")
CAUSES = PROGRAMS / "causes.py"


def command(name, size=2):
    return scenario_command(name, size=size, program=CAUSES)


def watch(box, name, size=2, stall_after=1.5):
    daemon = box.daemon("--no-stress", stall_after=stall_after)
    with open(box.directory / "job.log", "w") as log:
        box.start(command(name, size), {"MASTER_PORT": free_port()}, stderr=log)
    return daemon


def said(incident):
    return f"{incident['summary']} {incident['advice']}"


def assert_tells(incident, kind, ranks, function, words):
    assert (incident["kind"], culprit_ranks(incident)) == (kind, ranks), said(incident)
    assert all(each in said(incident) for each in words), said(incident)
    lines = {culprit["frame"]["line"] for culprit in incident["culprits"]}
    assert function is None or lines == {culprit_line(function, CAUSES)}


HANGS = [
    ("lock_held_by_a_waiter", "deadlock", [0, 1], None, ["cache.lock, held by rank 0"]),
    ("spins_with_the_gil", "stalled_rank", [1], "spin", ["holds the GIL and spins"]),
    ("spins_at_exit", "exit_hang", [1], "spin", ["spins in native code"]),
    ("stuck_in_finally", "stalled_rank", [1], "stuck_in_finally", ["ValueError: bad label"]),
    ("barrier_in_finally", "collective_mismatch", [1], "barrier_in_finally", ["bad label"]),
    ("swallows", "collective_mismatch", [1], "swallows", ["MemoryError: no room", "pattern"]),
    (
        "skips_a_branch",
        "collective_mismatch",
        [1],
        "skips_a_branch",
        ["vision_encoder > gather"],
    ),
    ("skips_a_block", "collective_mismatch", [1], "forward", ["module text", "module vision"]),
    ("downloads_in_asyncio", "stalled_rank", [0], "download", ["awaits Event.wait"]),
    ("key_never_set", "stalled_rank", [1], "key_never_set", ["weights/4"]),
    ("extra_group", "startup_hang", [], None, ["different groups", "new_group"]),
    ("two_threads_share_a_group", "collective_mismatch", [], None, ["two threads", "in save"]),
]
PROOFS = [
    ("killed_build", "hang", [0, 1], "killed_build", ["/lock, which nobody", "24.0 h old"]),
    ("forked_under_a_mutex", "stalled_rank", [1], "decode", ["did not survive the fork"]),
    ("cannot_exit", "stalled_rank", [1], "cannot_exit", ["ValueError", "(uploader)"]),
    ("feeder_dies", "stalled_rank", [1], "feeder_dies", ["thread fill has died: ValueError"]),
    ("starves_its_pool", "stalled_rank", [1], "starves_its_pool", ["in its own thread pool"]),
]


@pytest.mark.parametrize("cases", [HANGS[::2], HANGS[1::2]])
def test_the_cause_of_a_hang(box, cases):
    daemon = box.daemon("--no-stress")
    box.jobs([name for name, *_ in cases], 2, CAUSES)
    for name, kind, ranks, function, words in cases:
        # What explains a mismatch, and who keeps the GIL, take a few more samples than the verdict.
        awaited = words[0]
        incident = daemon.alarm_in(name, lambda each, awaited=awaited: awaited in said(each))
        assert_tells(incident, kind, ranks, function, words)


def test_a_proof_does_not_wait_for_stall_after(box):
    daemon = box.daemon("--no-stress", stall_after=600)
    box.jobs([name for name, *_ in PROOFS], 2, CAUSES)
    for name, kind, ranks, function, words in PROOFS:
        incident = daemon.alarm_in(name, lambda each, ranks=ranks: culprit_ranks(each) == ranks)
        assert_tells(incident, kind, ranks, function, words)
        assert (incident["severity"], incident["proved"]) == ("critical", True)


def test_the_wait_is_the_same_live_and_in_a_snapshot(box):
    incident = watch(box, "lock_held_outside").alarm(has_native_frames)
    assert_tells(incident, "stalled_rank", [1], "lock_held_outside", ["held.lock, held by pid"])
    blocked = incident["culprits"][0]["blocked_on"]
    assert (blocked["kind"], blocked["target"]) == ("file_lock", str(box.directory / "held.lock"))
    assert blocked["holder"] in incident["summary"]
    assert "blocked on  file lock, /" in box.gpuwatch("incidents", incident["id"]).stdout
    alone = {"GPUWATCH_SOCKET": "none", "GPUWATCH_WATCH_STALL_AFTER": "1.5"}
    assert box.gpuwatch("snapshot", "-o", "shots", env=alone).returncode == 0
    (merged,) = report_of(box.directory / "shots")["incidents"]
    assert merged["culprits"][0]["blocked_on"] == blocked


@pytest.mark.parametrize(
    ("name", "kind", "ranks", "words"),
    [
        ("all_blocked", "hang", [0, 1], ["no rank moves", "wait to read a pipe"]),
        ("feeder_dies_beside_a_monitor", "stalled_rank", [1], ["thread fill has died"]),
        ("retries", "stalled_rank", [1], ["a loop that does no work", "JSONDecodeError"]),
    ],
)
def test_what_could_be_work_is_told_first_and_warned_of_later(box, name, kind, ranks, words):
    daemon = watch(box, name, stall_after=1.0)
    incident = daemon.alarm(lambda i: words[-1] in said(i))
    assert_tells(incident, kind, ranks, name, words)
    assert incident["waited_seconds"] >= 6 and "INFO" in daemon.log.read_text().upper()


def test_ranks_that_wait_for_requests_are_no_standstill(box):
    daemon = watch(box, "all_await_requests", stall_after=0.5)
    wait_for(lambda: any((j["seconds_since_progress"] or 0) > 4 for j in daemon.report()["jobs"]))
    assert [i["summary"] for i in daemon.incidents() if "no rank moves" in i["summary"]] == []


def test_a_stage_that_skips_its_transfers(box):
    incident = watch(box, "stage_skips_a_step", 3).alarm()
    assert incident["kind"] == "deadlock" and incident["culprits"][0]["rank"] == 1
    assert incident["culprits"][0]["frame"]["line"] == culprit_line("stage_skips_a_step", CAUSES)


def run(box, name, size=2, prefix=()):
    _, report = box.run(command(name, size), env={"MASTER_PORT": free_port()}, prefix=prefix)
    return next(i for i in report["incidents"] if i["severity"] != "info")


def test_a_call_after_the_others_have_finished(box):
    incident = run(box, "evaluates_alone", 3)
    assert_tells(
        incident, "collective_mismatch", [0], "evaluates_alone", ["ranks 1-2 had finished"]
    )


def test_the_file_behind_a_bus_error(box):
    incident = run(box, "mapped_file_shrinks")
    words = ["SIGBUS in the mapped file", "weights.bin", "in mapped_file_shrinks", "truncated"]
    assert_tells(incident, "crash", [1], None, words)


def test_a_fault_in_a_template_gives_the_users_line(box):
    assert "in faults_in_a_template" in run(box, "faults_in_a_template")["summary"]


def test_the_size_of_a_shared_memory_that_is_too_small(box):
    small = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=4m x /dev/shm && exec "$@"']
    if os.geteuid() or subprocess.run([*small, "sh", "true"], capture_output=True).returncode:
        pytest.skip("may not mount a /dev/shm of its own")
    assert (
        "/dev/shm is full: it has 4 MiB"
        in run(box, "batch_too_big", prefix=[*small, "sh"])["advice"]
    )


def stress(box, *program):
    flags = ["--trials", "1", "--stall-after", "1", "--timeout", "150"]
    return box.report("stress", *flags, "--", sys.executable, *program)[1]


def test_a_deadlocked_trial_ends_at_stall_after_with_both_lines(box):
    (incident,) = stress(box, PROGRAMS / "blocked.py", "python_locks")["incidents"]
    assert incident["kind"] == "hang" and incident["waited_seconds"] < 100
    assert incident["culprits"][0]["frame"]["function"] == "python_locks"
    assert "in other_python_order" in incident["summary"] and incident["proved"]


@pytest.mark.parametrize(
    "wait",
    [
        "time.sleep(3)",
        "e = threading.Event(); threading.Timer(3, e.set).start(); e.wait()",
        "os.system('sleep 3 | cat')",
    ],
)
def test_a_trial_that_waits_for_a_timer_has_until_its_timeout(box, wait):
    report = stress(box, "-c", f"import os, threading, time; {wait}")
    assert (report["incidents"], report["runs"][0]["outcomes"]["passed"]) == ([], 1)


def test_ctrl_c_on_a_hung_job_does_not_replace_its_cause(box):
    daemon = watch(box, "upload_never_ends")
    before = daemon.alarm(lambda i: "thread pool worker" in i["summary"])
    os.kill(before["culprits"][0]["pid"], signal.SIGINT)
    after = daemon.alarm(lambda i: i["proved"])  # its pool keeps it from exiting
    assert (after["id"], after["summary"]) == (before["id"], before["summary"])
    alone = {"GPUWATCH_SOCKET": "none", "GPUWATCH_STATE_DIR": str(box.directory / "other")}
    (late,) = box.report("--once", "--no-stress", "--stall-after", "1.5", env=alone)[1]["incidents"]
    assert "It was interrupted at" in late["advice"] and "is the cause" not in late["advice"]


@pytest.mark.parametrize("transfer", ["upload", "download_in_a_thread"])
def test_a_transfer_is_stuck_only_if_no_data_flows(box, transfer):
    program = [sys.executable, PROGRAMS / "blocked.py"]
    found = {}
    for name in ("slow", "stalled"):
        (box.directory / "sent").unlink(missing_ok=True)
        pid = box.start([*program, f"{name}_{transfer}"]).pid
        wait_for(lambda: box.marked("sent"))
        report = box.report("--once", "--stall-after", "1.5", "--pid", pid)[1]
        found[name] = [each["kind"] for each in report["incidents"]]
    assert found == {"slow": [], "stalled": ["hang"]}


@pytest.mark.parametrize("shape", ["thread_pool", "gathered"])
def test_calls_to_a_slow_service_are_a_hang_only_if_one_never_returns(box, shape):
    found = {}
    for name, stuck in {"healthy": [], "stuck": [2]}.items():
        pid = box.start([sys.executable, PROGRAMS / "callers.py", shape, *stuck]).pid
        report = box.report("--once", "--stall-after", "1.5", "--pid", pid)[1]
        found[name] = [each["kind"] for each in report["incidents"] if each["severity"] != "info"]
    assert found == {"healthy": [], "stuck": ["hang"]}


def test_a_child_that_is_joined_before_its_queue_is_drained(box):
    command = [sys.executable, PROGRAMS / "blocked.py", "joins_before_it_drains"]
    done, report = box.run(command, "--on-hang", "kill", "--stall-after", "1")
    assert done.returncode == 124 and "before you join it" in said(report["incidents"][0])


def test_a_hang_that_was_killed_with_nothing_watching_is_listed_as_ended(box):
    job = box.start([sys.executable, PROGRAMS / "blocked.py", "python_locks"])
    wait_for(lambda: box.report("--once", "--stall-after", "1", "--pid", job.pid)[1]["incidents"])
    (before,) = box.report("incidents")[1]["incidents"]
    job.kill()
    job.wait()
    (after,) = box.report("incidents", before["id"])[1]["incidents"]
    assert (before["ending"], after["ending"]) == (None, "ended")
    assert box.report("incidents")[1]["status"] == "ok"


def test_a_shell_scripts_failure_names_its_program_and_the_first_exception(box):
    code = (
        "try:\n    open('vocab.json')\nexcept OSError as e:\n    raise KeyError('no model') from e"
    )
    (box.directory / "train.py").write_text(code)
    (box.directory / "job.sh").write_text(f"{sys.executable} train.py\nexit $?")
    (incident,) = box.run(["bash", "job.sh"])[1]["incidents"]
    assert incident["summary"] == "job.sh: train.py raised KeyError: 'no model'"
    assert "while handling FileNotFoundError" in incident["advice"]


def test_a_command_that_waits_on_a_closed_queue_is_stuck(box):
    command = [sys.executable, PROGRAMS / "blocked.py", "producer_finished"]
    done, report = box.run(command, "--on-hang", "kill", "--stall-after", "1")
    assert done.returncode == 124 and "No thread or process is left" in said(report["incidents"][0])


def test_a_rank_that_is_followed_late_is_judged_with_its_job(box):
    with open(box.directory / "job.log", "w") as log:
        # The engine runs in this process, and would take its descendants for its own helpers.
        orphaned = ["sh", "-c", '"$@" &', "-", *command("key_never_set")]
        box.start(orphaned, {"MASTER_PORT": free_port()}, stderr=log).wait()

    def ranked(view):
        own = {process.pid for process in box.survivors()}
        return next((j for j in view.jobs if len(j.ranks) == 2 and j.pids <= own), None)

    def tick():
        return engine.run(lambda _: True, patient=False)

    with contextlib.closing(Engine(Config(), None)) as engine:
        pid = wait_for(lambda: ranked(tick()), "both ranks").ranks[0].pid
        engine.follow(pid, Followed())
        listed = [job for job in tick().report.jobs if any(row.pid == pid for row in job.ranks)]
    assert [len(job.ranks) for job in listed] == [2]


def test_a_job_that_is_split_off_another_has_an_id_of_its_own(box, monkeypatch):
    # The tracker runs in this process, and would take its descendants for its own helpers.
    orphaned = ["sh", "-c", '"$@" &', "-", *command("key_never_set")]
    box.start(orphaned, {"MASTER_PORT": free_port()}).wait()

    def jobs_of(size):
        own = {process.pid for process in box.survivors()}
        return [job for job in tracker.sample() if len(job.ranks) == size and job.pids <= own]

    with contextlib.closing(JobTracker("host", lambda: None, only_followed=False)) as tracker:
        (whole,) = wait_for(lambda: jobs_of(2), "the job")
        ranks = [{rank.pid: rank.rank} for rank in whole.ranks]
        # A job is named after the first rank to be found, so that is the one to leave it.
        ranks.sort(key=lambda each: job_id(procfs.stat(min(each))) == whole.id)
        monkeypatch.setattr(grouping, "group", lambda _: ranks)
        assert len({job.id for job in jobs_of(1)}) == 2
