"""Real leaks, orphans and a full /dev/shm."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from support.driver import GIB
from support.processes import BIN, free_port, wait_for

MIB = 1 << 20


def test_a_real_process_that_leaks_host_memory(box):
    (box.directory / "train.py").write_text(
        "import time\nkept = []\nfor step in range(999):\n"
        "    kept.append(b'x' * (2**21 + step))\n    time.sleep(0.02)"
    )
    # A short stall_after shortens the leak window too.
    command = [sys.executable, "train.py"]
    process = box.start(
        [BIN / "gpuwatch", "run", "--stall-after", "0.5", *command],
        stderr=subprocess.PIPE,
        text=True,
    )
    said = process.stderr.readline()
    assert "a minute of host memory, which runs out in" in said
    assert "`kept` in train.py:4 gains one buffer a step" in said
    (incident,) = box.report("incidents")[1]["incidents"]
    assert (
        incident["kind"] == "memory_leak"
        and 10 * MIB < incident["growth_bytes_per_second"] < 110 * MIB
    )


RENAMED = (
    "import ctypes, os, time; ctypes.CDLL(None).prctl(15, b'trainer'); print(os.getpid(), "
    "flush=True); time.sleep(999)"
)
SPAWNER = (
    "import multiprocessing as m; m.get_context('fork').Process(target=exec, "
    f"args=({RENAMED!r},)).start()"
)


@pytest.mark.parametrize("launcher", ["torchrun", "multiprocessing", "nohup"])
def test_orphans(box, host_pids, driver, sees_other_jobs, launcher):
    python = [sys.executable, "-c"]
    torchrun = [
        BIN / "torchrun",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
        "--no-python",
    ]
    command = {
        "torchrun": [*torchrun, *python, RENAMED],
        "multiprocessing": [*python, SPAWNER],
        "nohup": [
            "sh",
            "-c",
            'RANK=0 LOCAL_RANK=0 WORLD_SIZE=1 nohup "$@" & wait',
            "sh",
            *python,
            RENAMED,
        ],
    }[launcher]
    parent = box.start(command, stdout=subprocess.PIPE)
    pid = int(parent.stdout.readline())
    driver.set(0, processes={pid: 20 * GIB})
    flags = ("--once", "--no-stress", "--stall-after", "1")
    assert box.report(*flags)[0] == 0
    daemon = box.daemon("--no-stress", stall_after=1)
    parent.kill()
    wait_for(lambda: psutil.Process(pid).ppid() != parent.pid)
    alone = box.report(*flags, env={"GPUWATCH_SOCKET": "none", "GPUWATCH_STATE_DIR": "other"})[1][
        "incidents"
    ]
    if launcher == "nohup":
        assert alone == daemon.incidents() == []
        return
    assert launcher != "torchrun" or [incident["kind"] for incident in alone] == ["orphan"]
    incident = daemon.alarm()
    assert (incident["kind"], [culprit["pid"] for culprit in incident["culprits"]]) == (
        "orphan",
        [pid],
    )
    os.kill(pid, signal.SIGKILL)
    driver.set(0, processes={})
    daemon.alarm(lambda incident: incident["resolved_at"])


def test_dev_shm_as_the_job_sees_it(box, host_pids, driver):
    private = ["unshare", "--mount"]
    if subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("may not make namespaces")
    script = (
        "mount -t tmpfs -o size=16m shm /dev/shm; head -c 15M /dev/zero >/dev/shm/x; echo; "
        "read _; rm /dev/shm/x; read _"
    )
    process = box.start(
        [*private, "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    )
    process.stdout.readline()
    driver.set(0, processes={process.pid: GIB})
    daemon = box.daemon("--no-stress")
    incident = daemon.alarm()
    assert (incident["kind"], "15 MiB of 16 MiB" in incident["summary"]) == ("shm_full", True)
    process.stdin.write(b"\n")
    daemon.alarm(lambda incident: incident["resolved_at"])
