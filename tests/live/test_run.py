"""`gpuwatch run` leaves its command as it would be without it."""

import contextlib
import fcntl
import json
import os
import random
import signal
import subprocess
import sys
import termios

import psutil
import pytest
from support.processes import (
    GPUWATCH,
    culprit_ranks,
    free_port,
    has_native_frames,
    scenario_command,
    wait_for,
)

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


def test_streams_and_status_pass_through(box):
    done = box.gpuwatch("run", "--", "sh", "-c", "cat; echo oops >&2; exit 42", input="in\n")
    assert (done.returncode, done.stdout, done.stderr) == (42, "in\n", "oops\n")


def test_merged_streams_keep_their_order(box):
    script = "for i in $(seq 300); do echo out $i; echo err $i >&2; done"
    process = box.start([GPUWATCH, "run", "sh", "-c", script], stderr=subprocess.STDOUT, **PIPES)
    assert process.stdout.read() == "".join(f"out {i}\nerr {i}\n" for i in range(1, 301))


def test_environment_descriptors_and_signal_settings_are_unchanged(box):
    script = "trap '' HUP; exec 7</dev/null; exec \"$@\""
    probes = (["env"], ["ls", "/proc/self/fd"], ["grep", "^Sig[BI]", "/proc/self/status"])
    for probe in probes:
        plain, watched = (
            set(box.start(["sh", "-c", script, "sh", *prefix, *probe], **PIPES).stdout.readlines())
            for prefix in ([], [GPUWATCH, "run", "--"])
        )
        assert plain ^ watched == ({"TORCH_FR_BUFFER_SIZE=2000\n"} if probe == ["env"] else set())


@pytest.mark.parametrize(("command", "status"), [("no-such-program", 127), ("/dev/null", 126)])
def test_a_command_that_cannot_start(box, command, status):
    done = box.gpuwatch("run", "--", command)
    assert (done.returncode, command in done.stderr) == (status, True)


def test_an_unwritable_report_is_refused_before_the_job_runs(box):
    done = box.gpuwatch("run", "--report", "/no/such/dir/r.json", "--", "touch", "ran")
    assert (done.returncode, box.marked("ran")) == (3, False)


def test_an_exception_is_seen_when_stderr_is_a_file(box):
    with (box.directory / "log").open("w") as log:
        box.start(
            [GPUWATCH, "run", "--report", "r.json", sys.executable, "-c", "1/0"], stderr=log
        ).wait()
    assert "ZeroDivisionError" in json.loads(box.marked("r.json"))["incidents"][0]["summary"]


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_job_exactly_once(box, send):
    code = """
import signal
wanted = {signal.SIGTERM, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print(flush=True)
while True:
    print(signal.sigwait(wanted).name, flush=True)
"""
    process = box.start([GPUWATCH, "run", "--", sys.executable, "-c", code], **PIPES)
    process.stdout.readline()
    for _ in range(2):
        send(process.pid, signal.SIGTERM)
        assert process.stdout.readline() == "SIGTERM\n"
        os.kill(process.pid, signal.SIGUSR1)  # forwarded in order, so a duplicate would come first
        assert process.stdout.readline() == "SIGUSR1\n"
    send(process.pid, signal.SIGHUP)
    assert process.wait() == 129


def test_on_hang_kill_takes_stacks_and_ends_everything(box):
    flags = ("--on-hang", "kill", "--stall-after", "1")
    done, report = box.run(scenario_command("stopped"), *flags, env={"MASTER_PORT": free_port()})
    (incident,) = report["incidents"]
    assert (done.returncode, incident["kind"], culprit_ranks(incident)) == (
        124,
        "stalled_rank",
        [1],
    )
    assert has_native_frames(incident) and "rank 1 is stopped" in done.stderr
    assert box.survivors() == []


def quick_stalls(**more):
    """From the environment, the setting does not make --on-hang kill act at the warning."""
    return {"MASTER_PORT": free_port(), "GPUWATCH_WATCH_STALL_AFTER": "1", **more}


@pytest.mark.parametrize(
    ("scenario", "flags", "severity", "waited"),
    [
        ("stuck_loader", ["--on-hang", "kill"], "critical", 6),
        ("stuck_loader", ["--kill-after", "3"], "warning", 3),
        (
            "stuck_loader",
            ["--on-hang", "kill", "--stall-after", "1", "--kill-after", "7"],
            "critical",
            7,
        ),
        ("group_order", ["--on-hang", "kill", "--kill-after", "1h"], "critical", 0),
    ],
)
def test_when_a_hang_is_killed(box, scenario, flags, severity, waited):
    done, report = box.run(scenario_command(scenario), *flags, env=quick_stalls())
    (incident,) = report["incidents"]
    assert (done.returncode, incident["waited_seconds"] >= waited) == (124, True)
    assert f"gpuwatch: {severity.upper()}" in done.stderr


def test_a_wait_that_ends_before_it_turns_critical_is_not_killed(box):
    env = quick_stalls(GPUWATCH_WATCH_STALL_AFTER="2", LONG="4")
    done, _ = box.run(scenario_command("sleeps_through_a_download"), "--on-hang", "kill", env=env)
    assert (done.returncode, "WARNING" in done.stderr) == (0, True)


def test_kill_after_does_not_go_with_report(box):
    done = box.gpuwatch("run", "--on-hang", "report", "--kill-after", "5", "--", "true")
    assert (done.returncode, "--on-hang kill" in done.stderr) == (3, True)


@pytest.mark.parametrize(("leaves", "lines"), [("os._exit", [2]), ("sys.exit", [])])
def test_a_torch_program_that_exits_in_mid_call_gets_its_line(box, leaves, lines):
    done, report = box.run([sys.executable, "-c", f"import os, sys, torch\n{leaves}(3)"])
    found = [
        culprit["frame"]["line"] for each in report["incidents"] for culprit in each["culprits"]
    ]
    assert (done.returncode, found) == (3, lines)


def test_on_hang_kill_sees_through_a_shell(box):
    code = "import ctypes\ndef hog():\n    ctypes.PyDLL(None).pause()\nhog()"
    done, report = box.run(
        ["sh", "-c", '"$0" -c "$1"; true', sys.executable, code],
        "--on-hang",
        "kill",
        "--stall-after",
        "1",
    )
    (incident,) = report["incidents"]
    assert (done.returncode, incident["culprits"][0]["frame"]["function"]) == (124, "hog")


# After each two steps its counter is back at the same address.
ALIASED_LOOP = """
import time
time.sleep(0.1)
for step in range(1000, 1500):
    time.sleep(0.8 if step < 1002 else 0.02 * (step % 2))
"""


@pytest.mark.parametrize(
    "command",
    [
        ["sh", "-c", "for i in 1 2 3 4 5 6; do sleep 0.5; done"],
        [sys.executable, "-c", "import time\nfor step in range(6): time.sleep(0.5)"],
        [sys.executable, "-c", ALIASED_LOOP],
    ],
)
def test_a_quiet_command_that_moves_is_not_killed(box, command):
    done, report = box.run(command, "--on-hang", "kill", "--stall-after", "1.5")
    assert (done.returncode, report["incidents"]) == (0, [])


# It signals itself, starts threads, and lets children crash, so that the tracer is always in the
# middle of something. Any signal that is lost or altered changes the line that it prints.
BUSY_JOB = """
import os, signal, sys, threading
received, statuses = [], []
signal.signal(signal.SIGUSR1, lambda *_: received.append(1))
print(os.getppid(), flush=True)
input()
for step in range(12):
    print(step, flush=True)
    for _ in range(50):
        signal.raise_signal(signal.SIGUSR1)
    thread = threading.Thread(target=int)
    thread.start()
    thread.join()
    if (child := os.fork()) == 0:
        os.kill(os.getpid(), signal.SIGSEGV)
        os._exit(0)
    statuses.append(os.WTERMSIG(os.waitpid(child, 0)[1]))
    print("still here", file=sys.stderr, flush=True)
print(len(received), statuses.count(signal.SIGSEGV))
"""


@pytest.mark.parametrize("seed", range(12))
def test_killing_gpuwatch_at_any_point_leaves_the_job_alone(box, seed):
    source = random.Random(seed)
    process = box.start(
        [GPUWATCH, "run", "--", sys.executable, "-c", BUSY_JOB], stderr=subprocess.PIPE, **PIPES
    )
    supervisor = psutil.Process(int(process.stdout.readline()))
    print(file=process.stdin, flush=True)
    for _ in range(source.randrange(1, 9)):
        process.stdout.readline()
    if seed % 2:  # aim for the capture of a crashed child
        with contextlib.suppress(psutil.Error):
            for _ in range(200):
                if any(
                    p.status() == "tracing-stop"
                    for c in supervisor.children()
                    for p in c.children()
                ):
                    break
    for victim in ([supervisor], [supervisor, process], [process])[seed % 3]:
        with contextlib.suppress(psutil.Error):
            victim.kill()
    assert process.stdout.read().splitlines()[-1] == "600 12"
    assert process.stderr.read().count("still here") == 12


@pytest.mark.parametrize("answered", [False, True])
def test_the_relay_outlives_a_supervisor_that_dies_mid_request(box, answered):
    code = f"""
import os, select
from gpuwatch.capture.stderr import Relay
relay = Relay(os.memfd_create("copy"))
relay._control.send(b"?")
if {answered}:
    select.select([relay._control], [], [])
relay._control.close()
for _ in range(2000):
    os.write(relay.writer, b"x" * 99)
"""
    process = box.start([sys.executable, "-c", code], stderr=subprocess.PIPE)
    assert process.stderr.read() == b"x" * 198_000


def test_a_dumper_that_is_killed_mid_pause_leaves_no_thread_stopped(box, sees_other_jobs):
    target = box.start([sys.executable, "-c", "print(flush=True)\nwhile True: pass"], **PIPES)
    target.stdout.readline()
    code = (
        f"from gpuwatch.capture import live\nwith live._seized({target.pid}): print(flush=True); "
        "input()"
    )
    dumper = box.start([sys.executable, "-c", code], **PIPES)
    dumper.stdout.readline()
    assert psutil.Process(target.pid).status() == "tracing-stop"
    dumper.kill()
    wait_for(lambda: psutil.Process(target.pid).status() == "running")


def test_taking_stacks_does_not_interrupt_epoll(box, sees_other_jobs):
    code = """
import ctypes, select
poll = select.epoll()
poll.register(0, select.EPOLLIN)
print(flush=True)
print(ctypes.CDLL(None).epoll_wait(poll.fileno(), ctypes.create_string_buffer(16), 1, -1))
"""
    target = box.start([sys.executable, "-c", code], **PIPES)
    target.stdout.readline()
    assert "epoll_" in box.gpuwatch("stacks", target.pid).stdout
    assert target.communicate("\n")[0] == "1\n"


def test_ctrl_c_ends_a_shells_loop(box):
    script = f"for n in 1 2; do {GPUWATCH} run -- sh -c 'echo $0; exec sleep 99' $n; done"
    shell = box.start(
        ["bash", "-c", script],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **PIPES,
    )
    assert shell.stdout.readline() == "1\n"
    os.killpg(shell.pid, signal.SIGINT)
    assert (shell.stdout.readline(), shell.wait()) == ("", -signal.SIGINT)


@pytest.mark.parametrize("redirection", ["", "2>&-", "<&- >&- 2>&-"])
def test_odd_arguments_streams_and_scripts_leave_the_status_alone(box, redirection):
    (script := box.directory / "no-first-line").write_text("sh -c 'kill -SEGV $$'; exit 7")
    script.chmod(0o755)
    command = f'"$0" run --report r.json -- ./no-first-line "$(printf "caf\\351")" {redirection}'
    assert box.start(["sh", "-c", command, GPUWATCH]).wait() == 7
    (incident,) = json.loads(box.marked("r.json"))["incidents"]
    assert ("caf" in incident["command"], incident["directory"]) == (True, str(box.directory))


def test_a_schedulers_warning_signal_is_passed_on(box):
    script = "trap 'exit 9' XCPU; echo; while :; do sleep 0.1; done"
    process = box.start([GPUWATCH, "run", "--", "sh", "-c", script], **PIPES)
    process.stdout.readline()
    process.send_signal(signal.SIGXCPU)
    assert process.wait() == 9


def test_the_job_can_still_write_when_all_of_gpuwatch_is_killed(box):
    script = "echo; read _; seq 50000 >&2; echo done"
    process = box.start(
        [GPUWATCH, "run", "--", "sh", "-c", script], stderr=subprocess.PIPE, **PIPES
    )
    process.stdout.readline()
    ours = box.survivors(lambda each: any("gpuwatch" in word for word in each.cmdline()))
    for victim in ours:
        with contextlib.suppress(psutil.NoSuchProcess):  # the GPU probe ends by itself
            victim.kill()
    written, errors = process.communicate("\n")
    assert (len(ours) >= 3, written, errors.count("\n")) == (True, "done\n", 50000)


def test_a_stderr_that_takes_nothing_does_not_end_the_job(box):
    with open("/dev/full", "w") as full:
        script = "for line in $(seq 100000); do echo $line >&2; done; echo done"
        process = box.start([GPUWATCH, "run", "--", "sh", "-c", script], stderr=full, **PIPES)
    assert (process.communicate()[0], process.returncode) == ("done\n", 0)


def test_a_relay_that_is_killed_behind_a_slow_reader_loses_nothing_and_run_says_so(box):
    script = "echo $PPID; seq 200000 >&2"
    process = box.start([GPUWATCH, "run", "sh", "-c", script], stderr=subprocess.PIPE, **PIPES)
    supervisor = psutil.Process(int(process.stdout.readline()))
    (relay,) = (child for child in supervisor.children() if child.cmdline() == supervisor.cmdline())

    def is_backed_up():
        waiting = fcntl.ioctl(process.stderr, termios.FIONREAD, bytes(4))
        return int.from_bytes(waiting, sys.byteorder) > 60_000 and relay.status() == "sleeping"

    wait_for(is_backed_up, "a full pipe")
    relay.kill()
    *numbers, word = process.communicate()[1].splitlines()
    assert (numbers == list(map(str, range(1, 200001))), process.returncode) == (True, 0)
    assert "relay of the job's stderr was killed" in word


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("sleep 3; true", 0),
        (f"exec {sys.executable} -c 'import time; time.sleep(3)'", 0),
        ("cp /bin/sleep srun; ./srun 12; true", 0),
        ("sleep 999; true", 124),
    ],
)
def test_a_pause_and_work_that_is_done_elsewhere_are_no_hang(box, script, status):
    flags = "--on-hang=kill", "--stall-after=0.5"
    assert box.gpuwatch("run", *flags, "--", "sh", "-c", script).returncode == status


GROUP = """
import asyncio
async def fetch(shard):
    raise ValueError(f"bad shard {shard}")
async def main():
    async with asyncio.TaskGroup() as group:
        group.create_task(fetch(1)), group.create_task(fetch(2))
asyncio.run(main())
"""
HOOK_EXITS = """
import os, threading
threading.excepthook = lambda error: (threading.__excepthook__(error), os._exit(1))
threading.Thread(target=lambda: int("abc")).start()
threading.Event().wait()
"""
LOGS_AND_GOES_ON = """
import logging, sys
try:
    import apex_missing
except ImportError:
    logging.exception("no fused kernels")
sys.exit("the loss is NaN")
"""
OUTLIVES_A_CRASH = """
import subprocess, sys, time
subprocess.run([sys.executable, "-c", "import ctypes; ctypes.string_at(0)"])
time.sleep(2)
{}["lr"]
"""
WORKER_IS_KILLED = """
import concurrent.futures, multiprocessing, os
def work():
    os.kill(os.getpid(), 9)
context = multiprocessing.get_context("fork")
concurrent.futures.ProcessPoolExecutor(1, context).submit(work).result()
"""
RETRIED = """
import sys
if sys.argv[1] == "fetch":
    raise OSError("the mirror is down")
[][0]
"""


@pytest.mark.parametrize(
    ("code", "script", "words"),
    [
        (GROUP, None, ["raised ValueError: bad shard 1"]),
        (HOOK_EXITS, None, ["raised ValueError: invalid literal"]),
        (LOGS_AND_GOES_ON, None, ["failed after logging ModuleNotFoundError"]),
        (OUTLIVES_A_CRASH, None, ["crashed with SIGSEGV", "raised KeyError"]),
        (WORKER_IS_KILLED, None, ["was killed by SIGKILL"]),
        (RETRIED, "$0 job.py fetch || true; $0 job.py train; exit", ["raised IndexError"]),
    ],
    ids=["group", "hook", "logged", "outlived", "pool", "retried"],
)
def test_the_error_that_ended_a_command_is_the_one_named(box, code, script, words):
    (box.directory / "job.py").write_text(code)
    command = ["sh", "-c", script, sys.executable] if script else [sys.executable, "job.py"]
    summaries = [each["summary"] for each in box.run(command)[1]["incidents"]]
    assert len(summaries) == len(words), summaries
    assert all(any(each in summary for summary in summaries) for each in words), summaries
