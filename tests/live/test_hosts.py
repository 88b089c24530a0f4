"""Real jobs over two hosts, which are namespaces."""

import subprocess
import sys

import pytest
from support.hosts import Host, require_namespaces, start_job
from support.ports import Adapters
from support.processes import (
    BIN,
    GPUWATCH,
    SCENARIOS,
    TESTS,
    culprit_line,
    free_port,
    has_native_frames,
    scenario_command,
    wait_for,
)


def test_a_real_job_over_two_hosts(box):
    require_namespaces()
    first, second = Host(box, "alpha"), Host(box, "beta")
    daemon = first.daemon()
    start_job(box, [first, second], "stuck_loader")
    local = daemon.alarm(lambda incident: incident["kind"] == "hang")
    assert local["culprits"] == [] and "on another host" in local["summary"]
    folder = box.directory / "snapshots"
    assert first.gpuwatch("snapshot", "-o", folder).returncode == 0  # from its daemon
    status, partial = box.report("analyze", folder)
    assert status in (1, 2) and "no snapshot has ranks 2-3" in partial["incidents"][0]["summary"]
    assert second.gpuwatch("snapshot", "-o", folder, "--stall-after", 1.5).returncode == 0
    status, report = box.report("analyze", folder)
    (incident,) = report["incidents"]
    (culprit,) = incident["culprits"]
    assert status in (1, 2) and incident["kind"] == "stalled_rank"
    assert (culprit["host"], culprit["rank"]) == ("beta", 2)
    assert culprit["frame"]["line"] == culprit_line("stuck_loader")
    assert has_native_frames(incident) and [s["rank"] for s in incident["stacks"]] == [0, 1, 2, 3]
    assert "on beta" in box.gpuwatch("analyze", folder).stdout
    assert sorted(path.name for path in folder.iterdir()) == [
        "alpha.snapshot.json",
        "beta.snapshot.json",
    ]


def test_a_healthy_job_is_not_held_up_or_blamed(box, sees_other_jobs):
    box.job("healthy_straggler", LONG="999")

    def jobs():
        assert box.gpuwatch("snapshot", "-o", "out").returncode == 0
        status, report = box.report("analyze", "out")
        assert report["incidents"] == []
        return [job for job in report["jobs"] if status == 0 and job["ranks"][0]["seq"]]

    assert len(wait_for(jobs, "the job")[0]["ranks"]) == 3
    assert len(list((box.directory / "out").iterdir())) == 1


def test_a_folder_that_cannot_be_written(box):
    done = box.gpuwatch("snapshot", "-o", "/proc/none")
    assert done.returncode == 3 and "can't write to /proc/none" in done.stderr


def test_a_hang_with_every_rank_present_names_the_port_that_went_down(box):
    require_namespaces()
    adapters = Adapters(box.directory / "sys")
    adapters.set(0, "up")
    adapters.set(1, "down")
    daemon = box.daemon("--no-stress", prefix=adapters.prefix)
    opening = "mount -t tmpfs none tmp && cp -a /dev/null /dev/urandom tmp"
    opening += " && mount --bind tmp /dev && mkdir /dev/infiniband"
    opening += ' && exec "$@" 7> /dev/infiniband/uverbs0'
    command = ["unshare", "--mount", "sh", "-c", opening, "-", *scenario_command("wrong_root")]
    box.start(command, {"MASTER_PORT": free_port()})
    assert "1 InfiniBand or RoCE port" in daemon.alarm()["advice"]
    adapters.set(0, "down", link_downed=1)
    wait_for(lambda: any(incident["likely_cause"] for incident in daemon.incidents()))
    fault, hang = daemon.alarms()
    assert (fault["kind"], hang["kind"], hang["likely_cause"]) == (
        "link_fault",
        "hang",
        fault["id"],
    )


@pytest.mark.parametrize(("name", "status"), [("healthy_checkpoint", 0), ("stuck_loader", 124)])
def test_only_the_host_that_has_the_culprit_kills(box, name, status):
    require_namespaces()
    run = [GPUWATCH, "run", "--on-hang=kill", "--stall-after=0.7", "--"]
    box.env["LONG"] = "7"
    first, second = start_job(box, [Host(box, "alpha"), Host(box, "beta")], name, prefix=run)
    assert (second.wait(), first.wait()) == (status, 0)


def test_a_node_that_waits_for_the_others_to_be_launched_is_not_killed(box):
    require_namespaces()
    run = [GPUWATCH, "run", "--on-hang=kill", "--stall-after=0.5", "--"]
    flags = "--nnodes=2", "--node-rank=0", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    node = box.start([*run, BIN / "torchrun", *flags, SCENARIOS, "healthy"], stderr=subprocess.PIPE)
    assert any(b"WARNING" in line for line in iter(node.stderr.readline, b""))
    late = [flag.replace("rank=0", "rank=1") for flag in flags]
    box.start([BIN / "torchrun", *late, SCENARIOS, "healthy"])
    node.communicate()
    assert node.returncode == 0


def test_the_probe_passes_while_a_server_waits_for_its_other_nodes(box, sees_other_jobs):
    daemon = box.daemon("--no-stress", stall_after=0.5)
    variables = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_PORT": free_port()}
    box.start([sys.executable, SCENARIOS, "healthy"], variables)
    daemon.alarm(lambda incident: incident["severity"] == "critical")
    probe = TESTS.parent / "configs/kubernetes/liveness.sh"
    assert box.start([probe], {"PATH": f"{BIN}:{box.env['PATH']}"}).wait() == 0
