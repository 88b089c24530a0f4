"""Real gloo jobs, watched by a real daemon."""

import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from support.processes import (
    BIN,
    PROGRAMS,
    SCENARIOS,
    culprit_line,
    culprit_ranks,
    frames_of,
    free_port,
    has_native_frames,
    scenario_command,
    wait_for,
)

pytestmark = pytest.mark.usefixtures("sees_other_jobs")


@pytest.fixture
def daemon(box):
    return box.daemon("--no-stress", env={"GPUWATCH_WATCH_INTERVAL": "0.3"})


def assert_names(incident, kind, ranks, function, path=SCENARIOS):
    assert (incident["kind"], culprit_ranks(incident)) == (kind, ranks), incident["summary"]
    for culprit in incident["culprits"]:
        assert (culprit["frame"]["file"], culprit["frame"]["line"]) == (
            str(path),
            culprit_line(function, path),
        )


HANGS = [
    ("stuck_polling", "stalled_rank", [0], "polls for /never"),
    ("stuck_gil", "stalled_rank", [2], "holds the GIL and sleeps"),
    ("stopped", "stalled_rank", [1], "is stopped"),
    ("stuck_in_thread", "stalled_rank", [1], "rank 1 sleeps"),
    ("async_missing", "stalled_rank", [1], "all_reduce #21"),
    ("pipeline_stall", "stalled_rank", [0], "rank 0 sleeps"),
    ("mismatch_op", "collective_mismatch", [1], "different collective"),
    ("mismatch_silent", "collective_mismatch", [0], "different dtype"),
    ("skipped_call", "collective_mismatch", [1], "different collective"),
    ("ddp_uneven", "collective_mismatch", [1], "different collective"),
    ("group_order", "deadlock", [0, 1], "wait for each other"),
    ("recv_cycle", "deadlock", [0, 1], "wait for each other"),
    ("irecv_cycle", "deadlock", [0, 1], "wait for each other"),
    ("late_start", "startup_hang", [1], "init_process_group"),
]


@pytest.mark.parametrize("cases", [HANGS[::2], HANGS[1::2]])
def test_names_the_rank_and_line(box, cases):
    box.jobs([name for name, *_ in cases])
    daemon = box.daemon("--no-stress")
    for name, kind, ranks, words in cases:
        # A mismatch can be found before the last rank is, and its stacks are then taken again.
        incident = daemon.alarm_in(name, lambda i: has_native_frames(i) and len(i["stacks"]) > 2)
        assert_names(incident, kind, ranks, name)
        assert words in incident["summary"]
        assert [row["rank"] for row in incident["ranks"]] == [0, 1, 2]
        assert sorted(stack["rank"] for stack in incident["stacks"]) == [0, 1, 2]
        holders = [s["rank"] for s in incident["stacks"] for t in s["threads"] if t["holds_gil"]]
        assert name != "stuck_gil" or holders == [2]


@pytest.mark.parametrize(
    "names",
    [
        "long_compute straggler slow_worker subgroups overlap",
        "ping_pong uneven_arguments restarts preparation busy_server",
        "compile slow_download shared_cache long_call_with_the_gil",
    ],
)
def test_healthy_jobs_raise_no_alarm_though_they_overload_the_machine(box, daemon, names):
    names = [f"healthy_{name}" for name in names.split()]
    launcher, seen = box.jobs(names), set()

    def all_have_ended():
        seen.update(job["id"] for job in daemon.report()["jobs"] if len(job["ranks"]) == 3)
        return launcher.poll() is not None

    wait_for(all_have_ended, timeout=170)
    assert all(box.marked(f"{name}/done-{n}") for name in names for n in range(3))
    assert len(seen) >= len(names) and daemon.alarms() == [], daemon.log.read_text()


def test_a_silent_mismatch_among_more_calls_than_are_decoded(box, daemon):
    with box.gate():
        box.job("mismatch_in_a_burst")
        daemon.wait_until_it_sees(seq=10)
        daemon.process.send_signal(signal.SIGSTOP)
    wait_for(lambda: all(box.marked(f"burst-{rank}") for rank in range(3)))
    daemon.process.send_signal(signal.SIGCONT)
    assert_names(daemon.alarm(), "collective_mismatch", [1], "mismatch_in_a_burst")


def test_a_rank_that_writes_a_checkpoint_is_only_slow(box, daemon):
    box.job("healthy_checkpoint").wait()
    (slow,) = daemon.incidents()
    assert (slow["kind"], slow["severity"], culprit_ranks(slow)) == ("slow_rank", "info", [0])
    assert 1700 < slow["timeout_in_seconds"] < 1800


def test_a_torchrun_stall_opens_one_incident_that_resolves(box, daemon):
    os.mkfifo(box.directory / "resume")
    box.job("stuck_then_resumes", "torchrun")
    incident = daemon.alarm(has_native_frames)
    assert_names(incident, "stalled_rank", [1], "stuck_then_resumes")
    assert (incident["severity"], daemon.report()["status"]) == ("warning", "warning")

    code, report = box.report("stacks", incident["culprits"][0]["pid"])
    assert (code, [stack["rank"] for stack in report["stacks"]]) == (0, [0, 1, 2])
    assert "ranks 0, 2, 2 threads" in box.gpuwatch("incidents", incident["id"]).stdout

    (box.directory / "resume").write_text("go")
    assert daemon.alarm(lambda i: i["resolved_at"])["id"] == incident["id"]
    assert daemon.report()["status"] == "ok"
    daemon.process.terminate()
    assert daemon.process.wait() == 0
    (stored,) = box.report("incidents")[1]["incidents"]
    assert stored["resolved_at"] and has_native_frames(stored)


def test_a_loader_worker_belongs_to_its_rank(box, daemon):
    box.job("stuck_worker")
    incident = daemon.alarm(has_native_frames)
    assert_names(incident, "stalled_rank", [1], "__getitem__")
    assert "DataLoader" in incident["summary"]
    assert len(incident["ranks"]) == 3
    (worker,) = (s for s in incident["stacks"] if s["child"] and s["rank"] == 1)
    assert "__getitem__" in [frame["function"] for frame in frames_of(worker)]


def test_a_thread_that_blocks_exit(box, daemon):
    box.job("stuck_at_exit")
    incident = daemon.alarm()
    assert (incident["kind"], culprit_ranks(incident)) == ("exit_hang", [1])


def test_a_missing_remote_rank_blames_nobody_here(box, daemon):
    box.job("healthy", LOCAL_SIZE="2")
    incident = daemon.alarm()
    assert (incident["kind"], incident["culprits"]) == ("startup_hang", [])
    assert "rank 2, not started on this host" in incident["summary"]


def test_without_a_recorder_the_evidence_is_stacks(box, daemon):
    box.job("stuck_loader", TORCH_FR_BUFFER_SIZE="0")
    incident = daemon.alarm()
    assert_names(incident, "stalled_rank", [2], "stuck_loader")
    assert incident["evidence"] == "stacks"
    (source,) = (s for s in daemon.report()["sources"] if s["name"] == "recorder")
    assert "TORCH_FR_BUFFER_SIZE" in source["remedy"]


def test_ucxx_ranks_are_named_by_pid(box, daemon):
    box.start([sys.executable, PROGRAMS / "ucxx_ranks.py"], {"UCX_TLS": "tcp,self"})
    incident = daemon.alarm()
    (culprit,) = incident["culprits"]
    assert (culprit["rank"], culprit["pid"]) == (None, int(box.marked("fault")))
    assert culprit["frame"]["line"] == culprit_line("ring", PROGRAMS / "ucxx_ranks.py")
    assert (incident["kind"], incident["evidence"]) == ("stalled_rank", "stacks")


def test_two_jobs_at_once_of_which_one_is_muted_and_says_so(box):
    box.config.write_text('[watch]\nmute_sites = ["scenarios.py:stuck_polling"]')
    daemon = box.daemon("--no-stress")
    box.job("stuck_polling")
    wait_for(lambda: box.marked("fault"))
    box.job("stuck_loader", "spawn")
    assert_names(daemon.alarm(), "stalled_rank", [2], "stuck_loader")
    states = sorted((job["state"], job["muted"]) for job in daemon.report()["jobs"])
    assert states == [("hung", False), ("running", True)]


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_mpirun(box, daemon):
    local = ["--mca", "oob_tcp_if_include", "lo", "--mca", "plm_rsh_agent", "false"]
    launch = ["mpirun", "--allow-run-as-root", "--oversubscribe", *local, "-n", "2"]
    box.start([*launch, *scenario_command("async_missing", "mpi", 2)], {"MASTER_PORT": free_port()})
    assert_names(daemon.alarm(), "stalled_rank", [1], "async_missing")


def test_ranks_with_slurms_variables_and_no_common_parent(box, daemon):
    step = {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_ID": "0",
        "SLURM_NTASKS": "2",
        "MASTER_PORT": free_port(),
    }
    for rank in range(2):
        command = ["sh", "-c", '"$@"; true', "sh", *scenario_command("late_start", "slurm", 2)]
        box.start(command, step | {"SLURM_PROCID": str(rank)})
    assert_names(daemon.alarm(), "startup_hang", [1], "late_start")


def test_a_job_in_its_own_pid_and_mount_namespaces(box, daemon):
    container = ["unshare", "--pid", "--mount", "--fork", "--mount-proc"]
    if subprocess.run([*container, "true"], capture_output=True).returncode:
        pytest.skip("may not make namespaces")
    # The job's Python and torch are at a path that exists only inside.
    inside = box.directory / "inside"
    inside.mkdir()
    script = f'mount --bind {BIN.parent} {inside} && exec {inside}/bin/python "$@"'
    command = [*container, "sh", "-c", script, "sh", *scenario_command("stuck_gil")[1:]]
    box.start(command, {"MASTER_PORT": free_port()})
    incident = daemon.alarm(has_native_frames)
    assert_names(incident, "stalled_rank", [2], "stuck_gil")
    frames = frames_of(incident["stacks"][0])
    assert any(
        str(inside) in (f["library"] or "") and "Work::wait" in (f["function"] or "")
        for f in frames
    )
    assert any(frame["function"] == "stuck_gil" for frame in frames)


def test_a_job_restarted_by_torchelastic_is_a_new_job(box, daemon):
    command = scenario_command("async_missing", "torchrun", 2)
    box.start([command[0], "--max-restarts=1", *command[1:]])
    first = daemon.alarm()
    os.kill(first["culprits"][0]["pid"], signal.SIGKILL)

    def restarted():
        return [
            j for j in daemon.report()["jobs"] if j["id"] != first["job"] and len(j["ranks"]) == 2
        ]

    (job,) = wait_for(restarted, "the restart")
    assert [row["rank"] for row in job["ranks"]] == [0, 1]
    wait_for(lambda: all(i["resolved_at"] for i in daemon.incidents() if i["job"] == first["job"]))
    assert [i["id"] for i in daemon.incidents() if i["job"] == first["job"]] == [first["id"]]


def test_a_suspended_job_is_not_hung(box, daemon):
    job = box.job("healthy", LONG="600")
    wait_for(lambda: any(j["collectives_per_second"] for j in daemon.report()["jobs"]))
    os.killpg(job.pid, signal.SIGSTOP)
    wait_for(lambda: daemon.report()["jobs"][0]["seconds_since_progress"] > 3)
    assert daemon.report()["jobs"][0]["state"] == "suspended"
    os.killpg(job.pid, signal.SIGCONT)
    wait_for(lambda: daemon.report()["jobs"][0]["seconds_since_progress"] < 1)
    for rank in psutil.Process(job.pid).children():
        rank.terminate()
    wait_for(lambda: not daemon.report()["jobs"], "the job to be forgotten")
    assert daemon.incidents() == []


@pytest.mark.parametrize(
    ("name", "code", "kind", "ranks"),
    [("stuck_loader", 1, "stalled_rank", [2]), ("mismatch_op", 2, "collective_mismatch", [1])],
)
def test_once_beside_a_hung_job(box, name, code, kind, ranks):
    box.job(name)
    wait_for(lambda: box.marked("fault"))
    status, report = box.report("--once", "--no-stress", "--stall-after", "2")
    assert status == code
    (incident,) = report["incidents"]
    assert_names(incident, kind, ranks, name)
    assert has_native_frames(incident)
    assert box.gpuwatch("--once", "--no-stress", "--scope", "node").returncode == 0
    text = box.gpuwatch(
        "--once", "--stall-after", "2", "--pid", incident["culprits"][0]["pid"]
    ).stdout
    assert f"scenarios.py:{culprit_line(name)} in {name}" in text
    assert len(box.report("incidents")[1]["incidents"]) == 1


def test_once_watches_a_single_process(box):
    code = (
        "import threading\ndef wait_for_ever():\n    print(flush=True); "
        "threading.Event().wait()\nwait_for_ever()"
    )
    process = box.start([sys.executable, "-c", code], stdout=subprocess.PIPE)
    process.stdout.readline()
    status, report = box.report("--once", "--pid", process.pid, "--stall-after", "1")
    (incident,) = report["incidents"]
    assert (status, incident["kind"], incident["evidence"]) == (1, "hang", "stacks")
    assert incident["culprits"][0]["frame"]["function"] == "wait_for_ever"


def test_without_permission_it_says_so(box):
    code = (
        "import ctypes, torch.distributed as d; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0);"
        "d.init_process_group('gloo', store=d.HashStore(), rank=0, world_size=1); "
        "print(flush=True); input()"
    )
    job = box.start([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    job.stdout.readline()
    powerless = ["setpriv", "--bounding-set=-all"] if os.geteuid() == 0 else []
    status, report = box.report("--once", "--no-stress", prefix=powerless)
    (source,) = (s for s in report["sources"] if s["name"] == "jobs")
    assert (status, source["state"]) == (3, "denied")
    assert str(job.pid) in source["detail"]
    assert all(word in source["remedy"] for word in ("sudo", "service", "gpuwatch run"))
    refused = box.gpuwatch("stacks", job.pid, prefix=powerless)
    assert (refused.returncode, "sudo" in refused.stderr) == (3, True)


@pytest.mark.gpu(count=2)
def test_a_live_nccl_stall(box, daemon):
    box.job("async_missing", "torchrun", 2, BACKEND="nccl")
    incident = daemon.alarm()
    assert_names(incident, "stalled_rank", [1], "async_missing")
    assert incident["evidence"] == "flight recorder"
