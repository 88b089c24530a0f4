"""What real drivers do that a health check must bear, and repairs that must work as typed."""

import re
import shutil
import subprocess
import sys

import pytest
from support.driver import GIB, Driver
from support.processes import BIN, wait_for

BLOCK, UNKNOWN = -1, 999


def once(box, *flags, **options):
    return box.report("--once", "--no-stress", "--stall-after", "0.5", *flags, **options)


def test_a_slow_start_is_waited_for(box, driver):
    driver.set(fail_init=BLOCK)
    env = {"GPUWATCH_GPUS_TIMEOUT": "0.5"}
    elsewhere = env | {"GPUWATCH_SOCKET": str(box.directory / "none")}
    check = box.start(
        [BIN / "gpuwatch", "--once", "--no-stress"], elsewhere, stderr=subprocess.PIPE
    )
    daemon = box.daemon("--no-stress", env=env)
    assert b"persistence mode" in check.stderr.readline()
    report = wait_for(lambda: (r := daemon.report())["sources"][0]["remedy"] and r)
    assert (report["status"], "persistence" in report["sources"][0]["remedy"]) == ("unknown", True)
    driver.set(fail_init=0)
    wait_for(lambda: daemon.report()["status"] == "ok")
    assert (check.wait(), daemon.incidents()) == (0, [])


def test_a_start_that_never_ends_is_a_hang(box, driver):
    driver.set(fail_init=BLOCK)
    limits = {"GPUWATCH_GPUS_TIMEOUT": "0.2", "GPUWATCH_GPUS_START_TIMEOUT": "1"}
    status, report = once(box, env=limits)
    assert (status, [incident["kind"] for incident in report["incidents"]]) == (2, ["driver_hang"])


@pytest.mark.parametrize(
    ("state", "status"),
    [
        ({"fail": UNKNOWN}, 2),
        ({"fail": UNKNOWN, "fail_handle": 0}, 2),
        ({"fail_power": UNKNOWN, "fail_temperature": UNKNOWN}, 0),
        ({"throttle": 0x88}, 1),
        ({"field230": 2}, 2),
        ({"field230": 0, "used": 60 * GIB, "numa": 1}, 0),
        ({"width": 8}, 1),
        ({"width": 8, "generation": 1, "nvlinks": "1100"}, 0),
        ({"fabric": 3, "fabric_status": 27}, 2),
        ({"fabric": 3}, 0),
        ({"fabric": 3, "fabric_status": 3}, 0),
    ],
)
def test_what_one_look_at_a_gpu_gives(box, driver, state, status):
    driver.set(1, **state)
    found, report = once(box)
    blamed = [gpu["index"] for incident in report["incidents"] for gpu in incident["gpus"]]
    assert (found, blamed) == (status, [1] * bool(status))


def test_the_advised_reset_works_beside_a_daemon(box, driver):
    (device := box.directory / "device").touch()
    (box.scratch / "nvidia-smi").write_text(f'#!/bin/sh\nflock -n {device} echo "$@" > reset')
    (box.scratch / "nvidia-smi").chmod(0o755)
    env = {"PATH": f"{box.scratch}:{BIN}:{box.env['PATH']}"}
    driver.set(device=device)
    driver.set(1, ecc=2)
    daemon = box.daemon("--no-stress")
    incident = daemon.alarm()
    assert box.start(["nvidia-smi", "--gpu-reset"], env).wait() == 1
    assert box.start(["sh", "-c", re.search("`(.*)`", incident["advice"])[1]], env).wait() == 0
    assert box.marked("reset") == "--gpu-reset -i 0000:11:00.0\n"
    wait_for(lambda: daemon.report()["gpus"][1]["error"] is None)
    assert (daemon.alarm()["id"], daemon.alarm()["resolved_at"]) == (incident["id"], None)


def test_an_upgraded_driver_is_let_go(box, driver_library):
    library = shutil.copytree(driver_library, box.directory / "lib") / "libnvidia-ml.so.1"
    (device := box.directory / "device").touch()
    driver = Driver(box, library.parent)
    driver.set(device=device)
    daemon = box.daemon("--no-stress")
    wait_for(lambda: daemon.report()["gpus"])
    driver.set(fail_init=18)
    shutil.copy(library, box.directory / "new").replace(library)
    assert "modprobe -r" in daemon.alarm()["advice"]
    assert subprocess.run(["flock", "-n", device, "true"]).returncode == 0


def test_a_desktop_does_not_block_rounds(box, driver):
    box.config.write_text("[stress]\nworkloads = ['probe']\ncommands.probe = 'true'")
    xorg = box.start(["sleep", "999"]).pid
    driver.set(0, graphics=f"{xorg}:{6 * GIB},", used=6 * GIB, utilization=15)
    driver.set(1, graphics=f"{xorg}:{GIB},", used=GIB, utilization=95)
    status, report = box.report("--once")
    assert (status, report["runs"][0]["device"], report["jobs"]) == (0, "cuda:0", [])


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("The NVIDIA driver on your system is too old (found version 12040).", 0),
        ("CUDA error: no kernel image is available for execution on the device", 0),
        ("Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized", 2),
    ],
)
def test_a_torch_that_does_not_suit_the_driver_is_no_fault_of_the_node(
    box, driver, message, status
):
    (box.scratch / "torch.py").write_text(
        f"""
import sys
__version__, cuda = "2.16.0", sys.modules[__name__]
version = type("version", (), {{"cuda": "13.0"}})
device = set_num_threads = lambda *_: None
def set_device(_): raise RuntimeError({message!r})
"""
    )
    box.config.write_text("[stress]\nworkloads = ['engine-shutdown']\ntrials = 1")
    found, report = box.report("--once", env={"PYTHONPATH": str(box.scratch)})
    (run,) = report["runs"]
    assert (found, sys.executable in (run["skipped"] or "")) == (status, not status), run


def test_traffic_and_shares_are_read_and_a_slow_call_delays_nothing(box, driver):
    pid = box.start(["sleep", "999"]).pid
    driver.set(0, processes={pid: GIB}, utilization=80, memory_utilization=35, pcie_rx=2048)
    driver.set(0, nvlinks="112", nvlink_kib=1 << 20)
    driver.set(1, fail_pcie=BLOCK)
    daemon = box.daemon("--no-stress")
    report = wait_for(lambda: (r := daemon.report())["gpus"][0]["nvlink_rx_bytes_per_second"] and r)
    busy, slow = report["gpus"]
    assert (busy["memory_utilization_percent"], busy["pcie_rx_bytes_per_second"]) == (35, 2 << 20)
    assert (busy["processes"][0]["utilization_percent"], busy["links"]["nvlinks_up"]) == (
        80,
        [0, 1, 2],
    )
    assert (slow["pcie_rx_bytes_per_second"], slow["power_watts"]) == (None, 71.5)
    assert 0 < report["host_memory_used_bytes"] < report["host_memory_total_bytes"]
    assert report["status"] == "ok"
    driver.set(0, nvlinks="102", field59=1)
    incident = daemon.alarm(lambda incident: "recovery" in incident["summary"])
    assert (incident["kind"], incident["scope"]) == ("link_fault", "node")
    assert incident["summary"].startswith("GPU 0 has lost NVLink 1, and has had 1 NVLink recovery")


def test_only_one_of_several_releases_at_once_runs_its_command(box):
    command = [BIN / "gpuwatch", "release", "--", "cat"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    started = [box.start(command, **pipes) for _ in range(4)]
    wait_for(lambda: sum(each.poll() is None for each in started) == 1, "three refusals")
    said = [each.communicate()[1] for each in started]
    assert sorted(each.returncode for each in started) == [0, 3, 3, 3]
    assert sum("another `gpuwatch release` is running" in text for text in said) == 3
    assert box.gpuwatch("release", "--", "true").returncode == 0


def test_an_xid_that_needs_a_reset_outlasts_the_hold_until_it_is_reset(box, driver):
    (box.scratch / "nvidia-smi").write_text("#!/bin/sh\n")
    (box.scratch / "nvidia-smi").chmod(0o755)
    env = {"PATH": f"{box.scratch}:{BIN}:{box.env['PATH']}", "GPUWATCH_WATCH_HOLD": "0.5"}
    daemon = box.daemon("--no-stress", env=env)
    driver.xid(0, 95)
    driver.xid(1, 94)
    wait_for(lambda: [i["ending"] for i in daemon.incidents()] == [None, "expired"], "the hold")
    daemon.process.terminate()
    daemon.process.wait()
    driver.set(xids="")
    for gpu, status in (("0000:11:00.0", 2), ("0000:10:00.0", 0)):
        box.gpuwatch("release", "--", "nvidia-smi", "--gpu-reset", "-i", gpu, env=env)
        assert once(box, "--scope=node", env=env)[0] == status


@pytest.mark.parametrize(
    ("agent", "env", "config", "device"),
    [
        ("slurmd", {}, "", None),
        ("kubelet", {}, "", None),
        ("kubelet", {}, "exclusive_gpus = ['1']", "cuda:1"),
        ("slurmd", {"SLURM_JOB_ID": "7", "CUDA_VISIBLE_DEVICES": "1"}, "", "cuda:1"),
        ("slurmd", {"SLURM_JOB_ID": "7", "SLURM_SCRIPT_CONTEXT": "prolog_slurmd"}, "", None),
        ("sshd", {}, "", "cuda:0,1"),
    ],
)
def test_a_round_keeps_off_gpus_that_a_scheduler_hands_out(box, driver, agent, env, config, device):
    box.config.write_text(f"[stress]\nworkloads = ['probe']\ncommands.probe = 'true'\n{config}")
    box.start([shutil.copy(shutil.which("sleep"), box.scratch / agent), "999"])
    (run,) = box.report("--once", env=env)[1]["runs"]
    assert (None if run["skipped"] else run["device"]) == device


def test_one_look_reports_the_milder_fault_that_a_repair_has_left(box, driver):
    statuses = []
    for state in ({"ecc": 1}, {"ecc": 0, "rows_pending": 1}, {"rows_pending": 0}):
        driver.set(1, **state)
        statuses.append(once(box)[0])
    assert statuses == [2, 1, 0]
