"""Real deaths, under `gpuwatch run` and beside the daemon."""

import os
import signal
import subprocess
import sys

import pytest
from support.processes import (
    GPUWATCH,
    PROGRAMS,
    SCENARIOS,
    culprit_line,
    culprit_ranks,
    frames_of,
    free_port,
    scenario_command,
    wait_for,
)

from gpuwatch.capture.live import take_stacks
from gpuwatch.system import procfs

X86_ONLY = pytest.mark.skipif(os.uname().machine != "x86_64", reason="traps differ elsewhere")


def native(faults, *functions):
    return [sys.executable, PROGRAMS / "call_native.py", faults, *functions]


def faulted(incident):
    (thread,) = (t for stack in incident["stacks"] for t in stack["threads"] if t["faulted"])
    return thread["frames"]


@pytest.mark.parametrize(
    ("call", "name", "function", "under_python"),
    [
        ("write_nowhere", "SIGSEGV", "write_nowhere", True),
        ("thread:write_nowhere", "SIGSEGV", "write_nowhere", True),
        ("write_on_thread", "SIGSEGV", "write_nowhere", False),
        ("write_on_many_threads", "SIGSEGV", "write_nowhere", False),
        ("break_destructor", "SIGSEGV", "engine::release(int)", False),
        ("recurse", "SIGSEGV", "recurse", True),
        ("recurse_on_thread", "SIGSEGV", "recurse", False),
        ("give_up", "SIGABRT", "give_up", True),
        ("throw_on_thread", "SIGABRT", "throw_up", False),
        ("read_past_end", "SIGBUS", "read_past_end", True),
        pytest.param("divide", "SIGFPE", "divide", True, marks=X86_ONLY),
        pytest.param("illegal", "SIGILL", "illegal", True, marks=X86_ONLY),
    ],
)
@pytest.mark.parametrize("faulthandler", ["", "1"])
def test_the_signal_and_frame(box, faults, call, name, function, under_python, faulthandler):
    done, report = box.run(native(faults, call), env={"PYTHONFAULTHANDLER": faulthandler})
    (incident,) = report["incidents"]
    assert done.returncode == 128 + signal.Signals[name]
    assert (report["status"], incident["kind"], incident["signal"]) == ("critical", "crash", name)
    frame = incident["culprits"][0]["frame"]
    assert (frame["function"], frame["library"]) == (function, faults)
    python = [f["function"] for f in faulted(incident) if f["file"]]
    assert python[:1] == ["user_step"] * under_python
    assert function.partition("(")[0] in done.stderr
    if function in ("write_nowhere", "engine::release(int)"):
        assert incident["fault_address"] == "0x18"
    if function == "throw_up":
        assert (
            "the ring is broken" in incident["advice"]
            and "the ring is broken" in incident["stderr"]
        )


def test_frames_are_merged_in_call_order(box, faults):
    code = f"""
import ctypes
def inner(*_):
    ctypes.CDLL({faults!r}).write_nowhere()
def outer():
    ctypes.CDLL(None).qsort(ctypes.create_string_buffer(2), 2, 1, ctypes.CFUNCTYPE(None)(inner))
outer()
"""
    _, report = box.run([sys.executable, "-c", code])
    wanted = ("write_nowhere", "inner", "qsort_r", "outer", "<module>")
    assert (
        tuple(f["function"] for f in faulted(report["incidents"][0]) if f["function"] in wanted)
        == wanted
    )


def test_a_stripped_program_below_a_shell(box, cxx):
    program = cxx("faults.cc", "program", "-DPROGRAM", "-s")
    done, report = box.run(["sh", "-c", f"{program}; exit 7"])
    (incident,) = report["incidents"]
    frame = incident["culprits"][0]["frame"]
    assert (done.returncode, frame["function"], frame["library"]) == (7, None, program)
    assert 0 < frame["offset"] < os.path.getsize(program)


def test_a_handled_fault_is_no_alarm_and_hides_no_later_crash(box, faults):
    done, report = box.run(native(faults, "fault_on_purpose"))
    assert (done.returncode, done.stderr, report["incidents"]) == (0, "", [])
    (incident,) = box.run(native(faults, "fault_on_purpose", "give_up"))[1]["incidents"]
    assert (incident["signal"], incident["fault_address"]) == ("SIGABRT", None)


def test_a_handler_that_exits_still_gives_the_fault(box, faults):
    done, report = box.run(native(faults, "exit_from_handler"))
    (incident,) = report["incidents"]
    assert (done.returncode, incident["signal"]) == (70, "SIGSEGV")
    assert faulted(incident)[0]["function"] == "write_nowhere"


@pytest.mark.parametrize(
    ("statement", "kind", "status"),
    [
        ("raise ValueError('bad')", "exception", 1),
        ("raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB')", "gpu_oom", 1),
        ("raise RuntimeError('CUDA error: an illegal memory access\\nmore')", "cuda_error", 1),
        ("os.kill(os.getpid(), 9)", "killed", 137),
    ],
)
def test_deaths_in_python(box, statement, kind, status):
    done, report = box.run(
        [sys.executable, "-c", f"import os\ndef user_step():\n    {statement}\nuser_step()"]
    )
    (incident,) = report["incidents"]
    frame = incident["culprits"][0]["frame"]
    assert (done.returncode, incident["kind"], frame["function"], frame["line"]) == (
        status,
        kind,
        "user_step",
        3,
    )


def test_a_child_that_is_killed_on_purpose_is_no_incident(box):
    code = "import subprocess; p = subprocess.Popen(['sleep', '99']); p.kill(); p.wait()"
    assert box.run([sys.executable, "-c", code])[1]["incidents"] == []


def test_host_oom_rests_on_the_kernels_word(box, small_cgroup):
    enter = ["sh", "-c", f'echo $$ > {small_cgroup}/cgroup.procs; exec "$@"', "sh"]
    done, report = box.run([*enter, sys.executable, "-c", "b'x' * 2**30"])
    (incident,) = report["incidents"]
    assert (done.returncode, incident["kind"]) == (137, "host_oom")
    assert "Killed process" in incident["kernel_log"]


def test_repeats_are_one_incident_with_a_count(box, cxx):
    program = cxx("faults.cc", "named", "-DPROGRAM")
    _, report = box.run(["sh", "-c", f"for i in 1 2 3 4 5 6; do {program}; done"])
    assert [incident["count"] for incident in report["incidents"]] == [6]
    box.run([program])
    (stored,) = box.report("incidents")[1]["incidents"]
    assert (stored["count"], stored["signature"]) == (7, "SIGSEGV write_nowhere < main < _start")


@pytest.mark.parametrize("refused", [False, True])
def test_without_ptrace_faulthandler_stands_in(box, faults, refused):
    # A process that is traced already can't be traced again.
    prefix = [GPUWATCH, "run", "--"] if refused else []
    done, report = box.run(
        native(faults, "write_nowhere"), *[] if refused else ["--no-trace"], prefix=prefix
    )
    (incident,) = report["incidents"]
    assert (done.returncode, incident["signal"]) == (139, "SIGSEGV")
    assert incident["culprits"][0]["frame"]["function"] == "user_step"
    assert ("ptrace was refused" if refused else "tracing is off") in done.stderr


@pytest.mark.parametrize(
    ("name", "launcher", "kind", "rank"),
    [
        ("segfaults", "fork", "crash", 1),
        ("dies", "fork", "killed", 1),
        ("raises", "fork", "exception", 2),
        ("raises", "spawn", "exception", 2),
        ("aborts_after_raising", "spawn", "exception", 2),
        ("aborts_after_raising", "torchrun", "exception", 2),
        ("mismatch_size", "fork", "collective_mismatch", 1),
        ("times_out", "torchrun", "collective_timeout", 2),
    ],
)
def test_one_ranks_fault_is_one_incident(box, name, launcher, kind, rank):
    _, report = box.run(scenario_command(name, launcher), env={"MASTER_PORT": free_port()})
    (incident,) = report["incidents"]
    assert (incident["kind"], culprit_ranks(incident)) == (kind, [rank]), incident["summary"]
    lines = [incident["culprits"][0]["frame"], *frames_of(incident["stacks"][0])]
    assert (name, culprit_line(name)) in [(frame["function"], frame["line"]) for frame in lines]
    if kind == "crash":
        assert incident["libraries"]["libtorch_cpu.so"].startswith("torch 2.")
        assert incident["ranks"][1]["seq"] == 5


@pytest.mark.parametrize("attach", ["false", "true"])
def test_the_daemon_reports_a_death_in_a_job_that_it_did_not_start(
    box, host_pids, sees_other_jobs, attach
):
    daemon = box.daemon(
        "--no-stress", env={"GPUWATCH_WATCH_ATTACH": attach, "GPUWATCH_WATCH_INTERVAL": "0.2"}
    )
    with box.gate():
        box.job("segfaults")
        daemon.wait_until_it_sees()
        status = f"/proc/{daemon.report()['jobs'][0]['ranks'][1]['pid']}/status"
        wait_for(lambda: attach == "false" or procfs.fields(status)["TracerPid"] != "0")
    incident = daemon.alarm()
    assert (incident["kind"], incident["signal"], culprit_ranks(incident)) == (
        "crash",
        "SIGSEGV",
        [1],
    )
    row = incident["ranks"][1]
    assert (row["op"], row["seq"], row["frame"]["function"]) == ("all_reduce", 5, "reduce")
    if attach == "true":
        assert "segfaults" in [frame["function"] for frame in faulted(incident)]
    elif all(
        source["state"] == "ok"
        for source in daemon.report()["sources"]
        if source["name"] == "kernel-log"
    ):
        assert (incident["fault_address"], "segfault at 10" in incident["kernel_log"]) == (
            "0x10",
            True,
        )


def test_a_crash_inside_torch_has_torchs_frames(box):
    code = """
import threading, torch
running = threading.Event()
def work():
    while True:
        torch.ones(64, 64) + 1
        running.set()
for _ in range(4):
    threading.Thread(target=work, daemon=True).start()
running.wait()
"""
    _, report = box.report(
        "stress", "--trials", "6", "--fail-fast", "--", sys.executable, "-c", code
    )
    frames = faulted(report["incidents"][0])
    # Where in torch it dies is up to the race.
    assert any("/torch/lib/" in (f["library"] or "") and f["function"] for f in frames), report


def test_simultaneous_faults_keep_their_stack_when_a_handler_removes_itself(box, faults):
    command = native(faults, "write_on_many_threads")
    _, report = box.report(
        "stress", "--trials", "16", "--", *command, env={"PYTHONFAULTHANDLER": "1"}
    )
    (incident,) = report["incidents"]
    assert (incident["count"], incident["culprits"][0]["frame"]["function"]) == (
        16,
        "write_nowhere",
    )


def test_an_interpreter_with_no_layout_falls_back_to_py_spy(box, sees_other_jobs, monkeypatch):
    monkeypatch.setattr("gpuwatch.sensors.cpython.interpreter._layouts", dict)
    code = "def ask():\n    print(flush=True); input()\nask()"
    child = box.start([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    child.stdout.readline()
    (stack,) = take_stacks([child.pid])
    assert ("py-spy" in stack.note, stack.threads[0].frames[0].function) == (True, "ask")


def test_the_daemon_reads_why_an_untraced_rank_died_from_its_log(box, sees_other_jobs):
    daemon = box.daemon("--no-stress")
    with box.gate(), open(box.directory / "job.log", "w") as log:
        box.start(scenario_command("mismatch_size"), {"MASTER_PORT": free_port()}, stderr=log)
        daemon.wait_until_it_sees()
    incident = daemon.alarm()
    assert (incident["kind"], culprit_ranks(incident)) == ("collective_mismatch", [1])
    assert incident["culprits"][0]["frame"]["line"] == culprit_line("mismatch_size")


def test_a_daemon_and_run_store_one_incident_for_one_crash(box, sees_other_jobs):
    daemon = box.daemon("--no-stress")
    with box.gate():
        command = [GPUWATCH, "run", *scenario_command("segfaults")]
        run = box.start(command, {"MASTER_PORT": free_port()})
        daemon.wait_until_it_sees()
    run.wait()
    heard = daemon.alarm()
    (stored,) = box.report("incidents")[1]["incidents"]
    assert (stored["id"], stored["count"]) == (heard["id"], 1)
    assert "segfaults" in [frame["function"] for frame in faulted(heard)]
    wait_for(
        lambda: box.report("incidents", heard["id"], "--ack")[1]["incidents"][0]["acknowledged_at"]
    )
    wait_for(lambda: daemon.report()["status"] == "ok")


def test_two_runs_with_different_bugs_are_two_incidents(box, sees_other_jobs):
    daemon, log = box.daemon("--no-stress"), box.directory / "job.log"

    def run(**env):
        before = len(daemon.alarms())
        with box.gate(), log.open("w") as file:
            command = scenario_command("mismatch_size")
            job = box.start(command, {"MASTER_PORT": free_port(), **env}, stderr=file)
            daemon.wait_until_it_sees()
        job.wait()
        wait_for(lambda: len(daemon.alarms()) > before and not daemon.report()["jobs"])
        return daemon.alarms()[0]

    first = run()
    box.gpuwatch("incidents", first["id"], "--ack")
    run(ODD_RANK="2")
    stored = box.report("incidents")[1]["incidents"]
    found = [(culprit_ranks(i), i["count"], bool(i["acknowledged_at"])) for i in stored]
    assert found == [([2], 1, False), ([1], 1, True)]


def test_a_programs_own_connection_error_is_no_lost_peer(box):
    code = "def fetch():\n    raise ConnectionResetError(104, 'Connection reset by peer')\nfetch()"
    (incident,) = box.run([sys.executable, "-c", code])[1]["incidents"]
    assert (incident["kind"], incident["culprits"][0]["frame"]["function"]) == (
        "exception",
        "fetch",
    )


def test_a_restart_is_not_blamed_on_the_attempt_before(box):
    launcher, *rest = scenario_command("fails_twice", "torchrun", 2)
    _, report = box.run([launcher, "--max-restarts=1", *rest])
    found = sorted((i["kind"], culprit_ranks(i)) for i in report["incidents"])
    assert found == [("crash", [1]), ("exception", [1])]


def test_a_rank_that_a_slow_tracer_holds_at_its_crash_is_not_stalled(box, sees_other_jobs):
    daemon = box.daemon("--no-stress", env={"GPUWATCH_WATCH_ATTACH": "true"})
    with box.gate():
        box.job("segfaults")
        daemon.wait_until_it_sees()
        pids = [row["pid"] for row in daemon.report()["jobs"][0]["ranks"]]

        def tracers():
            return {int(procfs.fields(f"/proc/{pid}/status")["TracerPid"]) for pid in pids}

        wait_for(lambda: 0 not in tracers(), "the tracer")
        (tracer,) = tracers()
        os.kill(tracer, signal.SIGSTOP)  # as if it got no time on a core
    wait_for(lambda: any((i["waited_seconds"] or 0) > 4 for i in daemon.incidents()))
    assert daemon.alarms() == []
    os.kill(tracer, signal.SIGCONT)
    assert (daemon.alarm()["kind"], culprit_ranks(daemon.alarm())) == ("crash", [1])


def test_with_a_run_for_each_rank_one_crash_is_one_incident(box, sees_other_jobs):
    """As under `srun gpuwatch run`, beside a system daemon that has a store of its own."""
    daemon = box.daemon("--no-stress", env={"GPUWATCH_STATE_DIR": str(box.directory / "system")})
    shared = {"MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    command = [GPUWATCH, "run", "--", sys.executable, SCENARIOS, "segfaults"]
    with box.gate():
        runs = [box.start(command, shared | {"RANK": str(rank)}) for rank in (0, 1)]
        daemon.wait_until_it_sees(ranks=2)
    assert [run.wait() for run in runs] == [1, 139]
    own = box.report("incidents", env={"GPUWATCH_SOCKET": "/none"})[1]["incidents"]
    assert [(i["kind"], culprit_ranks(i)) for i in (*own, daemon.alarm())] == [("crash", [1])] * 2
    assert "gpuwatch run" not in own[0]["advice"] + daemon.alarm()["advice"]
