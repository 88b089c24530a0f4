"""Snapshots of several hosts, merged into one verdict."""

import json
import random
import shutil
from datetime import UTC, datetime

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import asdict, replace
from support import snapshots
from support.processes import TESTS, finding
from support.snapshots import ORIGIN, rank_state, snapshot_of, stalled
from support.states import START, rank

from gpuwatch.analyze.hosts import hostlist
from gpuwatch.analyze.hosts.merge import merge
from gpuwatch.clusters import wire
from gpuwatch.config import Config
from gpuwatch.formats.snapshots.packing import _members, _runs
from gpuwatch.formats.snapshots.schema import decode
from gpuwatch.model.errors import UserError
from gpuwatch.model.incidents import Culprit, Incident
from gpuwatch.model.jobs import Call, Origin

WORLD = (0, 1, 2, 3)


def merged(found):
    return merge([decode(msgspec.json.encode(s), s.host) for s in found], Config())


def blamed(report):
    return [(c.host, c.rank) for incident in report.incidents for c in incident.culprits]


def host(name, numbers, **state):
    return snapshot_of(name, [rank_state(n, WORLD, 5000.0, **state) for n in numbers], 4, 5000.0)


def test_format_1_still_opens(box):
    """Real snapshots of the job above, with their paths shortened. Never regenerate them."""
    _, report = box.report("analyze", TESTS / "data" / "snapshots-1")
    (culprit,) = report["incidents"][0]["culprits"]
    assert (culprit["host"], culprit["rank"], culprit["frame"]["line"]) == ("beta", 2, 57)


@settings(max_examples=40)
@given(st.integers(2, 6), st.integers(1, 4), st.randoms(use_true_random=False))
def test_the_stalled_rank_is_named_whatever_the_clocks_and_the_order(hosts, each, source):
    culprit = source.randrange(hosts * each)
    found = stalled(hosts, each, culprit)
    source.shuffle(found)
    report = merged(found)
    assert blamed(report) == [(f"node{culprit // each}", culprit)]
    assert report.incidents[0].culprits[0].frame == snapshots.LOADER
    assert not report.sources and len(report.jobs) == 1


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(1, 900), st.floats(0, 9), st.booleans()), min_size=2, max_size=2)
)
def test_a_healthy_job_seen_at_different_moments_blames_nobody(moments):
    found = [
        host(f"node{i}", WORLD[2 * i : 2 * i + 2], reached=reached, quiet=quiet, waiting=waiting)
        for i, (reached, quiet, waiting) in enumerate(moments)
    ]
    assert merged(found).status == "ok"


@pytest.mark.parametrize("later", [0, 5])
def test_a_hang_after_few_calls_is_named_though_one_snapshot_came_later(later):
    waiters = host("node0", (0, 1), reached=6, quiet=30, waiting=True)
    absent = host("node1", (2, 3), reached=5, quiet=30 + later, waiting=False)
    assert blamed(merged([waiters, absent])) == [("node1", 2), ("node1", 3)]


def test_a_wait_that_a_later_snapshot_shows_to_be_over_is_no_hang():
    early = host("node0", (0, 1), reached=50, quiet=30, waiting=True)
    late = host("node1", (2, 3), reached=51, quiet=0, waiting=False)
    assert merged([early, late]).incidents == ()


def test_a_host_that_was_seen_before_the_hang_is_not_blamed():
    early = host("node0", (0, 1), reached=20, quiet=8, waiting=False)
    late = host("node1", (2, 3), reached=50, quiet=30, waiting=True)
    report = merged([early, late])
    assert blamed(report) == [] and "after the snapshot of node0" in report.incidents[0].summary


def test_a_mismatch_is_a_vote_of_all_hosts():
    odd = host("node0", (0,), reached=9, quiet=2, waiting=True, op="barrier")
    rest = host("node1", (1, 2, 3), reached=9, quiet=2, waiting=True)
    assert blamed(merged([odd, rest])) == [("node0", 0)]


@pytest.mark.parametrize(
    "other",
    [
        {"origin": replace(ORIGIN, address="node9:29500")},
        {"origin": replace(ORIGIN, address="node0:29501")},
        {"origin": replace(ORIGIN, run="second")},
        {"name": "other.py"},
    ],
)
def test_different_jobs_are_kept_apart(other):
    second = [replace(s, host=s.host + "b") for s in stalled(2, 2, 0, reached=7, **other)]
    report = merged([*stalled(2, 2, 3), *second])
    assert sorted(blamed(report)) == [("node0b", 0), ("node1", 3)] and len(report.jobs) == 2


@pytest.mark.parametrize("address", ["localhost:29500", "node0.example:29500", "192.0.2.1:29500"])
def test_hosts_may_name_the_rendezvous_differently(address):
    first = stalled(2, 2, 3, origin=replace(ORIGIN, address=address))[0]
    assert blamed(merged([first, stalled(2, 2, 3)[1]])) == [("node1", 3)]


def test_missing_ranks_and_hosts_are_named():
    found = stalled(4, 2, 5, origin=replace(ORIGIN, slurm_nodes="node[0-3]"))
    report = merged([found[0], found[1], replace(found[3], jobs=())])
    (incident,) = report.incidents
    for part in ("ranks 4-7", "none came from node2", "no rank was found on node3"):
        assert part in incident.summary and part in report.sources[0].detail
    assert incident.culprits == ()
    assert merged(stalled(4, 2, 5, quiet=0)[:3]).status == "unknown"


def test_the_crash_of_a_missing_rank_comes_first():
    now, culprits = datetime.now(UTC), (Culprit(3, 103, "node1"),)
    crash = finding(event=True, user="ann", summary="train.py crashed", culprits=culprits)
    crash = Incident(**asdict(crash), id="c", opened_at=now, updated_at=now)
    alive, dead = stalled(2, 2, None)
    first, second = merged([alive, replace(dead, jobs=(), incidents=(crash,))]).incidents
    assert (first.summary, second.likely_cause) == ("node1: train.py crashed", "c")


def test_a_newer_or_damaged_snapshot_is_named_and_the_rest_are_read(box):
    snapshots.write(folder := box.directory / "s", stalled(3, 2, 1))
    shutil.copy(folder / "node0.snapshot.json", folder / "a copy")
    (folder / "new.json").write_text('{"gpuwatch_snapshot": 2, "all": "different"}')
    (folder / "node2.snapshot.json").write_bytes((folder / "a copy").read_bytes()[:999])
    _, report = box.report("analyze", folder)
    assert [culprit["rank"] for culprit in report["incidents"][0]["culprits"]] == [1]
    said = str(report["sources"])
    assert "format 2" in said and "node2.snapshot.json" in said and "damaged snapshot" in said


def test_altered_snapshots_give_a_verdict_or_a_clear_error():
    source = random.Random(0)
    first, second = stalled(2, 2, 3, reached=4)
    for _ in range(400):
        node = document = json.loads(msgspec.json.encode(second))
        while True:
            key = source.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not isinstance(node[key], dict | list) or not node[key] or source.random() < 0.1:
                break
            node = node[key]
        node[key] = source.choice([None, 0, -1, 3, 10**12, "", [], [[]], True, 1e308])
        try:
            altered = decode(json.dumps(document).encode(), "altered")
        except UserError as error:
            assert "altered" in str(error)
        else:
            assert merge([first, altered], Config()).jobs


@given(st.lists(st.integers(0, 40), unique=True).map(tuple))
def test_a_groups_members_keep_their_order(ranks):
    assert _members(_runs(ranks)) == ranks


def test_host_lists():
    expected = ["g08", "g09", "g10", "g3", "login", "r1n1x", "r2n1x"]
    assert hostlist.expand("g[08-10,3],login,r[1-2]n[1]x") == expected
    assert len(hostlist.expand("n[0-999999999][0-999999999]")) == 65536


def test_snapshots_survive_sruns_mixing_of_lines():
    source = random.Random(0)
    sent = [source.randbytes(5000) for _ in range(3)]
    lines = [wire.encode(raw) for raw in sent]
    del lines[2][-1]  # its node went down
    mixed = ["a task prolog's greeting"]
    while lines := [own for own in lines if own]:
        mixed.append(source.choice(lines).pop(0))
    received = filter(None, map(wire.Decoder().take, map(str.encode, mixed)))
    assert sorted(received) == sorted(sent[:2])


@pytest.mark.parametrize(("spawning", "expected"), [(0.5, []), (50, ["startup_hang"])])
def test_a_job_that_is_still_spawning_is_no_hang_in_a_snapshot(spawning, expected):
    joining = rank(0, call=Call("rendezvous", "init_process_group"))
    now, origin = START + 15, Origin("127.0.0.1:29500")
    taken = snapshot_of("alpha", [joining], 2, now, origin=origin, spawning_at=now - spawning)
    assert [incident.kind for incident in merge([taken], Config()).incidents] == expected
