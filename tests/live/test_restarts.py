"""A real daemon that is restarted, and whose hook fails, while jobs and GPUs are in trouble."""

import json
import os
import random
import signal
import subprocess
import sys

from support.driver import GIB
from support.hosts import require_namespaces
from support.processes import GPUWATCH, PROGRAMS, wait_for

HOOK = """hooks.command = ["sh", "-c", "test ! -e down && cat >> told"]\n"""
LOST, BLOCK = 15, -1


def on_gpu(box, driver, gpu, name, prefix=(), **readings):
    command = [*prefix, sys.executable, PROGRAMS / "on_gpu.py", name]
    process = box.start(command, stdout=subprocess.PIPE)
    process.stdout.readline()
    words = list(map(str, command[len(prefix) :]))
    (pid,) = (each.pid for each in box.survivors(lambda each: each.cmdline() == words))
    driver.set(gpu, processes={pid: GIB}, **readings)
    return pid


def told(box):
    return [json.loads(line) for line in (box.marked("told") or "").split("\n")[:-1]]


def outlast(daemon, seconds):
    since = daemon.sampled_at()
    wait_for(lambda: daemon.sampled_at() > since + seconds, pause=0.2)


def test_every_open_incident_keeps_its_id_and_its_last_state_is_told(box, driver, sees_other_jobs):
    box.config.write_text(HOOK)
    driver.set(count=4)
    jobs = [box.job("mismatch_op"), box.job("stuck_loader", MARK_DIR=str(box.scratch))]
    wait_for(lambda: box.marked("fault") and box.marked("tmp/fault"), "the hangs")
    daemon = box.daemon("--no-stress", stall_after=1)
    wait_for(lambda: daemon.report()["gpus"], "the driver")
    driver.xid(3, 95)
    wait_for(lambda: any("Xid" in incident["summary"] for incident in daemon.incidents()))
    wedged = on_gpu(box, driver, 0, "synchronize", utilization=100, power=120_000)
    driver.set(1, fail=LOST)
    driver.set(2, throttle=0x40)

    def standing():
        return {i["id"]: (i["kind"], i["severity"], i["resolved_at"]) for i in daemon.alarms()}

    def settled():
        severities = sorted(severity for _, severity, _ in standing().values())
        return severities == ["critical"] * 5 + ["warning"]

    wait_for(settled, "six incidents")
    before = standing()
    (acknowledged,) = (i["id"] for i in daemon.alarms() if i["kind"] == "hang")
    assert box.gpuwatch("incidents", acknowledged, "--ack").returncode == 0
    source = random.Random(23)
    for slow_driver in (False, True, False):
        (box.directory / "down").touch()
        daemon.process.send_signal(source.choice([signal.SIGKILL, signal.SIGTERM]))
        daemon.process.wait()
        driver.set(fail_init=BLOCK * slow_driver)
        daemon = box.daemon("--no-stress", stall_after=1, env={"GPUWATCH_GPUS_TIMEOUT": "2"})
        outlast(daemon, source.uniform(3, 5))
        driver.set(fail_init=0)
        assert standing() == before
    assert [i["id"] for i in daemon.alarms() if i["acknowledged_at"]] == [acknowledged]

    daemon.process.kill()
    for job in jobs:
        os.killpg(job.pid, signal.SIGKILL)
    os.kill(wedged, signal.SIGKILL)
    driver.set(0, processes={}, utilization=0)
    driver.set(1, fail=0)
    driver.set(2, throttle=0)
    driver.set(xids="")
    assert box.gpuwatch("--once", "--no-stress").returncode == 2  # the Xid is still unrepaired
    (xid,) = (i["id"] for i in box.report("incidents")[1]["incidents"] if not i["resolved_at"])
    box.gpuwatch("incidents", xid, "--ack")
    daemon = box.daemon("--no-stress", stall_after=1)
    (box.directory / "down").unlink()
    wait_for(lambda: {i["id"] for i in told(box) if i["ending"]} == before.keys(), "every ending")
    assert {incident["id"] for incident in told(box)} == before.keys()


def test_a_job_that_recovers_while_the_daemon_is_down(box, sees_other_jobs):
    os.mkfifo(box.directory / "resume")
    daemon = box.daemon("--no-stress")
    box.job("stuck_then_resumes", LONG="999")
    incident = daemon.alarm()
    daemon.process.kill()
    (box.directory / "resume").write_text("\n")
    daemon = box.daemon("--no-stress")
    after = daemon.alarm(lambda each: each["resolved_at"])
    assert (after["id"], after["summary"]) == (incident["id"], incident["summary"])


def test_a_daemon_that_starts_on_a_full_disk_knows_the_open_faults(box, driver):
    require_namespaces()
    (box.directory / "state").mkdir()
    mount = "mount -t tmpfs -o size=1m none state; echo; exec sleep 999"
    holder = box.start(["unshare", "--mount", "sh", "-c", mount], stdout=subprocess.PIPE)
    holder.stdout.readline()
    inside = ["nsenter", f"--target={holder.pid}", "--mount", "--wd"]
    daemon = box.daemon("--no-stress", prefix=inside)
    driver.xid(0, 79)
    incident = daemon.alarm()
    daemon.process.terminate()
    daemon.process.wait()
    driver.set(xids="")
    box.start([*inside, "sh", "-c", "cat /dev/zero > state/filler 2>/dev/null"]).wait()
    daemon = box.daemon("--no-stress", prefix=inside)
    assert (daemon.report()["status"], daemon.alarm()["id"]) == ("critical", incident["id"])
    box.start([*inside, "rm", "state/filler"]).wait()
    wait_for(
        lambda: {"name": "store", "state": "ok"}.items() <= daemon.report()["sources"][-1].items()
    )
    assert (daemon.report()["status"], daemon.alarm()["id"]) == ("critical", incident["id"])


def test_run_and_the_daemon_store_one_hang_once(box, driver, sees_other_jobs):
    daemon = box.daemon("--no-stress")
    run = [GPUWATCH, "run", "--stall-after=1.5", "--", "sh", "-c", '"$@"; exit', "-"]
    on_gpu(box, driver, 0, "synchronize", run, utilization=100, power=120_000)
    incident = daemon.alarm()
    outlast(daemon, 4)
    stored = box.report("incidents")[1]["incidents"]
    assert [each["id"] for each in stored] == [incident["id"]], [i["summary"] for i in stored]
