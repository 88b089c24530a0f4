"""Single processes and servers' engines that die under a daemon, which did not start them."""

import os
import signal
import subprocess
import sys

import pytest
from support.driver import GIB
from support.processes import PROGRAMS, wait_for

OOM = "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.15 GiB"
ILLEGAL = "CUDA error: an illegal memory access was encountered"


def start(box, driver, daemon, gpu, *arguments):
    """The process that was started, and the pid of the one that is on the GPU."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with open(box.directory / f"{gpu}.err", "w") as stderr:
        command = [sys.executable, PROGRAMS / "on_gpu.py", *arguments]
        process = box.start(command, stderr=stderr, **pipes)
    pid = int(process.stdout.readline())
    driver.set(gpu, processes={pid: GIB})
    wait_for(lambda: any(r["pid"] == pid for j in daemon.report()["jobs"] for r in j["ranks"]))
    return process, pid


def after_all_have_gone(daemon):
    wait_for(lambda: not daemon.report()["jobs"], "the jobs to be forgotten")
    return {incident["culprits"][0]["pid"]: incident["kind"] for incident in daemon.alarms()}


def test_an_uncaught_exception_is_an_incident_and_a_plain_exit_is_none(
    box, driver, sees_other_jobs
):
    endings = {
        f"raise RuntimeError({OOM!r})": "gpu_oom",
        f"raise RuntimeError({ILLEGAL!r})": "cuda_error",
        "sys.exit(3)": None,
        "raise KeyboardInterrupt": None,
        "logging.exception('retried', exc_info=caught()); sys.exit(0)": None,
        "os.kill(os.getpid(), 9)": None,
    }
    driver.set(count=len(endings))
    daemon, expected = box.daemon("--no-stress"), {}
    for gpu, (statement, kind) in enumerate(endings.items()):
        process, pid = start(box, driver, daemon, gpu, "obey")
        process.communicate(statement)
        expected |= {pid: kind} if kind else {}
    assert after_all_have_gone(daemon) == expected


@pytest.mark.parametrize("afterwards", ["goes on", "fails"])
def test_an_engine_that_is_killed(box, driver, sees_other_jobs, afterwards):
    driver.set(count=3)
    daemon = box.daemon("--no-stress")
    servers = [start(box, driver, daemon, gpu, "front_end") for gpu in range(3)]
    (victim, engine), (tidy, _), (cancelled, _) = servers
    os.kill(engine, signal.SIGKILL)
    if afterwards == "fails":
        victim.communicate("engine.wait(); sys.exit(1)")
    tidy.communicate(
        "engine.kill(); logging.exception('', exc_info=caught()); os.system('sleep 3')"
    )
    os.killpg(cancelled.pid, signal.SIGKILL)
    assert after_all_have_gone(daemon) == {engine: "killed"}


def test_a_process_that_crashes_above_the_one_on_the_gpu(box, driver, sees_other_jobs):
    daemon = box.daemon("--no-stress")
    front_end, _ = start(box, driver, daemon, 0, "front_end")
    os.kill(front_end.pid, signal.SIGSEGV)
    incident = daemon.alarm()
    assert (incident["kind"], incident["culprits"][0]["pid"]) == ("crash", front_end.pid)


def test_two_projects_that_fail_at_the_same_line_are_two_incidents(box):
    for project in ("one", "two", "one"):
        (box.directory / project).mkdir(exist_ok=True)
        (box.directory / project / "train.py").write_text("1 / 0")
        box.gpuwatch("run", "--", sys.executable, "train.py", prefix=["env", f"--chdir={project}"])
    stored = box.report("incidents")[1]["incidents"]
    assert {i["directory"][-3:]: i["count"] for i in stored} == {"one": 2, "two": 1}
