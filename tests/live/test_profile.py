"""`gpuwatch profile`, the daemon's own profiles and `run`'s account, on real jobs."""

import json
import shutil
import statistics
import subprocess
import sys

import pytest
from support.driver import GIB
from support.processes import GPUWATCH, wait_for
from support.timing import TIMED, compare, start_timed

pytestmark = pytest.mark.usefixtures("sees_other_jobs")


def test_a_starved_loader_is_explained_and_its_samples_are_saved(box):
    job = start_timed(box, "few_workers")
    found = compare(box, job, "--for", "3", "-o", "samples.json")
    assert sum(found.job["time_shares"].values()) == pytest.approx(1)
    assert "Its loader worker spends" in found.advice and "decode_clip (timed.py:" in found.advice
    assert "raise num_workers" in found.advice and found.job["step_seconds"] > 0.03
    saved = json.loads((box.directory / "samples.json").read_text())
    names = [frame["name"] for frame in saved["shared"]["frames"]]
    lead, worker = saved["profiles"][:2]
    # A generator that is caught as it resumes has no caller yet, so a rare stack ends there.
    assert statistics.mode(names[stack[0]] for stack in lead["samples"]) == "<module>"
    assert "decode_clip" in {names[stack[-1]] for stack in worker["samples"]}
    assert len(lead["samples"]) == len(lead["weights"])


def test_any_python_process_can_be_profiled(box):
    code = "import time\ndef nap():\n    time.sleep(999)\nprint(flush=True)\nnap()"
    (box.directory / "tool.py").write_text(code)
    process = box.start([sys.executable, "tool.py"], stdout=subprocess.PIPE)
    process.stdout.readline()
    done = box.gpuwatch("profile", process.pid, "--for", "1")
    assert done.stdout.split("\n")[2].split() == ["other", "100%", "100%", "tool.py:3", "in", "nap"]
    assert (done.returncode, "INFO" in done.stdout) == (0, False)


def test_what_cannot_be_sampled_is_refused(box):
    done = box.gpuwatch("profile", box.start(["sleep", "999"]).pid)
    assert (done.returncode, "runs no Python" in done.stderr) == (3, True)


def test_the_daemon_profiles_a_job_only_while_its_gpu_is_underused(box, driver, driver_library):
    # In a pid namespace, NVML's pids count only for processes that have CUDA's library loaded.
    cuda = shutil.copy(driver_library / "libnvidia-ml.so.1", box.directory / "libcuda.so.1")
    job = start_timed(box, "no_workers", env={"LD_PRELOAD": str(cuda)})
    driver.set(0, processes={job.pid: GIB}, utilization=97, memory_utilization=50)
    daemon = box.daemon("--no-stress", stall_after=1.0)
    (listed,) = wait_for(lambda: [j for j in daemon.report()["jobs"] if j["step_seconds"]])
    assert listed["time_shares"] is None and daemon.incidents() == []

    driver.set(0, utilization=20)
    (incident,) = wait_for(daemon.incidents, "the incident")
    assert (incident["kind"], incident["severity"]) == ("underused", "info")
    assert "keeps GPU 0 waiting for data" in incident["summary"]
    assert incident["culprits"][0]["frame"]["function"] == "decode_clip"

    driver.set(0, utilization=97)
    wait_for(lambda: daemon.incidents()[0]["resolved_at"], "its end")


def test_run_ends_with_an_account_of_a_long_job(box):
    assert box.gpuwatch("run", "true").stderr == ""
    flags = ("--stall-after", "1", "--report", "report.json")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [GPUWATCH, "run", *flags, sys.executable, TIMED, "no_workers"]
    run = box.start(command, {"STEPS": "250"}, text=True, **pipes)
    said = run.communicate()[1]
    assert "timed.py ran for" in said and "ms a step" in said and "peak host memory" in said
    assert "Its DataLoader has no workers" in said and "decode_clip" in said
    (job,) = json.loads((box.directory / "report.json").read_text())["jobs"]
    assert job["time_shares"]["data"] > 0.15


def test_sm_and_tensor_activity_where_the_gpu_has_them(box, driver):
    driver.set(1, gpm2=62, gpm5=18)
    daemon = box.daemon("--no-stress")

    def activity():
        gpus = daemon.report()["gpus"]
        return [(gpu["sm_activity_percent"], gpu["tensor_activity_percent"]) for gpu in gpus]

    wait_for(lambda: activity() == [(None, None), (62, 18)], "the second GPM sample")
