"""The workloads, in both forms, and the runner."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import psutil
import pytest
from support.processes import GPUWATCH, frames_of, wait_for

ON_CPU = ["collectives", "engine-shutdown", "profiler-stop", "ucx-allgather"]


def by_name(report):
    return {run["workload"]: run for run in report["runs"]}


def test_once_passes_a_round_on_loopback_and_leaves_nothing(box):
    # A round has low priority, so on a loaded machine it would use up its usual minute.
    env = {"CUDA_VISIBLE_DEVICES": "", "GPUWATCH_STRESS_BUDGET": "170"}
    process = box.start([GPUWATCH, "--once", "--json"], env, stdout=subprocess.PIPE)
    addresses = set()
    while process.poll() is None:
        for child in box.survivors():
            try:
                addresses |= {
                    c.laddr.ip for c in child.net_connections("inet") if c.status == "LISTEN"
                }
            except psutil.Error:
                continue
        time.sleep(0.1)
    report = json.load(process.stdout)
    runs = by_name(report)
    assert (process.returncode, report["status"], report["incidents"]) == (0, "ok", [])
    assert [runs[name]["outcomes"]["passed"] for name in ON_CPU] == [2] * 4
    assert "needs a GPU" in runs["event-wait"]["skipped"]
    assert runs["collectives"]["versions"]["torch"] and runs["ucx-allgather"]["versions"]["ucx"]
    assert addresses <= {"127.0.0.1", "::1"}
    assert (box.survivors(), list(box.scratch.iterdir())) == ([], [])


def test_provoked_ranks_are_named(box):
    flags = ("--provoke", "--trials", "4", "--seed", "1", "--device", "cpu")
    status, report = box.report("stress", "collectives", "ucx-allgather", *flags)
    collectives, ucx = report["runs"]
    assert (status, collectives["outcomes"]["hung"], ucx["outcomes"]["crashed"]) == (2, 4, 4)
    assert collectives["counters"] == ucx["counters"] == {"culprit_named": 4}
    crash, *more = (incident for incident in report["incidents"] if incident["kind"] == "crash")
    assert crash["count"] == 4, [each["signature"] for each in (crash, *more)]
    assert "_crash" in [frame["function"] for frame in frames_of(crash["stacks"][0])]
    dead, *peers = sorted(row["state"] for row in crash["ranks"])
    # A rank that awaits ucxx polls it, and one look can catch it inside its own coroutine.
    assert dead == "SIGSEGV" and len(peers) == 2 and set(peers) <= {"waiting", "working"}


@pytest.mark.parametrize("name", ["engine-shutdown", "profiler-stop"])
def test_provoked_races_crash_inside_torch(box, name):
    flags = ("--provoke", "--trials", "8", "--fail-fast", "--timeout", "20", "--device", "cpu")
    for _ in range(6):  # the race can also end in an exception or a hang
        _, report = box.report("stress", name, *flags)
        if report["runs"][0]["outcomes"]["crashed"]:
            break
    threads = [
        t for i in report["incidents"] for s in i["stacks"] for t in s["threads"] if t["faulted"]
    ]
    assert report["runs"][0]["outcomes"]["crashed"] > 0
    assert any(
        "libtorch" in (frame["library"] or "") for thread in threads for frame in thread["frames"]
    )


def with_startup_code(box, code):
    """The environment for a Python that runs `code` first, as a user's own installation might."""
    (box.directory / "site").mkdir()
    (box.directory / "site/sitecustomize.py").write_text(code)
    wrapper = box.directory / "python"
    wrapper.write_text(f'#!/bin/sh\nPYTHONPATH={box.directory}/site exec {sys.executable} "$@"')
    wrapper.chmod(0o755)
    return {
        "GPUWATCH_STRESS_PYTHON": str(wrapper),
        "GPUWATCH_STRESS_WORKLOADS": "engine-shutdown",
        "CUDA_VISIBLE_DEVICES": "",
    }


def test_each_trial_runs_finalisation_and_static_destructors(box, faults):
    # atexit runs in finalisation, and what it breaks is only touched by a static destructor.
    code = f"import atexit, ctypes; atexit.register(ctypes.CDLL({faults!r}).break_destructor)"
    status, report = box.report("--once", env=with_startup_code(box, code))
    (incident,) = report["incidents"]
    assert (status, report["runs"][0]["outcomes"]["crashed"]) == (2, 2)
    assert (incident["scope"], incident["count"]) == ("node", 2)
    assert incident["culprits"][0]["frame"]["function"] == "engine::release(int)"


def test_a_slow_file_system_does_not_fail_ucx(box):
    """ucxx waits only seconds for its progress thread, so that thread must have nothing to load."""
    code = (
        "import os, sys, threading\n"
        "def refuse(event, arguments):\n"
        "    if event == 'import' and arguments[0] == 'cuda.core':\n"
        "        threading.get_native_id() == os.getpid() or threading.Event().wait()\n"
        "sys.addaudithook(refuse)"
    )
    env = with_startup_code(box, code)
    status, report = box.report("stress", "ucx-allgather", "--trials", "1", env=env)
    assert (status, report["runs"][0]["outcomes"]["passed"]) == (0, 1)


def test_a_wrong_answer_is_caught(box):
    code = (
        "import torch.nn.functional as f; real = f.conv2d; f.conv2d = lambda *a, **k: real(*a, "
        "**k) + 1"
    )
    status, report = box.report("stress", "--trials", "2", env=with_startup_code(box, code))
    assert (status, report["runs"][0]["outcomes"]["wrong"]) == (2, 2)
    assert [incident["kind"] for incident in report["incidents"]] == ["wrong_result"]


def test_a_missing_package_or_python_skips_with_the_remedy(box):
    subprocess.run(
        [sys.executable, "-m", "venv", "--without-pip", box.directory / "bare"], check=True
    )
    status, report = box.report(
        "stress", env={"GPUWATCH_STRESS_PYTHON": f"{box.directory}/bare/bin/python"}
    )
    assert status == 3
    assert "pip install torch" in by_name(report)["collectives"]["skipped"]
    assert "pip install ucxx" in by_name(report)["ucx-allgather"]["skipped"]
    _, report = box.report("stress", "collectives", env={"GPUWATCH_STRESS_PYTHON": "/no/python"})
    assert "/no/python" in report["runs"][0]["skipped"]


def test_a_commands_failures_are_grouped_and_can_be_replayed(box):
    script = "case $((GPUWATCH_SEED % 10)) in 3) kill -SEGV $$;; 5|7) exit 9;; esac"
    flags = ("--trials", "20", "--seed", "0", "--junit", "out.xml")
    status, report = box.report("stress", *flags, "--", "sh", "-c", script)
    (run,) = report["runs"]
    assert (status, run["outcomes"]) == (
        2,
        {"passed": 14, "failed": 4, "crashed": 2, "hung": 0, "wrong": 0},
    )
    assert [sorted(group["seeds"]) for group in run["failures"]] == [[5, 7, 15, 17], [3, 13]]
    assert run["failure_rate"]["text"] == "6 in 20: 30% (12% to 54%)"
    failures = ElementTree.parse(box.directory / "out.xml").findall(".//failure")
    assert [failure.get("type") for failure in failures] == ["failed", "crashed"]
    _, again = box.report(*shlex.split(run["failures"][1]["replay"])[1:])
    assert again["runs"][0]["outcomes"]["crashed"] == 1


def test_a_named_command_and_a_failing_pytest(box):
    (box.directory / "test_flaky.py").write_text("def test_loader():\n    assert 0")
    box.config.write_text(
        f'[stress.commands]\nloader = "{sys.executable} -m pytest -q test_flaky.py"'
    )
    assert "loader" in box.gpuwatch("stress", "--list").stdout
    _, report = box.report("stress", "loader", "--trials", "50", "--fail-fast", "--jobs", "1")
    (group,) = report["runs"][0]["failures"]
    assert (group["signature"], group["count"]) == ("test_flaky.py::test_loader", 1)


def test_a_hung_trial_gives_its_stacks_and_nothing_outlives_it(box):
    code = (
        "import os, time\nif os.fork() == 0: os.setsid()\ndef forever(): time.sleep(999)\nforever()"
    )
    _, report = box.report(
        "stress", "--trials", "1", "--timeout", "1.5", "--", sys.executable, "-c", code
    )
    (incident,) = report["incidents"]
    assert (report["runs"][0]["outcomes"]["hung"], len(incident["stacks"])) == (1, 2)
    assert incident["culprits"][0]["frame"]["function"] == "forever"
    assert box.survivors() == []


def start_endless(box, **options):
    script = (
        'touch "$TMPDIR/litter"; [ $GPUWATCH_SEED -lt 3 ] && exit; '
        "setsid sleep 999 & touch stuck; wait"
    )
    process = box.start(
        [GPUWATCH, "stress", "--json", "--seed", "0", "--jobs", "1", "--", "sh", "-c", script],
        **options,
    )
    wait_for((box.directory / "stuck").exists)
    return process


def test_ctrl_c_keeps_partial_results(box):
    process = start_endless(box, stdout=subprocess.PIPE)
    os.killpg(process.pid, signal.SIGINT)
    (run,) = json.load(process.stdout)["runs"]
    assert (run["outcomes"]["passed"], run["failures"], run["warnings"]) == (
        3,
        [],
        ["ended early: interrupted"],
    )


@pytest.mark.parametrize("trace", ["true", "false"])
def test_nothing_outlives_a_killed_gpuwatch(box, trace):
    start_endless(box, env={"GPUWATCH_WATCH_TRACE": trace}).kill()
    wait_for(lambda: not box.survivors(), "the trials to end")
    assert list(box.scratch.iterdir()) == []


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*ON_CPU, "event-wait"])
def test_the_gpu_forms_pass(box, name):
    status, report = box.report("stress", name, "--device", "cuda", "--trials", "3")
    assert (status, report["runs"][0]["outcomes"]["passed"]) == (0, 3)
    assert report["runs"][0]["device"].startswith("cuda:")


@pytest.mark.gpu
def test_without_the_wait_the_gpu_gives_stale_data(box):
    _, report = box.report("stress", "event-wait", "--device", "cuda", "--provoke", "--trials", "3")
    assert report["runs"][0]["outcomes"]["wrong"] == 3
