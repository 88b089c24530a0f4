"""Links in merged snapshots and in logs."""

from datetime import UTC, datetime

import pytest
from msgspec.structs import asdict, replace
from support.processes import finding
from support.snapshots import rank_state, snapshot_of

from gpuwatch.analyze.hosts.merge import merge
from gpuwatch.config import Config
from gpuwatch.diagnosis.files import LoggedJob, diagnose_files
from gpuwatch.formats.logs.reader import read_text
from gpuwatch.model.incidents import Incident
from gpuwatch.model.kinds import Kind
from gpuwatch.model.links import Port


def hang_on_two_hosts(faulty=None, traffic=None):
    """Every rank waits, and has mlx5_0 open. `faulty` is an adapter of the second host."""
    taken, moment = [], datetime(2026, 1, 1, tzinfo=UTC)
    fault = finding(kind=Kind.LINK_FAULT, scope="node", adapter=faulty, summary="a port is down")
    incident = Incident(**asdict(fault), id="f", opened_at=moment, updated_at=moment)
    for number in (0, 1):
        rank = rank_state(number, (0, 1), 1000, reached=50, quiet=100, waiting=True)
        rank = replace(rank, adapters=("mlx5_0",), traffic=traffic)
        own = {
            "ports": (Port("mlx5_0", 1, True),),
            "incidents": (incident,) * bool(faulty and number),
        }
        taken.append(snapshot_of(f"node{number}", [rank], 2, 1000, **own))
    return merge(taken, Config()).incidents[-1]


def test_a_port_that_the_job_uses_is_its_likely_cause():
    hang = hang_on_two_hosts("mlx5_0")
    assert (hang.kind, hang.likely_cause) == ("hang", "f")
    assert hang.advice.startswith("Likely cause: node1: a port is down")


@pytest.mark.parametrize("faulty", [None, "mlx5_7"])
def test_otherwise_it_says_what_was_checked(faulty):
    hang = hang_on_two_hosts(faulty, traffic=4000)
    assert (hang.kind, hang.likely_cause) == ("hang", None)
    assert "2 InfiniBand or RoCE ports. Not checked: the kernel log" in hang.advice


def test_traffic_is_a_long_transfer():
    waiting = hang_on_two_hosts(traffic=3 << 30)
    assert (waiting.severity, "carry 3.0 GiB a second" in waiting.summary) == ("info", True)


@pytest.mark.parametrize(("word", "kinds"), [("Fatal", ["link_fault"]), ("Non-fatal", [])])
def test_an_sxid_in_a_log(word, kinds):
    line = "Mar  3 10:00:01 gpu7 kernel: nvidia-nvswitch2: "
    line += f"SXid (PCI:0000:86:00.0): 20034, {word}, Link 9 error\n"
    found = diagnose_files([LoggedJob([read_text(line)])])
    assert ([each.kind for each in found.findings], found.jobs[0].doubts) == (kinds, [])
