"""gpuwatch demo, with no terminal. test_terminal.py has it in one."""

import subprocess
import sys

import psutil
from support.processes import GPUWATCH, wait_for


def leftovers(box):
    return box.survivors() + list(box.scratch.glob("gpuwatch*"))


def test_it_diagnoses_its_jobs_on_loopback_and_leaves_nothing(box):
    demo = box.start([GPUWATCH, "demo"], stdout=subprocess.PIPE, text=True)
    addresses = set()

    def ended():
        pids = {process.pid for process in box.survivors()}
        addresses.update(c.laddr.ip for c in psutil.net_connections() if c.pid in pids)
        return demo.poll() is not None

    wait_for(ended, "the demo", 200)
    shown = demo.stdout.read()
    assert demo.returncode == 0, shown
    assert "mismatch.py (3 ranks) is stuck: rank 0 called a different collective" in shown
    assert "stalled_rank.py (3 ranks) is stuck: rank 2 " in shown
    assert "native_crash.py (3 ranks): rank 1 crashed with SIGSEGV" in shown
    assert "of its time waiting for rank 1" in shown and "in augment" in shown
    assert "starved_loader.py" in shown and "in __getitem__" in shown
    assert "`history` in leak.py" in shown
    assert "libtorch_cpu.so" in shown
    assert "healthy.py (" not in shown and "collectives/s" in shown
    assert addresses and addresses <= {"127.0.0.1", "::1"}
    wait_for(lambda: not leftovers(box), "its helpers to end")
    assert not (box.directory / "state").exists()


def test_its_jobs_end_even_if_it_is_killed(box):
    demo = box.start([GPUWATCH, "demo"], stderr=subprocess.PIPE, text=True)
    assert "started seven real jobs" in demo.stderr.readline()
    demo.kill()
    demo.wait()
    wait_for(lambda: not leftovers(box), "the jobs to end")


def test_without_torch_it_gives_the_install_command(box):
    subprocess.run(
        [sys.executable, "-m", "venv", "--without-pip", box.directory / "env"], check=True
    )
    python = box.directory / "env/bin/python"
    done = box.gpuwatch("demo", env={"GPUWATCH_STRESS_PYTHON": str(python)})
    assert done.returncode == 3
    assert f"{python} -m pip install torch" in done.stderr
    assert not leftovers(box)
