"""The daemon among several users and bad clients, and across reloads and restarts."""

import contextlib
import json
import os
import signal
import socket
import stat
import subprocess
import sys
import time

import psutil
import pytest
from support.namespaces import as_user
from support.processes import GPUWATCH, finding, free_port, scenario_command, wait_for

from gpuwatch import config
from gpuwatch.incidents.tracker import IncidentTracker
from gpuwatch.service import limits

ALICE, BOB, STAFF = 1234, 1235, 4321
needs_root = pytest.mark.skipif(
    os.geteuid() or subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode,
    reason="acting as other users needs root",
)


def connect(box):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(box.env["GPUWATCH_SOCKET"])
    return connection


def exchange(box, request):
    with connect(box) as connection:
        with contextlib.suppress(OSError):
            connection.sendall(request)
        return json.loads(connection.makefile("rb").readline())


def next_tick(daemon):
    before = daemon.sampled_at()
    wait_for(lambda: daemon.sampled_at() > before, "another tick")


def source(daemon, name):
    return next((s for s in daemon.report()["sources"] if s["name"] == name), None)


@needs_root
def test_users_see_their_own_jobs_and_everyones_gpus(box, driver):
    box.directory.chmod(0o777)
    box.config.write_text(f'service.group = "{STAFF}"')
    tracker = IncidentTracker(box.directory / "state", config.Config(), lambda _: None)
    crash = tracker.record(finding(key="a", user=str(ALICE), event=True, stderr="private"), 0)
    private = {"stderr": "private", "command": "train.py --data=private", "directory": "/private"}
    fault = tracker.record(finding(key="b", scope="node", event=True, **private), 0)
    tracker.close(resolve=False)
    daemon = box.daemon("--no-stress")
    command = [*scenario_command("mismatch_op"), "--token", "hunter2", "--data=private"]
    box.start([*as_user(ALICE), *command], {"MASTER_PORT": free_port(), "USER": "a", "KEY": "k3y!"})
    hang = wait_for(lambda: [i for i in daemon.incidents() if i["job"]], "the hang")[0]
    driver.set(0, processes={hang["culprits"][0]["pid"]: 1 << 30})

    wait_for(lambda: daemon.report()["gpus"][0]["processes"], "the GPU process")

    def ask(uid, *arguments, groups=()):
        own = {"GPUWATCH_STATE_DIR": str(box.directory / str(uid))}
        return box.gpuwatch(*arguments, prefix=as_user(uid, groups), env=own)

    for uid, groups in ((ALICE, ()), (BOB, [STAFF])):
        done = ask(uid, "--once", "--json", groups=groups)
        report = json.loads(done.stdout)
        assert {i["id"] for i in report["incidents"]} == {crash.id, fault.id, hang["id"]}
        assert "--data=private" in report["jobs"][0]["command"]
        assert "hunter2" not in done.stdout
    assert "scenarios.py:" in ask(ALICE, "incidents", hang["id"]).stdout
    # Like a job's owner under Yama, the group's member may see the job but not read its memory.
    pid = hang["culprits"][0]["pid"]
    assert "in mismatch_op" in ask(BOB, "stacks", pid, groups=[STAFF]).stdout
    assert ask(BOB, "--once", "--pid", pid, groups=[STAFF]).returncode == 2
    assert "no permission" in ask(BOB, "stacks", pid).stderr

    for arguments in (["--once", "--json"], ["incidents", "--json"]):
        done = ask(BOB, *arguments)
        assert [i["id"] for i in json.loads(done.stdout)["incidents"]] == [fault.id]
        assert "private" not in done.stdout and "scenarios" not in done.stdout
    lister = "from gpuwatch.service import archive; print(archive.recent(9))"  # as the UI asks
    own = {"GPUWATCH_STATE_DIR": str(box.directory / str(BOB))}
    listing = box.start([*as_user(BOB), sys.executable, "-c", lister], own, stdout=subprocess.PIPE)
    listed = listing.communicate()[0].decode()
    assert fault.id in listed and "private" not in listed
    gpus = json.loads(ask(BOB, "--once", "--json").stdout)["gpus"]
    assert gpus[0]["processes"][0]["memory_bytes"] == 1 << 30 and len(gpus) == 2
    assert "no incident" in ask(BOB, "incidents", hang["id"]).stderr
    assert "no incident" in ask(BOB, "incidents", crash.id, "--ack").stderr
    assert "only root" in ask(BOB, "incidents", fault.id, "--ack").stderr
    assert ask(ALICE, "incidents", crash.id, "--ack").returncode == 0
    assert ask(BOB, "incidents", fault.id, "--ack", groups=[STAFF]).returncode == 0
    wait_for(lambda: sum(bool(i["acknowledged_at"]) for i in daemon.incidents()) == 2)

    for path in (state := box.directory / "state", *state.iterdir()):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path
        stored = path.read_bytes() if path.is_file() else b""
        assert b"hunter2" not in stored and b"k3y!" not in stored


@needs_root
def test_workloads_and_hooks_have_none_of_a_root_daemons_capabilities(box):
    script = "grep ^CapPrm /proc/self/status > $0.new; mv $0.new $0; exit $1"
    box.config.write_text(
        f'hooks.command = ["sh", "-c", "{script}", "hook", "0"]\n[stress]\nworkloads = ["mine"]\n'
        f'trials = 1\ncommands.mine = ["sh", "-c", "{script}", "trial", "1"]'
    )
    box.daemon()
    for name in ("trial", "hook"):
        assert int(wait_for(lambda name=name: box.marked(name), name).split()[1], 16) == 0


def test_bad_clients_are_refused_and_the_loop_goes_on(box):
    daemon = box.daemon("--no-stress")
    for request, reason in [
        (b"\xff\x00garbage\n", "refused"),
        (b'{"ask": "run", "id": "true"}\n', "Invalid enum"),
        (b'{"ask": "incidents", "limit": -1}\n', "limit"),
        (b'{"ask": "incident", "id": "../x\\u0000"}\n', "no incident"),
        (b"[" * 100_000, "over 1024 bytes"),
    ]:
        assert reason in exchange(box, request)["error"]
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(connect(box)) for _ in range(2 * limits.AT_ONCE)]
        assert "at once" in exchange(box, b'{"ask": "report"}\n')["error"]
        next_tick(daemon)
        assert b"must arrive in 2 s" in silent[0].recv(999)
    flood = (exchange(box, b'{"ask": "report"}\n') for _ in range(100 * limits.BURST))
    assert any(reply.get("busy") for reply in flood)
    next_tick(daemon)


def test_a_second_daemon_on_the_same_state_is_refused(box):
    daemon = box.daemon("--no-stress")
    done = box.gpuwatch("daemon", env={"GPUWATCH_SOCKET": str(box.directory / "other")})
    assert done.returncode == 3 and "already running on the state in" in done.stderr
    next_tick(daemon)


def test_reload_applies_a_good_config_and_keeps_it_over_a_bad_one(box, driver):
    daemon = box.daemon("--no-stress")
    box.config.write_text("gpus.expect = 3")
    daemon.process.send_signal(signal.SIGHUP)
    incident = daemon.alarm()
    for text, cause in [("gpus.expct = 2", "gpus.expect"), ('service.group = "no such"', "group")]:
        box.config.write_text(text)
        daemon.process.send_signal(signal.SIGHUP)
        wait_for(lambda cause=cause: cause in str(source(daemon, "config")), "the refusal")
        assert cause in daemon.log.read_text()
    assert (daemon.alarm()["id"], daemon.alarm()["resolved_at"]) == (incident["id"], None)
    box.config.write_text("")
    daemon.process.send_signal(signal.SIGHUP)
    wait_for(lambda: daemon.alarm()["resolved_at"] and not source(daemon, "config"))
    changes = [line for line in daemon.log.read_text().splitlines() if incident["id"] in line]
    assert [line.split()[2] for line in changes] == ["CRITICAL", "RESOLVED"]


def test_an_open_incident_continues_after_a_restart(box, sees_other_jobs):
    daemon = box.daemon("--no-stress")
    box.job("mismatch_op")
    incident = daemon.alarm()
    daemon.process.kill()
    daemon.process.wait()
    assert [i["id"] for i in box.report("incidents")[1]["incidents"]] == [incident["id"]]
    daemon = box.daemon("--no-stress")
    assert daemon.report()["status"] == "critical"
    again = daemon.alarm(lambda i: i["waited_seconds"] > incident["waited_seconds"] + 4)
    assert (again["id"], again["opened_at"]) == (incident["id"], incident["opened_at"])
    assert daemon.log.read_text().count(incident["id"]) == 1


CLOCK = """
import runpy, sys, time
real = time.time
time.time = lambda: real() + float(open("offset").read() or 0)
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_a_clock_change_or_a_suspend_is_no_hang(box, sees_other_jobs):
    (offset := box.directory / "offset").write_text("0")
    daemon = box.daemon("--no-stress", prefix=[sys.executable, "-c", CLOCK])
    job = psutil.Process(box.job("healthy_straggler", LONG="999").pid)
    wait_for(lambda: any(j["collectives_per_second"] for j in daemon.report()["jobs"]), "the job")
    for seconds in (86400, -86400, 0):
        offset.write_text(str(seconds))
        next_tick(daemon)
        next_tick(daemon)
    frozen = [psutil.Process(daemon.process.pid), job, *job.children()]
    for process in frozen:
        process.suspend()
    time.sleep(4)  # the suspend itself, which is longer than stall_after
    for process in frozen[:-1]:
        process.resume()
    woke = time.time()
    wait_for(lambda: daemon.sampled_at() > woke, "a tick with one rank yet to wake")
    frozen[-1].resume()
    next_tick(daemon)
    assert daemon.alarms() == []


@needs_root
def test_a_reused_pid_is_not_taken_for_the_rank_that_had_it(box):
    script = f"""
        {GPUWATCH} daemon --no-stress --stall-after 1.5 2> daemon.log &
        "$@" & launcher=$!
        read rank < go
        kill -KILL $rank $launcher $(pgrep -P $launcher)
        while [ -e /proc/$rank ]; do wait $launcher; sleep 0.01; done
        echo $((rank - 1)) > /proc/sys/kernel/ns_last_pid
        {sys.executable} -c 'input()' < go & echo $! > reused
        wait
    """
    os.mkfifo(box.directory / "go")
    inside = ["unshare", "--pid", "--fork", "--mount-proc", "bash", "-c", script, "-"]
    command = [*inside, *scenario_command("healthy_straggler")]
    box.start(command, {"MASTER_PORT": free_port(), "LONG": "999"})

    def report():
        return box.report("--once")[1] if os.path.exists(box.env["GPUWATCH_SOCKET"]) else {}

    def running():
        return [job for job in report().get("jobs", ()) if job["collectives_per_second"]]

    pid = wait_for(running, "the job")[0]["ranks"][-1]["pid"]
    with open(box.directory / "go", "w") as go:
        print(pid, file=go, flush=True)
        assert int(wait_for(lambda: box.marked("reused"))) == pid
        wait_for(lambda: not report()["jobs"], "the job to be forgotten")
    stored = box.report("incidents")[1]["incidents"]
    assert {i["kind"] for i in stored if i["severity"] != "info"} <= {"killed"}
