"""A real Slurm with two nodes, each in namespaces of its own."""

import json
import os
import re
import subprocess
import sys
import time

import pytest
from support.hosts import Host
from support.processes import BIN, SCENARIOS, TESTS, culprit_line, free_port, wait_for
from support.terminal import Terminal

SCRIPTS = TESTS.parent / "configs" / "slurm"
CONFIG = """
ClusterName=test
SlurmctldHost={controller}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/controller
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
ReturnToService=1
Prolog={folder}/prolog.sh
HealthCheckProgram={folder}/health-check.sh
HealthCheckInterval=5
SchedulerParameters=nohold_on_prolog_fail
NodeName=alpha NodeHostname=alpha NodeAddr=127.0.0.1 Port=7001 CPUs=2 RealMemory=4000
NodeName=beta NodeHostname=beta NodeAddr=127.0.0.1 Port=7002 CPUs=2 RealMemory=4000
PartitionName=gpu Nodes=alpha,beta Default=YES
"""
# Slurm gives its scripts a bare environment. Only beta has GPUs.
WRAPPER = """#!/bin/sh
export PATH={path} SLURM_CONF={folder}/slurm.conf GPUWATCH_STATE_DIR={folder}/$(hostname)-state
[ $(hostname) = alpha ] || export LD_LIBRARY_PATH={driver} STAND_IN_NVML={folder}/nvml
exec {script}
"""


@pytest.fixture
def slurm(box, driver):
    folder = box.directory
    fields = {"folder": folder, "controller": os.uname().nodename, "path": f"{BIN}:/usr/bin"}
    fields["driver"] = box.env.pop("LD_LIBRARY_PATH")
    (folder / "slurm.conf").write_text(CONFIG.format(**fields))
    for script in SCRIPTS.iterdir():
        (folder / script.name).write_text(WRAPPER.format(script=script, **fields))
        (folder / script.name).chmod(0o755)
    box.env |= {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": f"{BIN}:{box.env['PATH']}"}
    (folder / "key").touch(0o600)
    (folder / "key").write_bytes(os.urandom(128))
    files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
    box.start(["munged", "--foreground", "--force", f"--socket={folder}/munge", *files])
    wait_for((folder / "munge").exists, "munge")
    box.start(["slurmctld", "-D"])
    for name in ("alpha", "beta"):
        box.start([*Host(box, name).enter, "slurmd", "-D", "-N", name])

    def run(*command):
        process = box.start(command, stdout=subprocess.PIPE, text=True)
        return process.communicate()[0].strip()

    wait_for(lambda: run("sinfo", "-h", "-o", "%D %T") == "2 idle", "the nodes")
    return run


def test_a_hung_job_is_diagnosed_and_left_running(box, slurm):
    assert "no running job 999" in box.gpuwatch("slurm", "999").stderr
    box.env["MASTER_PORT"] = free_port()
    step = f"srun {sys.executable} {SCENARIOS} stuck_loader slurm 4"
    job = slurm("sbatch", "--parsable", "-N2", "--ntasks-per-node=2", "--mem=0", f"--wrap={step}")
    waiting = slurm("sbatch", "--parsable", "-N2", "--wrap=true")
    wait_for(lambda: box.marked("fault"), "the hang")
    assert "is pending" in box.gpuwatch("slurm", waiting).stderr

    status, report = box.report("slurm", job, "-o", "kept")
    (incident,) = report["incidents"]
    (culprit,) = incident["culprits"]
    assert (status, incident["kind"], report["sources"]) == (1, "stalled_rank", [])
    assert (culprit["host"], culprit["rank"]) == ("beta", 2)
    assert culprit["frame"]["line"] == culprit_line("stuck_loader")
    assert box.report("analyze", "kept")[1]["incidents"][0]["culprits"] == [culprit]
    print(box.gpuwatch("slurm", job).stdout)
    assert slurm("squeue", "-h", "-j", job, "-o", "%T") == "RUNNING"
    assert slurm("sinfo", "-h", "-o", "%D %T") == "2 allocated"  # a user's hang drains nothing


def test_a_hung_job_is_ended_and_requeued(box, slurm):
    (box.directory / "job.py").write_text(
        "import os, threading\n"
        "os.environ.get('SLURM_RESTART_COUNT') or threading.Event().wait()\n"
        "open('finished', 'w').write('yes')\n"
    )
    box.env["GPUWATCH_WATCH_STALL_AFTER"] = "1"
    step = f"srun {SCRIPTS}/requeue-on-hang.sh {sys.executable} job.py"
    job = slurm("sbatch", "--parsable", "--requeue", "--open-mode=append", f"--wrap={step}")
    wait_for(lambda: "Restarts=1" in slurm("scontrol", "show", "job", job), "the requeue")
    wait_for(lambda: slurm("squeue", "-h", "-j", job, "-o", "%T") == "PENDING", "its clean-up")
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now")  # it would wait two minutes
    wait_for(lambda: box.marked("finished"), "the second run", 200)
    assert "job.py is stuck" in box.marked(f"slurm-{job}.out")


@pytest.mark.parametrize(("name", "restarts"), [("healthy_checkpoint", 0), ("stuck_loader", 1)])
def test_over_two_nodes_only_a_real_hang_is_requeued(box, slurm, name, restarts):
    box.env |= {"GPUWATCH_WATCH_STALL_AFTER": "1", "LONG": "45", "MASTER_PORT": free_port()}
    step = f"srun {SCRIPTS}/requeue-on-hang.sh {sys.executable} {SCENARIOS} {name} slurm 4"
    layout = "-N2", "--ntasks-per-node=2", "--mem=0"
    job = slurm("sbatch", "--parsable", "--requeue", *layout, f"--wrap={step}")

    def outcome():
        shown = slurm("scontrol", "show", "job", job)
        return ("Restarts=1" in shown or re.search("JobState=(COMPLETED|FAILED)", shown)) and shown

    shown = wait_for(outcome, "its end", 120)
    print(shown, box.marked(f"slurm-{job}.out"))
    assert f"Restarts={restarts}" in shown and ("JobState=COMPLETED" in shown) == (not restarts)


def test_no_round_runs_on_a_node_whose_gpus_slurm_hands_out(box, driver, driver_library, slurm):
    status, report = box.report("--once", env={"LD_LIBRARY_PATH": str(driver_library)})
    reasons = {run["skipped"] for run in report["runs"]}
    assert (status, reasons) == (0, {"Slurm may have given any GPU to a job"})


def test_a_lost_gpu_drains_its_node(driver, slurm):
    driver.set(1, fail=15)
    reason = wait_for(lambda: slurm("sinfo", "-h", "-R", "-o", "%N %E"), "the drain")
    assert reason == "beta gpuwatch: GPU 1 is lost"


def test_a_job_that_the_prolog_turns_away_is_not_held(box, driver, slurm):
    (box.directory / "health-check.sh").write_text("#!/bin/sh\n")
    driver.set(1, fail=15)
    job = slurm("sbatch", "--parsable", "--nodelist=beta", "--wrap=true")
    wait_for(lambda: "Prolog" in slurm("sinfo", "-h", "-R", "-o", "%E"), "the drain")
    wait_for(lambda: slurm("squeue", "-h", "-j", job, "-o", "%T") == "PENDING", "the requeue")
    assert slurm("squeue", "-h", "-j", job, "-o", "%Q") != "0"  # a held job has no priority


def test_stress_across_a_partition(box, slurm):
    """As docs/clusters.md gives it, with one short workload."""
    script = """
        for node in $(sinfo --noheader --Node --partition=gpu --states=idle --format=%N); do
          sbatch --partition=gpu --nodelist="$node" --exclusive --output="stress-$node.json" \
            --error="stress-$node.log" --wrap='gpuwatch stress engine-shutdown --trials 2 --json'
        done
    """
    slurm("sh", "-c", script)
    wait_for(lambda: not slurm("squeue", "-h"), "the jobs", 120)
    for node in ("alpha", "beta"):
        report = json.loads(box.marked(f"stress-{node}.json"))
        assert (report["host"], report["runs"][0]["outcomes"]["passed"]) == (node, 2)


def test_watch_shows_a_hang_and_its_end(box, slurm):
    box.env["MASTER_PORT"] = free_port()
    step = f"srun {sys.executable} {SCENARIOS} stuck_loader slurm 4"
    terminal = Terminal(box, 100, 30)
    with box.gate():
        job = slurm(
            "sbatch", "--parsable", "-N2", "--ntasks-per-node=2", "--mem=0", f"--wrap={step}"
        )
        wait_for(lambda: slurm("squeue", "-h", "-j", job, "-o", "%T") == "RUNNING", "its start")
        terminal.keys(f"gpuwatch slurm {job} --watch", "Enter")
        terminal.expect("after all_reduce #5")
    wait_for(lambda: box.marked("fault"), "the hang")
    began = time.monotonic()
    terminal.expect("> rank 2")
    print(f"shown after {time.monotonic() - began:.1f} s", terminal.screen(), sep="\n")
    assert f"scenarios.py:{culprit_line('stuck_loader')}" in terminal.screen()
    assert slurm("squeue", "-h", "--steps", "-j", job, "-o", "%j").split().count("gpuwatch") == 1
    slurm("scancel", job)
    terminal.expect("ended")
    print(terminal.screen())
