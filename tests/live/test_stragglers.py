"""Real jobs with a late rank."""

import sys

from support.hosts import Host, require_namespaces
from support.processes import PROGRAMS, free_port, wait_for


def start(box, *arguments, prefix=(), **env):
    (box.directory / "go").touch()
    settings = {"MASTER_PORT": free_port(), "STEP": "0.1", "LATE": "0.1"} | env
    box.start([*prefix, sys.executable, PROGRAMS / "paced.py", *arguments], settings)


def steps(box):
    return len((box.marked("steps") or "").split())


def named(incident):
    return incident["kind"], [(c["rank"], c["frame"]["function"]) for c in incident["culprits"]]


def test_once_names_the_root_and_its_line_and_the_status_stays_ok(box, sees_other_jobs):
    start(box, "subgroups", 4, "chronic")
    wait_for(lambda: steps(box) > 25, "some steps")
    flags = "--once", "--no-stress", "--stall-after", 3, "--textfile", "metrics"
    status, report = box.report(*flags)
    (incident,), (job,) = report["incidents"], report["jobs"]
    assert (status, named(incident)) == (0, ("straggler", [(1, "augment")]))
    assert 0 < incident["lost_share"] < 0.6 and job["step_seconds"] >= 0.2
    assert "gpuwatch_rank_late_seconds{" in box.marked("metrics")


def test_a_late_host_is_found_from_snapshots(box):
    require_namespaces()
    hosts, port = [Host(box, name) for name in ("alpha", "beta")], free_port()
    for host, ranks in zip(hosts, ("0 2", "1"), strict=True):
        start(box, "ddp", 3, "chronic", prefix=host.enter, RANKS_HERE=ranks, MASTER_PORT=port)
    wait_for(lambda: steps(box) > 15, "some steps")
    for host in hosts:
        assert host.gpuwatch("snapshot", "-o", box.directory / "taken").returncode == 0
    status, report = box.report("analyze", "taken")
    (incident,) = report["incidents"]
    assert (status, named(incident)) == (0, ("straggler", [(1, "augment")]))
    assert incident["summary"].endswith("waiting for rank 1, on beta")


def test_a_straggler_keeps_its_id_across_a_restart_and_ends_when_it_catches_up(
    box, sees_other_jobs
):
    start(box, "ddp", 3, "chronic")
    daemon = box.daemon("--no-stress", stall_after=2)

    def stragglers():
        return [each for each in daemon.incidents() if each["kind"] == "straggler"]

    (before,) = wait_for(stragglers, "the straggler", 120, pause=0.3)
    daemon.process.kill()
    daemon.process.wait()
    daemon, seen = box.daemon("--no-stress", stall_after=2), steps(box)
    wait_for(lambda: steps(box) > seen + 40, "more late steps")
    assert [(each["id"], each["resolved_at"]) for each in stragglers()] == [(before["id"], None)]
    (box.directory / "go").unlink()
    wait_for(lambda: all(each["resolved_at"] for each in stragglers()), "its end", pause=0.3)
